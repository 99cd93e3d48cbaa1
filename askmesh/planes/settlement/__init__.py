"""The ways to pay."""
