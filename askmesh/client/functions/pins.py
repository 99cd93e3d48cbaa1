"""The versions that nodes have resolved. Pools that share workers, as joblib's do, share these."""

import threading
import time

from askmesh.limits import MIB
from askmesh.protocol.environments import Environment
from askmesh.recent_values import RecentValues

_KEPT_S = 300  # after which the nodes may be others, which need other versions

_lock = threading.Lock()
_recent = RecentValues[tuple[float, Environment]](MIB)


class ResolvedPins:
    def __init__(self, founder: str, pool: str) -> None:
        self._sharers = founder, pool

    def find(self, wanted: Environment) -> Environment | None:
        with _lock:
            resolved_at, pinned = _recent.get((self._sharers, wanted.encode())) or (0, None)
        return pinned if time.monotonic() - resolved_at < _KEPT_S else None

    def add(self, wanted: Environment, pins: tuple[str, ...]) -> Environment:
        pinned = wanted.pinned(pins)
        with _lock:
            _recent.put((self._sharers, wanted.encode()), (time.monotonic(), pinned), 0)
        return pinned
