"""Small typed records that are kept by name."""

import sqlite3
from typing import Generic, TypeVar

from askmesh.storage.rows import Column, codec_of

T = TypeVar("T")


class KeyValueStore(Generic[T]):
    def __init__(self, db: sqlite3.Connection, name: str, kind: type[T]) -> None:
        self._db = db
        self._name = name
        self._codec = codec_of(kind)
        self._values = Column(
            db, "shelves", "value", "shelf || ':' || key", self._codec.validate_json
        )

    def get(self, key: str) -> T | None:
        return self._values.read_one("shelf = ? AND key = ?", self._name, key)

    def all(self) -> dict[str, T]:
        found = self._values.by_key("shelf = ?", self._name)
        return {key.removeprefix(f"{self._name}:"): value for key, value in found.items()}

    def put(self, key: str, value: T) -> None:
        """Call it within a transaction."""
        row = (self._name, key, self._codec.dump_json(value))
        self._db.execute("INSERT OR REPLACE INTO shelves VALUES (?, ?, ?)", row)
