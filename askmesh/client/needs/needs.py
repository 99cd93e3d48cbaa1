"""Follows the imports of a pool's calls to the user's modules and to installed packages."""

import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.machinery import ModuleSpec
from pathlib import Path

from askmesh.client.needs.bindings import Bound
from askmesh.client.needs.code_reads import reads_of
from askmesh.client.needs.distributions import SITE_FOLDERS, current_distributions, is_standard
from askmesh.client.needs.sources import (
    CheckData,
    Source,
    Sources,
    find_module,
    is_compiled,
    stand_in,
)
from askmesh.errors import UsageError
from askmesh.pickling.calls import PickledCall
from askmesh.pickling.definitions import ANY_MODULE, ENVIRONMENT_NAMES
from askmesh.pickling.module_globals import Place, member
from askmesh.protocol.environments import Environment, check_requirement
from askmesh.protocol.packs import pack

# A worker has these already. `__main__` travels inside the pickles.
_PROVIDED = frozenset({"askmesh", "cloudpickle", "__main__", "__mp_main__"})
# A loader of plugins would pass over an ImportError in silence.
_COMPILED = 'RuntimeError(f"the module {__name__} is compiled, so it was not sent to the node")'


@dataclass(slots=True)
class _Reach:
    """All that some imports lead to."""

    files: dict[str, bytes] = field(default_factory=dict)
    packages: set[str] = field(default_factory=lambda: {"cloudpickle"})
    digest: str = ""


