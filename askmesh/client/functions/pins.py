"""The versions that nodes have resolved. Pools that share workers, as joblib's do, share these."""

import threading
import time
from collections.abc import Iterable

from askmesh.limits import MIB
from askmesh.protocol.environments import Environment
from askmesh.recent_values import RecentValues

_KEPT_S = 300  # since a node's index may change

_lock = threading.Lock()
_recent = RecentValues[tuple[float, Environment]](MIB)


class ResolvedPins:
    """They hold only among the same `sellers`, since other nodes may have other versions."""

    def __init__(self, pool: str) -> None:
        self._pool = pool

    def find(self, wanted: Environment, sellers: Iterable[str]) -> Environment | None:
        with _lock:
            resolved_at, pinned = _recent.get(self._key(wanted, sellers)) or (0, None)
        return pinned if time.monotonic() - resolved_at < _KEPT_S else None

    def add(self, wanted: Environment, sellers: Iterable[str], pinned: Environment) -> None:
        with _lock:
            _recent.put(self._key(wanted, sellers), (time.monotonic(), pinned), 0)

    def forget(self, wanted: Environment, sellers: Iterable[str]) -> None:
        with _lock:
            _recent.remove(self._key(wanted, sellers))

    def _key(self, wanted: Environment, sellers: Iterable[str]) -> tuple[object, ...]:
        return self._pool, wanted.encode(), frozenset(sellers)
