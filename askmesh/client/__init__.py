"""Buying from Python."""
