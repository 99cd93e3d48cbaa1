"""A file system in memory. It copies from a job's files only what a program touches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias

from askmesh.errors import fixed_limit
from askmesh.executors.wasm import profile
from askmesh.executors.wasm.wasi.abi import Errno, Filetype, WasiError
from askmesh.limits import MAX_PATH_BYTES, MIB

MadeFile: TypeAlias = Callable[[Callable[[int], None]], memoryview]
"""Gives a file's content when a run first reaches it. Its argument burns that run's fuel."""
Tree: TypeAlias = "dict[str, memoryview | MadeFile | Tree]"
"""Files as a job brings them. Runs share a tree, and never change it."""

JOB_FOLDER = "in"
NULL = memoryview(b"")
"""In a tree, this very object stands for /dev/null."""


def tree_of(files: Mapping[str, memoryview | MadeFile]) -> Tree:
    """Nest paths, of which none lies under another."""
    root: Tree = {}
    for path, content in files.items():
        *folders, name = path.split("/")
        folder = root
        for part in folders:
            below = folder.setdefault(part, {})
            if isinstance(below, dict):
                folder = below
        folder[name] = content
    return root


@dataclass(slots=True, eq=False)
class Inode:
    filetype: ClassVar[Filetype] = Filetype.UNKNOWN
    inode: int
    data: memoryview | bytearray = field(default_factory=bytearray)
    """A view while it is the job's own copy, and an array once the program has written."""
    links: int = 1
    opens: int = 0
    accessed_ns: int | None = None
    modified_ns: int | None = None
    """None stands for the time at which the run began."""


class File(Inode):
    filetype = Filetype.REGULAR_FILE


class NullFile(File):
    """Forgets what is written to it."""


class Symlink(Inode):
    filetype = Filetype.SYMBOLIC_LINK


@dataclass(slots=True, eq=False)
class Directory(Inode):
    filetype = Filetype.DIRECTORY
    entries: "dict[str, Inode | memoryview | MadeFile | Tree]" = field(default_factory=dict)


class Place(NamedTuple):
    """Where a path leads: a name in a directory, and what is there."""

    directory: Directory
    name: str
    node: Inode | None
    slash: bool
    """Whether the path ended in a slash, and so can only name a directory."""

    def existing(self) -> Inode:
        if self.node is None:
            raise WasiError(Errno.NOENT)
        if self.slash and not isinstance(self.node, Directory):
            raise WasiError(Errno.NOTDIR)
        return self.node


