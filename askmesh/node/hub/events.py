"""The hub's stored events: indexed for any filter, expiring, and within a quota."""

import hashlib
import heapq
import sqlite3
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from askmesh.limits import DAY_S, MIB
from askmesh.node.hub.database import connect
from askmesh.protocol.events import Event
from askmesh.protocol.filters import END_OF_TIME, EventFilter, Term, address, terms
from askmesh.settings.hub import HubSettings

PAGE_EVENTS = 500
MAX_EVENTS_OF_A_SECOND = 20_000
STRANGER_LIFE_S = 7 * DAY_S
SWEEP_EVENTS = 200
MAX_QUERY_STEPS = 5_000_000  # of SQLite's machine: some tens of milliseconds
_STEPS_PER_CHECK = 10_000
_STEPS_PER_LOOKUP = 200
_KEY_BYTES = 16
_ROW_BYTES, _TERM_BYTES = 200, 64  # on disk besides the event itself, about

_SCHEMA = """
CREATE TABLE events (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    address BLOB NOT NULL UNIQUE,
    id TEXT NOT NULL,
    kind INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    stranger INTEGER NOT NULL,
    size INTEGER NOT NULL,
    terms BLOB NOT NULL,
    json BLOB NOT NULL
);
CREATE INDEX events_by_expiry ON events (stranger, expires_at, size);
CREATE TABLE terms (
    term BLOB, kind INTEGER, created_at INTEGER, seq INTEGER,
    PRIMARY KEY (term, kind, created_at, seq)
) WITHOUT ROWID;
"""
_ALSO_HAS = """
AND EXISTS (
    SELECT 1 FROM terms other WHERE other.term IN ({marks})
    AND (other.kind, other.created_at, other.seq) = (t.kind, t.created_at, t.seq)
)"""


class Added(Enum):
    NEW = auto()
    KNOWN = auto()  # or replaced by a newer one already
    NO_ROOM = auto()


