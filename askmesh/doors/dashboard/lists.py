"""Pages of jobs, newest first. Each is read off an index, so the store's size does not matter."""

import sqlite3
from dataclasses import dataclass, replace
from typing import Literal

from askmesh.protocol.asks import job_of
from askmesh.trading.trader import Trader

Side = Literal["bought", "sold"]
Show = Literal["all", "running", "failed"]

MAX_PAGE_ROWS = 200
NEWEST = 2**62

_COLUMNS = "created_at, ended_at, executor, status, fuel_used, cost_msat"
_SELECTS: dict[Side, str] = {
    "bought": f"SELECT rowid, id, label, seller, {_COLUMNS}",
    "sold": f"SELECT rowid, trade, '', buyer, {_COLUMNS}",
}
_SOURCES: dict[tuple[Side, Show], str] = {
    ("bought", "all"): "purchases INDEXED BY purchases_roots WHERE part_of IS NULL",
    ("bought", "running"): """purchases INDEXED BY purchases_open
        WHERE owner IS NOT NULL AND part_of IS NULL AND ended_at IS NULL""",
    ("bought", "failed"): """purchases INDEXED BY purchases_failed
        WHERE part_of IS NULL AND status IN ('failed', 'unserved')""",
    ("sold", "all"): "sales WHERE true",
    ("sold", "running"): "sales INDEXED BY sales_open WHERE is_open AND ended_at IS NULL",
    ("sold", "failed"): "sales INDEXED BY sales_failed WHERE status = 'failed'",
}


@dataclass(frozen=True, slots=True)
class Row:
    number: int
    id: str
    label: str
    peer: str | None
    """The name of the seller of a bought job, or of the buyer of a sold one."""
    created_at: float
    ended_at: float | None
    executor: str
    status: str
    fuel_used: int
    cost_msat: int


@dataclass(frozen=True, slots=True)
class Page:
    rows: list[Row]
    older: int | None
    """The `before` of the next page."""


def page(trader: Trader, side: Side, show: Show, before: int, limit: int) -> Page:
    query = (
        f"{_SELECTS[side]} FROM {_SOURCES[side, show]} AND rowid < ? ORDER BY rowid DESC LIMIT ?"
    )
    found = [Row(*row) for row in trader.desk.store.db.execute(query, (before, limit + 1))]
    name = trader.sellers.directory.name
    rows = [replace(row, id=job_of(row.id), peer=row.peer and name(row.peer)) for row in found]
    return Page(rows[:limit], rows[limit - 1].number if len(rows) > limit else None)


def count_running(db: sqlite3.Connection) -> dict[Side, int]:
    return {
        side: db.execute(f"SELECT count(*) FROM {_SOURCES[side, 'running']}").fetchone()[0]
        for side in _SELECTS
    }
