"""Opens one of the hub's own databases."""

import sqlite3
from pathlib import Path

from askmesh.errors import StorageError

VERSION = 1


def connect(path: Path, schema: str) -> sqlite3.Connection:
    """A commit survives the death of the process."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = sqlite3.connect(path)
        version = db.execute("PRAGMA user_version").fetchone()[0]
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        if version == 0:
            db.executescript(f"BEGIN; {schema} PRAGMA user_version = {VERSION}; COMMIT;")
    except (OSError, sqlite3.Error) as error:
        raise StorageError(
            f"cannot open {path}: {error}", "Check the disk's space and permissions."
        ) from error
    if version > VERSION:
        db.close()
        raise StorageError(f"{path} was written by a newer askmesh", "Upgrade askmesh.")
    return db
