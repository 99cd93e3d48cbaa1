"""Follows a call's code through the user's modules, to the globals that it reads."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from askmesh.client.needs.code_reads import Chain, Selector, reads_of
from askmesh.client.needs.plain_data import NAMESPACES, contents, is_data
from askmesh.client.needs.sources import Source
from askmesh.pickling.definitions import Definition, imported_by, travels_whole
from askmesh.pickling.module_globals import ABSENT, Place, Registered, attributes, member

_MAX_STEPS = 8
_CACHE = type(cache(print))
_WRAPPED = {
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}


@dataclass(frozen=True, slots=True)
class Found:
    """A value, and the way to it from a module."""

    place: Place
    holders: tuple[Any, ...]
    value: Any

    def inside(self, name: str) -> "Found":
        return Found((*self.place, name), (*self.holders, self.value), member(self.value, name))


class GlobalReads:
    """It looks at live objects, and runs none of their code.

    A module, class or object that the code passes around is *open*: any attribute that the code
    reads from an unknown object may be one of its own.
    """

    def __init__(self, source_of: Callable[[str], Source | None], roots: Iterable[Definition]):
        self.read: dict[Place, Found] = {}
        self.with_data: set[Place] = set()
        self.assigned: set[Place] = set()
        self.looked_into: set[str] = set()
        """The modules whose globals it looks up by a computed name."""
        self.once_flags: dict[str, set[str]] = {}
        self.caches: dict[Place, Any] = {}
        """The functions under `functools.cache` or `lru_cache`."""
        self.strings: set[str] = set()
        self.names: set[str] = set()
        self.links: dict[tuple[int, str], tuple[object, str, object]] = {}
        """Each holder, name and value that it went by."""
        self._sizes: list[tuple[object, int]] = []
        self._source_of = source_of
        self._open: dict[Place, Found] = {}
        self._from_others: set[Chain] = set()
        self._from_self: set[Chain] = set()
        self._set_attributes: set[str] = set()
        self._seen: dict[object, object] = {}
        self._waiting: list[Any] = []
        for root in roots:
            self._add_root(root)
        self._finish()

    def is_current(self) -> bool:
        """Whether it would find the same again, if no value has changed in place."""
        return all(
            member(holder, name) is value for holder, name, value in self.links.values()
        ) and all(len(attributes(holder)) == size for holder, size in self._sizes)

    def is_own(self, module: str) -> bool:
        return module == "__main__" or self._source_of(module) is not None

    def _add_root(self, root: Definition) -> None:
        if isinstance(root, str):
            self.strings.add(root)
        elif not isinstance(root, tuple):
            self._waiting.append(root)
        elif self.is_own(root[0]) or root[0] not in sys.modules:
            self._add_code(root[1], {}, root[0])

    def _finish(self) -> None:
        tried: set[tuple[Place, Chain]] = set()
        while True:
            while self._waiting:
                self._visit(self._waiting.pop())
            count = len(tried)
            by_name = {(Selector(name),) for name in self.strings if "getattr" in self.names}
            for found in list(self._open.values()):
                is_module = isinstance(found.value, ModuleType)
                for chain in (
                    self._from_others | by_name | (set() if is_module else self._from_self)
                ):
                    name = chain[0].name
                    if name in attributes(found.value) and (found.place, chain) not in tried:
                        tried.add((found.place, chain))
                        self._follow(found, chain)
            if count == len(tried):
                break
        for place, found in self._open.items():
            self._sizes.append((found.value, len(attributes(found.value))))
            self.assigned.update((*place, name) for name in self._set_attributes)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if value is os.getenv or value is os.environ:  # under whatever name
            self.names.add("environ")
        elif issubclass(kind, ModuleType):
            if self._source_of(value.__name__):
                self._open[value.__name__,] = Found((value.__name__,), (), value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is _CACHE:
            if "__qualname__" in vars(value) and (found := self._by_name(value)):
                self.caches[found.place] = value
        else:
            self._waiting.append(kind)
            self._waiting += [getattr(value, name) for name in _WRAPPED.get(kind, ())]
        if callable(value):
            for name in ("__wrapped__", "registry"):  # the second is `singledispatch`'s
                if (inner := member(value, name)) is not ABSENT:
                    self._reach(dict(inner) if isinstance(inner, Mapping) else inner)

    def _visit_class(self, cls: type) -> None:
        """Any method may run, since a library may be what calls it."""
        if self.is_own(cls.__module__):
            self._waiting += cls.__bases__
            members = vars(cls).values()
            self._waiting += [one for one in members if callable(one) or type(one) in _WRAPPED]
            if not issubclass(cls, Enum) and (found := self._by_name(cls)):
                self._open[found.place] = found

    def _visit_function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__", "")
        if module == "functools" and "registry" in vars(function):
            if found := self._by_name(function):
                place = (*found.place, "registry")
                self.read[place] = Found(place, (*found.holders, function), Registered(function))
                self.with_data.add(place)
        elif self.is_own(module):
            self._add_code(function.__code__, function.__globals__, module)
            if found := self._by_name(function):
                self._sizes.append((function, len(vars(function))))
                if vars(function):
                    self._open[found.place] = found
                for name in ("__defaults__", "__kwdefaults__"):
                    if getattr(function, name):
                        self._take(self._step(found, name))
            else:
                self._reach((function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                if self.is_own(module) or callable(cell.cell_contents):
                    self._reach(cell.cell_contents)

    def _by_name(self, definition: type | FunctionType) -> Found | None:
        module = definition.__module__
        if travels_whole(definition) or not self._source_of(module):
            return None
        found = Found((module,), (), sys.modules[module])
        for name in definition.__qualname__.split("."):
            found = found.inside(name)
        return found if found.value is definition else None

    def _add_code(self, code: CodeType, scope: dict[str, Any], module: str) -> None:
        """With no `scope`, its globals travel with it."""
        reads = reads_of(code)
        self.strings |= reads.strings
        self.names |= reads.names
        self.once_flags |= reads.once_flags
        self._set_attributes |= reads.set_attributes
        self.assigned.update((module, name) for name in reads.set_globals)
        self._from_self |= reads.from_self
        for chain in reads.from_self:
            self._add_loose(chain[1:])
        for chain in reads.from_others:
            self._add_loose(chain)
        top = Found((module,), (), sys.modules.get(module))
        is_imported = bool(self._source_of(module)) and attributes(top.value) is scope
        for chain in reads.from_globals:
            if not is_imported:
                self._reach(scope.get(chain[0].name))
                self._add_loose(chain[1:])
            elif chain[0].name in scope:
                self._follow(top, chain)
            else:
                self._step(top, chain[0].name)
        for chain in reads.looked_into:
            self._look_into(top.value if is_imported or chain else None, chain)
        package = getattr(top.value, "__package__", None) or module.rpartition(".")[0]
        for name in imported_by(code, package):
            self._add_import(name)

    def _look_into(self, value: object, chain: Chain) -> None:
        for step in chain:
            value = member(value, step.name)
        if isinstance(value, ModuleType) and self._source_of(value.__name__):
            self.looked_into.add(value.__name__)

    def _add_import(self, name: str) -> None:
        """A module that the caller has not run yet has only its source to go by."""
        while name and name not in self._seen:
            self._seen[name] = name
            if source := self._source_of(name):
                module = self._step(Found((), (), sys.modules), name).value
                if module is not ABSENT:
                    self._waiting.append(module)
                elif source.code:
                    self._add_code(
                        source.code, {}, f"{name}.__init__" if source.is_package else name
                    )
            name = name.rpartition(".")[0]

    def _add_loose(self, chain: Chain) -> None:
        self._from_others.update(chain[at:] for at, step in enumerate(chain) if not step.is_key)

    def _step(self, found: Found, name: str) -> Found:
        inner = found.inside(name)
        self.links[id(found.value), name] = found.value, name, inner.value
        return inner

    def _follow(self, found: Found, chain: Chain) -> None:
        """Only the end of a chain is read, so `OPTIONS["scale"]` leaves the other keys at home."""
        if chain[0].name.startswith("__") and chain[0].name.endswith("__"):
            return
        found, rest = self._step(found, chain[0].name), chain[1:]
        while rest and self._leads_on(found.value, rest[0]):
            found, rest = self._step(found, rest[0].name), rest[1:]
        if rest and isinstance(found.value, ModuleType):
            self.read[found.place] = found
            self.with_data.add(found.place)
            if self._source_of(name := found.value.__name__):
                inner = Found((name,), (), found.value)
                if self._step(inner, rest[0].name).value is not ABSENT:
                    self._follow(inner, rest)
                self._reach(member(found.value, "__getattr__"))
        else:
            self._take(found)
            self._add_loose(rest)

    def _leads_on(self, value: object, step: Selector) -> bool:
        if step.is_key:
            return type(value) is dict
        if not (self._is_record(value) and step.name in attributes(value)):
            return False
        return not any(
            hasattr(vars(base).get(step.name), "__set__") for base in type(value).__mro__
        )

    def _is_record(self, value: object) -> bool:
        """Whether its attributes are all that there is to it."""
        kind = type(value)
        if kind in NAMESPACES:
            return True
        is_plain = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", None)
        return is_plain and self._source_of(kind.__module__) is not None and not travels_whole(kind)

    def _take(self, found: Found) -> None:
        if found.place in self._seen:
            return
        self.read[found.place] = self._seen[found.place] = found
        if type(found.value) is str and found.value.isidentifier():
            self.strings.add(found.value)
        if found.value is ABSENT or all(
            is_data(one, self.is_own) for one in self._reach(found.value)
        ):
            self.with_data.add(found.place)
        elif len(found.place) < _MAX_STEPS and not any(found.value is one for one in found.holders):
            if type(found.value) is dict:
                for key in [key for key in found.value if type(key) is str]:
                    self._take(self._step(found, key))
            elif self._is_record(found.value):
                self._open[found.place] = found

    def _reach(self, value: object) -> list[Any]:
        held = list(contents(value, self.is_own))
        self._waiting += held
        return held
