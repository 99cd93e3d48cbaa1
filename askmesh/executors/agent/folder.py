"""A job's folder and its /out, which all of its tools and programs share.

The files that were given stay in their pack. Each call's changes are one more pack, stored as a
body that the journal names, so a step takes time only for what it changes.
"""

import asyncio
import posixpath
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

from askmesh.executors.agent.tool import ToolError
from askmesh.executors.mapped_files import view_of
from askmesh.executors.program_changes import TOO_MUCH, is_cache
from askmesh.executors.result_files import result_files
from askmesh.limits import KIB, MAX_FILES, MAX_OUTPUT_BYTES, MIB
from askmesh.ports import Blobs, Data
from askmesh.protocol.bodies import Body
from askmesh.protocol.file_times import listed_times
from askmesh.protocol.folder_changes import (
    DELETED,
    EXECUTABLE,
    NOTHING,
    OUT,
    PLAIN,
    WRITTEN,
    Change,
    entries_of,
    parents,
    read_changes,
)
from askmesh.protocol.folders import FolderChanges
from askmesh.protocol.packs import check_path, entry_header, pack
from askmesh.protocol.tool_patterns import matches
from askmesh.protocol.wire import sha256

MAX_WRITTEN_BYTES = 2048 * MIB
MAX_NAME_BYTES = 255
LARGE_BYTES = 4 * MIB  # a pack this large stays in its file, which a program maps
_SPARE_BYTES = 16  # for a file that comes back under in/, since /out has one of its name

T = TypeVar("T")


def path_in_folder(name: str) -> str:
    """A name as the folder knows it: relative, or under /out/. The folder itself is ""."""
    path = posixpath.normpath(posixpath.join("/in", name))
    if f"{path}/".startswith("/in/"):
        return path[len("/in/") :]
    if f"{path}/".startswith(OUT):
        return path
    raise ToolError(f"{name!r} is outside the job's folder and /out")


async def off_loop(size_bytes: int, work: Callable[[], T]) -> T:
    """A thread costs more than a little work does."""
    return work() if size_bytes < 64 * KIB else await asyncio.to_thread(work)


