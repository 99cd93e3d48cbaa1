"""Pickles a value with its large parts split off, so that each of those travels once."""

import io
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from askmesh.errors import UsageError
from askmesh.pickling.class_ids import give_stable_id
from askmesh.pickling.definitions import (
    Definition,
    DefinitionPickler,
    definitions_of,
    modules_of,
    variables_of,
)
from askmesh.pickling.loader import FUNCTION_MARK

Lookup = Callable[[Any], object]

LARGE_BYTES = 16 * 1024
# A callable object is often new for each call, and then it is cheaper to send within the call.
_LARGE_CALLABLE_BYTES = 4 * LARGE_BYTES
_MANY_ITEMS = 64
_MAX_PARTS = 32  # of one value, since each is a transfer of its own
_SCALARS = frozenset({int, float, bool, type(None)})
_TEXTS = frozenset({str, bytes, bytearray})
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_TABLES = (("numpy", "ndarray"), ("pandas", "DataFrame"), ("pandas", "Series"))
_COPYABLE = (
    *(str, bytes, tuple, frozenset, Enum),
    *(type, FunctionType, BuiltinFunctionType, CodeType, ModuleType),
)


@dataclass(frozen=True, slots=True)
class ScriptVariable:
    name: str
    user: str
    """The name of the function or class that it travels in."""
    is_of_class: bool
    data: bytes = field(repr=False)


Guard = Callable[[Sequence[bytes], Iterator[ScriptVariable]], None]
"""May refuse the pickles of one value. Each variable among them is pickled anew as it is read."""


@dataclass(frozen=True, eq=False)
class Shared:
    """A pickle that calls refer to by its hash."""

    sha256: str
    data: bytes = field(repr=False)
    shared: tuple["Shared", ...]
    """Those that it refers to in turn, at any depth."""
    imports: frozenset[str]
    definitions: frozenset[Definition]
    digest: str


# So that many waiting calls with one large argument hold its bytes once.
_alive: WeakValueDictionary[tuple[str, str, frozenset[Definition]], Shared] = WeakValueDictionary()


@dataclass(slots=True)
class PicklePart:
    data: bytes
    shared: tuple[Shared, ...]
    slots: dict[int, object]
    """What `lookup` gave, in order, by the id of what it was asked about."""
    imports: frozenset[str]
    definitions: frozenset[Definition]

    def as_shared(self, digest: str = "") -> Shared:
        name = sha256(self.data).hexdigest()
        shared = Shared(name, self.data, self.shared, self.imports, self.definitions, digest)
        return _alive.setdefault((name, digest, self.definitions), shared)


class Splitter:
    """Pickles one value."""

    def __init__(self, lookup: Lookup, function: object = None, guard: Guard | None = None) -> None:
        """`guard` is asked about what `split` gives."""
        self.lookup = lookup
        self._guard = guard
        self.function = function
        self.arguments: set[int] = set()
        self.annotations: set[int] = set()
        """Those of functions, which may be copied as the functions are."""
        self._variables: dict[tuple[str, str, bool, int], object] = {}
        self._splits_containers = True
        self._parts: dict[int, tuple[object, tuple[str, Shared] | None]] = {}
        self._leaves: dict[int, tuple[object, Shared | None]] = {}
        """These are the same in every attempt."""
        self._copies: Counter[str] = Counter()
        self._memos: list[dict[int, tuple[int, object]]] = []

    def split(self, value: object, arguments: Sequence[object] = ()) -> PicklePart:
        """Any of the `arguments` may be split off, whatever its type, and so may the function."""
        part = self._attempt(value)
        if self.function is not None and len(part.data) >= _LARGE_CALLABLE_BYTES:
            arguments = [self.function, *arguments]
        if len(part.data) >= LARGE_BYTES and arguments:
            self.arguments = set(map(id, arguments))
            part = self._attempt(value)
        if self._is_torn():
            self._splits_containers = False
            part = self._attempt(value)
        if self._guard and self._variables:
            others = (found[1].data for _, found in self._parts.values() if found)
            self._guard([part.data, *others], self._pickled_variables())
        return part

    def whole(self, value: object) -> PicklePart:
        return _PartPickler(self, splits=False).part(value)

    def note_variables(self, owner: Any) -> None:
        if self._guard:
            for name, value in variables_of(owner).items():
                self._variables[name, owner.__name__, isinstance(owner, type), id(value)] = value

    def _pickled_variables(self) -> Iterator[ScriptVariable]:
        pickles: dict[int, bytes] = {}
        for (name, user, is_of_class, identity), value in self._variables.items():
            with suppress(UsageError):  # cloudpickle leaves out such members of a class
                if identity not in pickles:
                    pickles[identity] = Splitter(self.lookup).whole(value).data
                yield ScriptVariable(name, user, is_of_class, pickles[identity])

    def part_for(self, value: object) -> tuple[str, Shared] | None:
        """The persistent id and the shared value, if `value` is to be split off."""
        if known := self._parts.get(id(value)):
            return known[1]
        kind: type = type(value)
        if kind in _TEXTS:
            is_leaf, is_likely = True, len(value) >= LARGE_BYTES  # type: ignore[arg-type]
        elif _is_table(kind):
            is_leaf, is_likely = True, _may_be_large(value)
        else:
            is_long = kind in _CONTAINERS and len(value) >= _MANY_ITEMS  # type: ignore[arg-type]
            is_leaf = False
            is_likely = self._splits_containers and (is_long or id(value) in self.arguments)
        if not is_likely or self._copies.total() >= _MAX_PARTS:
            return None
        self._parts[id(value)] = value, None
        if is_leaf and id(value) not in self._leaves:
            self._leaves[id(value)] = value, self._shared(value, splits=False)
        shared = self._leaves[id(value)][1] if is_leaf else self._shared(value, splits=True)
        if shared is None:
            return None
        name = f"{shared.sha256}{self._copies[shared.sha256]}"
        self._copies[shared.sha256] += 1
        self._parts[id(value)] = value, (name, shared)
        return name, shared

    def _shared(self, value: object, *, splits: bool) -> Shared | None:
        pickler = _PartPickler(self, splits=splits)
        part = pickler.part(value)
        if part.slots or len(part.data) < LARGE_BYTES:
            return None
        if splits:
            self._memos.append(pickler.memo.copy())
        return part.as_shared()

    def _attempt(self, value: object) -> PicklePart:
        self._parts = {id(value): (value, None)}
        self._copies.clear()
        self._memos.clear()
        pickler = _PartPickler(self, splits=True)
        part = pickler.part(value)
        if self._memos:
            self._memos.append(pickler.memo.copy())
        return part

    def _is_torn(self) -> bool:
        """Whether two parts hold one changeable object, of which a worker would make two."""
        seen: set[int] = set()
        for memo in self._memos:
            for key in seen.intersection(memo) - self.annotations:
                value = memo[key][1]
                if not (
                    isinstance(value, _COPYABLE) or _is_subclass(type(value), "numpy", "dtype")
                ):
                    return True
            seen.update(memo)
        return False