class CallNeeds:
    """They only grow, so that workers stay warm. Any thread may `add`.

    A batch takes `environment`, and `modules`: a pack of files for a folder on `sys.path`.
    Each stays the same object until it changes.
    """

    def __init__(
        self, packages: Sequence[str] = (), check_data: CheckData = lambda _: None
    ) -> None:
        self._check_data = check_data
        self._packages = [packages] if isinstance(packages, str) else list(packages)
        for text in self._packages:
            try:
                check_requirement(text)
            except ValueError as error:
                raise UsageError(f"packages={text!r}: {error}") from None
        self._lock = threading.Lock()
        self._distributions = current_distributions()
        self._sources = Sources(check_data)
        self._reaches: dict[frozenset[str], _Reach] = {}
        self._specs: dict[str, object] = {}
        self._all = _Reach()
        self.environment: Environment = self._environment(self._all)
        self.modules = b""
        self.folders: set[str] = set()
        """Those on `sys.path` that the user's modules are in."""
        self.ignored_modules: set[str] = set()
        self._own: dict[str, Source | None] = {}

    def add(self, imports: frozenset[str]) -> None:
        """Takes the `imports` of a `PickledCall` or a `Shared`. It is quick when they are known."""
        self._reach(imports)

    def source_of(self, module: object) -> Source | None:
        """If it is one of the user's that can travel, whether or not an import leads to it."""
        if not isinstance(module, str):  # a class may have anything as its `__module__`
            return None
        if module not in self._own:
            self._own[module] = None
            with self._lock, suppress(UsageError):
                if (spec := self._find(module)) and self._is_users(module, spec):
                    self._read(module, spec)
        return self._own[module]

    def mentions_variable(self, name: str) -> bool:
        """Whether one of those may read it from the environment."""
        reads = [reads_of(source.code) for source in self._own.values() if source and source.code]
        uses_environment = any(one.names & ENVIRONMENT_NAMES for one in reads)
        return uses_environment and any(name in one.strings for one in reads)

    def origins_of(self, place: Place, value: object) -> set[str]:
        """As the source has them, here or in a module from which it may have been imported."""
        module, names = place[0], place[1:]
        found, own = set[str](), self.source_of(module)
        is_assigned = own and own.bindings.get(names, Bound.DEFINED) is not Bound.DEFINED
        for other, source in list(self._own.items()):
            if source and names in source.origins:
                is_same = len(names) == 1 and member(sys.modules.get(other), names[0]) is value
                if other == module or (is_same and not is_assigned):
                    found |= source.origins[names]
        return found

    def key(self, call: PickledCall, slot_keys: Iterable[str] = ()) -> str:
        """The stable hash of a call of a `keyed` pickler, given that of the call in each slot."""
        parts = call.digest, self._reach(call.imports).digest, *slot_keys
        return sha256(" ".join(parts).encode()).hexdigest()

    def _reach(self, imports: frozenset[str]) -> _Reach:
        with self._lock:
            for name, spec in self._specs.items():
                if _loaded_spec(name) is not spec:  # reloaded, so its file may have changed
                    self._sources, self._reaches, self._specs = Sources(self._check_data), {}, {}
                    self._own = {}
                    break
            if (reach := self._reaches.get(imports)) is None:
                reach = self._reaches[imports] = self._follow(imports)
                self._grow(reach)
            return reach

    def _follow(self, imports: frozenset[str], *, whole_packages: bool = False) -> _Reach:
        """Code that picks modules as it runs gets all those in the user's packages that it uses."""
        reach, waiting, seen = _Reach(), list(imports), {""}
        while waiting:
            name = waiting.pop()
            top = name.partition(".")[0]
            if name in seen:
                continue
            seen.add(name)
            waiting.append(name.rpartition(".")[0])
            module = name.removesuffix(".*")
            if (spec := self._find(module)) is None:
                continue
            reach.packages |= self._distributions.owners(spec)
            is_users = self._is_users(module, spec)
            if is_users and whole_packages and is_compiled(spec):
                reach.files |= stand_in(spec, _COMPILED)
            elif is_users:
                source = self._read(module, spec)
                reach.files |= source.files
                waiting += source.imports if name == module else source.exports
                if name == top:
                    reach.files |= self._distributions.version_file(top)
            if whole_packages and (is_users or _is_plain_folder(spec)):
                waiting += self._sources.submodules(spec)
        if ANY_MODULE in seen and not whole_packages:
            return self._follow(imports, whole_packages=True)
        files = sorted(reach.files.items())
        wanted = self._environment(reach).model_dump_json().encode()
        reach.digest = sha256(pack([("", wanted), *files])).hexdigest()
        return reach

    def _find(self, module: str) -> ModuleSpec | None:
        """Unless a worker has it already."""
        if module in ("", ANY_MODULE) or module.partition(".")[0] in _PROVIDED:
            return None
        spec = find_module(module)
        return None if spec is None or is_standard(spec) else spec

    def _is_users(self, module: str, spec: ModuleSpec) -> bool:
        is_named = self._distributions.is_among(module.partition(".")[0], self._packages)
        return spec.has_location and not (is_named or self._distributions.owners(spec))

    def _read(self, module: str, spec: ModuleSpec) -> Source:
        self._specs[module] = _loaded_spec(module)
        source, file = self._sources.read(spec), Path(spec.origin or "").absolute()
        if source.is_ignored:
            self.ignored_modules.add(module)
        elif source.code:
            self._own[module] = source
            folder = file.parents[min(module.count(".") + source.is_package, len(file.parts) - 2)]
            self.folders |= {str(folder), str(folder.resolve())}
        return source

    def _grow(self, reach: _Reach) -> None:
        if not reach.files.items() <= self._all.files.items():
            self._all.files |= reach.files
            self.modules = pack(sorted(self._all.files.items()))
        self._all.packages |= reach.packages
        if (environment := self._environment(self._all)) != self.environment:
            self.environment = environment

    def _environment(self, reach: _Reach) -> Environment:
        requirements, constraints = self._distributions.pins(reach.packages, self._packages)
        return Environment(
            python=f"3.{sys.version_info.minor}", requirements=requirements, constraints=constraints
        )


def _is_plain_folder(spec: ModuleSpec) -> bool:
    """A package of the user's that has no `__init__.py`."""
    parts = (part for one in spec.submodule_search_locations or () for part in Path(one).parts)
    return not spec.has_location and SITE_FOLDERS.isdisjoint(parts)


def _loaded_spec(name: str) -> object:
    return getattr(sys.modules.get(name), "__spec__", None)
