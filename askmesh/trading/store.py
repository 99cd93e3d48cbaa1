"""Saves before anything acts. Whatever is staged in one turn of the loop is one transaction."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field

from askmesh.errors import StorageError
from askmesh.storage.database import transaction
from askmesh.trading import audit

log = logging.getLogger(__name__)

Write = Callable[[], object]
Then = Callable[[StorageError | None], None]


@dataclass(slots=True)
class _Batch:
    writes: list[Write] = field(default_factory=list)
    entries: list[audit.Entry] = field(default_factory=list)
    firsts: list[Then] = field(default_factory=list)
    thens: list[Then] = field(default_factory=list)


class Store:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._batch: _Batch | None = None

    def stage(self, write: Write) -> None:
        self._open().writes.append(write)

    def execute(self, statement: str, *values: object) -> None:
        self.stage(lambda: self.db.execute(statement, values))

    def audit(self, entry: audit.Entry) -> None:
        self._open().entries.append(entry)

    def first(self, callback: Then) -> None:
        """Like `then`, but ahead of every `then`: for putting memory in line with the disk."""
        self._open().firsts.append(callback)

    def then(self, callback: Then) -> None:
        """Call back once all that is staged is saved, or with the reason why none of it is."""
        self._open().thens.append(callback)

    async def saved(self) -> None:
        done: asyncio.Future[StorageError | None] = asyncio.get_running_loop().create_future()
        self.then(lambda error: None if done.done() else done.set_result(error))
        if error := await done:
            raise error

    def flush(self) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        error = self._commit(batch) if batch.writes or batch.entries else None
        for callback in batch.firsts + batch.thens:
            try:
                callback(error)
            except Exception:
                log.exception("an effect failed")  # which must not cost other jobs theirs

    def _commit(self, batch: _Batch) -> StorageError | None:
        try:
            with transaction(self.db):
                for write in batch.writes:
                    write()
                if batch.entries:
                    audit.append(self.db, batch.entries)
        except StorageError as error:
            log.error("%s", error)
            return error
        except Exception as error:
            log.exception("a write failed")
            return StorageError(f"cannot save to the home's database: {error}")
        return None

    def _open(self) -> _Batch:
        if self._batch is None:
            self._batch = _Batch()
            asyncio.get_running_loop().call_soon(self.flush)
        return self._batch
