"""Guards an SQLite database that is in use, whose contents are then not all in its own file."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from askmesh.errors import AskmeshError, UsageError

_HEADER = b"SQLite format 3\0"
_COMPANION = re.compile(r"-(wal|shm|journal)$")
_CLOSE_IT = "Close the program that has it open. If none has, read it once with sqlite3."


def require_whole(path: Path, sent_along: Collection[Path] = ()) -> None:
    """A copy without the log would lack commits."""
    is_link = os.path.islink(path)  # noqa: PTH114 (it never raises)
    log, size = _log_of(path.resolve() if is_link else path)
    if log and size and (is_link or log not in sent_along) and _is_database(path):
        problem = f"the database {path} has changes in {log.name}, which the job would not get"
        raise UsageError(problem, _CLOSE_IT)


def require_closed(changes: Mapping[Path, bytes], advice: str) -> None:
    """An old log would damage a new database, and a new log would replace the old one's commits."""
    for path in {Path(_COMPANION.sub("", str(changed))) for changed in changes}:
        log, _ = _log_of(path)
        if log and (changes.get(path, b"").startswith(_HEADER) or _is_database(path)):
            problem = f"the database {path} is in use, by {log.name}, so nothing was written"
            raise AskmeshError(problem, f"{_CLOSE_IT} {advice}".rstrip())


def _log_of(path: Path) -> tuple[Path | None, int]:
    """With its size. A journal that is kept between transactions starts with zeros, if anything."""
    for name in (f"{path}-wal", f"{path}-journal"):
        if os.access(name, os.F_OK):
            with suppress(OSError), (log := Path(name)).open("rb") as file:
                if name.endswith("-wal") or any(file.read(8)):
                    return log, file.seek(0, os.SEEK_END)
    return None, 0


def _is_database(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER
    return False
