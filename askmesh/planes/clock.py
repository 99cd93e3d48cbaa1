"""The machine's clock."""

import time

# Unlike CLOCK_MONOTONIC, this one goes on counting while a laptop sleeps.
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class SystemClock:
    def __init__(self) -> None:
        self._offset = time.time() - time.clock_gettime(_STEADY)

    def now(self) -> float:
        return self._offset + time.clock_gettime(_STEADY)

    def stamp(self) -> int:
        return int(time.time())
