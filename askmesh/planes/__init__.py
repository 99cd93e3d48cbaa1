"""How events, bytes and money travel."""
