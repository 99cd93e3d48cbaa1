"""Clients for language models: two APIs, three ways to write an action, one meter."""
