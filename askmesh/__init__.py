"""A peer-to-peer compute mesh."""
