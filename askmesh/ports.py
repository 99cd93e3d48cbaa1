"""The seams between trading, the planes and the executors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from pydantic import JsonValue

from askmesh.protocol.approvals import Question
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import Reply, Usage
from askmesh.protocol.folders import FolderChanges
from askmesh.protocol.jobs import Job
from askmesh.protocol.nostr.events import Event
from askmesh.protocol.packs import unpack_files
from askmesh.protocol.progress import RunEvent, Stream
from askmesh.protocol.reports import Failure, Flag, Step, Verdict
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Needs, Task
from askmesh.protocol.wasm import WasmTask
from askmesh.structs import Struct

Data = bytes | Path
OnProgress = Callable[[int, int], None]
"""Hears the bytes done and in all, about once a MiB. Within one call the first never falls."""
Filter = Mapping[str, Any]


class Clock(Protocol):
    def now(self) -> float:
        """For timers: about the Unix time, but never stepping while the process lives."""

    def stamp(self) -> int:
        """For events: the Unix time."""


class Relay(Protocol):
    """All of a mesh's relays, as one."""

    @property
    def online(self) -> bool:
        """Whether some relay is connected and has answered every subscription."""

    @property
    def trouble(self) -> str | None:
        """What keeps events from flowing, in words for the user. None when all is well."""

    @property
    def refusal(self) -> str | None:
        """Set when every relay refuses this identity or its events, so that waiting is no use."""

    @property
    def paced(self) -> bool:
        """Whether rate limits hold our events up, so that more of them would only add to that."""

    @property
    def skew_s(self) -> int:
        """How far this machine's clock is ahead of the relays'. 0 if by little, or unknown."""

    def on_online(self, callback: Callable[[], None]) -> None:
        """Call back each time a relay has connected and answered every subscription."""

    def subscribe(
        self, name: str, filters: Sequence[Filter], on_event: Callable[[Event], None]
    ) -> None:
        """Start or replace a subscription, which survives reconnection.

        Each event comes once, verified, unexpired and matching. A filter without a `limit` is
        paged back until it is caught up.
        """

    def send(self, event: Event, *, urgent: bool = True) -> None:
        """Queue an event for every relay. One that is not urgent goes last, and is shed first."""

    async def publish(self, event: Event) -> None:
        """Send, and return once a relay has taken it. Raises `Unavailable` with the reasons."""

    async def query(self, filters: Sequence[Filter]) -> list[Event]:
        """The stored events that match. Raises `Unavailable` if no relay answers."""


class Bodies(Protocol):
    async def get(self, body: Body) -> Data:
        """The checked bytes: themselves if inline, and otherwise a file."""


class Blobs(Bodies, Protocol):
    """What one job can store and fetch."""

    async def put(self, data: Data) -> Body: ...

    async def read(self, body: Body) -> bytes: ...

    async def put_public(self, data: Data) -> str:
        """Upload in the clear, and return the hash."""

    async def get_public(self, sha256: str) -> Path: ...


class BlobServers(Blobs, Protocol):
    """All of a mesh's blob servers, as one, behind a local cache."""

    async def put(
        self, data: Data, *, in_parts: bool = False, on_progress: OnProgress | None = None
    ) -> Body:
        """Inline if small; otherwise cached, encrypted and uploaded.

        The same bytes give the same body. With `in_parts`, one over 1 MiB travels in parts, so
        that its transfers resume. A 0.1.0 peer cannot read such a body.
        """

    async def get(self, body: Body, on_progress: OnProgress | None = None) -> Data:
        """Raises `Missing` if it needs restoring. That is also an `Outage` if a server is down."""

    async def read(self, body: Body, on_progress: OnProgress | None = None) -> bytes: ...

    def mark_received(self, body: Body) -> None:
        """If it came from the cache, tell the servers. A hub keeps what is still awaited."""

    async def restore(self, body: Body) -> bool:
        """Replace what the servers have lost or damaged. False if the cache lacks the bytes."""

    async def put_again(self, body: Body, data: Data) -> None:
        """Cache the bytes of a body that anyone has made, and upload what the servers lack."""


