"""Which files come back from a job: those under /out, and those made or changed in its folder."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from askmesh.errors import JobFailed, fixed_limit
from askmesh.limits import MAX_FILES, MAX_OUTPUT_BYTES, MAX_PATH_BYTES, MIB
from askmesh.protocol.packs import entry_header

TOOL_CACHES = frozenset(
    {"__pycache__", ".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
)

Listing = Iterable[tuple[str, memoryview]]


def result_files(
    out: Listing, folder: Listing, given: Mapping[str, memoryview], empty_folders: Listing = ()
) -> tuple[dict[str, memoryview], JobFailed | None]:
    """The files that come back, and the job's error if some do not fit a result.

    `given` is what the folder held at the start. `folder` may omit files that nothing touched.
    The `empty_folders` are read last, and each gets an entry only if its place is free.
    """
    pack = _Pack()
    for path, content in out:
        pack.add(path, content)
    spare = "in"
    other_spares = (f"in-{number}" for number in count(2))
    for path, content in folder:
        if not TOOL_CACHES.isdisjoint(path.split("/")):
            continue
        if _equal(given.get(path), content) or _equal(pack.files.get(path), content):
            continue
        if pack.clashes(path):
            while pack.clashes(f"{spare}/{path}"):
                spare = next(other_spares)
            path = f"{spare}/{path}"
        pack.add(path, content)
    error = pack.error
    for path, nothing in sorted(empty_folders, key=lambda one: -len(one[0])):
        if TOOL_CACHES.isdisjoint(path.split("/")) and not pack.clashes(path):
            pack.add(path, nothing)
    return pack.files, error


def _equal(one: memoryview | None, other: memoryview) -> bool:
    return one is other or one == other


class _Pack:
    """Files within the limits of a result. One that does not fit is left out."""

    def __init__(self) -> None:
        self.files: dict[str, memoryview] = {}
        self.error: JobFailed | None = None
        self._folders: set[str] = set()
        self._size = 0

    def clashes(self, path: str) -> bool:
        names = (path, *self._new_folders(path))
        return path in self._folders or any(name in self.files for name in names)

    def add(self, path: str, content: memoryview) -> None:
        size = self._size + len(entry_header(path, 0)) + len(content)
        folders = list(self._new_folders(path))
        most = max(len(self.files) + 1, len(self._folders) + len(folders))
        if len(path.encode()) > MAX_PATH_BYTES:
            self._leave_out(path, f"its path is longer than {MAX_PATH_BYTES} bytes")
        elif size > MAX_OUTPUT_BYTES or most > MAX_FILES:
            self._leave_out(
                path,
                f"the job left more than {MAX_OUTPUT_BYTES // MIB} MiB or {MAX_FILES:,} files "
                "in /out and its folder; scratch files belong in /tmp",
            )
        else:
            self.files[path] = content
            self._folders.update(folders)
            self._size = size

    def _new_folders(self, path: str) -> Iterator[str]:
        while (path := path.rpartition("/")[0]) and path not in self._folders:
            yield path

    def _leave_out(self, path: str, reason: str) -> None:
        self.error = self.error or fixed_limit(f"{path[:200]!r} is left out: {reason}")
