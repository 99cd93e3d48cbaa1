"""What an agent changed in its folder, as a patch for the files that it was given."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from askmesh.client.folders import path_in_job
from askmesh.client.git_diff import Version, file_diff
from askmesh.client.gitignore import IgnoreRules
from askmesh.client.inputs import is_executable, readable
from askmesh.errors import Invalid
from askmesh.ports import Blobs
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.bodies import Body
from askmesh.protocol.folders import CHILDREN, FolderChanges, WithFolder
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
    top: Path = field(default_factory=Path.cwd)
    """The folder in which to apply it."""


async def make_patch(
    blobs: Blobs, task_body: Body, result: Result, project: Path | None, named: Iterable[Path]
) -> Patch:
    """It is against the files as they were sent, so it undoes no edit that was made here since."""
    if result.changes is None:
        return Patch()
    task = AgentTask.decode(await blobs.read(task_body))
    given: dict[str, memoryview] = {}
    kept = task.conversation and WithFolder.decode(await blobs.read(task.conversation)).folder
    if kept and (held := kept.given):
        given = unpack_files(held if isinstance(held, bytes) else await blobs.read(held))
    if task.files:
        given |= unpack_files(await blobs.read(task.files))
    places = _Places(project, named)
    with readable():
        return await asyncio.to_thread(_patch, given, result.changes, result.files, places)


class _Places:
    """Where the files of a job's folder lie on this machine."""

    def __init__(self, project: Path | None, named: Iterable[Path]) -> None:
        self._project = root = (project or Path()).resolve()
        self.top = next((one for one in (root, *root.parents) if (one / ".git").exists()), root)
        self._named = {path_in_job(path, project): path.resolve() for path in named}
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


def _patch(
    given: Mapping[str, memoryview],
    changes: FolderChanges,
    returned: Mapping[str, bytes],
    places: _Places,
) -> Patch:
    by_hash = {sha256(content): content for content in returned.values()}
    patch, diffs = Patch(top=places.top), []
    paths = {name: places.path(name) for name in (*changes.deleted, *changes.written)}
    patched = set(paths.values())
    for name, path in paths.items():
        is_barred = name.startswith(f"{CHILDREN}call-") and name not in given
        if name in given and path.is_symlink():  # it was sent as a copy of its target
            path = path.resolve()
            is_barred = name not in changes.written or path in patched
        if is_barred or not places.takes(path, was_sent=name in given):
            patch.left_out.append(name)
            continue
        patched.add(path)
        old = Version(bytes(given[name]), is_executable(path)) if name in given else None
        new = None
        if digest := changes.written.get(name):
            is_same = old is not None and sha256(old.content) == digest
            if (content := old.content if old and is_same else by_hash.get(digest)) is None:
                raise Invalid(f"the result lacks the changed file {name!r}")
            new = Version(content, changes.executable.get(name, bool(old and old.is_executable)))
        if diff := file_diff(path.relative_to(places.top).as_posix(), old, new):
            diffs.append(diff)
            patch.changed.append(name)
    patch.diff = b"".join(diffs)
    return patch
