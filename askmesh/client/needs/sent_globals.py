"""Captures the globals of the user's modules that a call reads, as they are at the call."""

import pickle
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from askmesh.client.needs.bindings import STAR, Bound
from askmesh.client.needs.global_reads import Found, GlobalReads
from askmesh.client.needs.needs import CallNeeds
from askmesh.client.needs.origins import MACHINE
from askmesh.client.needs.plain_data import ATOMS
from askmesh.client.needs.private_values import PrivateValues
from askmesh.errors import UsageError
from askmesh.limits import MIB
from askmesh.pickling.calls import CallPickler, Shared
from askmesh.pickling.definitions import Definition
from askmesh.pickling.module_globals import ABSENT, Place, SentGlobal, attributes

_RECHECKED_BYTES = MIB  # a larger value is too slow to pickle again for each call of a burst
_DEFINITIONS = (type, FunctionType, BuiltinFunctionType, ModuleType)
_ADVICE = "Set it in the pool's `initializer`, or pass it as an argument."


@dataclass(slots=True)
class Snapshot:
    reads: GlobalReads
    shared: Shared | None = None
    """What a worker applies before the call."""
    places: set[Place] = field(default_factory=set)
    changeable: list[tuple[Callable[[], bytes], bytes]] = field(default_factory=list)
    large: list[tuple[Callable[[], bytes], bytes]] = field(default_factory=list)
    """The same, with a hash in place of the pickle."""
    latest: Callable[[], Future[Any] | None] = lambda: None
    """A weak reference to the last call that was given it."""


class SentGlobals:
    def __init__(self, pickler: CallPickler, private: PrivateValues) -> None:
        self.of_initializer: set[Place] = set()
        """Calls leave these as the initializer has made them."""
        self._pickler = pickler
        self._private = private

    def is_current(self, snapshot: Snapshot, *, in_burst: bool) -> bool:
        if not snapshot.reads.is_current():
            return False
        with suppress(Exception):  # it no longer pickles, and `take` says why
            return all(dump() == data for dump, data in snapshot.changeable) and (
                in_burst or all(sha256(dump()).digest() == known for dump, known in snapshot.large)
            )
        return False

    def take(self, roots: frozenset[Definition], needs: CallNeeds) -> Snapshot:
        snapshot = Snapshot(reads := GlobalReads(needs.source_of, roots))
        _refuse_computed_names(reads, needs)
        sent, parts = list[SentGlobal](), list[Shared]()
        cached = {
            cache: GlobalReads(needs.source_of, [function]).read
            for cache, function in reads.caches.items()
        }
        flags = {place for place, found in reads.read.items() if _is_once_flag(found, reads)}
        for place in sorted(reads.read, key=lambda one: (one in flags, one)):
            if place in flags and not _has_sent_its_work(place, snapshot):
                continue
            above = {place[:end] for end in range(2, len(place) + 1)}
            if above & self.of_initializer or above & snapshot.places:
                continue
            if chosen := self._choose(reads.read[place], snapshot, needs):
                caches = tuple(sorted(cache for cache, read in cached.items() if place in read))
                sent.append(chosen[0]._replace(caches=caches))
                parts.append(chosen[1])
                snapshot.places.add(place)
        if sent:
            named = [
                f"{one.place} {one.holders} {part.digest}"
                for one, part in zip(sent, parts, strict=True)
            ]
            digest = sha256(" ".join(named).encode()).hexdigest()
            # A worker keeps plain tuples loaded from call to call.
            folders = (*sorted(needs.folders), *_own_folders())
            snapshot.shared = self._pickler.bundle(
                (folders, tuple(map(tuple, sent))), parts, digest
            )
        return snapshot

    def _choose(
        self, found: Found, snapshot: Snapshot, needs: CallNeeds
    ) -> tuple[SentGlobal, Shared] | None:
        value, place, reads = found.value, found.place, snapshot.reads
        bound = _bound(place, needs)
        is_as_written = _is_same(value, bound)
        if _is_left_to_import(found, bound) or (is_as_written and place[-1].endswith("defaults__")):
            return None
        origins = needs.origins_of(place, value)
        if MACHINE in origins and (type(value) in ATOMS or isinstance(value, Path)):
            return None
        is_literal = not isinstance(bound, Bound)
        is_replaced = bound is Bound.NOWHERE or (is_literal and type(value) is not type(bound))
        name = ".".join(place)
        if not (is_replaced or place in reads.with_data):
            self._private.require_secrets(name, origins)
            return None
        kinds = (None if isinstance(one, _DEFINITIONS) else type(one) for one in found.holders)
        sent = SentGlobal(place, tuple(kinds), b"", is_as_written)
        if value is ABSENT:
            return sent, self._pickler.whole(name)
        try:
            part = self._pickler.whole(value, hashed=True)
        except UsageError as error:
            if not is_replaced or place in reads.assigned:  # the code makes its own
                return None
            refusal = f"{name} was set at run time, and {error.message}. {_ADVICE}"
            sent = sent._replace(refusal=refusal, kind=type(value).__qualname__)
            return sent, self._pickler.whole(name)
        if not is_as_written:
            is_set_later = (is_literal or bound is Bound.NOWHERE) and not origins
            if not self._private.may_send(
                name, value if is_set_later else None, part.data, origins, needs
            ):
                return None
            self._private.refuse_credentials(name, value, reads.is_own)
        if not (type(value) in ATOMS or isinstance(value, _DEFINITIONS)):
            dump, data = self._watch(value, part)
            if len(data) <= _RECHECKED_BYTES:
                snapshot.changeable.append((dump, data))
            else:
                snapshot.large.append((dump, sha256(data).digest()))
        return sent._replace(data=part.data), part

    def _watch(self, value: object, part: Shared) -> tuple[Callable[[], bytes], bytes]:
        """The standard pickler is much quicker, but does not look into the script's functions."""
        if not (part.shared or any(type(one) is tuple for one in part.definitions)):
            with suppress(Exception):
                return partial(pickle.dumps, value), pickle.dumps(value)
        return lambda: self._pickler.whole(value).data, part.data


