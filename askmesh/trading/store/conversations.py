"""Agents' conversations by name, with the files of their folders."""

import base64
import sqlite3
from collections.abc import Mapping

from askmesh.limits import MIB
from askmesh.protocol.bodies import Body
from askmesh.protocol.folders import Origin, WithFolder
from askmesh.storage.key_value import KeyValueStore

_ROW_BYTES = 4 * MIB


class StoredConversations:
    """Call the methods that write within a transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._histories = KeyValueStore(db, "conversations", str)
        self._origins = KeyValueStore(db, "conversation_origins", Origin)

    def get(self, name: str) -> bytes:
        return base64.b64decode(self._histories.get(name) or "")

    def origin(self, name: str) -> Origin | None:
        return self._origins.get(name)

    def put(self, name: str, history: bytes, origin: Origin | None) -> None:
        """Forgets the packs that it no longer names."""
        if origin:
            self._origins.put(name, origin)
        self._histories.put(name, base64.b64encode(history).decode())
        named = {body.sha256 for body in WithFolder.decode(history).bodies}
        query = (
            "SELECT DISTINCT conversation, sha256 FROM conversation_packs WHERE conversation = ?"
        )
        stale = [row for row in self._db.execute(query, (name,)) if row[1] not in named]
        self._db.executemany(
            "DELETE FROM conversation_packs WHERE conversation = ? AND sha256 = ?", stale
        )

    def has_pack(self, name: str, body: Body) -> bool:
        query = "SELECT 1 FROM conversation_packs WHERE conversation = ? AND sha256 = ?"
        return self._db.execute(query, (name, body.sha256)).fetchone() is not None

    def keep_packs(self, name: str, packs: Mapping[str, bytes]) -> None:
        rows = (
            (name, sha256, start, memoryview(data)[start : start + _ROW_BYTES])
            for sha256, data in packs.items()
            for start in range(0, len(data), _ROW_BYTES)
        )
        self._db.executemany("INSERT OR REPLACE INTO conversation_packs VALUES (?, ?, ?, ?)", rows)

    def pack(self, name: str, body: Body) -> bytes | None:
        """None if it is damaged."""
        query = """SELECT CAST(data AS BLOB) FROM conversation_packs
                   WHERE conversation = ? AND sha256 = ? ORDER BY start"""
        data = b"".join(part for (part,) in self._db.execute(query, (name, body.sha256)))
        return data if body.matches(data) else None
