"""What travels of a file's permissions: whether it may be run, and whether it is private."""

import stat
from typing import NamedTuple


class FileStat(NamedTuple):
    """Of a file that comes back."""

    mode: int
    modified_us: int | None = None


def is_private(mode: int) -> bool:
    return not mode & 0o077


def may_run(mode: int) -> bool:
    return bool(mode & stat.S_IXUSR)


def mode_for(*, executable: bool, private: bool) -> int:
    return (0o755 if executable else 0o644) & (0o700 if private else 0o777)


def plain_mode(mode: int) -> int:
    return mode_for(executable=may_run(mode), private=is_private(mode))
