"""A job's folders from the inside: set up for each item, and read once its processes are gone."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from askmesh.executors.mapped_files import map_file
from askmesh.executors.native.supervisor.links import LinkTargets
from askmesh.executors.native.supervisor.messages import (
    FOLDER,
    HOME,
    ON_DISK,
    OUT,
    SHARED_MEMORY,
    TMP,
    Instructions,
)
from askmesh.executors.native.supervisor.trees import TreeEntry, empty, remove, walk
from askmesh.executors.program_changes import changes_made, is_cache
from askmesh.executors.result_files import result_files
from askmesh.limits import KIB, MAX_FILE_TIME_US
from askmesh.protocol.file_modes import is_private, may_run, mode_for, plain_mode
from askmesh.protocol.file_times import SECOND_US, not_after, times_by_path
from askmesh.protocol.folder_changes import EXECUTABLE, PLAIN, WRITTEN, Change, parents
from askmesh.protocol.packs import is_utf8

_MAP_ABOVE_BYTES = 256 * KIB  # a mapping holds a descriptor, so small files are read instead
_FOLDER_MODE = 0o755

Files = dict[str, memoryview]


class Returned(NamedTuple):
    files: Files
    left_out: str | None
    """Why a file does not come back, which fails the job."""
    lost_links: list[str]
    stats: tuple[tuple[int, int], ...] = ()


class JobFolder:
    """Shared files stay in place from item to item, unless an item touches them."""

    def __init__(self, instructions: Instructions, shared: Files) -> None:
        self._instructions = instructions
        self._executable = instructions.executable
        self._own_mode = 0o644
        self._mounts = frozenset(instructions.mounts)
        self._shared = shared
        self._given: Files = {}
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._unnamed: str | None = None
        self._links = LinkTargets()
        times: dict[str | int, int] = dict(enumerate(item[-1] for item in instructions.items))
        times.update(times_by_path(shared, instructions.file_times))
        # In the past, so that a write shows even within one tick of the file system's clock.
        self._times_us = not_after(times, time.time_ns() // 1000 - SECOND_US)
        """Of each shared file by its path, and of each item's own files by its index."""

    def prepare(self, index: int, own: Files) -> None:
        """For that item, whose `own` files are laid over the shared ones."""
        files = self._shared | own
        self._own_mode = plain_mode(self._instructions.items[index][-2])
        for root in (OUT, TMP, HOME, SHARED_MEMORY):
            empty(root, self._mounts)
        for root in ON_DISK:
            os.chmod(root, _FOLDER_MODE)
        kept: dict[str, tuple[int, ...]] = {}
        folders: set[str] = set()
        for entry in walk(FOLDER):
            path = entry.path[len(FOLDER) + 1 :]
            if self._untouched(path, entry) and files.get(path) is self._given[path]:
                kept[path] = self._stamps[path]
            elif path not in folders:
                remove(entry)
                continue
            elif stat.S_IMODE(entry.status.st_mode) != _FOLDER_MODE:
                os.chmod(entry.name, _FOLDER_MODE, dir_fd=entry.parent_fd)
            folders.add(path.rpartition("/")[0])
        self._given, self._stamps = files, kept
        for path in files.keys() - kept.keys():
            self._write(path, folders, self._times_us[path if path in self._shared else index])
        for path in self._instructions.empty_folders:
            with suppress(FileExistsError, NotADirectoryError):  # a file has taken its place
                os.makedirs(path)

    def results(self) -> Returned:
        self._unnamed, self._links = None, LinkTargets()
        given = dict(self._given)
        # By the content's identity, since a file may get another name.
        entries: dict[int, TreeEntry] = {}

        def listing(root: str) -> Iterator[tuple[str, memoryview]]:
            for path, entry in self._files(root):
                if root == FOLDER and self._untouched(path, entry):
                    continue
                if root == FOLDER and self._has_new_mode(path, entry.status.st_mode):
                    given.pop(path, None)
                entries[id(content := _read(entry))] = entry
                yield path, content

        def new_folders() -> Iterator[tuple[str, memoryview]]:
            old = self._given_folders() if self._links.empty_folders else set()
            for entry in self._links.empty_folders:
                path = entry.path.split("/", 2)[2]
                if is_utf8(path) and not (path in old and entry.path.startswith(f"{FOLDER}/")):
                    entries[id(nothing := memoryview(b""))] = entry
                    yield path, nothing

        files, error = result_files(listing(OUT), listing(FOLDER), given, new_folders())
        stats = tuple(self._stat(entries[id(content)]) for content in files.values())
        left_out = error.message if error else self._unnamed
        return Returned(files, left_out, self._links.lost, stats)

    def _given_folders(self) -> set[str]:
        empty = self._instructions.empty_folders
        return {*empty, *(one for path in (*self._given, *empty) for one in parents(path))}

    def _given_mode(self, path: str) -> int:
        if path not in self._shared:
            return self._own_mode
        is_closed = path in self._instructions.private
        return mode_for(executable=path in self._executable, private=is_closed)

    def _has_new_mode(self, path: str, mode: int) -> bool:
        """Of a kind that `--out` follows, so that such a `chmod` alone is a change."""
        old = self._given_mode(path)
        return may_run(mode) > may_run(old) or is_private(mode) > is_private(old)

    def _stat(self, entry: TreeEntry) -> tuple[int, int]:
        """A file is as private as its folders. The `name` of a link's copy is its target."""
        status = entry.status
        mode, closed = status.st_mode & 0o777 | stat.S_IRUSR, self._links.private_folders
        if closed and not closed.isdisjoint((*parents(entry.path), *parents(entry.name))):
            mode &= 0o700
        modified_us = min(max(0, status.st_mtime_ns // 1000), MAX_FILE_TIME_US)
        return mode | stat.S_IFDIR * stat.S_ISDIR(status.st_mode), modified_us

    def changes(self) -> Returned:
        """Like `results`, for a folder that outlasts the command: see `folder_changes`.

        The file that was written first comes first, so the next command can see them in that order.
        """
        self._unnamed, self._links = None, LinkTargets()
        modified_ns: dict[str, int] = {}
        touched: list[Change] = []
        for root, prefix in ((OUT, f"{OUT}/"), (FOLDER, "")):
            for path, entry in self._files(root, prefix):
                modified_ns[path] = entry.status.st_mtime_ns
                if not self._untouched(path, entry) and not is_cache(path):
                    touched.append((self._mark(path, entry), path, _read(entry)))
        touched.sort(key=lambda change: modified_ns[change[1]])
        entries, error = changes_made(touched, self._given.keys() - modified_ns.keys(), self._given)
        return Returned(entries, error.message if error else self._unnamed, self._links.lost)

    def _mark(self, path: str, entry: TreeEntry) -> str:
        if may_run(entry.status.st_mode) == (path in self._executable):
            return WRITTEN
        return PLAIN if path in self._executable else EXECUTABLE

    def _write(self, path: str, existing: set[str], modified_us: int) -> None:
        parent = OUT if path.startswith("/") else ""
        for name in path.removeprefix(f"{OUT}/").split("/")[:-1]:
            parent = f"{parent}/{name}" if parent else name
            if parent not in existing:
                os.mkdir(parent)
                existing.add(parent)
        mode = self._given_mode(path)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(self._given[path])
        os.utime(path, ns=(modified_us * 1000, modified_us * 1000))
        self._stamps[path] = _stamp(os.lstat(path))

    def _untouched(self, path: str, entry: TreeEntry) -> bool:
        return self._stamps.get(path) == _stamp(entry.status)

    def _files(self, root: str, prefix: str = "") -> Iterator[tuple[str, TreeEntry]]:
        for entry in self._links.files_under(root):
            path = prefix + entry.path[len(root) + 1 :]
            if is_utf8(path):
                yield path, entry
            else:
                self._unnamed = f"{path[:200]!a} is left out: its name is not UTF-8"


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(entry: TreeEntry) -> memoryview:
    if not entry.status.st_mode & stat.S_IRUSR:
        os.chmod(entry.name, stat.S_IRUSR, dir_fd=entry.parent_fd)
    with open(
        os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=entry.parent_fd), "rb"
    ) as file:
        if entry.status.st_size <= _MAP_ABOVE_BYTES:
            return memoryview(file.read())
        return map_file(file.fileno())
