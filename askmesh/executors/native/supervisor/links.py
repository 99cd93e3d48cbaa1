"""Lists a finished job's files, with a copy in place of each link that stays in its folders.

No link is sent, so none can lead anywhere on the buyer's machine.
"""

import os
import stat
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from askmesh.executors.native.supervisor.messages import FOLDER, OUT
from askmesh.executors.native.supervisor.trees import TreeEntry, walk
from askmesh.limits import MAX_FILES
from askmesh.protocol.file_modes import is_private

_SHOWN_LINKS = 5
_MAX_DEPTH = 40  # of linked folders, as in the kernel


class LinkTargets:
    """A target is looked up among the files that a walk has found, and is never opened by link."""

    def __init__(self) -> None:
        self.lost: list[str] = []
        self.private_folders: set[str] = set()
        self.empty_folders: list[TreeEntry] = []
        self._copies = 0

    def files_under(self, root: str) -> Iterator[TreeEntry]:
        links, last = [], ""
        for entry in walk(root):
            if stat.S_ISREG(entry.status.st_mode):
                yield entry
            elif stat.S_ISLNK(entry.status.st_mode):
                links.append(entry.path)
            elif stat.S_ISDIR(entry.status.st_mode):
                if is_private(entry.status.st_mode):
                    self.private_folders.add(entry.path)
                if not last.startswith(f"{entry.path}/") and len(self.empty_folders) < MAX_FILES:
                    self.empty_folders.append(entry)
            last = entry.path
        for link in links:
            yield from self._copies_for(link, link, ())

    def _copies_for(self, link: str, place: str, above: tuple[str, ...]) -> Iterator[TreeEntry]:
        """`above` are the linked folders that led here, which must not be entered again."""
        self._copies += 1
        statuses, paths = self._tree
        # The kernel refuses a long chain of links, which `realpath` would follow.
        target = os.path.realpath(link) if os.path.exists(link) else ""
        status = statuses.get(target)
        is_loop = target in above or len(above) > _MAX_DEPTH or link.startswith(f"{target}/")
        if status is None or is_loop:
            self.lost.append(place)
        elif stat.S_ISREG(status.st_mode):
            yield TreeEntry(-1, target, place, status)
        else:
            for path in paths[bisect_left(paths, f"{target}/") : bisect_left(paths, f"{target}0")]:
                if self._copies > 2 * MAX_FILES:
                    self.lost.append(place)
                    return
                if not stat.S_ISDIR(statuses[path].st_mode):
                    yield from self._copies_for(path, place + path[len(target) :], (*above, target))

    @cached_property
    def _tree(self) -> tuple[dict[str, os.stat_result], list[str]]:
        kinds = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        entries = (entry for root in (FOLDER, OUT) for entry in walk(root))
        statuses = {
            one.path: one.status for one in entries if stat.S_IFMT(one.status.st_mode) in kinds
        }
        return statuses, sorted(statuses)


def lost_links_note(links: list[str]) -> bytes:
    names = ", ".join(ascii(link.removeprefix(f"{FOLDER}/")[:200]) for link in links[:_SHOWN_LINKS])
    return (
        f"askmesh: {len(links):,} link(s) lead to no file in the job's folder or /out, "
        f"and do not come back: {names}\n"
    ).encode()
