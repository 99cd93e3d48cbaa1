"""The agent executor: a loop of reason, act, observe, driven by a model or a plan."""
