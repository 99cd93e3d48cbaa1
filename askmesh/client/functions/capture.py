"""Captures a call on the thread that submits it, with all that a worker will need for it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet, ref

from askmesh.client.functions.calls import PendingCall, WorkerSetup
from askmesh.client.functions.futures import CallFuture
from askmesh.client.needs.needs import CallNeeds
from askmesh.client.needs.private_values import PrivateValues
from askmesh.client.needs.sent_globals import SentGlobals, Snapshot
from askmesh.pickling.calls import CallPickler, PickledCall
from askmesh.pickling.definitions import ENVIRONMENT_NAMES, Definition
from askmesh.pickling.shared_values import PicklePart, Shared

_CALL_BYTES = 2048  # about what its future takes
_KEPT_SNAPSHOTS = 256

_Snapshots = dict[frozenset[Definition], Snapshot]


@dataclass(frozen=True, slots=True)
class _MapFunction:
    """All the calls of a `map` see the globals that its first does."""

    function: object
    snapshots: _Snapshots = field(default_factory=dict)


class Capture:
    def __init__(
        self,
        packages: Sequence[str],
        initializer: Callable[[], object] | None,
        env: Mapping[str, str | None],
        *,
        keyed: bool,
    ) -> None:
        self._private = PrivateValues(env)
        self.pickler = CallPickler(_slot_for, self._private.check_script, keyed=keyed)
        self.held_bytes = 0
        """Those of every call so far."""
        self._keyed = keyed
        self._new_needs = partial(CallNeeds, packages, self._private.check_data_files)
        self._lock = threading.RLock()
        self._needs = self._new_needs()
        self.setup = WorkerSetup(self._needs.environment, self._needs.modules)
        self._counted: WeakSet[Shared] = WeakSet()
        self._globals = SentGlobals(self.pickler, self._private)
        self._snapshots: _Snapshots = {}
        self.initializer = None if initializer is None else self._share_initializer(initializer)

    def for_map(self, function: object) -> object:
        """Stands for the function in `call`."""
        return _MapFunction(self.pickler.function(function))

    def call(
        self,
        future: CallFuture[Any],
        kind: str,
        function: object,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
    ) -> PendingCall:
        settled: _Snapshots | None = None
        if isinstance(function, _MapFunction):
            settled, function = function.snapshots, function.function
        call = self.pickler.dump(function, args, kwargs)
        if first := self.initializer:
            call.shared += (first, *first.shared)
            call.imports |= first.imports
            call.digest += first.digest
        future.imports, future.definitions = call.imports, call.definitions
        if call.slots:
            future.imports = call.imports.union(*{slot.imports for slot in call.slots})
            future.definitions = call.definitions.union(*{slot.definitions for slot in call.slots})
        with self._lock:
            setup = self._setup_for(future.imports)
            snapshot = self._snapshot(future.definitions, settled)
            if snapshot.large:
                snapshot.latest = ref(future)
            self._require_variables(snapshot, (*args, *(kwargs or {}).values()))
            if sent := snapshot.shared:
                call.add_globals(sent)
                if not sent.imports <= future.imports:
                    future.imports |= sent.imports
                    setup = self._setup_for(future.imports)
            if self._keyed:
                future.digest = self._needs.key(call, [slot.digest for slot in call.slots])
            held_bytes = _CALL_BYTES + len(call.data)
            for shared in call.shared:
                if shared not in self._counted:
                    self._counted.add(shared)
                    held_bytes += len(shared.data)
            self.held_bytes += held_bytes
        return PendingCall(future, call, setup, kind, held_bytes)

    def _share_initializer(self, initializer: Callable[[], object]) -> Shared:
        first = self.pickler.share(initializer)
        self._needs.add(first.imports)
        snapshot = self._globals.take(first.definitions, self._needs)
        self._require_variables(snapshot, ())
        self._globals.of_initializer = snapshot.reads.assigned | snapshot.places
        call = PickledCall(first.data, first.shared, (), first.imports, frozenset(), first.digest)
        if snapshot.shared:
            call.add_globals(snapshot.shared)
        return PicklePart(call.data, call.shared, {}, call.imports, frozenset()).as_shared(
            call.digest
        )

    def _snapshot(self, definitions: frozenset[Definition], settled: _Snapshots | None) -> Snapshot:
        """`settled` are those of the call's `map`, if it has one."""
        if settled and definitions in settled:
            return settled[definitions]
        snapshot = self._snapshots.get(definitions)
        latest = snapshot.latest() if snapshot and settled is None else None
        in_burst = latest is not None and not latest.done()
        if snapshot is None or not self._globals.is_current(snapshot, in_burst=in_burst):
            if len(self._snapshots) >= _KEPT_SNAPSHOTS:
                self._snapshots.clear()
            snapshot = self._snapshots[definitions] = self._globals.take(definitions, self._needs)
        if settled is not None:
            settled[definitions] = snapshot
        return snapshot

    def _require_variables(self, snapshot: Snapshot, arguments: tuple[object, ...]) -> None:
        if not ENVIRONMENT_NAMES.isdisjoint(snapshot.reads.names):
            self._private.require_variables((*sorted(snapshot.reads.strings), *arguments))

    def _setup_for(self, imports: frozenset[str]) -> WorkerSetup:
        if self.setup.has_failed:  # or one package that no node can get would fail all later calls
            self._needs, self._snapshots = self._new_needs(), {}
        needs, last = self._needs, self.setup
        needs.add(imports)
        if needs.environment is not last.environment:
            self.setup = WorkerSetup(needs.environment, needs.modules)
        elif needs.modules is not last.modules:
            self.setup = WorkerSetup(needs.environment, needs.modules, pinned=last.pinned)
        return self.setup


def kind_of(function: Callable[..., object]) -> str:
    """Its name, and after a space what tells it from others of that name."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    return f"{name} {id(getattr(function, '__code__', None))}"


def _slot_for(value: object) -> object:
    return value if isinstance(value, CallFuture) else None
