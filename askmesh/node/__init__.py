"""The daemon and the servers that it can host."""
