"""The pauses between attempts at something that keeps failing."""

import random
from collections.abc import Iterator


def pauses(first_s: float, longest_s: float) -> Iterator[float]:
    """Doubling, with jitter so that a mesh does not return to its relay all at once."""
    pause_s = first_s
    while True:
        yield pause_s * random.uniform(0.5, 1)
        pause_s = min(2 * pause_s, longest_s)
