"""Chooses the files of a job's folder. Hidden and ignored ones stay on this machine."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field
from pathlib import Path

from askmesh.client.inputs import Content, readable
from askmesh.errors import UsageError
from askmesh.home import Home
from askmesh.protocol.abridge import first_names
from askmesh.protocol.folder_changes import parents
from askmesh.structs import Struct

_SHOWN_NAMES = 5
_NAME_IT = "A file that you name outright is always sent."


class Folder(Struct, frozen=False):
    """What a job is given, by its path under /in."""

    files: dict[str, Content] = field(default_factory=dict)
    note: str | None = None
    """Says what was left out."""
    lacks_visible: bool = False
    """Whether any of that is something that a program might have looked for."""
    places: dict[str, Path] = field(default_factory=dict)
    """Where the files and folders that were named lie, by their paths in the job."""
    empty_folders: list[str] = field(default_factory=list)


Files = Iterable[Path | str] | Mapping[str, Content] | Folder
"""Files and folders, or contents by path."""


def job_folder(files: Files, project: Path | str | None = None, out: Path | None = None) -> Folder:
    """The project's contents, and `files`. A `Folder` has both already."""
    if isinstance(files, Folder):
        return files
    walk, folder = Walk(out), Folder()
    named: list[tuple[str, Content]] = []
    if project is not None:
        if not Path(project).is_dir():
            raise UsageError(f"the project {project} is not a folder")
        named += walk.below(Path(project))
    if isinstance(files, Mapping):
        named += files.items()
    else:
        paths = [Path(one) for one in ([files] if isinstance(files, str | Path) else files)]
        named += walk.named(paths, project)
        folder.places = {path_in_job(one, project).as_posix(): one for one in paths}
    add_files(folder.files, named)
    filled = {one for path in (*folder.files, *walk.folders) for one in parents(path)}
    folder.empty_folders = sorted(walk.folders - filled - {"."})
    folder.note = walk.note(len(folder.files))
    folder.lacks_visible = walk.lacks_visible
    return folder


def add_files(files: dict[str, Content], named: Iterable[tuple[str, Content]]) -> None:
    for name, content in named:
        if not is_same(files.setdefault(name, content), content):
            raise UsageError(f"two files would both be /in/{name}", "Give their folders instead.")


def is_same(one: Content, other: Content) -> bool:
    if one is not other and isinstance(one, Path) and isinstance(other, Path):
        return os.path.realpath(one) == os.path.realpath(other)
    return one == other


class Walk:
    """Lists the files to send, and remembers what it leaves out."""

    def __init__(self, out: Path | None = None) -> None:
        """`out` receives results, which must not become the next run's input."""
        self._out = out and Path(os.path.realpath(out))
        self._left_out: dict[Path, bool] = {}  # whether each is a folder
        self._named: list[Path] = []
        self.folders: set[str] = set()
        """Those that it has entered, by their paths in the job."""

    def named(
        self, paths: Iterable[Path | str], project: Path | str | None = None
    ) -> list[tuple[str, Path]]:
        """Each file that is named, and those in each named folder, by their paths in the job."""
        found: list[tuple[str, Path]] = []
        for path in map(Path, paths):
            self._named.append(Path(os.path.realpath(path.parent), path.name))
            place = path_in_job(path, project)
            if path.is_dir():
                found += [
                    ((place / name).as_posix(), file) for name, file in self._all_of(path, place)
                ]
            else:
                found.append((place.as_posix(), path))
        return found

    def _all_of(self, folder: Path, place: Path) -> list[tuple[str, Path]]:
        """Whoever names a folder in which every file is ignored means those files."""
        if found := self.below(folder, place):
            return found
        root = folder.resolve()
        inside = [path for path in self._left_out if root in path.parents]
        for path in inside:
            del self._left_out[path]
        found = self.below(folder, place, with_ignored=True)
        if inside and not found:
            names = ", ".join(os.path.relpath(path) for path in sorted(inside)[:_SHOWN_NAMES])
            raise UsageError(f"no file is left to send in {folder}, without {names}", _NAME_IT)
        return found

    def below(
        self, folder: Path, place: Path = Path(), *, with_ignored: bool = False
    ) -> list[tuple[str, Path]]:
        """The files by their paths in the folder, sorted. No link leads out of it."""
        root = folder.resolve()
        if is_home(root):
            raise UsageError(f"{folder} is an askmesh home, which holds its keys")
        with readable():
            kept = {path: path.is_symlink() for path in self._kept(root, place, with_ignored)}
            found = []
            for path in sorted(kept):
                name = path.relative_to(root).as_posix()
                if not kept[path] or _target(path, root) in kept:
                    found.append((name, folder / name))
                else:
                    self._left_out[path] = False  # or the link would give away what it leads to
        return found

    @property
    def lacks_visible(self) -> bool:
        left_out = self._left_out.keys() - {*self._named, self._out}
        return any(not path.name.startswith((".", "__pycache__")) for path in left_out)

    def note(self, sent: int) -> str | None:
        """Says what was left out and not also named. Raises if no file is `sent`."""
        left_out = dict(self._left_out)
        for path in self._named:
            left_out.pop(path, None)
        if not left_out:
            return None
        folders = sum(left_out.values())
        counts = {"file": len(left_out) - folders, "folder": folders}
        amount = " and ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)
        names = [os.path.relpath(path) + "/" * left_out[path] for path in sorted(left_out)]
        shown = first_names(names, _SHOWN_NAMES)
        if not sent:
            raise UsageError(
                f"no file is left to send without the hidden and ignored ones: {shown}",
                _NAME_IT,
            )
        return f"Left out {amount}, as hidden, ignored or askmesh's own: {shown}"

    def _kept(self, root: Path, place: Path, with_ignored: bool) -> Iterator[Path]:
        from askmesh.client.gitignore import IgnoreRules

        waiting = [(root, IgnoreRules.above(root))]
        while waiting:
            folder, rules = waiting.pop()
            self.folders.add((place / folder.relative_to(root)).as_posix())
            entries, rules = list(os.scandir(folder)), rules.within(folder)
            for entry in entries:
                path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
                is_ignored = not with_ignored and rules.ignores(entry.path, is_folder=is_folder)
                if entry.name.startswith(".") or is_ignored:
                    self._left_out[path] = is_folder
                elif is_folder and (path == self._out or is_home(path)):
                    self._left_out[path] = True
                elif is_folder:
                    waiting.append((path, rules))
                elif entry.is_symlink() or entry.is_file():
                    yield path


def path_in_job(path: Path, project: Path | str | None) -> Path:
    """What lies in the project keeps its path there, and anything else only its name."""
    if project is not None:
        root = os.path.realpath(project)
        # A link in the project keeps its own place, wherever it leads.
        for way in (Path(os.path.realpath(path.parent), path.name), path.absolute()):
            if (whole := Path(os.path.normpath(way))).is_relative_to(root):
                return whole.relative_to(root)
    return Path(path.resolve().name if path.is_dir() else path.name)


def _target(link: Path, root: Path) -> Path:
    if not (link.is_file() and link.resolve().is_relative_to(root)):
        raise UsageError(
            f"{link} is a link, but not to a file in {root}",
            "List it in .gitignore, and name it outright if the job needs it.",
        )
    return link.resolve()


def is_home(folder: Path) -> bool:
    home = Home(folder)
    return os.access(home.key_file, os.F_OK) and os.access(home.database, os.F_OK)