class FileSystem:
    """Its root keeps the names that it starts with. Any other name there is in the job's folder.

    That is how a program starts in its folder: wasi-libc has no working directory that a host can
    set, and asks for `a.txt` just as it does for `/a.txt`.
    """

    def __init__(
        self, burn: Callable[[int], None], root: Tree, modified_ns: Mapping[int, int]
    ) -> None:
        self._burn = burn
        self._modified_ns = modified_ns
        self._used_bytes = 0
        self._last_inode = 0
        self._parents: dict[int, int] = {}
        self._first_root = root
        self.root = self.mount(root)

    def view(self, names: Iterable[str], burn: Callable[[int], None]) -> "FileSystem":
        """Of these folders of the root, on other fuel."""
        view = FileSystem(burn, self._first_root, self._modified_ns)
        view.root.entries = {name: self.root.entries.get(name, {}) for name in names}
        return view

    def new_inode(self) -> int:
        self._last_inode += 1
        return self._last_inode

    def mount(self, tree: Tree) -> Directory:
        return Directory(self.new_inode(), entries=dict(tree))

    def parent_inode(self, directory: Directory) -> int:
        return self._parents.get(directory.inode, directory.inode)

    def child(self, directory: Directory, name: str) -> Inode | None:
        entry = directory.entries.get(name)
        if entry is None or isinstance(entry, Inode):
            return entry
        if callable(entry):
            entry = entry(self._burn)
        kind = NullFile if entry is NULL else File
        node = self.mount(entry) if isinstance(entry, dict) else kind(self.new_inode(), entry)
        node.modified_ns = self._modified_ns.get(id(entry))
        self._enter(directory, name, node)
        return node

    def contents(self, directory: Directory) -> Directory:
        """The directory whose entries this one lists."""
        folder = self.child(directory, JOB_FOLDER) if directory is self.root else None
        return folder if isinstance(folder, Directory) else directory

    def resolve(self, start: Directory, path: str, follow: bool) -> Place:
        """Walk a path, which may not leave `start`. `follow` is about a link at its end."""
        trail, pending, slash = [start], self._parts(path), path.endswith("/")
        hops = 0
        while pending:
            name = pending.pop()
            if name == "..":
                trail.pop()
                if not trail:
                    raise WasiError(Errno.PERM)
            if name in (".", ".."):
                continue
            if name not in self._first_root and (home := self.contents(trail[-1])) is not trail[-1]:
                trail.append(home)
            node = self.child(trail[-1], name)
            if isinstance(node, Symlink) and (pending or follow):
                if (hops := hops + 1) > profile.MAX_LINK_HOPS:
                    raise WasiError(Errno.LOOP)
                target = str(node.data, "utf-8")
                slash = slash or (not pending and target.endswith("/"))
                pending += self._parts(target)
            elif not pending:
                return Place(trail[-1], name, node, slash)
            elif isinstance(node, Directory):
                trail.append(node)
            else:
                raise WasiError(Errno.NOTDIR if node else Errno.NOENT)
        return Place(trail[-1], ".", trail[-1], slash)

    def add(self, place: Place, node: Inode) -> None:
        if place.node is not None:
            raise WasiError(Errno.EXIST)
        _check_vacancy(place, node)
        self.claim(profile.NODE_BYTES)
        self._enter(place.directory, place.name, node)

    def remove(self, place: Place) -> None:
        node = place.existing()
        if isinstance(node, Directory):
            if place.name == ".":
                raise WasiError(Errno.INVAL)
            if node.entries:
                raise WasiError(Errno.NOTEMPTY)
            del self._parents[node.inode]
        del place.directory.entries[place.name]
        node.links -= 1
        self.claim(-profile.NODE_BYTES)
        self.release(node)

    def move(self, source: Place, target: Place) -> None:
        node = source.existing()
        if "." in (source.name, target.name):
            raise WasiError(Errno.BUSY)
        if node is target.node:
            return
        if isinstance(node, Directory):
            self._refuse_cycle(node, target.directory)
        if target.node is not None:
            if isinstance(node, Directory) != isinstance(target.node, Directory):
                raise WasiError(Errno.NOTDIR if isinstance(node, Directory) else Errno.ISDIR)
            self.remove(target)
        _check_vacancy(target, node)
        del source.directory.entries[source.name]
        self._enter(target.directory, target.name, node)

    def resize(self, node: Inode, size: int) -> bytearray:
        """Make a node's data the program's own, at this size."""
        if isinstance(node.data, memoryview):
            kept = node.data[:size]
            self._allocate(len(kept))
            node.data = bytearray(kept)
        growth = size - len(node.data)
        if growth > 0:
            self._allocate(growth)
            node.data += bytes(growth)
        elif growth < 0:
            self.claim(growth)
            del node.data[size:]
        return node.data

    def release(self, node: Inode) -> None:
        """Give back a node's space, if no name and no descriptor leads to it."""
        if node.links == node.opens == 0:
            self.resize(node, 0)

    def claim(self, size: int) -> None:
        self._used_bytes += size
        if self._used_bytes > profile.MAX_DISK_BYTES:
            limit = profile.MAX_DISK_BYTES // MIB
            raise fixed_limit(f"the program's files take more than {limit} MiB")

    def touched_files(
        self, folder: str, behind_link: Callable[[str, str], Iterable[tuple[str, memoryview]]]
    ) -> Iterator[tuple[str, memoryview]]:
        """The files in a folder of the root, in a fixed order.

        What the program neither reached nor moved is passed over, and so takes no time.
        """
        top = self.root.entries.get(folder)
        pending: list[tuple[str, Inode | None, object]] = []
        if isinstance(top, Directory):
            pending.append(("", top, self._first_root.get(folder)))
        while pending:
            path, node, before = pending.pop()
            # A folder too deep for a result counts as one file, which bounds the walk.
            if node and (isinstance(node, File) or len(path) > MAX_PATH_BYTES):
                data = node.data
                yield path, data if isinstance(data, memoryview) else memoryview(data)
            elif isinstance(node, Symlink):
                yield from behind_link(folder, path)
            elif isinstance(node, Directory):
                prefix = f"{path}/" if path else ""
                old = before if isinstance(before, dict) else {}
                names = [name for name, entry in node.entries.items() if entry is not old.get(name)]
                for name in sorted(names, reverse=True):
                    pending.append((prefix + name, self.child(node, name), old.get(name)))

    def modified_at(self, path: str) -> int:
        """For an absolute path that the run has touched. What lies behind a link gives 0."""
        node: object = self.root
        for name in path.split("/")[1:]:
            node = node.entries.get(name) if isinstance(node, Directory) else None
        return (node.modified_ns or 0) if isinstance(node, Inode) else 0

    def deleted_files(self, folder: str) -> Iterator[str]:
        """The files that a folder of the root began with, and that are regular files no more."""
        pending: list[tuple[str, object, object]] = [
            ("", self.root.entries.get(folder), self._first_root.get(folder))
        ]
        while pending:
            path, now, before = pending.pop()
            if now is before:
                continue
            if isinstance(before, dict):
                held = now.entries if isinstance(now, Directory) else now
                entries = held if isinstance(held, dict) else {}
                prefix = f"{path}/" if path else ""
                pending += [(prefix + name, entries.get(name), old) for name, old in before.items()]
            elif not isinstance(now, File | memoryview):
                yield path

    def _allocate(self, size: int) -> None:
        self.claim(size)
        self._burn(size)

    def _enter(self, directory: Directory, name: str, node: Inode) -> None:
        directory.entries[name] = node
        if isinstance(node, Directory):
            self._parents[node.inode] = directory.inode

    def _parts(self, path: str) -> list[str]:
        """A path's names, last first."""
        self._burn(profile.STEP_FUEL * (path.count("/") + 1))
        if not path:
            raise WasiError(Errno.NOENT)
        if path.startswith("/"):
            raise WasiError(Errno.PERM)
        return [name for name in reversed(path.split("/")) if name]

    def _refuse_cycle(self, moved: Directory, into: Directory) -> None:
        inode: int | None = into.inode
        while inode is not None:
            self._burn(profile.STEP_FUEL)
            if inode == moved.inode:
                raise WasiError(Errno.INVAL)
            inode = self._parents.get(inode)


def _check_vacancy(place: Place, node: Inode) -> None:
    if place.directory.links == 0 or (place.slash and not isinstance(node, Directory)):
        raise WasiError(Errno.NOENT)
    if len(place.name.encode()) > profile.MAX_NAME_BYTES:
        raise WasiError(Errno.NAMETOOLONG)
