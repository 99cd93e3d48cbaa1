"""Finds an SQLite database whose contents are not all in its own file."""

import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from askmesh.errors import UsageError

_HEADER = b"SQLite format 3\0"
CLOSE_IT = "Close the program that has it open. If none has, open it once with sqlite3 and read it."


def log_of(path: Path) -> Path | None:
    """A copy without this log lacks commits, and a new file beside it is damaged by it."""
    for log in (f"{path}-wal", f"{path}-journal"):
        if os.access(log, os.F_OK):
            with suppress(OSError), path.open("rb") as file:
                if file.read(len(_HEADER)) == _HEADER and _is_in_use(Path(log)):
                    return Path(log)
    return None


def require_whole(path: Path, sent_along: Container[object] = ()) -> None:
    log = log_of(path)
    if log and log not in sent_along and log.stat().st_size:
        problem = f"the database {path} has changes in {log.name}, which the job would not get"
        raise UsageError(problem, CLOSE_IT)


def _is_in_use(log: Path) -> bool:
    """A journal that is kept between transactions is empty, or starts with zeros."""
    with log.open("rb") as file:
        return log.name.endswith("-wal") or any(file.read(8))
