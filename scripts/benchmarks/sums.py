"""The agents' task. Only a loop that really runs each tool call arrives at its answer."""

import random

STRIDE = 7


def new_sum(calls):
    """A task, and its answer."""
    start = random.randrange(10**8, 9 * 10**8)
    goal = start + calls * STRIDE
    return f"Reach {goal} by adding {STRIDE} with calc again and again, from {start}.", str(goal)
