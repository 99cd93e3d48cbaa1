"""Watches an agent: the policy gate, the detectors, and the pause for a person."""