Reason = str | Callable[[], str]
"""Why a job waits. A function is asked again for each report."""


class Trade(Struct):
    """One award of one job, as settlement sees it."""

    id: str
    buyer: str
    seller: str


class Hold(Struct):
    payment: str
    """Goes to the seller in the accept."""
    spendable_msat: int
    """What the job may cost, once rounding and fees are set aside."""


class Paid(Struct):
    msat: int
    """All that left the buyer, rounding and fees included."""
    key: bytes | None
    """What unseals the report."""
    excess_msat: int = 0
    """What the seller took beyond its bill."""


class Settlement(Protocol):
    """A way to pay. Every method may be repeated for a trade, also after a restart."""

    def lock(self, trade: Trade) -> str:
        """Seller: what the buyer must lock its hold to. Goes in the quote."""

    async def hold(
        self, trade: Trade, lock: str, *, wanted_msat: int, limit_msat: int, time_left_s: float
    ) -> Hold:
        """Buyer: set aside `wanted_msat`, or less, so that never more than `limit_msat` leaves."""

    def outstanding_msat(self) -> int:
        """Buyer: what is locked in holds that have not ended."""

    async def check(self, trade: Trade, payment: str, hold_msat: int, time_left_s: float) -> None:
        """Seller: raise `Invalid` unless the payment backs this trade, and no other."""

    def key(self, trade: Trade) -> bytes | None:
        """Seller: the key to seal the report under, if payment is what reveals it."""

    async def claim(self, trade: Trade, cost_msat: int) -> None:
        """Seller: take the cost, and give the rest back."""

    async def settle(self, trade: Trade, cost_msat: int) -> Paid:
        """Buyer: wait for the claim. Raises `Invalid` if the hold came back unclaimed."""


class Meter(Protocol):
    """A job's fuel, which shares one budget with its children."""

    used: int
    payer: str
    """A member's key. It is empty for every stranger, since a new key costs nothing."""

    @property
    def remaining(self) -> int:
        """What can still be burnt, under both the fuel cap and the budget."""

    def require(self, fuel: int) -> None:
        """Fail the job as `out_of_fuel` or `out_of_budget` unless this much remains."""

    def charge(self, fuel: int) -> None:
        """Burn fuel. If less remains, burn that and fail the job."""

    def reserve(self, fuel: int) -> AbstractContextManager[None]:
        """Keep fuel from concurrent calls and children. Charge what was burnt on leaving."""


class Child(Struct):
    key: str
    """Names the call within its job. Asking again under the same key gives the same child."""
    task: Task
    budget_msat: int | None = None


class Outcome(Struct, frozen=False):
    """What an executor has produced so far. It is delivered however the job ends."""

    output: Data = b""
    stderr: bytes = b""
    exit_code: int | None = None
    files: Data | None = None
    """A pack of the files that come back."""
    stats: tuple[tuple[int, int], ...] = ()
    profile: str = ""
    """What the result depends on besides the job: the sandbox's digest, or the model."""
    trace: list[Step] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    usage: Usage | None = None
    reply: Reply | None = None
    conversation: bytes | None = None
    pins: tuple[str, ...] = ()
    changes: FolderChanges | None = None


class Requester(Struct):
    """On whose behalf a job runs. A child that a node hires from itself has its parent's."""

    key: str | None
    """None for a child that another node hired, which could be working for anyone."""
    is_member: bool
    is_operator: bool = False


