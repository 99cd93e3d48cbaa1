"""A cache that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from askmesh.limits import KIB

_ENTRY_BYTES = 4 * KIB  # Python's own objects

Value = TypeVar("Value")


class RecentValues(Generic[Value]):
    """Forgets what was used longest ago."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = self._left_bytes = limit_bytes
        self._entries: OrderedDict[Hashable, tuple[Value, int, Hashable]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        value, _, own_key = entry
        self._entries.move_to_end(own_key)  # which is found without comparing a long key again
        return value

    def put(self, key: Hashable, value: Value, size_bytes: int) -> None:
        self.remove(key)
        if (size_bytes := size_bytes + _ENTRY_BYTES) > self._limit_bytes:
            return
        self._entries[key] = value, size_bytes, key
        self._left_bytes -= size_bytes
        while self._left_bytes < 0:
            self.remove(next(iter(self._entries)))

    def remove(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._left_bytes += entry[1]
