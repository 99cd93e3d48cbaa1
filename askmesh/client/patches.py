"""What an agent changed in its folder, as a patch for the files that it was given."""

import asyncio
import os
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from askmesh.client.git_diff import Version, file_diff
from askmesh.client.gitignore import IgnoreRules
from askmesh.client.inputs import local_mode, readable
from askmesh.errors import Invalid
from askmesh.ports import Blobs
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.bodies import Body
from askmesh.protocol.file_modes import may_run
from askmesh.protocol.folder_changes import DELETED, OUT, CarriedOver, carry_over
from askmesh.protocol.folders import CHILDREN, FolderChanges, KeptFolder, Origin, WithFolder
from askmesh.protocol.packs import check_path, unpack_files
from askmesh.protocol.results import Result
from askmesh.protocol.wire import sha256


@dataclass(slots=True)
class Patch:
    diff: bytes = b""
    """For `git apply`, with paths from the top of the project's repository."""
    changed: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Children's files, what git ignores or lies outside the repository, and unsent hidden ones.

    Also a link that was deleted, or whose target is changed under another name.
    """
    dropped: list[str] = field(default_factory=list)
    """Files that an earlier turn changed, and of which the buyer has since sent another version."""
    unsent: list[str] = field(default_factory=list)
    """Those of `changed` that have another version here, which the conversation has not seen."""
    top: Path = field(default_factory=Path.cwd)
    """The folder in which to apply it."""


async def make_patch(blobs: Blobs, task_body: Body, result: Result, origin: Origin) -> Patch:
    """It is against the files as they were sent, so it undoes no edit that was made here since."""
    if result.changes is None and result.status != "completed":
        return Patch()

    async def read(held: bytes | Body | None) -> bytes:
        return await blobs.read(held) if isinstance(held, Body) else held or b""

    task = AgentTask.decode(await blobs.read(task_body))
    kept = task.conversation and WithFolder.decode(await read(task.conversation)).folder
    kept = kept or KeptFolder()
    old, sent = unpack_files(await read(kept.given)), unpack_files(await read(task.files))
    changes = await read(kept.changes)
    start = await asyncio.to_thread(carry_over, old, changes, sent, is_whole=task.sends_project)
    with readable():
        return await asyncio.to_thread(_patch, start, sent, result, _Places(origin))


class _Places:
    """Where the files of a job's folder lie on this machine."""

    def __init__(self, origin: Origin) -> None:
        self.top, self._project = Path(os.fsdecode(origin.top)), Path(os.fsdecode(origin.project))
        self._named = {Path(name): Path(os.fsdecode(at)) for name, at in origin.named.items()}
        self._rules: dict[Path, IgnoreRules | None] = {self.top: IgnoreRules().within(self.top)}

    def path(self, name: str) -> Path:
        check_path(name)
        path = Path(name)
        top = next((one for one in (path, *path.parents) if one in self._named), None)
        return self._named[top] / path.relative_to(top) if top else self._project / path

    def takes(self, path: Path, *, was_sent: bool) -> bool:
        if not path.is_relative_to(self.top):
            return False
        parts = path.relative_to(self.top).parts
        if ".git" in map(str.lower, parts):
            return False
        if was_sent:
            return True
        if any(part.startswith(".") for part in parts) and os.path.lexists(path):
            return False
        rules = self._rules_in(path.parent)
        return rules is not None and not rules.ignores(str(path), is_folder=False)

    def _rules_in(self, folder: Path) -> IgnoreRules | None:
        """None if the folder is ignored itself."""
        at = self.top
        for name in folder.relative_to(self.top).parts:
            rules, at = self._rules[at], at / name
            if at not in self._rules:
                is_kept = rules is not None and not rules.ignores(str(at), is_folder=True)
                self._rules[at] = rules.within(at) if rules and is_kept else None
        return self._rules[folder]


def _here(start: CarriedOver, sent: Container[str], places: _Places) -> dict[str, bytes | None]:
    """The files that earlier turns changed, and that were not sent again, as they are now."""
    if not places.top.is_dir():
        return {}
    names = (name for _, name, _ in start.changes if name not in sent and not name.startswith(OUT))
    paths = {name: places.path(name) for name in names}
    return {name: path.read_bytes() if path.is_file() else None for name, path in paths.items()}


def _patch(start: CarriedOver, sent: Container[str], result: Result, places: _Places) -> Patch:
    changes, here = result.changes or FolderChanges(), _here(start, sent, places)
    carried = {name: None if mark == DELETED else one for mark, name, one in start.changes}
    applied = {name: carried[name] for name in here if here[name] == carried[name]}
    given = {name: one for name, one in (start.given | applied).items() if one is not None}
    gone = [name for name in applied if name not in changes.written and name not in start.given]
    returned = (*result.files.values(), *(start.given.get(name, b"") for name in changes.written))
    by_hash = {sha256(content): content for content in returned}
    patch, diffs = Patch(top=places.top, dropped=start.dropped), []
    paths = {name: places.path(name) for name in (*changes.deleted, *gone, *changes.written)}
    patched = set(paths.values())
    for name, path in paths.items():
        is_barred = name.startswith(f"{CHILDREN}call-") and name not in given
        if name in given and path.is_symlink():  # it was sent as a copy of its target
            path = path.resolve()
            is_barred = name not in changes.written or path in patched
        if is_barred or not places.takes(path, was_sent=name in given or name in start.given):
            patch.left_out.append(name)
            continue
        patched.add(path)
        old = Version(bytes(given[name]), may_run(local_mode(path))) if name in given else None
        new = None
        if digest := changes.written.get(name):
            if (content := by_hash.get(digest)) is None:
                raise Invalid(f"the result lacks the changed file {name!r}")
            is_executable = changes.executable.get(name, bool(old and old.is_executable))
            new = Version(bytes(content), is_executable)
        if diff := file_diff(path.relative_to(places.top).as_posix(), old, new):
            diffs.append(diff)
            patch.changed.append(name)
    patch.diff = b"".join(diffs)
    patch.unsent = [
        name for name in patch.changed if name in here and here[name] != given.get(name)
    ]
    return patch
