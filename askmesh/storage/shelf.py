"""Small typed records that are kept by name."""

import sqlite3
from typing import Generic, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


class Shelf(Generic[T]):
    def __init__(self, db: sqlite3.Connection, name: str, kind: type[T]) -> None:
        self._db = db
        self._name = name
        self._codec = TypeAdapter(kind)

    def get(self, key: str) -> T | None:
        query = "SELECT value FROM shelves WHERE shelf = ? AND key = ?"
        row = self._db.execute(query, (self._name, key)).fetchone()
        return self._codec.validate_json(row[0]) if row else None

    def all(self) -> dict[str, T]:
        rows = self._db.execute("SELECT key, value FROM shelves WHERE shelf = ?", (self._name,))
        return {key: self._codec.validate_json(value) for key, value in rows}

    def put(self, key: str, value: T) -> None:
        """Call it within a transaction."""
        row = (self._name, key, self._codec.dump_json(value))
        self._db.execute("INSERT OR REPLACE INTO shelves VALUES (?, ?, ?)", row)
