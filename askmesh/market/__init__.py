"""The rules of a trade, as pure state machines."""
