"""Reads one of the user's modules without running it: its source, its data files, its imports."""

import ast
import inspect
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType

from askmesh.client.folders import is_home
from askmesh.client.gitignore import IgnoreRules
from askmesh.client.inputs import readable
from askmesh.client.needs.bindings import Bindings, bindings_of
from askmesh.client.needs.distributions import SITE_FOLDERS
from askmesh.client.needs.origins import Origins, is_never_true, origins_of
from askmesh.errors import UsageError
from askmesh.limits import MIB
from askmesh.pickling.definitions import ANY_MODULE, IMPORTERS, picks_modules

MAX_DATA_BYTES = 256 * MIB
MAX_DATA_FILES = 20_000
_CODE_SUFFIXES = (".py", ".pyc", ".pyi", ".so", ".pyd", ".ipynb")
_NO_SUBMODULES = ("__init__", "__main__", "__pycache__")

CheckData = Callable[[Mapping[str, bytes]], None]
"""May refuse a package's data files."""


@dataclass(frozen=True, slots=True)
class Source:
    files: dict[str, bytes]
    imports: tuple[str, ...] = ()
    exports: tuple[str, ...] = ()
    """What `from module import *` asks for, which may be submodules."""
    is_ignored: bool = False
    is_package: bool = False
    code: CodeType | None = None
    bindings: Bindings = field(default_factory=dict)
    origins: Origins = field(default_factory=dict)


def find_module(name: str) -> ModuleSpec | None:
    """Where an import would find it. Unlike `find_spec`, this runs no parent package."""
    if name in sys.modules:
        spec: ModuleSpec | None = getattr(sys.modules[name], "__spec__", None)
        return spec
    parent, _, last = name.rpartition(".")
    if not parent:
        return find_spec(name)
    above = find_module(parent)
    if above is None or not above.submodule_search_locations:
        return None
    # Under its full name, a namespace package would look for its parent in `sys.modules`.
    if found := PathFinder.find_spec(last, list(above.submodule_search_locations)):
        found.name = name
        if found.submodule_search_locations is not None:
            folders = (str(Path(one, last)) for one in above.submodule_search_locations)
            found.submodule_search_locations = list(filter(os.path.isdir, folders))
    return found


