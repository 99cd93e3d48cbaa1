"""A call as bytes: `CallPickler` captures it on the buyer, and `load` rebuilds it in a worker."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from types import BuiltinFunctionType, FunctionType
from typing import Any

from askmesh.errors import UsageError
from askmesh.pickling.definitions import Definition, fixed_parts
from askmesh.pickling.loader import FUNCTION_MARK, GLOBALS_MARK, SLOTS_HEADER, load
from askmesh.pickling.shared_values import Guard, Lookup, Shared, Splitter
from askmesh.pickling.stable_hash import stable_hash

__all__ = ["CallPickler", "PickledCall", "Shared", "SingleUse", "load"]

_NUMBERS = frozenset({int, float, bool, type(None)})
_SHORT_TEXT = 1024
_KEPT_FUNCTIONS = 64


@dataclass(slots=True)
class PickledCall:
    """A function and its arguments, as they were when they were captured."""

    data: bytes
    shared: tuple[Shared, ...]
    """Every shared value that it needs, at any depth, except those of its slots."""
    slots: tuple[Any, ...]
    """What `lookup` gave for each value whose hash is not known yet."""
    imports: frozenset[str]
    """The modules that it reaches, for `CallNeeds`."""
    definitions: frozenset[Definition]
    digest: str
    """The stable hash if the pickler is `keyed`. `CallNeeds.key` completes it."""

    def add_globals(self, sent: Shared) -> None:
        """`sent` holds the arguments of `apply_globals`."""
        self.data = GLOBALS_MARK + sent.sha256.encode() + self.data
        self.shared += (sent, *sent.shared)
        self.imports |= sent.imports
        self.digest += sent.digest

    def bind(self, hashes: Sequence[str] = ()) -> bytes:
        """The bytes for `load`, given the SHA-256 of the shared value for each slot."""
        if not self.slots:
            return self.data
        return SLOTS_HEADER.pack(b"S", len(hashes)) + "".join(hashes).encode() + self.data


@dataclass(frozen=True, slots=True)
class SingleUse:
    """Marks a callable that no other call has, so that nothing is gained by sending it apart."""

    function: object
    reused: Sequence[object] = ()
    """Values within it that other calls may have too. Each that is large travels once."""


class CallPickler:
    """Captures the calls of one pool, from any thread. What cannot travel is a `UsageError`.

    `lookup` is asked about each object of a type that is not built in. It gives None for an
    ordinary one, a `Shared` for a handle of `put`, and anything else for a future: that becomes
    one of the call's `slots`. `keyed` turns the stable hashes on.
    """

    def __init__(
        self,
        lookup: Lookup = lambda _: None,
        guard: Guard | None = None,
        *,
        keyed: bool = False,
    ) -> None:
        self._lookup = lookup
        self._guard = guard
        self._keyed = keyed
        self._functions: dict[tuple[int, ...], tuple[Shared, list[object]]] = {}

    def share(self, value: object) -> Shared:
        """For `put`. Wherever the result appears in a call, the worker gets the value."""
        shared = self._share(value)
        if shared is None:
            raise UsageError("a value for `put` cannot hold a future", "Pass it to `submit`.")
        return shared

    def whole(self, value: object, *, hashed: bool = False) -> Shared:
        """With no part split off, so that its bytes are all that it holds."""
        part = Splitter(self._lookup).whole(value)
        if part.slots:
            raise UsageError("a future cannot travel in a global")
        return part.as_shared(self._digest(value, part.data) if hashed and self._keyed else "")

    def bundle(self, value: object, held: Sequence[Shared], digest: str) -> Shared:
        """For a value that holds the bytes of other pickles, and so needs what they do."""
        part = Splitter(self._lookup).split(value)
        part.shared += tuple(one for inner in held for one in inner.shared)
        part.imports = part.imports.union(*(inner.imports for inner in held))
        return part.as_shared(digest)

    def function(self, function: object) -> object:
        """Captures a callable once, for the many `dump`s of a `map`."""
        parts = fixed_parts(function)
        if parts is None:
            return self._share(function) or function
        identity = tuple(map(id, parts))
        if (known := self._functions.get(identity)) is None:
            if len(self._functions) >= _KEPT_FUNCTIONS:
                self._functions.clear()
            # The parts are kept so that no other object can take their ids.
            known = self._functions[identity] = self.share(function), parts
        return known[0]

    def dump(
        self, function: object, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
    ) -> PickledCall:
        """`load` of the bound call gives `(function, args, kwargs)`."""
        if isinstance(function, FunctionType | BuiltinFunctionType):  # others are often new
            function = self.function(function)
        single = function if type(function) is SingleUse else None
        function = single.function if single else function
        named = dict(kwargs) if kwargs else {}
        call = function, args, named
        digest = ""
        if type(function) is Shared and _are_small(args) and _are_small(named.values()):
            # Protocol 3 has no frames, so its opcodes can be joined.
            rest = pickle.dumps(args, 3)[2:-1] + (pickle.dumps(named, 3)[2:-1] if named else b"}")
            data = b"\x80\x03P%b\n%b\x87." % ((function.sha256 + FUNCTION_MARK).encode(), rest)
            if self._keyed:
                digest = self._digest(call, data)
            shared = (function, *function.shared)
            return PickledCall(data, shared, (), function.imports, function.definitions, digest)
        splitter = Splitter(self._lookup, None if single else function, self._guard)
        splitter.arguments.update(map(id, single.reused if single else ()))
        part = splitter.split(call, [*args, *named.values()])
        if self._keyed:
            digest = self._digest(call, part.data, part.slots)
        slots = tuple(part.slots.values())
        return PickledCall(part.data, part.shared, slots, part.imports, part.definitions, digest)

    def _share(self, value: object) -> Shared | None:
        part = Splitter(self._lookup, guard=self._guard).split(value)
        if part.slots:
            return None
        return part.as_shared(self._digest(value, part.data) if self._keyed else "")

    def _digest(self, value: object, data: bytes, slots: Iterable[int] = ()) -> str:
        numbers = {slot: number for number, slot in enumerate(slots)}

        def name(one: object) -> str | None:
            found = one if type(one) is Shared else self._lookup(one)
            if found is None:
                return None
            return found.digest if type(found) is Shared else str(numbers[id(one)])

        try:
            return stable_hash(value, name)
        except (
            RecursionError,
            KeyError,
        ):  # these bytes may differ in another process, which is safe
            return sha256(data).hexdigest()


def _are_small(values: Any) -> bool:
    for value in values:
        kind = type(value)
        if not (kind in _NUMBERS or ((kind is str or kind is bytes) and len(value) < _SHORT_TEXT)):
            return False
    return True
