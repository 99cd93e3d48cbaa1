"""Sales as they are stored: their states, and the journals of running jobs."""

import json
import sqlite3
import zlib
from collections.abc import Iterator
from typing import Literal

from askmesh.errors import StorageError
from askmesh.market.seller.machine import Sale
from askmesh.protocol.reports import Status
from askmesh.storage.rows import Column, codec_of, last_row


class Sales:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._codec = codec_of(Sale)
        key = "buyer || ':' || trade"
        self._states = Column(db, "sales", "state", key, self._codec.validate_json)
        self._entries = Column(db, "journal", "entry", "sale || ':' || number", bytes)

    def save(self, sale: Sale, now: float) -> None:
        finished, unfinished = sale.finished, "running" if sale.is_open else "unserved"
        self._db.execute(
            """INSERT INTO sales VALUES (:trade, :buyer, :created_at, :ended_at, :is_open,
                   :executor, :status, :fuel_used, :cost_msat, :state)
               ON CONFLICT DO UPDATE SET ended_at = coalesce(ended_at, :ended_at),
                   is_open = :is_open, status = :status, fuel_used = :fuel_used,
                   cost_msat = :cost_msat, state = :state""",
            {
                "trade": sale.trade,
                "buyer": sale.buyer,
                "created_at": sale.created_at,
                "ended_at": None if sale.is_working else now,
                "is_open": sale.is_open,
                "executor": sale.job.executor,
                "status": finished.status if finished else unfinished,
                "fuel_used": finished.fuel_used if finished else 0,
                "cost_msat": finished.cost_msat if finished else 0,
                "state": self._codec.dump_json(sale),
            },
        )
        if sale.job.task_type.can_hire and not sale.is_working:
            self._db.execute("DELETE FROM journal WHERE sale = ?", (sale.key,))

    def load(self, buyer: str, trade: str) -> Sale | None:
        return self._states.read_one("trade = ? AND buyer = ?", trade, buyer)

    def by_number(
        self, number: int
    ) -> tuple[Sale, Status | Literal["running"], float | None] | None:
        """The sale in a row, with its status and when it ended."""
        query = "SELECT buyer, trade, status, ended_at FROM sales WHERE rowid = ?"
        row = self._db.execute(query, (number,)).fetchone()
        sale = self.load(row[0], row[1]) if row else None
        return (sale, row[2], row[3]) if sale else None

    def open(self) -> list[Sale]:
        return self._states.read("is_open")

    def record(self, sale: Sale, number: int, fuel_used: int, entry: bytes) -> None:
        row = (sale.key, number, fuel_used, entry, zlib.crc32(entry))
        self._db.execute("INSERT INTO journal VALUES (?, ?, ?, ?, ?)", row)

    def journal(self, sale: Sale) -> tuple[list[bytes], int]:
        """The entries, and the fuel that had been burnt by the last."""
        query = """SELECT CAST(entry AS BLOB), CAST(fuel_used AS INTEGER), number, crc32
                   FROM journal WHERE sale = ? ORDER BY number"""
        rows = self._db.execute(query, (sale.key,)).fetchall()
        for entry, _, number, crc32 in rows:
            if crc32 not in (None, zlib.crc32(entry)):
                self._entries.set_aside(f"{sale.key}:{number}", entry, "its checksum is wrong")
                # To go on without it could repeat a step that has already had its effect.
                raise StorageError("its journal of the job is damaged")
        return [row[0] for row in rows], rows[-1][1] if rows else 0


class SaleEndings:
    """Gives each sale once, when it is first seen to have ended."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._last_row = last_row(db, "sales")
        working = "SELECT rowid FROM sales WHERE is_open AND ended_at IS NULL"
        self._unended: list[int] = [row for (row,) in db.execute(working)]

    def read(self) -> Iterator[tuple[str, str, float, int, int]]:
        """The executor, status, seconds, fuel and msat of each that has ended since."""
        columns = "SELECT rowid, executor, status, ended_at - created_at, fuel_used, cost_msat"
        rows = self._db.execute(
            f"""{columns} FROM sales WHERE rowid > ?
                UNION ALL {columns} FROM sales WHERE rowid IN (SELECT value FROM json_each(?))""",
            (self._last_row, json.dumps(self._unended)),
        ).fetchall()
        self._last_row = last_row(self._db, "sales")
        self._unended = [row[0] for row in rows if row[3] is None]
        return (row[1:] for row in rows if row[3] is not None)