class JobContext(Protocol):
    """All that an executor may do. Every limit of a job is enforced behind it."""

    job: Job
    buyer: str
    seller: str
    made_at: int | None
    """When the job was made, if its buyer says."""
    readable: tuple[str, ...]
    """The features that its result may use."""
    patient: bool
    """False if its buyer has another seller to turn to."""
    outcome: Outcome
    journal: list[bytes]
    """What was recorded before a restart. The meter resumes from the last entry."""

    @property
    def requester(self) -> Requester:
        """As the roster stands at this moment."""

    @property
    def meter(self) -> Meter: ...

    @property
    def blobs(self) -> Blobs: ...

    async def sub_ask(self, calls: Sequence[Child]) -> list[Result]:
        """Run children side by side. One that a limit forbids ends `unserved`, with the reason."""

    async def record(self, entry: bytes) -> None:
        """Add to the journal. Returns once it, and all that was audited before it, is saved."""

    def emit(self, event: RunEvent) -> None: ...

    def stream(self, name: Stream, data: bytes) -> None:
        """Show the buyer the next bytes that a program wrote, at any rate and in any pieces.

        `outcome.output` must begin with all that was given as `stdout`. Call it on the event loop.
        """

    def audit(self, kind: str, detail: Mapping[str, JsonValue]) -> None: ...

    async def ask(self, question: Question) -> None:
        """Wait for a person, holding no slot. Fails the job as `halted` unless they approve."""

    async def call_buyer(
        self, key: str, tool: str, arguments: bytes, flags: tuple[Flag, ...]
    ) -> str:
        """Have the buyer call a tool of its own, holding no slot. It does so once for each key.

        With `flags`, the buyer first shows them to a person, who must approve.
        Raises `Invalid` if the call fails, and fails the job if it is denied or in doubt.
        """

    async def reserve(self, needs: Needs) -> None:
        """Wait for this share of the node, and hold it from now on in place of the task's."""

    def working(self) -> AbstractContextManager[None]:
        """Keep the job's share of the node, though another of its calls waits meanwhile."""

    def off_the_clock(self, reason: Reason) -> AbstractContextManager[None]:
        """Stop the job's deadline for the node's one-time work."""


class TaskExecutor(Protocol):
    async def run(self, task: Any, context: JobContext) -> None:
        """Fill in `context.outcome`. Raise `JobFailed` to fail; a timeout or a cancel cancels."""

    @property
    def costs_only_time(self) -> bool:
        """Whether its jobs are as safe to begin and then drop as an isolated task is."""
        return False


@runtime_checkable
class HasTools(Protocol):
    """An executor with tools that only some buyers may use."""

    def tools_for(self, requester: Requester) -> list[str]: ...


class Run(Struct):
    """How a program ended in the sandbox."""

    outcome: Outcome
    fuel_used: int
    error: Failure | None

    def as_result(self) -> Result:
        outcome = self.outcome
        files = unpack_files(_bytes(outcome.files or b""))
        return Result(
            id="",
            executor="wasm",
            status="failed" if self.error else "completed",
            error=self.error,
            output=_bytes(outcome.output),
            fuel_used=self.fuel_used,
            stderr=outcome.stderr,
            exit_code=outcome.exit_code,
            files={path: bytes(content) for path, content in files.items()},
            profile=outcome.profile,
        )


def _bytes(data: Data) -> bytes:
    return data.read_bytes() if isinstance(data, Path) else data


class RunListener(Struct):
    on_output: Callable[[Stream, bytes], None]
    """Hears what a program writes while it runs. A batch's items are not heard."""
    on_stop: Callable[[Run], None]
    """Gets what a cancelled program had made so far, before the cancel goes on."""


class Sandbox(Protocol):
    async def run(self, task: WasmTask, blobs: Bodies, fuel: int) -> Run: ...


class NodeSandbox(Protocol):
    async def run(
        self,
        task: WasmTask,
        blobs: Bodies,
        fuel: int,
        off_the_clock: Callable[[Reason], AbstractContextManager[object]] = nullcontext,
        on_fuel: Callable[[int], None] | None = None,
        listener: RunListener | None = None,
        changes: Sequence[Data] | None = None,
    ) -> Run:
        """Cancelling stops the program, so `on_fuel` hears its total as that grows.

        `changes` are made to the task's files first, and the run's `files` are then its own
        changes, in the same form: see `folder_changes`.
        """
