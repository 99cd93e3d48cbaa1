"""Reads stored values. One that cannot be read is set aside, and then counts as missing."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from askmesh.errors import Invalid, StorageError
from askmesh.storage.database import transaction
from askmesh.structs import Struct

log = logging.getLogger(__name__)

T = TypeVar("T")

_codecs: dict[type, TypeAdapter[Any]] = {}


def codec_of(kind: type[T]) -> TypeAdapter[T]:
    """One for the process, since it takes milliseconds to build."""
    if kind not in _codecs:
        _codecs[kind] = TypeAdapter(kind)
    return _codecs[kind]


class Column(Struct, Generic[T]):
    db: sqlite3.Connection
    table: str
    name: str
    key: str
    """An SQL expression that names a row. It is logged, so it must be no secret."""
    decode: Callable[[bytes], T]

    def by_key(self, where: str, *values: object) -> dict[str, T]:
        """The values that can be read, by key, in the query's order."""
        query = f"SELECT {self.key}, CAST({self.name} AS BLOB) FROM {self.table} WHERE {where}"
        found = {}
        for key, data in self.db.execute(query, values).fetchall():
            try:
                found[key] = self.decode(data)
            except (ValueError, Invalid) as error:
                self.set_aside(key, data, str(error))
        return found

    def read(self, where: str, *values: object) -> list[T]:
        return list(self.by_key(where, *values).values())

    def read_one(self, where: str, *values: object) -> T | None:
        return next(iter(self.read(where, *values)), None)

    def set_aside(self, key: str, data: bytes, problem: str) -> None:
        """If the database cannot be written just now, the next read tries again."""
        if self.db.in_transaction:
            self._move(key, data, problem)
            return
        with suppress(StorageError), transaction(self.db, wait=False):
            self._move(key, data, problem)

    def _move(self, key: str, data: bytes, problem: str) -> None:
        """Unless another process has moved or rewritten the row meanwhile."""
        row = f"FROM {self.table} WHERE {self.key} = ?1 AND CAST({self.name} AS BLOB) = ?2"
        # Copied first, so that the schema's triggers can take along what belongs to the row.
        copy = f"INSERT INTO set_aside SELECT ?3, ?1, ?2, ?4 {row}"
        if self.db.execute(copy, (key, data, self.table, problem)).rowcount:
            self.db.execute(f"DELETE {row}", (key, data))
            log.error("set aside the unreadable row %s of the table %s", key, self.table)


def last_row(db: sqlite3.Connection, table: str) -> int:
    return int(db.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()[0])


def unreadable(db: sqlite3.Connection) -> list[tuple[str, str]]:
    """The table and the key of each row that has been set aside."""
    return db.execute("SELECT source, key FROM set_aside WHERE problem IS NOT NULL").fetchall()
