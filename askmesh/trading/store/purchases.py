"""Purchases as they are stored: their states, events and results."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from askmesh.errors import StorageError, Unavailable, UsageError
from askmesh.market.buyer.orders import Ending
from askmesh.market.buyer.state import Purchase
from askmesh.protocol.bodies import Body
from askmesh.protocol.progress import RunEvent
from askmesh.protocol.proofs import Load, TreeChecker, parse_proof
from askmesh.protocol.results import Result
from askmesh.storage.rows import Column, codec_of, unreadable
from askmesh.structs import Struct
from askmesh.trading.store.conversations import StoredConversations
from askmesh.trading.store.writer import Conflict


class Summary(Struct):
    id: str
    created_at: float
    ended_at: float | None
    executor: str
    label: str
    status: str
    """An ending's status, or else `waiting` or `running`."""
    seller: str | None
    fuel_used: int
    cost_msat: int


class Purchases:
    def __init__(self, db: sqlite3.Connection, fetch: Load | None = None) -> None:
        """`fetch` gets a body whose stored copy is damaged."""
        self._db = db
        self._fetch = fetch
        self._codec = codec_of(Purchase)
        self._states = Column(db, "purchases", "state", "id", self._codec.validate_json)
        self._events = Column(db, "events", "event", "job || ':' || number", RunEvent.decode)
        self.conversations = StoredConversations(db)

    def save(self, purchase: Purchase, owner: str, now: float) -> None:
        order, ending, award = purchase.order, purchase.ending, purchase.award
        is_running = purchase.is_checking or (award is not None and award.run is not None)
        written = self._db.execute(
            """INSERT INTO purchases VALUES (:id, :created_at, :ended_at, :owner, :part_of,
                   :executor, :label, :status, :seller, :fuel_used, :cost_msat, :state)
               ON CONFLICT DO UPDATE SET ended_at = :ended_at, owner = :owner, status = :status,
                   seller = :seller, fuel_used = :fuel_used, cost_msat = :cost_msat, state = :state
               WHERE owner = :me""",
            {
                "id": order.job.id,
                "created_at": purchase.created_at,
                "ended_at": now if ending else None,
                "owner": owner if purchase.is_open else None,
                "me": owner,
                "part_of": order.part_of or order.batch,
                "executor": order.job.executor,
                "label": order.label,
                "status": ending.status if ending else "running" if is_running else "waiting",
                "seller": ending.seller if ending else award and award.seller,
                "fuel_used": ending.fuel_used if ending else 0,
                "cost_msat": purchase.paid_msat,
                "state": self._codec.dump_json(purchase),
            },
        )
        if written.rowcount == 0:
            raise _taken(order.job.id)

    def load(self, job_id: str) -> Purchase | None:
        return self._states.read_one("id = ? AND id NOT IN (SELECT id FROM batches)", job_id)

    def require_readable(self, prefix: str) -> None:
        """Say so if a job is missing because it was set aside."""
        for table, job_id in unreadable(self._db):
            if table == "purchases" and job_id.startswith(prefix):
                raise StorageError(
                    f"the record of job {job_id[:8]} is damaged, and has been set aside",
                    "Run the job again. `askmesh doctor` says where the record is kept.",
                )

    def parts_of(self, whole: str) -> list[Purchase]:
        return self._states.read("part_of = ? ORDER BY rowid", whole)

    def owner(self, job_id: str) -> str | None:
        """The process that drives an open purchase."""
        row = self._db.execute("SELECT owner FROM purchases WHERE id = ?", (job_id,)).fetchone()
        return row[0] if row else None

    def owners(self) -> list[str]:
        query = "SELECT DISTINCT owner FROM purchases WHERE owner IS NOT NULL"
        return [owner for (owner,) in self._db.execute(query)]

    def left_by(self, owner: str, roots_only: bool) -> list[tuple[str, str]]:
        query = """SELECT id, owner FROM purchases WHERE owner = ?
                   AND (+part_of IS NULL OR +part_of IN (SELECT id FROM batches) OR NOT ?)"""
        return self._db.execute(query, (owner, roots_only)).fetchall()

    def running(self) -> list[tuple[str, str, str | None, str, bool]]:
        """The id, owner, seller and executor of each, and whether it is a root."""
        return self._db.execute(
            """SELECT id, owner, seller, executor, part_of IS NULL FROM purchases
               INDEXED BY purchases_open WHERE owner IS NOT NULL AND status = 'running'"""
        ).fetchall()

    def times(self, job_id: str) -> tuple[float | None, float | None]:
        """When a purchase was made, and when it ended."""
        query = "SELECT created_at, ended_at FROM purchases WHERE id = ?"
        return self._db.execute(query, (job_id,)).fetchone() or (None, None)

    def open_in(self, conversation: str) -> list[str]:
        query = """SELECT id FROM purchases WHERE owner IS NOT NULL
                   AND json_valid(CAST(state AS TEXT))
                   AND json_extract(CAST(state AS TEXT), '$.order.conversation') = ?"""
        return [job_id for (job_id,) in self._db.execute(query, (conversation,))]

    def take_over(self, job_id: str, old: str, new: str) -> None:
        """Move a purchase from a dead process, unless another has been quicker."""
        query = "UPDATE purchases SET owner = ? WHERE id = ? AND owner = ?"
        if self._db.execute(query, (new, job_id, old)).rowcount == 0:
            raise _taken(job_id)

    def request_cancel(self, job_id: str) -> None:
        """Leave word for the process that drives the purchase."""
        self._db.execute("INSERT OR IGNORE INTO cancels VALUES (?)", (job_id,))

    def cancel_requests(self) -> list[str]:
        return [job_id for (job_id,) in self._db.execute("SELECT job FROM cancels")]

    def clear_cancel(self, job_id: str) -> None:
        self._db.execute("DELETE FROM cancels WHERE job = ?", (job_id,))

    def add_hold(self, job_id: str, seller: str, msat: int) -> None:
        self._db.execute("INSERT INTO holds_by_seller VALUES (?, ?, ?)", (job_id, seller, msat))

    def drop_hold(self, job_id: str) -> None:
        self._db.execute("DELETE FROM holds_by_seller WHERE job = ?", (job_id,))

    def end_hold(self, job_ids: Sequence[str], paid_msat: int) -> None:
        """For an ended job that left a hold behind, followed by any verified job that it is in."""
        purchases = [one for one in map(self.load, job_ids) if one]
        risked_msat = purchases[0].at_risk_msat if purchases else 0
        for one in purchases:
            one.paid_msat += paid_msat
            one.at_risk_msat = max(0, one.at_risk_msat - risked_msat)
            self._db.execute(
                "UPDATE purchases SET cost_msat = ?, state = ? WHERE id = ?",
                (one.paid_msat, self._codec.dump_json(one), one.order.job.id),
            )

    def holds(self) -> list[tuple[str, str, int]]:
        """The job, the seller and the msat of all ecash that is locked now."""
        query = "SELECT job, seller, CAST(msat AS INTEGER) FROM holds_by_seller"
        return self._db.execute(query).fetchall()

    def held_msat(self, seller: str) -> int:
        query = "SELECT total(msat) FROM holds_by_seller WHERE seller = ?"
        return int(self._db.execute(query, (seller,)).fetchone()[0])

    def resolve(self, prefix: str) -> str:
        """The id that starts so."""
        prefix = prefix.strip().lower().rstrip(".…")
        query = "SELECT id FROM purchases WHERE id >= ?1 AND id < ?1 || 'g' LIMIT 2"
        rows = self._db.execute(query, (prefix,)).fetchall() if prefix.isalnum() else []
        if prefix and not rows:
            self.require_readable(prefix)
        if len(rows) != 1:
            problem = "several jobs have ids that start" if rows else "no job has an id that starts"
            raise UsageError(f"{problem} with {prefix!r}", "`askmesh jobs` lists them.")
        return str(rows[0][0])

    def recent(self, limit: int) -> list[Summary]:
        """This home's own jobs, newest first, without the children that its node bought."""
        rows = self._db.execute(
            """SELECT id, CAST(created_at AS REAL), CAST(ended_at AS REAL), executor, label, status,
                   seller, CAST(fuel_used AS INTEGER), CAST(cost_msat AS INTEGER)
               FROM purchases WHERE +part_of IS NULL ORDER BY rowid DESC LIMIT ?""",
            (limit,),
        )
        return [Summary(*row) for row in rows]

    def add_event(self, job_id: str, event: RunEvent) -> None:
        text = event.model_dump_json(exclude_defaults=True)
        self._db.execute("INSERT INTO events VALUES (?, ?, ?)", (job_id, event.number, text))

    def events(self, job_id: str, after: int = 0) -> list[RunEvent]:
        return self._events.read("job = ? AND number > ? ORDER BY number", job_id, after)

    def keep(self, job_id: str, bodies: Mapping[str, bytes]) -> None:
        rows = [(job_id, name, data) for name, data in bodies.items()]
        self._db.executemany("INSERT OR IGNORE INTO bodies VALUES (?, ?, ?)", rows)

    def loader(self, *job_ids: str) -> Load:
        """Reads the bodies that were kept with these jobs."""

        async def load(body: Body) -> bytes:
            query = "SELECT CAST(data AS BLOB) FROM bodies WHERE job = ? AND sha256 = ?"
            for job_id in job_ids:
                row = self._db.execute(query, (job_id, body.sha256)).fetchone()
                if row and body.matches(row[0]):
                    return bytes(row[0])
            if self._fetch:
                with suppress(Unavailable):
                    return await self._fetch(body)
            raise StorageError(
                f"the stored result of job {job_ids[0][:8]} is damaged, and no copy is in reach",
                "Run the job again.",
            )

        return load

    async def result(self, purchase: Purchase, ending: Ending) -> Result:
        """An ended job's result, checked once more as it is read."""
        job = purchase.order.job
        runs = [run for run in map(self.load, ending.runs) if run]
        checks = [await self.result(run, run.ending) for run in runs if run.ending]
        if ending.proof:
            load = self.loader(job.id, *ending.runs)
            result = await TreeChecker(load).result(parse_proof(ending.proof))
        else:
            result = Result(
                job.id, job.executor, ending.status, ending.seller, job.depth, ending.error
            )
        others = tuple(check for check in checks if check.id != result.id)
        return as_paid(replace(result, id=job.id, checks=others), purchase)


def _taken(job_id: str) -> Conflict:
    return Conflict(f"job {job_id[:8]} is in the hands of another process")


def as_paid(result: Result, purchase: Purchase) -> Result:
    """Add what the receipt cannot know: the cost of checks, the mint's fees, and any warning."""
    if purchase.ending and purchase.ending.warning:
        result = replace(result, warning=purchase.ending.warning)
    if purchase.is_checking:
        result = replace(result, cost_msat=purchase.paid_msat)
    if purchase.order.job.payment.has_fees:
        result = replace(result, paid_msat=purchase.paid_msat, at_risk_msat=purchase.at_risk_msat)
    return result