class AgentFolder:
    """Only one call uses it at a time."""

    def __init__(
        self,
        blobs: Blobs,
        given_body: Body | None,
        given: Mapping[str, memoryview],
        executable: Iterable[str] = (),
    ) -> None:
        self._blobs = blobs
        self.given_body, self._given = given_body, given
        self.files = dict(given)
        self.executable = set(executable)
        self._clock_us = 0
        self._modified_us: dict[str, int] = {}
        self._modes: dict[str, bool] = {}
        self._changed: dict[str, Body | None] = {}  # with the large pack that holds each
        self._large: list[Body] = []
        self._deleted: set[str] = set()
        self._hashes: dict[str, str] = {}
        self._changed_bytes = self._written_bytes = 0

    @property
    def is_as_given(self) -> bool:
        return not self._changed and not self._deleted

    def set_times(self, times: Mapping[str, int]) -> None:
        """Of the files that the job starts with."""
        self._modified_us = dict(times)

    def times(self, paths: Iterable[str]) -> tuple[int, ...]:
        """As a task lists them. A child's `out/` is our `/out/`, and any other file is new."""
        times, now = self._modified_us, self._tick()
        return listed_times(
            {path: times[path] if path in times else times.get(f"/{path}", now) for path in paths}
        )

    def _tick(self) -> int:
        """No two changes share a time, so that `make` sees their order."""
        self._clock_us = max(self._clock_us + 1, time.time_ns() // 1000)
        return self._clock_us

    def find(self, name: str) -> list[str]:
        """The file of this name, or else those under such a folder or that match the pattern."""
        path = path_in_folder(name)
        if path in self.files:
            return [path]
        pattern = path.replace("**/", "*") if "*" in path else posixpath.join(path, "*")
        is_out = path.startswith("/")
        return [
            one for one in self.files if one.startswith("/") == is_out and matches(one, [pattern])
        ]

    def unused_name(self, path: str) -> str:
        name, number = path, 1
        while name in self.files or self._folders[name]:
            number += 1
            name = f"{path}-{number}"
        return name

    def sha256_of(self, path: str) -> str:
        if path not in self._hashes:
            self._hashes[path] = sha256(self.files[path])
        return self._hashes[path]

    async def write(self, files: Mapping[str, bytes]) -> Body:
        """All of the files, or none. Gives the changes, for the journal."""

        def packed() -> bytes:
            for path in files:
                self._check_place(path)
            return pack((WRITTEN + path, data) for path, data in files.items())

        return await self.change(await off_loop(sum(map(len, files.values())), packed))

    async def delete(self, paths: Iterable[str]) -> Body:
        return await self.change(self._pack((), paths))

    async def change(self, data: bytes) -> Body:
        """Make a program's changes, or none of them. Gives them, for the journal."""
        await off_loop(len(data), lambda: self._check_room(data))
        body = await self._blobs.put(data)
        await self.restore(body, data)
        return body

    async def restore(self, body: Body, data: bytes | None = None) -> None:
        """Make changes that have been stored."""
        is_large = body.size >= LARGE_BYTES
        view = view_of(await self._blobs.get(body) if is_large or data is None else data)
        self._written_bytes += body.size
        self._large += [body] if is_large else []
        for mark, path, content in list(read_changes(view)):
            self._remove(path)
            if mark == DELETED:
                self._deleted.add(path)
                self._modes.pop(path, None)
                self.executable.discard(path)
            else:
                # A copy lets go of the rest of a small pack.
                self._add(mark, path, content if is_large else memoryview(bytes(content)))
                self._changed[path] = body if is_large else None

    async def for_program(self) -> list[Data]:
        """The packs that turn the given files into the present ones."""
        if self.is_as_given:
            return []
        small = [path for path, body in self._changed.items() if body is None]
        if sum(len(self.files[path]) for path in small) >= LARGE_BYTES:
            body = await self._blobs.put(await asyncio.to_thread(self._pack, small, ()))
            self._large.append(body)
            self._changed.update(dict.fromkeys(small, body))
            small = []
        in_use = {body.sha256 for body in self._changed.values() if body}
        self._large = [body for body in self._large if body.sha256 in in_use]
        large = [await self._blobs.get(body) for body in self._large]
        return [*large, self._pack(small, self._deleted)]

    def all_changes(self) -> bytes:
        return self._pack(self._changed, self._deleted & self._given.keys())

    def result(self) -> tuple[bytes | None, FolderChanges | None]:
        """The pack of the files that come back, and what a patch needs besides."""
        changed = {path: self.files[path] for path in sorted(self._changed)}
        out = [(path[len(OUT) :], data) for path, data in changed.items() if path.startswith(OUT)]
        own = {path: data for path, data in changed.items() if not path.startswith(OUT)}
        files, _ = result_files(out, own.items(), self._given)  # `_check_room` saw that they fit
        changes = FolderChanges(
            written={path: self.sha256_of(path) for path in own},
            deleted=tuple(sorted(self._deleted & self._given.keys())),
            executable={path: mode for path, mode in self._modes.items() if path in own},
        )
        return pack(files.items()) or None, changes if own or changes.deleted else None

    def _pack(self, written: Iterable[str], deleted: Iterable[str]) -> bytes:
        marks = {None: WRITTEN, True: EXECUTABLE, False: PLAIN}
        changes: list[Change] = [(DELETED, path, NOTHING) for path in sorted(deleted)]
        changes += [(marks[self._modes.get(path)], path, self.files[path]) for path in written]
        return pack(entries_of(changes))

    def _add(self, mark: str, path: str, content: memoryview) -> None:
        self._folders.update(parents(path))
        self.files[path] = content
        self._modified_us[path] = self._tick()
        self._changed_bytes += _size(path, content)
        self._deleted.discard(path)
        if mark != WRITTEN:
            self._modes[path] = mark == EXECUTABLE
            (self.executable.add if mark == EXECUTABLE else self.executable.discard)(path)

    def _remove(self, path: str) -> None:
        if path in self.files:
            self._folders.subtract(parents(path))
            self._changed_bytes -= self._changed_size(path)
            del self.files[path]
            self._changed.pop(path, None)
            self._hashes.pop(path, None)

    def _changed_size(self, path: str) -> int:
        return _size(path, self.files[path]) if path in self._changed else 0

    @cached_property
    def _folders(self) -> Counter[str]:
        """How many files lie under each."""
        return Counter(parent for path in self.files for parent in parents(path))

    def _check_place(self, path: str) -> None:
        if path in ("", OUT[:-1]) or self._folders[path]:
            raise ToolError(f"{path or '.'!r} is a folder")
        check_path(path.removeprefix(OUT))
        if any(len(name.encode()) > MAX_NAME_BYTES for name in path.split("/")):
            raise ToolError(f"a name is longer than {MAX_NAME_BYTES} bytes")
        if file := next((parent for parent in parents(path) if parent in self.files), None):
            raise ToolError(f"{file!r} is a file, so {path!r} cannot be under it")
        if is_cache(path):
            raise ToolError(f"{path!r} is in a tool's cache, which is not kept")

    def _check_room(self, data: bytes) -> None:
        size, count = self._changed_bytes, len(self._changed) + len(self._deleted)
        for mark, path, content in read_changes(data):
            size += (0 if mark == DELETED else _size(path, content)) - self._changed_size(path)
            count += path not in self._changed and path not in self._deleted
        if size > MAX_OUTPUT_BYTES or count > MAX_FILES:
            raise ToolError(f"no file was changed, since {TOO_MUCH}")
        if self._written_bytes + len(data) > MAX_WRITTEN_BYTES:
            most = f"{MAX_WRITTEN_BYTES // MIB:,} MiB"
            raise ToolError(f"no file was changed, since a job's steps may write {most} in all")


def _size(path: str, content: memoryview) -> int:
    return len(entry_header(path, 0)) + _SPARE_BYTES + len(content)
