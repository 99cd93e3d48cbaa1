"""Finds what would keep a home from working, and says what to do about it."""
