"""Takes a pool's calls from their submission to their ending, on the client's event loop."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from askmesh.client.client import Client
from askmesh.client.functions.calls import PendingCall, PlannedBatch, WorkerSetup
from askmesh.client.functions.jobs import BatchJobs
from askmesh.client.functions.keys import CallKeys
from askmesh.client.functions.outcomes import CallOutput, ending_of
from askmesh.client.functions.planner import BatchPlanner
from askmesh.client.functions.values import Value
from askmesh.errors import AskmeshError, Unavailable
from askmesh.protocol.functions import MISSING_VALUE, SEVERAL_SELLERS, CallOutcome, unpack_outcomes
from askmesh.protocol.results import Result
from askmesh.supervisor import ChildTasks, child_tasks
from askmesh.trading.store.writer import Conflict

_TICK_S, _LONE_NODE_TICK_S, _MOST_TICK_S = 0.02, 0.25, 1.0
_GATHER_S = 0.005
_SHORT_S = 0.75
_LOSER_S = 3.0
"""How long a short batch that nobody needs may go on, since a cancel costs a warm worker."""
_CANCEL_S = 1.0  # for cancelled jobs to say what they cost


class Dispatcher:
    """Any thread may call `add`, `gathering`, `abandon`, `abort` and `close`."""

    _tasks: ChildTasks

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        client: Client,
        jobs: BatchJobs,
        keys: CallKeys | None,
        *,
        trust: bool,
    ) -> None:
        self.open: set[PendingCall] = set()
        self.released_bytes = 0
        """The `held_bytes` of the calls that have ended."""
        self._failure: BaseException | None = None
        self._loop = loop
        self._client = client
        self._clock = client.trader.services.clock
        self._jobs = jobs
        self._record = jobs.record
        self._record.on_cancel = self._cancel
        self._keys = keys
        self._trust = trust
        self._planner = BatchPlanner()
        self._output = CallOutput()
        self._arrived: deque[PendingCall] = deque()
        self._queue: deque[PendingCall] = deque()
        self._running: dict[PlannedBatch, None] = {}
        self._reusing: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._is_woken = False
        self.is_closing = False

    def add(self, call: PendingCall) -> None:
        """One thread at a time."""
        call.number, self._record.calls = self._record.calls, self._record.calls + 1
        if not call.number:
            self._soon(partial(self._record.open_with, call))
        self.open.add(call)
        if self._failure:
            self._end(call, self._failure)
        elif call.call.slots:
            self._soon(partial(self._await_inputs, call, 0))
        else:
            self._arrived.append(call)
            if not self._is_woken:
                self._is_woken = True
                self._soon(self._changed.set)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Calls added in the block wait a moment for its end, or the first would go singly."""
        self._is_woken = True
        self._soon(partial(self._loop.call_later, _GATHER_S, self._changed.set))
        try:
            yield
        finally:
            self._soon(self._changed.set)

    def abandon(self, calls: Iterable[PendingCall]) -> None:
        """Cancel calls, even those that run."""
        self._soon(partial(self._abandon, list(calls)))

    def abort(self) -> None:
        """Cancel every call and every job."""
        self._soon(partial(self._abort, list(self.open)))

    def close(self) -> None:
        """`run` returns once every call has ended."""
        self.is_closing = True
        self._soon(self._changed.set)

    async def run(self) -> None:
        try:
            async with self._client.supervised(), child_tasks() as self._tasks:
                while self.open or not self.is_closing:
                    await self._step()
                for batch in self._running:
                    batch.withdraw()
                if self._tasks.running:
                    await asyncio.wait(self._tasks.running, timeout=_CANCEL_S)
        except Exception as error:
            self._failure = error
            self._fail(list(self.open), error)
        await self._record.finish()

    async def _step(self) -> None:
        self._changed.clear()
        self._is_woken = False
        self._admit([self._arrived.popleft() for _ in range(len(self._arrived))])
        try:
            if self._queue:
                await self._client.connected()
            self._dispatch()
        except Unavailable as error:
            self._fail_queued(error)
        if self.open or not self.is_closing:
            tick_s = self._tick_s() if self._running else None
            timer = tick_s and self._loop.call_later(tick_s, self._changed.set)
            await self._changed.wait()
            if timer:
                timer.cancel()

    def _tick_s(self) -> float:
        """Time alone changes a plan quickly only if a late batch can go to another node."""
        least_s = _TICK_S if len(self._jobs.room()[0]) > 1 else _LONE_NODE_TICK_S
        age_s = self._clock.now() - max(batch.sent_at for batch in self._running)
        return min(max(age_s / 8, least_s), _MOST_TICK_S)

    def _soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop is closed, so every call has ended
            self._loop.call_soon_threadsafe(callback)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.start(work)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    def _await_inputs(self, call: PendingCall, first: int) -> None:
        """Waits for the futures among its arguments, one after another from the `first`."""
        self._changed.set()
        for at in range(first, len(slots := call.call.slots)):
            if not slots[at].done():
                slots[at].when_done(partial(self._soon, partial(self._await_inputs, call, at)))
                return
            if error := slots[at].failure():
                self._end(call, error)
                return
        values = [future.value() for future in slots]
        call.inputs = tuple((value.body, value) for value in values)
        self._arrived.append(call)

    def _admit(self, calls: Sequence[PendingCall]) -> None:
        if self._keys is None:
            self._queue.extend(calls)
            return
        by_job = defaultdict[str, list[PendingCall]](list)
        for call in calls:
            self._keys.look_up(call)
            (by_job[call.earlier] if call.earlier else self._queue).append(call)
        for job_id, earlier in by_job.items():
            task = self._start(self._reuse(self._keys, job_id, earlier))
            self._reusing.add(task)
            task.add_done_callback(self._reusing.discard)

    def _dispatch(self) -> None:
        if not (self._queue or self._running):
            return
        (slots, most), now = self._jobs.room(), self._clock.now()
        while self._has_queued() and len(self._running) < most:
            setup = self._queue[0].setup
            setup.pinned = setup.pinned or self._jobs.pins.find(setup.environment, slots)
            if setup.pinned is None or not slots:
                # With no node that fits, this job finds out why.
                if all(batch.calls for batch in self._running):
                    self._send(PlannedBatch([], setup, None, now))
                break
            if not (self._planner.knows(self._queue[0].kind) or self._jobs.may_try(self._running)):
                break
            if (batch := self._planner.next_batch(self._queue, slots, self._running, now)) is None:
                break
            batch.calls = [call for call in batch.calls if self._claim(call)]
            if batch.calls:
                self._send(batch)
        if not self._queue and len(slots) > 1 and len(self._running) < most:
            for copy in list(self._planner.copies(slots, self._running, now)):
                self._send(copy)
        for batch in self._running:
            self._withdraw_if_useless(batch, now)

    def _has_queued(self) -> bool:
        while self._queue and self._queue[0].future.done():
            self._release(self._queue.popleft())
        return bool(self._queue)

    def _claim(self, call: PendingCall) -> bool:
        if not (is_wanted := call.future.claim()):
            self._release(call)
        return is_wanted

    def _withdraw_if_useless(self, batch: PlannedBatch, now: float) -> None:
        if batch.is_withdrawn or not batch.calls:
            return
        is_late = now > batch.sent_at + 2 * (batch.expected_s or 0) + _SHORT_S
        if self.open.isdisjoint(batch.calls):
            if batch.unwanted_at is None:
                batch.unwanted_at = now
                self._planner.learn_of_loss(batch, now)
            is_short = batch.expected_s is not None and batch.expected_s < _SHORT_S
            if not is_short or now > batch.sent_at + _LOSER_S:
                batch.withdraw()
        elif self._queue and batch.copy_of in self._running and is_late:
            batch.withdraw()  # so the call is long on any node, and others need the core

    def _send(self, batch: PlannedBatch) -> None:
        self._running[batch] = None
        for call in batch.calls:
            call.batches += 1
        self._start(self._complete(batch) if batch.calls else self._resolve(batch))

    async def _resolve(self, batch: PlannedBatch) -> None:
        setup = batch.setup
        try:
            result = await self._jobs.buy(batch)
            if result.status == "completed":
                setup.pinned = setup.environment.pinned(result.pins)
                self._jobs.pins.add(setup.environment, self._jobs.slots(), setup.pinned)
            elif not batch.is_withdrawn:
                raise self._jobs.error_of(result)
        except (AskmeshError, ValueError) as error:
            setup.has_failed = True
            self._fail_queued(error, setup)
        finally:
            del self._running[batch]

    async def _complete(self, batch: PlannedBatch) -> None:
        """The calls that it leaves without an ending go to the front of the queue."""
        again = self._queue
        try:
            await self._read(batch, await self._jobs.buy(batch, is_alone=len(self.open) == 1))
        except Conflict:
            again = self._arrived  # to find the run that has claimed them
        except AskmeshError as error:
            if not batch.copy_of:
                self._fail([call for call in batch.calls if call.batches == 1], error)
        del self._running[batch]
        for call in reversed(batch.calls):
            call.batches -= 1
            if not call.batches and call in self.open:
                call.was_copied = False
                again.appendleft(call)

    async def _read(self, batch: PlannedBatch, result: Result) -> None:
        code = result.error and result.error.code
        if code == MISSING_VALUE:
            for call, error in (await self._jobs.resend(batch, result)).items():
                self._end(call, error)
            return
        outcomes = unpack_outcomes(result.output)
        seconds, won = defaultdict[str, list[float]](list), dict[int, PendingCall]()
        seller = result.seller or SEVERAL_SELLERS
        maker = seller if batch.values_from in (None, seller) else SEVERAL_SELLERS
        if outcomes and not batch.has_moved:
            took_s = self._clock.now() - batch.sent_at
            self._planner.learn_trip(seller, took_s - sum(one.seconds for one in outcomes))
        for position, (call, outcome) in enumerate(zip(batch.calls, outcomes, strict=False)):
            seconds[call.kind].append(outcome.seconds)
            if call in self.open:
                won[position] = call
                await self._deliver(call, outcome, Value(outcome.payload, result.id, maker))
        for kind, measured in seconds.items():
            self._planner.learn(kind, seller, measured)
        if self._keys and batch.copy_of and won:
            self._keys.move(won, result.id)
        if outcomes or batch.is_withdrawn or batch.copy_of:
            return
        if code != "out_of_budget":
            self._jobs.pins.forget(batch.setup.environment, self._jobs.slots())
            raise self._jobs.error_of(result)
        first = batch.calls[0]
        # While no call of its kind has ended, what is kept back for the others may serve none.
        is_untried = not self._planner.knows(first.kind)
        is_last = all(
            one is first or (is_untried and one.kind == first.kind) for one in list(self.open)
        )
        if first.batches == 1 and not self._jobs.give_more(first, batch, result, is_last=is_last):
            self._end(first, self._jobs.error_of(result))

    async def _reuse(self, keys: CallKeys, job_id: str, calls: list[PendingCall]) -> None:
        try:
            outcomes = await keys.earlier_outcomes(job_id, calls)
        except Unavailable as error:
            self._fail(calls, error)
            return
        for call, outcome in zip(calls, outcomes, strict=True):
            call.earlier = None
            if outcome is None:
                self._queue.append(call)
            elif self._claim(call):
                call.reused_from = job_id
                await self._deliver(call, outcome, Value(outcome.payload, job_id))

    async def _deliver(self, call: PendingCall, outcome: CallOutcome, value: Value) -> None:
        ending = await ending_of(self._client.trader, outcome, value, trust=self._trust)
        if (outcome.stdout or outcome.stderr) and call in self.open:
            self._output.show(outcome)
        call.future.seconds = outcome.seconds
        self._end(call, ending)

    def _abandon(self, calls: list[PendingCall]) -> None:
        for call in calls:
            if call.future.cancel():
                self._release(call)
        self._fail(calls, CancelledError("the call was stopped while it ran"))
        self._changed.set()

    def _abort(self, calls: list[PendingCall]) -> None:
        self._abandon(calls)
        for batch in self._running:
            batch.withdraw()
        for task in self._reusing:
            task.cancel()

    def _cancel(self) -> None:
        """Another process has cancelled the pool's job, so later calls do not run either."""
        self._failure = CancelledError(f"job {self._record.id[:8]} was cancelled")
        self._abort(list(self.open))
        self._start(self._record.finish())

    def _fail_queued(self, error: BaseException, setup: WorkerSetup | None = None) -> None:
        self._fail([call for call in self._queue if setup in (None, call.setup)], error)

    def _fail(self, calls: Iterable[PendingCall], error: BaseException) -> None:
        for call in calls:
            self._end(call, error)

    def _end(self, call: PendingCall, ending: Value | BaseException) -> None:
        self._release(call, ending)
        call.future.end(ending)

    def _release(self, call: PendingCall, ending: Value | BaseException | None = None) -> None:
        if call in self.open:
            self._record.end_call(call, ending)
            self.open.remove(call)
            self.released_bytes += call.held_bytes
