"""`--out`: writes the files that came back, and never leaves one of the user's half replaced."""

import secrets
import shutil
import stat
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from askmesh.client.live_databases import require_closed
from askmesh.errors import AskmeshError, UsageError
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
    modes: Mapping[str, int] = {},
) -> dict[str, str]:
    """All are checked, and then all are written beside their places, before any is replaced.

    Gives the hashes of what it wrote. Given as `ours`, they let it replace an unchanged file.
    """
    advice = f"The result is kept: {get_command(job_id)} --out ANOTHER" if job_id else ""
    try:
        changes = _changes(files, folder, ours or {}, force=force, advice=advice)
        placed = {(folder / name).resolve(): mode for name, mode in modes.items()}
        replace_files(changes, placed)
        for path in placed.keys() - changes.keys():
            _follow_mode(path, placed[path])
    except OSError as error:
        raise AskmeshError(f"cannot write to {folder}: {error.strerror}", advice) from None
    return {path_hash(path): sha256(data) for path, data in changes.items()}


def path_hash(path: Path) -> str:
    return sha256(bytes(path.resolve()))


def replace_files(changes: Mapping[Path, bytes], modes: Mapping[Path, int] = {}) -> None:
    with ExitStack() as stack:
        drafts = {path: path.with_name(f".askmesh-{secrets.token_hex(8)}") for path in changes}
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(draft.unlink, missing_ok=True)
            draft.touch()
            if path.exists():
                shutil.copymode(path, draft)
            if path in modes:
                _follow_mode(draft, modes[path])
            draft.write_bytes(changes[path])
        for path, draft in drafts.items():
            draft.replace(path)


def _follow_mode(path: Path, mode_in_job: int) -> None:
    """A job can make a file private, or executable for those who may read it. It opens none up."""
    old = mode = path.stat().st_mode & 0o777
    if not mode_in_job & 0o077:
        mode &= 0o700
    if mode_in_job & stat.S_IXUSR and not mode & stat.S_IXUSR:
        mode |= (mode & 0o444) >> 2
    if mode != old:
        path.chmod(mode)


def _changes(
    files: Mapping[str, bytes], folder: Path, ours: Mapping[str, str], *, force: bool, advice: str
) -> dict[Path, bytes]:
    root, changes = folder.resolve(), {}
    for name, data in files.items():
        path = (root / name).resolve()
        if not path.is_relative_to(root):
            raise AskmeshError(f"{root / name} leads out of {folder}, by a link", advice)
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
    for path in changes:
        if git := _git_folder(path, root):
            problem = f"{path} would be in {git}, from where git runs code, so nothing was written"
            raise AskmeshError(problem, advice)
    require_closed(changes, advice)
    return changes


def _git_folder(path: Path, root: Path) -> Path | None:
    """One of the user's. A repository that the job has made is only files."""
    above = (root / one for one in path.relative_to(root).parents[:-1])
    return next((one for one in above if one.name.lower() == ".git" and one.exists()), None)