def _bound(place: Place, needs: CallNeeds) -> object:
    """The literal that the source gives it, or else a `Bound`."""
    source = needs.source_of(place[0])
    bindings = source.bindings if source else {}
    for end in range(len(place), 1, -1):
        if place[1:end] in bindings:
            bound = bindings[place[1:end]]
            for name in place[end:]:
                bound = bound.get(name, Bound.COMPUTED) if type(bound) is dict else Bound.COMPUTED
            return bound
    return Bound.COMPUTED if STAR in bindings else Bound.NOWHERE


def _is_once_flag(found: Found, reads: GlobalReads) -> bool:
    is_raised = found.value is True and found.place in reads.assigned
    return is_raised and found.place[-1] in reads.once_flags


def _has_sent_its_work(flag: Place, snapshot: Snapshot) -> bool:
    """If not, the flag would tell a worker that it has done what only the caller has."""
    beside = {(*flag[:-1], name) for name in snapshot.reads.once_flags[flag[-1]]}
    made = beside & snapshot.reads.read.keys()
    return bool(made) and made <= snapshot.places


def _is_left_to_import(found: Found, bound: object) -> bool:
    """Whether it is the module, function or class that the source has under this name."""
    value = found.value
    if isinstance(value, ModuleType):
        return bound is Bound.DEFINED or value.__name__ == ".".join(found.place)
    if bound is not Bound.DEFINED or not isinstance(value, _DEFINITIONS):
        return False
    return value.__module__ != "__main__" and value.__name__ == found.place[-1]


def _is_same(value: object, literal: object) -> bool:
    """Where `==` would take 1 for 1.0, and would run the user's code."""
    if type(value) is not type(literal) or isinstance(literal, Bound):
        return False
    if isinstance(value, dict) and isinstance(literal, dict):
        return len(value) == len(literal) and all(map(_is_same, value.items(), literal.items()))
    if isinstance(value, list | tuple) and isinstance(literal, list | tuple):
        return len(value) == len(literal) and all(map(_is_same, value, literal))
    return value == literal


def _refuse_computed_names(reads: GlobalReads, needs: CallNeeds) -> None:
    """To send every global that such code could read would send secrets that it does not."""
    for module in sorted(reads.looked_into):
        holder = sys.modules[module]
        for name, value in list(attributes(holder).items()):
            if name.startswith("__") or (module, name) in reads.read:
                continue
            reads.links[id(holder), name] = holder, name, value
            bound = _bound((module, name), needs)
            is_known = type(bound) in ATOMS or (bound is Bound.NOWHERE and type(value) in ATOMS)
            if is_known and not _is_same(value, bound) and (module, name) not in reads.assigned:
                raise UsageError(
                    f"{module}.{name} was set at run time, and the code looks up that module's "
                    "globals by a computed name, so askmesh cannot tell whether to send it",
                    _ADVICE,
                )


def _own_folders() -> list[str]:
    folders = []
    finders: tuple[Callable[[], Path], ...] = (Path.cwd, Path.home)
    for find in finders:
        with suppress(OSError, RuntimeError):
            folders.append(str(find()))
    return folders
