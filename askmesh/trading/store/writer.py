"""Saves before anything acts. Steps that come together share a commit, but each job fails alone."""

import asyncio
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import field

from askmesh.errors import StorageError
from askmesh.storage.database import Locked, LockWait, transaction
from askmesh.structs import Struct
from askmesh.trading.store import audit
from askmesh.trading.store.audit import AuditEntry

log = logging.getLogger(__name__)

Write = Callable[[], object]
Then = Callable[[StorageError | None], None]

_STALLED_S = 0.25  # longer than the home's processes hold the lock in ordinary use
_JOBS_PER_GATHER_MS = 4
_MAX_GATHER_MS = 5
_UNHURRIED_S = 0.05


class Conflict(StorageError):
    """A write raises it when another process of the home was first."""


class _StagedJob(Struct, frozen=False):
    writes: list[Write] = field(default_factory=list)
    entries: list[AuditEntry] = field(default_factory=list)
    firsts: list[Then] = field(default_factory=list)
    thens: list[Then] = field(default_factory=list)


class Writer:
    """All that is staged under one `job` is saved whole or not at all.

    A write may run twice, the first time in a transaction that is rolled back. While another
    process holds the write lock, the loop goes on, and later steps join those that wait.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.jobs_in_flight = 0
        """With many, a commit waits a moment for others' steps, and their messages share events."""
        self._staged: defaultdict[str, _StagedJob] = defaultdict(_StagedJob)
        self._is_scheduled = False
        self._wait: LockWait | None = None
        self._later: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return not self._staged

    @property
    def is_stalled(self) -> bool:
        return self._wait is not None and self._wait.waited_s > _STALLED_S

    def has_staged(self, job: str) -> bool:
        return job in self._staged

    def stage(self, write: Write, job: str = "") -> None:
        self._open(job).writes.append(write)

    def stage_unhurried(self, write: Write) -> None:
        self._open_unhurried("unhurried").writes.append(write)

    def audit(self, entry: AuditEntry, job: str = "") -> None:
        self._open(job).entries.append(entry)

    def audit_unhurried(self, entry: AuditEntry, job: str) -> None:
        self._open_unhurried(job).entries.append(entry)

    def first(self, callback: Then, job: str = "") -> None:
        """Like `then`, but ahead of every `then`: for putting memory in line with the disk."""
        self._open(job).firsts.append(callback)

    def then(self, callback: Then, job: str = "") -> None:
        """Call back once all of the job's writes are saved, or with the reason why none is."""
        self._open(job).thens.append(callback)

    async def saved(self, job: str = "") -> None:
        if error := await self._outcome(job):
            raise error

    async def drain(self) -> None:
        """Wait until all that is staged by now has been saved, or has failed."""
        for outcome in [self._outcome(job) for job in self._staged]:
            await outcome

    def _hurry(self) -> None:
        self._later = None
        if self._staged:
            self._open("")

    def _flush(self) -> None:
        self._is_scheduled = False
        outcomes = self._save()
        done = [(self._staged.pop(job), error) for job, error in outcomes.items()]
        if self._staged and self._wait:
            self._is_scheduled = True
            asyncio.get_running_loop().call_later(self._wait.pause_s(), self._flush)
        else:
            self._wait = None
        calls = [(first, error) for staged, error in done for first in staged.firsts]
        calls += [(then, error) for staged, error in done for then in staged.thens]
        for callback, error in calls:
            try:
                callback(error)
            except Exception:
                log.exception("an effect failed")  # which must not cost other jobs theirs

    def _save(self) -> dict[str, StorageError | None]:
        """How each job fared. One that is left out waits for the write lock."""
        jobs = {job: one for job, one in self._staged.items() if one.writes or one.entries}
        outcomes: dict[str, StorageError | None] = {
            job: None for job in self._staged if job not in jobs
        }
        try:
            if len(jobs) > 1 and self._commit(jobs.values()) is None:
                return dict.fromkeys(self._staged)
            for job, staged in jobs.items():
                outcomes[job] = error = self._commit([staged])
                if error and not isinstance(error, Conflict):
                    log.error("%s", error)
        except Locked as error:
            self._wait = self._wait or LockWait()
            if self._wait.is_over:
                log.error("%s", error)
                return dict.fromkeys(jobs, error) | outcomes
        return outcomes

    def _commit(self, jobs: Collection[_StagedJob]) -> StorageError | None:
        try:
            with transaction(self.db, wait=False):
                for staged in jobs:
                    for write in staged.writes:
                        write()
                audit.append(self.db, [entry for staged in jobs for entry in staged.entries])
        except Locked:
            raise
        except StorageError as error:
            return error
        except Exception as error:
            log.exception("a write failed")
            return StorageError(f"cannot save to the home's database: {error}")
        return None

    def _outcome(self, job: str) -> asyncio.Future[StorageError | None]:
        done: asyncio.Future[StorageError | None] = asyncio.get_running_loop().create_future()
        self.then(lambda error: None if done.done() else done.set_result(error), job)
        return done

    def _open_unhurried(self, job: str) -> _StagedJob:
        """It goes along with the next commit, and gets one of its own only if none comes soon."""
        if self._later is None:
            self._later = asyncio.get_running_loop().call_later(_UNHURRIED_S, self._hurry)
        return self._staged[job]

    def _open(self, job: str) -> _StagedJob:
        if not self._is_scheduled:
            self._is_scheduled = True
            gather_ms = min(self.jobs_in_flight // _JOBS_PER_GATHER_MS, _MAX_GATHER_MS)
            loop = asyncio.get_running_loop()
            if gather_ms:
                loop.call_later(gather_ms / 1000, self._flush)
            else:  # a job that has just begun takes two passes to send its request to a model
                loop.call_soon(loop.call_soon, loop.call_soon, self._flush)
        return self._staged[job]
