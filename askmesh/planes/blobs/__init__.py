"""The data plane: a Blossom client behind a local cache."""