class _PartPickler(DefinitionPickler):
    def __init__(self, splitter: Splitter, *, splits: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._splitter = splitter
        self._splits = splits
        self._shared: dict[str, Shared] = {}
        self._slots: dict[int, tuple[int, object, object]] = {}
        self._imports: set[str] = set()
        self._definitions: set[Definition] = set()
        self._latest: object = None
        self._function: FunctionType | None = None

    def part(self, value: Any) -> PicklePart:
        if type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value)):
            pickle.dump(value, self._file, protocol=5)  # with no question about each item
        else:
            try:
                self.dump(value)
            except (UsageError, MemoryError):
                raise
            except Exception as error:
                raise self._refusal(error) from error
        slots = {id(one): slot for _, one, slot in self._slots.values()}
        shared = tuple(self._shared.values())
        imports, definitions = frozenset(self._imports), frozenset(self._definitions)
        return PicklePart(self._file.getvalue(), shared, slots, imports, definitions)

    def persistent_id(self, value: Any) -> str | int | None:
        kind = type(value)
        if kind in _SCALARS:
            return None
        if kind in _TEXTS or kind in _CONTAINERS:
            if len(value) < _MANY_ITEMS and id(value) not in self._splitter.arguments:
                return None
        elif (found := value if kind is Shared else self._splitter.lookup(value)) is not None:
            if isinstance(found, Shared):
                mark = FUNCTION_MARK if found is self._splitter.function else ""
                return self._refer(found.sha256 + mark, found)
            return self._slots.setdefault(id(value), (len(self._slots), value, found))[0]
        part = self._splitter.part_for(value) if self._splits else None
        return self._refer(*part) if part else None

    def reducer_override(self, value: Any) -> Any:
        self._latest = value
        self._imports.update(modules_of(value))
        self._definitions.update(definitions_of(value))
        self._splitter.note_variables(value)
        give_stable_id(value, self._name_handle)
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and reduced is not NotImplemented:
            self._function = value
            self._splitter.annotations.add(id(value.__annotations__))
        return reduced

    def _name_handle(self, value: object) -> str | None:
        is_handle = type(value) is Shared or self._splitter.lookup(value) is not None
        return "handle" if is_handle else None

    def _refer(self, name: str, shared: Shared) -> str:
        self._shared.update((one.sha256, one) for one in (shared, *shared.shared))
        self._imports |= shared.imports
        self._definitions |= shared.definitions
        return name

    def _refusal(self, error: Exception) -> UsageError:
        kind = type(self._latest)
        what = f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
        if function := self._function:
            for name in function.__code__.co_names:
                if function.__globals__.get(name, self) is self._latest:
                    what = f"`{name}`, {what} that `{function.__qualname__}` uses,"
        return UsageError(
            f"{what} cannot be sent to a node: {error}",
            "Make it inside the function, or pass the plain data that it is made from.",
        )


@lru_cache(maxsize=1024)
def _is_table(kind: type) -> bool:
    return any(_is_subclass(kind, *table) for table in _TABLES)


def _may_be_large(table: Any) -> bool:
    if type(table).__module__ == "numpy" and table.dtype.kind in "biufc":
        return bool(table.nbytes >= LARGE_BYTES)
    return bool(table.size >= _MANY_ITEMS)


def _is_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))
