"""WASI preview 1, without sockets, over nothing but memory. It never touches the machine."""
