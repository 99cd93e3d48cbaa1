"""A call on its way through the pool, and a batch of them on its way through the mesh."""

from dataclasses import dataclass
from typing import Any

from askmesh.client.functions.futures import CallFuture
from askmesh.client.functions.values import Value
from askmesh.client.handle import Handle
from askmesh.pickling.calls import PickledCall
from askmesh.protocol.bodies import Body
from askmesh.protocol.environments import Environment
from askmesh.protocol.functions import SEVERAL_SELLERS

_REFERENCE_BYTES = 512  # about what names a large value in a task


@dataclass(slots=True, eq=False)
class WorkerSetup:
    """The Python, packages and modules that a worker needs for a call."""

    environment: Environment
    modules: bytes
    modules_body: Body | None = None
    pinned: Environment | None = None
    """With the versions that its first job resolved."""
    has_failed: bool = False


@dataclass(slots=True, eq=False)
class PendingCall:
    future: CallFuture[Any]
    call: PickledCall
    setup: WorkerSetup
    kind: str
    """Names its function. Calls of one kind are expected to take equally long."""
    held_bytes: int
    inputs: tuple[tuple[Body, Value], ...] = ()
    """The values of the futures among its arguments."""
    number: int = 0
    """Its place among the pool's calls."""
    batches: int = 0
    """How many batches have it now."""
    was_copied: bool = False
    least_msat: int = 0
    """Once it has outgrown a share of the budget, it runs alone on at least this."""
    resends: int = 0
    reused_from: str | None = None
    """The job of an earlier pool that has paid for it."""
    key: bytes | None = None
    position: int | None = None
    claimed_by: str | None = None
    earlier: str | None = None
    """These four are those of a `KeyedItem`."""

    @property
    def wire_bytes(self) -> int:
        inputs = sum(_REFERENCE_BYTES + len(body.data or b"") for body, _ in self.inputs)
        return len(self.call.data) + inputs


@dataclass(slots=True, eq=False)
class PlannedBatch:
    calls: list[PendingCall]
    setup: WorkerSetup
    seller: str | None
    """The one that it is meant for, and then the one that has taken it."""
    sent_at: float
    """Infinite while it waits for its budget and its uploads."""
    expected_s: float | None = None
    copy_of: "PlannedBatch | None" = None
    handle: Handle | None = None
    budget_msat: int = 0
    unwanted_at: float | None = None
    is_withdrawn: bool = False
    has_moved: bool = False
    """If so, `sent_at` is when another node said that it had started."""

    @property
    def values_from(self) -> str | None:
        """The maker of its calls' inputs."""
        makers = {value.maker for call in self.calls for _, value in call.inputs}
        return SEVERAL_SELLERS if len(makers) > 1 else next(iter(makers), None)

    def withdraw(self) -> None:
        if self.handle and not self.is_withdrawn:
            self.handle.withdraw()
        self.is_withdrawn = True