class Sources:
    """Each module is read once, so that a pool's calls all see the same code."""

    def __init__(self, check_data: CheckData) -> None:
        self._check_data = check_data
        self._read: dict[str, Source] = {}
        self._rules = cache(self._read_rules)
        self._data_sizes: dict[Path, int] = {}

    def read(self, spec: ModuleSpec) -> Source:
        if spec.name not in self._read:
            with readable():
                self._read[spec.name] = self._source(spec)
        return self._read[spec.name]

    def _source(self, spec: ModuleSpec) -> Source:
        path, place = Path(spec.origin or "").resolve(), spec.name.replace(".", "/")
        if is_compiled(spec):
            raise UsageError(
                f"the module {spec.name} is compiled ({path}), so it cannot travel as source",
                "If the nodes' package index has it, name it in `packages=`.",
            )
        is_package = spec.submodule_search_locations is not None
        file = _file_name(spec)
        # Git may ignore a link to the module, or what the link leads to.
        link = Path(os.path.abspath(spec.origin or ""))  # noqa: PTH100 (it follows no link)
        places = (one for end in (link, path) for one in (end, *end.parents[: file.count("/")]))
        if any(map(self._is_ignored, places)):
            why = f"git ignores the module {spec.name}, so it was not sent to the node"
            error = f"ModuleNotFoundError({why!r}, name=__name__)"
            return Source(stand_in(spec, error), is_ignored=True)
        text = path.read_bytes()
        files = {file: text}
        if is_package:
            folder = Path(spec.origin or "").parent.resolve()
            data = list(self._data(folder))
            self._make_room(data)
            found = {f"{place}/{one.relative_to(folder)}": one.read_bytes() for one in data}
            self._check_data(found)
            files |= found
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text, path)
                code = compile(tree, path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):  # the import raises it in the worker, if it is reached
            return Source(files)
        names = []
        for name in _imports(tree):
            with suppress(ImportError):
                names.append(resolve_name(name, spec.parent))
        exports = tuple(f"{spec.name}.{one}" for one in _exports(tree))
        return Source(
            files,
            tuple(names),
            exports,
            is_package=is_package,
            code=code,
            bindings=bindings_of(tree),
            origins=origins_of(tree),
        )

    def submodules(self, spec: ModuleSpec) -> Iterator[str]:
        """The names of the modules and folders that lie directly in a package."""
        for folder in filter(Path.is_dir, map(Path, spec.submodule_search_locations or ())):
            with readable():
                paths = sorted(folder.iterdir())
            for path in paths:
                name = self._module_name(path.absolute())
                if name and "." not in name and name not in _NO_SUBMODULES:
                    yield f"{spec.name}.{name}"

    def _module_name(self, path: Path) -> str | None:
        if not path.is_dir():
            return inspect.getmodulename(path)
        is_apart = path.is_symlink() or self._is_ignored(path) or _is_more_than_a_package(path)
        return None if is_apart else path.name

    def _is_ignored(self, path: Path) -> bool:
        return self._rules(path.parent).ignores(str(path), is_folder=path.is_dir())

    def _data(self, package: Path) -> Iterator[Path]:
        """A project or a home that is also a package has none."""
        folders, links, files = [package], [], set()
        for folder in folders:
            if _is_more_than_a_package(folder):
                continue
            for path in sorted(folder.iterdir()):
                if path.name.startswith((".", "__pycache__")) or self._is_ignored(path):
                    continue
                if path.is_symlink():
                    links.append(path)
                elif path.is_dir() and not (path / "__init__.py").exists():
                    folders.append(path)
                elif path.is_file() and path.suffix not in _CODE_SUFFIXES:
                    files.add(path)
                    yield path
        yield from (link for link in links if Path(os.path.realpath(link)) in files)

    def _make_room(self, data: list[Path]) -> None:
        sizes = self._data_sizes | {path: path.stat().st_size for path in data}
        if sum(sizes.values()) > MAX_DATA_BYTES:
            cause = (
                f"{MAX_DATA_BYTES // MIB} MiB; the largest is {max(sizes, key=sizes.__getitem__)}"
            )
        elif len(sizes) > MAX_DATA_FILES:
            folder, _ = Counter(path.parent for path in sizes).most_common(1)[0]
            cause = f"{MAX_DATA_FILES:,} files; the most are in {folder}"
        else:
            self._data_sizes = sizes
            return
        raise UsageError(
            f"the data in your packages is over the limit of {cause}",
            "Move it out of the package, or name it in .gitignore. `put` sends what calls need.",
        )

    def _read_rules(self, folder: Path) -> IgnoreRules:
        if folder.name in SITE_FOLDERS:  # a project ignores its whole venv
            return IgnoreRules()
        is_top = folder == folder.parent or (folder / ".git").exists()
        return (IgnoreRules() if is_top else self._rules(folder.parent)).within(folder)


def stand_in(spec: ModuleSpec, error: str) -> dict[str, bytes]:
    """For a module that cannot travel. That is no error yet, since the code may do without it."""
    return {_file_name(spec): f"raise {error}".encode()}


def is_compiled(spec: ModuleSpec) -> bool:
    return Path(spec.origin or "").resolve().suffix != ".py"


def _file_name(spec: ModuleSpec) -> str:
    is_package = spec.submodule_search_locations is not None
    return spec.name.replace(".", "/") + ("/__init__.py" if is_package else ".py")


def _is_more_than_a_package(folder: Path) -> bool:
    marks = (".git", "pyproject.toml", "pyvenv.cfg")
    return (
        Path.home().is_relative_to(folder)
        or is_home(folder)
        or any((folder / mark).exists() for mark in marks)
    )


def _imports(tree: ast.AST) -> Iterator[str]:
    """Those that a worker could run."""
    waiting, used = [tree], set[str]()
    while waiting:
        match node := waiting.pop():
            case ast.Import(names):
                used.update(one.name for one in names)
                yield from (one.name for one in names)
            case ast.ImportFrom(module, names, level):
                used.add(base := "." * level + (module or ""))
                yield base
                yield from (base + "." * bool(module) + one.name for one in names)
            case ast.If(test, _, otherwise) if is_never_true(test):
                waiting += otherwise
                continue
            case ast.Call(function, [ast.Constant(str(name)), *more], keywords):
                if ast.unparse(function).endswith((*IMPORTERS, "find_spec")):
                    used.add(name)
                    yield name
                    if list(map(ast.unparse, (*more, *keywords))) in ([], ["__package__"]):
                        continue  # it is as good as an import statement
            case ast.Name(name) | ast.Attribute(_, name) | ast.alias(name, str()):
                used.add(name)
        waiting += ast.iter_child_nodes(node)
    if picks_modules(used):
        yield ANY_MODULE


def _exports(module: ast.Module) -> Iterator[object]:
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)):
                yield from (one.value for one in items if isinstance(one, ast.Constant))
