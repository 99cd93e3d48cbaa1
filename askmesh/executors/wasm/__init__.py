"""The WASM executor: the same job gives the same bytes and the same fuel on every node."""
