"""Drives the market's state machines through the ports, saving before it acts."""
