"""Sales as they are stored: their states, and the journals of running jobs."""

import sqlite3

from pydantic import TypeAdapter

from askmesh.market.seller import Sale


class Sales:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._codec = TypeAdapter(Sale)

    def save(self, sale: Sale, now: float) -> None:
        finished = sale.finished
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
                "status": finished.status
                if finished
                else "running"
                if sale.is_open
                else "unserved",
                "fuel_used": finished.fuel_used if finished else 0,
                "cost_msat": finished.cost_msat if finished else 0,
                "state": self._codec.dump_json(sale),
            },
        )
        if sale.job.executor == "agent" and not sale.is_working:
            self._db.execute("DELETE FROM journal WHERE sale = ?", (sale.key,))

    def load(self, buyer: str, trade: str) -> Sale | None:
        query = "SELECT state FROM sales WHERE trade = ? AND buyer = ?"
        row = self._db.execute(query, (trade, buyer)).fetchone()
        return self._codec.validate_json(row[0]) if row else None

    def open(self) -> list[Sale]:
        rows = self._db.execute("SELECT state FROM sales WHERE is_open")
        return [self._codec.validate_json(state) for (state,) in rows]

    def record(self, sale: Sale, number: int, fuel_used: int, entry: bytes) -> None:
        row = (sale.key, number, fuel_used, entry)
        self._db.execute("INSERT INTO journal VALUES (?, ?, ?, ?)", row)

    def journal(self, sale: Sale) -> tuple[list[bytes], int]:
        """The entries, and the fuel that had been burnt by the last."""
        query = "SELECT entry, fuel_used FROM journal WHERE sale = ? ORDER BY number"
        rows = self._db.execute(query, (sale.key,)).fetchall()
        return [entry for entry, _ in rows], rows[-1][1] if rows else 0
