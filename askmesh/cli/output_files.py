"""`--out`: writes the files that came back, and never leaves one of the user's half replaced."""

import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from askmesh.client.live_databases import require_closed
from askmesh.errors import AskmeshError, UsageError
from askmesh.protocol.file_modes import FileStat, is_private, may_run
from askmesh.protocol.file_times import not_after
from askmesh.protocol.wire import sha256
from askmesh.structs import Struct

NOTHING_OUT = "No file was made or changed, in the job's folder or under /out."


class OutputFlags(Struct):
    out: Annotated[
        Path | None,
        typer.Option(
            help="Receives /out, and the files that the job made or changed in its folder."
        ),
    ] = None
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False

    def __post_init__(self) -> None:
        if self.out and self.out.exists() and not self.out.is_dir():
            raise UsageError(f"--out takes a folder, and {self.out} is a file")


def get_command(job_id: str) -> str:
    """An item of a batch keeps its number."""
    return f"askmesh get {job_id[:8]}{job_id[32:]}"


def save_files(
    files: Mapping[str, bytes],
    folder: Path,
    *,
    force: bool,
    job_id: str | None,
    ours: Mapping[str, str] | None = None,
    stats: Mapping[str, FileStat] = {},
    empty_folders: Iterable[str] = (),
) -> dict[str, str]:
    """All are checked, and then all are written beside their places, before any is replaced.

    Gives the hashes of what it wrote. Given as `ours`, they let it replace an unchanged file.
    """
    advice = f"The result is kept: {get_command(job_id)} --out ANOTHER" if job_id else ""
    try:
        root = folder.resolve()
        places = {name: _place(root, name, advice) for name in files}
        contents = {places[name]: data for name, data in files.items()}
        changes = _changes(contents, ours or {}, force=force, advice=advice)
        new_folders = [_place(root, name, advice) for name in empty_folders]
        new_folders = [path for path in new_folders if not path.exists()]
        _refuse_git((*changes, *new_folders), root, advice)
        require_closed(changes, advice)
        placed = {places[name]: one for name, one in stats.items()}
        replace_files(changes, placed)
        for path in placed.keys() - changes.keys():
            if not _git_folder(path, root):
                _follow_mode(path, placed[path].mode)
        for path in new_folders:
            with suppress(FileExistsError, NotADirectoryError):  # a file has its place
                path.mkdir(parents=True)
    except OSError as error:
        raise AskmeshError(f"cannot write to {folder}: {error.strerror}", advice) from None
    return {path_hash(path): sha256(data) for path, data in changes.items()}


def path_hash(path: Path) -> str:
    return sha256(bytes(path.resolve()))


def replace_files(changes: Mapping[Path, bytes], stats: Mapping[Path, FileStat] = {}) -> None:
    times_us = _times_to_give(changes, stats)
    with ExitStack() as stack:
        drafts = {path: path.with_name(f".askmesh-{secrets.token_hex(8)}") for path in changes}
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(draft.unlink, missing_ok=True)
            draft.touch()
            if path.exists():
                shutil.copymode(path, draft)
            if path in stats:
                _follow_mode(draft, stats[path].mode)
            draft.write_bytes(changes[path])
            if path in times_us:
                os.utime(draft, ns=(times_us[path] * 1000, times_us[path] * 1000))
        for path, draft in drafts.items():
            draft.replace(path)


def _times_to_give(paths: Collection[Path], stats: Mapping[Path, FileStat]) -> dict[Path, int]:
    """New files keep their times, so that `make` sees an edit that was made here since the job.

    If any is replaced, all are dated now, in their order: what was built from it is out of date.
    """
    now_us = time.time_ns() // 1000
    known = ((path, stats[path].modified_us) for path in paths if path in stats)
    times = {path: at for path, at in known if at is not None}
    if not any(path.exists() for path in times):
        return not_after(times, now_us)
    ranks = {at: rank for rank, at in enumerate(sorted(set(times.values()), reverse=True))}
    return {path: now_us - ranks[at] for path, at in times.items()}


def _follow_mode(path: Path, mode_in_job: int) -> None:
    """A job can make a file private, or executable for those who may read it. It opens none up."""
    old = mode = path.stat().st_mode & 0o777
    if is_private(mode_in_job):
        mode &= 0o700
    if may_run(mode_in_job) and not may_run(mode):
        mode |= (mode & 0o444) >> 2
    if mode != old:
        path.chmod(mode)


def _place(root: Path, name: str, advice: str) -> Path:
    path = (root / name).resolve()
    if not path.is_relative_to(root):
        raise AskmeshError(f"{root / name} leads out of {root}, by a link", advice)
    return path


def _changes(
    files: Mapping[Path, bytes], ours: Mapping[str, str], *, force: bool, advice: str
) -> dict[Path, bytes]:
    changes = {}
    for path, data in files.items():
        if path.exists() and not path.is_file():
            raise AskmeshError(f"{path} is not a plain file, so nothing was written", advice)
        if not path.exists():
            changes[path] = data
        elif path.stat().st_size != len(data) or path.read_bytes() != data:
            written = ours.get(path_hash(path))
            if not (force or (written and written == sha256(path.read_bytes()))):
                problem = f"{path} exists, so nothing was written"
                raise AskmeshError(problem, f"{advice}, or add --force.")
            changes[path] = data
    return changes


def _refuse_git(paths: Iterable[Path], root: Path, advice: str) -> None:
    for path in paths:
        if git := _git_folder(path, root):
            problem = f"{path} would be in {git}, from where git runs code, so nothing was written"
            raise AskmeshError(problem, advice)


def _git_folder(path: Path, root: Path) -> Path | None:
    """One of the user's. A repository that the job has made is only files."""
    above = (root / one for one in path.relative_to(root).parents[:-1])
    return next((one for one in above if one.name.lower() == ".git" and one.exists()), None)
