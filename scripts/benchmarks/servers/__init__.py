"""Small servers, each a process of its own, which print their port once they listen."""
