"""The folder of compiled code, which all of a user's nodes share."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from askmesh.errors import JobFailed
from askmesh.executors.wasm.profile import compiler_digest

_OURS = "*.wasmtime.*"


def prepare(folder: Path) -> None:
    """Make the folder. What it holds runs outside the sandbox, so no one else may write there."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        raise JobFailed("node", f"the node cannot make its cache: {error.strerror}") from None
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise JobFailed("node", "others can write to the node's `wasm.cache_dir`; chmod it to 700")


def file_name(module_sha256: str) -> str:
    return f"{module_sha256}-{compiler_digest()}.wasmtime.code"


def store(path: Path, code: bytearray) -> None:
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(code)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def prune(newest: Path, max_bytes: int, max_age_s: int) -> None:
    """Drop what was used longest ago, but never the newest entry."""
    entries = []
    for path in newest.parent.glob(_OURS):
        with suppress(FileNotFoundError):  # another node prunes too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total_bytes, oldest = 0, time.time() - max_age_s
    for used_at, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if path != newest and (used_at < oldest or total_bytes > max_bytes):
            path.unlink(missing_ok=True)
