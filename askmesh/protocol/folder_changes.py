"""What one call changed in a folder that outlasts it, as a pack with a mark before each path.

A path is relative to the folder, or starts with `/out/`. A program is given the job's own pack
and these changes, so that no step has to write the whole folder again.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from askmesh.protocol.packs import unpack

OUT = "/out/"
WRITTEN, EXECUTABLE, PLAIN, DELETED = "=", "x", "r", "-"
"""A file that is only `WRITTEN` keeps the mode that it had."""

Change = tuple[str, str, memoryview]
"""A mark, a path and the content."""
NOTHING = memoryview(b"")


def read_changes(data: bytes | memoryview) -> Iterator[Change]:
    return ((name[:1], name[1:], content) for name, content in unpack(data))


def entries_of(changes: Iterable[Change]) -> Iterator[tuple[str, memoryview]]:
    return ((mark + path, content) for mark, path, content in changes)


def apply_changes(files: dict[str, memoryview], packs: Iterable[memoryview]) -> None:
    for data in packs:
        for mark, path, content in read_changes(data):
            if mark == DELETED:
                files.pop(path, None)
            else:
                files[path] = content


class CarriedOver(NamedTuple):
    """The folder with which a conversation's next job starts."""

    given: dict[str, memoryview]
    changes: list[Change]
    altered: set[str]
    """The files that the buyer has changed or added since."""
    dropped: list[str]
    """Those of the agent's changes that they replace with something else."""


def carry_over(
    old: Mapping[str, memoryview],
    changes: bytes | memoryview,
    new: Mapping[str, memoryview],
    *,
    is_whole: bool,
) -> CarriedOver:
    """A file that is given again as it was keeps the agent's changes. An altered one replaces them.

    If the new ones are the whole project, a deleted file that they lack is gone on both sides.
    """
    altered = {path for path in new if old.get(path) != new[path]}
    folders = {parent for path in altered for parent in parents(path)}

    def is_replaced(path: str) -> bool:
        return path in folders or not altered.isdisjoint((path, *parents(path)))

    carried, dropped = [], []
    for mark, path, content in read_changes(changes):
        if not is_replaced(path):
            carried.append((mark, path, content))
        elif new.get(path) != (None if mark == DELETED else content):
            dropped.append(path)
    gone = {path for mark, path, _ in carried if is_whole and mark == DELETED} - new.keys()
    given = {path: old[path] for path in old if path not in gone and not is_replaced(path)}
    carried = [change for change in carried if change[1] not in gone]
    return CarriedOver({**given, **new}, carried, altered, dropped)


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