class EventStore:
    """Changes are seen at once, and last once `commit` has returned."""

    def __init__(self, path: Path, settings: HubSettings) -> None:
        self._db = connect(path, _SCHEMA)
        self._db.execute("PRAGMA wal_autocheckpoint = 4000")
        self._quota = {False: settings.events_mb * MIB, True: settings.stranger_events_mb * MIB}
        self._used = self._measure()
        self._steps = 0

    def close(self) -> None:
        self._db.close()

    def commit(self) -> None:
        self._db.commit()

    def rollback(self) -> None:
        self._db.rollback()
        self._used = self._measure()

    def add(self, event: Event, text: bytes, *, stranger: bool, now: int) -> Added:
        place = _key(("address", address(event)))
        held = self._db.execute(
            "SELECT seq, created_at, id, expires_at FROM events WHERE address = ?", (place,)
        ).fetchone()
        if held and held[3] > now and (-held[1], held[2]) <= (-event.created_at, event.id):
            return Added.KNOWN
        keys = [_key(term) for term in terms(event)]
        size = len(text) + _ROW_BYTES + _TERM_BYTES * len(keys)
        if stranger and self._used[True] + size > self._quota[True]:
            return Added.NO_ROOM
        if held:
            self._delete(held[0])
        self._make_room(size, stranger)
        longest = now + STRANGER_LIFE_S if stranger else END_OF_TIME
        expires_at = min(event.expires_at or END_OF_TIME, longest)
        row = (place, event.id, event.kind, event.created_at, expires_at, stranger, size)
        seq = self._db.execute(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*row, b"".join(keys), text),
        ).lastrowid
        self._db.executemany(
            "INSERT INTO terms VALUES (?, ?, ?, ?)",
            [(key, event.kind, event.created_at, seq) for key in keys],
        )
        self._used[stranger] += size
        return Added.NEW

    def find(self, filters: Iterable[EventFilter], now: int) -> list[int]:
        """What matches, newest first, for `read`. Raises `sqlite3.Error` if it is too much work."""
        self._steps = 0
        self._db.set_progress_handler(lambda: self._spend(_STEPS_PER_CHECK), _STEPS_PER_CHECK)
        try:
            found = {row for each in filters for row in self._page(each, now)}
        finally:
            self._db.set_progress_handler(None, 0)
        return [seq for _, _, seq in sorted(found)]

    @property
    def effort(self) -> float:
        """The share of the allowed work that the last `find` took."""
        return self._steps / MAX_QUERY_STEPS

    def read(self, seq: int) -> bytes | None:
        row = self._db.execute("SELECT json FROM events WHERE seq = ?", (seq,)).fetchone()
        return row[0] if row else None

    def sweep(self, now: int) -> bool:
        """Delete some expired events, and say whether more may be left."""
        expired = self._db.execute(
            "SELECT seq FROM events WHERE stranger IN (0, 1) AND expires_at <= ? LIMIT ?",
            (now, SWEEP_EVENTS),
        ).fetchall()
        for (seq,) in expired:
            self._delete(seq)
        return len(expired) == SWEEP_EVENTS

    def _page(self, wanted: EventFilter, now: int) -> list[tuple[int, str, int]]:
        if wanted.limit is not None and wanted.limit <= PAGE_EVENTS:
            return self._newest(wanted, wanted.limit, now)
        page = self._newest(wanted, PAGE_EVENTS, now)
        if len(page) < PAGE_EVENTS:
            return page
        # Clients page by the second, so a page that ended within one would hide the rest of it.
        second = -page[-1][0]
        newer = [row for row in page if row[0] < -second]
        last = replace(wanted, since=second, until=second)
        return newer + self._newest(last, MAX_EVENTS_OF_A_SECOND, now)

    def _newest(self, wanted: EventFilter, limit: int, now: int) -> list[tuple[int, str, int]]:
        """Rows of negated time, id and sequence number, which sort as NIP-01 orders events."""
        others = [
            [_key((name, value)) for value in values] for name, values in wanted.lists.items()
        ][1:]
        sql = f"""
            SELECT -t.created_at, e.id, e.seq FROM terms t CROSS JOIN events e ON e.seq = t.seq
            WHERE t.term = ? AND t.kind = ? AND t.created_at BETWEEN ? AND ? AND e.expires_at > ?
            {"".join(_ALSO_HAS.format(marks=",".join("?" * len(keys))) for keys in others)}
            ORDER BY t.created_at DESC, e.id LIMIT ?"""
        rest = (now, *(key for keys in others for key in keys), limit)
        found: list[tuple[int, str, int]] = []
        since = wanted.since
        for key in map(_key, wanted.leading_terms):
            for kind in self._kinds(key) if wanted.kinds is None else wanted.kinds:
                if self._spend(_STEPS_PER_LOOKUP + len(rest)):
                    raise sqlite3.OperationalError("interrupted")
                found += self._db.execute(sql, (key, kind, since, wanted.until, *rest))
                if len(found) > 2 * limit > 0:
                    found = heapq.nsmallest(limit, set(found))
                    since = -found[-1][0] if len(found) == limit else since
        return heapq.nsmallest(limit, set(found))

    def _kinds(self, key: bytes) -> Iterable[int]:
        """The kinds stored under a term, found by leaping through the index."""
        sql = "SELECT kind FROM terms WHERE term = ? AND kind > ? ORDER BY kind LIMIT 1"
        kind = -1
        while row := self._db.execute(sql, (key, kind)).fetchone():
            kind = row[0]
            yield kind

    def _spend(self, steps: int) -> bool:
        self._steps += steps
        return self._steps > MAX_QUERY_STEPS

    def _make_room(self, size: int, stranger: bool) -> None:
        """What would expire soonest goes first, so a roster, which never does, goes last."""
        while self._used[stranger] + size > self._quota[stranger]:
            (seq,) = self._db.execute(
                "SELECT seq FROM events WHERE stranger = ? ORDER BY expires_at LIMIT 1", (stranger,)
            ).fetchone()
            self._delete(seq)

    def _delete(self, seq: int) -> None:
        kind, created_at, stranger, size, keys = self._db.execute(
            "SELECT kind, created_at, stranger, size, terms FROM events WHERE seq = ?", (seq,)
        ).fetchone()
        self._db.execute("DELETE FROM events WHERE seq = ?", (seq,))
        starts = range(0, len(keys), _KEY_BYTES)
        self._db.executemany(
            "DELETE FROM terms WHERE (term, kind, created_at, seq) = (?, ?, ?, ?)",
            [(keys[start : start + _KEY_BYTES], kind, created_at, seq) for start in starts],
        )
        self._used[bool(stranger)] -= size

    def _measure(self) -> dict[bool, int]:
        sql = "SELECT coalesce(sum(size), 0) FROM events WHERE stranger = ?"
        return {each: self._db.execute(sql, (each,)).fetchone()[0] for each in (False, True)}


def _key(term: Term) -> bytes:
    return hashlib.blake2s(":".join(term).encode(), digest_size=_KEY_BYTES).digest()
