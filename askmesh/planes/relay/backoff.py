"""The pauses between attempts at something that keeps failing."""

import asyncio
import random
import time

STEADY_S = 5  # an attempt that lasted this long was no failure, so the pauses start afresh


class Backoff:
    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s = self._pause_s = first_s
        self._longest_s = longest_s
        self._began = time.monotonic()

    async def wait(self) -> None:
        """Doubling, with jitter so that a mesh does not return to its relay all at once."""
        if time.monotonic() - self._began > STEADY_S:
            self._pause_s = self._first_s
        await asyncio.sleep(self._pause_s * random.uniform(0.5, 1))
        self._pause_s = min(2 * self._pause_s, self._longest_s)
        self._began = time.monotonic()
