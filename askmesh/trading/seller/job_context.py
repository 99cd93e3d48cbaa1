"""One job at work on this node: the `JobContext` that its executor is given."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property, partial

from pydantic import JsonValue

from askmesh.errors import Invalid, JobFailed, StorageError, Unavailable, Unsupported
from askmesh.limits import MAX_SETUP_S, MAX_STDERR_BYTES
from askmesh.market.buyer.orders import Order
from askmesh.market.buyer.state import Purchase
from askmesh.market.seller import admission, failures
from askmesh.market.seller.admission import Refusal
from askmesh.market.seller.fuel_meter import FuelMeter
from askmesh.market.seller.machine import Extended, Finished, Sale
from askmesh.ports import Child, Outcome, Reason, Requester, Trade
from askmesh.protocol.approvals import Approval, Question, approval_line
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import PARTS, REUPLOAD, RUN_STATE
from askmesh.protocol.jobs import cost_msat
from askmesh.protocol.offers import Offer
from askmesh.protocol.progress import MAX_EVENT_CHARS, RunEvent, Stream
from askmesh.protocol.reports import Failure, Flag
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Needs, Task
from askmesh.trading.approvals.requests import ApprovalOutcome
from askmesh.trading.buyer.driver import BuyerDriver
from askmesh.trading.seller.buyer_calls import BuyerCalls
from askmesh.trading.seller.children import Children
from askmesh.trading.seller.children_blobs import keep_for_buyer
from askmesh.trading.seller.progress import ProgressReporter
from askmesh.trading.seller.receipts import bill
from askmesh.trading.seller.requesters import first_sale, requester_of
from askmesh.trading.seller.resources import NodeResources
from askmesh.trading.seller.slots import SlotClaim
from askmesh.trading.seller.streams import StreamCutter
from askmesh.trading.store.audit import AuditEntry
from askmesh.trading.store.writer import Write
from askmesh.trading.transfers import Transfers

log = logging.getLogger(__name__)

_SETUP_REPORT_S = 10.0


class RunningJob:
    def __init__(
        self,
        resources: NodeResources,
        sale: Sale,
        offer: Offer,
        on_extended: Callable[[Extended], None],
    ) -> None:
        services = self._services = resources.buyer_driver.services
        self.job, self.buyer, self.made_at = sale.job, sale.buyer, sale.made_at
        self.budget_msat = sale.budget_msat
        self.readable, self.patient = sale.readable, sale.patient
        self.seller = services.keys.public
        self.blobs = self._input_transfers(resources.buyer_driver, sale)
        self.journal, used = resources.sales.journal(sale) if sale.runs > 1 else ([], 0)
        is_cut = sale.budget_msat < sale.job.budget_msat
        is_member = sale.buyer == self.seller or sale.buyer in services.members.roster.members
        self.meter = FuelMeter(
            sale.budget_msat,
            sale.job.fuel_max,
            sale.rate,
            used,
            is_cut=is_cut,
            payer=sale.buyer if is_member else "",
        )
        self.outcome = Outcome()
        self.reporter = ProgressReporter(services, sale, self._spent_so_far_msat)
        self.has_begun = sale.runs > 1
        self._resources = resources
        self._sale = sale
        self._offer = offer
        self._on_extended = on_extended
        self._slot = SlotClaim(resources.slots)
        self.children = Children(
            resources.buyer_driver,
            self.blobs,
            resources.settings,
            sale,
            self.meter,
            self.emit,
            self._set_setup,
        )
        self._streams: dict[Stream, StreamCutter] = {}
        self._has_said_sealed = False
        self._entries = len(self.journal)
        self._task: Task
        self._timeout: asyncio.Timeout | None = None
        self._early_fetch: asyncio.Task[None] | None = None
        self._upload: asyncio.Timeout | None = None
        self._is_stopped = sale.cancelled
        self.is_void = False
        self.open_questions = 0

    async def run(self) -> Finished | Refusal | None:
        """Gives nothing if the sale was closed meanwhile."""
        try:
            error = await self._attempt()
            if isinstance(error, Refusal):
                return error
            self._slot.leave()
            children = await self.children.close()
            finished = None if self.is_void else await self._bill(error, children)
            self.reporter.close(flush=finished is not None)
            return finished
        except StorageError:
            return admission.NO_DISK
        except Exception as error:
            return Refusal(self._failure(error).message)
        finally:
            self._slot.leave()
            self.reporter.close(flush=False)

    @property
    def spent_msat(self) -> int:
        return cost_msat(self.meter.used, self._sale.rate) + self.children.paid_msat

    def _spent_so_far_msat(self) -> int:
        return min(self._sale.budget_msat, self.spent_msat + self.children.running_msat)

    def stop(self, *, void: bool) -> None:
        self._is_stopped, self.is_void = True, self.is_void or void
        self._reschedule()
        if void and self._upload and not self._upload.expired():
            self._upload.reschedule(asyncio.get_running_loop().time())

    def _input_transfers(self, buyer_driver: BuyerDriver, sale: Sale) -> Transfers:
        """What the job uploads is for its children, whose sellers must be able to read it too."""
        services = self._services
        ask_again = partial(buyer_driver.reuploads.request, sale.buyer, sale.trade)
        return Transfers(
            services,
            "the input",
            self._on_slow_transfer,
            lambda trouble: failures.input_retry_s(trouble, self._time_left_s(), self.meter.used),
            ask_again if REUPLOAD in sale.readable else None,
            PARTS in sale.readable
            and buyer_driver.directory.all_have(PARTS, services.clock.stamp()),
        )

    async def _bill(self, error: Failure | None, children: list[Purchase]) -> Finished | None:
        services, sale = self._services, self._sale
        spare_s = max(0, self._time_left_s()) - self.reporter.setup_s
        blobs = Transfers(
            services,
            "the result",
            self._on_slow_transfer,
            lambda trouble: failures.upload_retry_s(trouble, spare_s + self.reporter.setup_s),
            in_parts=PARTS in sale.readable,
        )
        try:
            async with asyncio.timeout(None) as self._upload:
                if children and sale.job.parent is None:  # only a root's buyer may be away
                    is_leg = sale.job.task_type.only_hires
                    await keep_for_buyer(self._resources.buyer_driver, children, is_leg)
                return await bill(
                    services, blobs, sale, self.outcome, error, self.meter.used, children
                )
        except TimeoutError:
            return None  # the buyer has given it up
        finally:
            self._upload = None

    def _on_slow_transfer(self, how_far: str, took_s: float) -> None:
        """A transfer that makes headway is off the job's clock."""
        self._set_setup(self.reporter.setup_s + took_s)
        self.emit(RunEvent(type="note", text=how_far))

    async def _attempt(self) -> Failure | Refusal | None:
        try:
            async with asyncio.timeout(None) as self._timeout:
                self._reschedule()
                if refusal := await self._begin():
                    return refusal
                await self._resources.executors[self.job.executor].run(self._task, self)
        except Exception as error:
            is_stopped = self._is_stopped and self._timeout is not None and self._timeout.expired()
            if isinstance(error, TimeoutError) and not (self.has_begun or is_stopped):
                return admission.SLOTS_BUSY
            return self._failure(error)
        finally:
            self._timeout = None
            self._close_streams()
            if self._early_fetch:
                self._early_fetch.cancel()
        return None

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, TimeoutError) and self._timeout and self._timeout.expired():
            tool = next(iter(self.buyer_calls.unanswered.values()), None)
            return failures.interruption(self.job, tool, is_stopped=self._is_stopped)
        if failure := failures.failure_of(error):
            return failure
        log.error("a job failed unexpectedly", exc_info=error, extra={"job": self.job.id})
        return Failure(code="node", message=f"the node failed with {type(error).__name__}")

    async def _begin(self) -> Refusal | None:
        sale, job = self._sale, self.job
        if sale.runs > 1 and self._time_left_s() <= 0 and not self._is_stopped:
            raise JobFailed("node", "the node was down until the job's time had passed")
        trade = Trade(sale.trade, sale.buyer, self._services.keys.public)
        executors, unpaid = self._resources.executors, None
        try:
            settlement = self._services.settlement(job.pay)
            await settlement.check(trade, sale.payment, sale.budget_msat, self._time_left_s())
        except (Invalid, Unavailable) as error:
            unpaid = error
        if refusal := admission.refuse_start(job, executors, unpaid, is_rerun=self.has_begun):
            return refusal
        queue_s = admission.queue_s(is_patient=sale.patient, has_begun=self.has_begun)
        # A call queues for the model's server instead.
        takes_slot = not (job.task_type.needs_model or job.task_type.only_hires)
        if not takes_slot:
            self._slot.leave()
        elif job.task.data is None:
            await self._slot.take(Needs(), queue_s)  # which bounds the downloads
        try:
            self._task = job.task_type.decode_whole(await self.blobs.read(job.task))
        except Unsupported as unknown:
            return admission.too_old(unknown.message)
        needs = self._task.needs
        if refusal := admission.refuse_needs(needs, self._offer):
            return refusal
        if body := self._task.early_body:
            self._early_fetch = self._services.supervisor.spawn(self._fetch_early(body))
        if self._task.streams_reply and (store := self._services.store).has_staged(sale.key):
            await store.saved(sale.key)  # or a failed save could hand it on after its first words
        if takes_slot:
            await self._slot.take(needs, queue_s)
        self.has_begun = True
        if self._is_stopped or self._time_left_s() <= 0:
            await asyncio.Future()  # the timeout is about to fire
        return None

    async def _fetch_early(self, body: Body) -> None:
        with suppress(Exception):  # the executor tries again, and says what is wrong
            await self._services.blobs.get(body)

    def _time_left_s(self) -> float:
        return self._sale.deadline + self.reporter.setup_s - self._services.clock.now()

    def _reschedule(self) -> None:
        if self._timeout and not self._timeout.expired():
            left_s = 0 if self._is_stopped else self._time_left_s()
            self._timeout.reschedule(asyncio.get_running_loop().time() + left_s)

    def _set_setup(self, setup_s: float) -> None:
        if (setup_s := min(setup_s, MAX_SETUP_S)) > self.reporter.setup_s:
            self.reporter.setup_s = setup_s
            self._reschedule()
            self._on_extended(Extended(setup_s))

    # What the executor sees

    @property
    def requester(self) -> Requester:
        return requester_of(
            self._first_sale, self._services.keys.public, self._services.members.roster
        )

    @cached_property
    def _first_sale(self) -> Sale:
        return first_sale(self._sale, self._resources.buyer_driver, self._resources.sales)

    async def sub_ask(self, calls: Sequence[Child]) -> list[Result]:
        async with self._slot.released():
            return await self.children.ask(self._task, calls, self._time_left_s())

    def hire(self, order: Order, claim: Write | None) -> None:
        """Start a child for an executor that places its own orders, and follows them itself."""
        self.children.hire(order, claim, self._time_left_s())

    async def reserve(self, needs: Needs) -> None:
        await self._slot.take(needs)

    def working(self) -> AbstractContextManager[None]:
        return self._slot.kept()

    async def record(self, entry: bytes) -> None:
        self._entries += 1
        save = partial(
            self._resources.sales.record, self._sale, self._entries, self.meter.used, entry
        )
        if not self.is_void:
            self._services.store.stage(save, self._sale.key)
        await self._services.store.saved(self._sale.key)

    def emit(self, event: RunEvent) -> None:
        if self._sale.may_show(event):
            self.reporter.add(event)
        elif event.is_stream and not self._has_said_sealed:
            self._has_said_sealed = True
            self.emit(RunEvent(type="note", text="its output is sealed until it is paid for"))

    def stream(self, name: Stream, data: bytes) -> None:
        if self._sale.takes_streams:
            if name not in self._streams:
                self._streams[name] = StreamCutter(name, self.emit)
            self._streams[name].write(data)

    def _close_streams(self) -> None:
        for stream in self._streams.values():
            stream.close()
        # The result has only the last of a long standard error, and does not say where that starts.
        if "stderr" in self._streams and len(self.outcome.stderr) >= MAX_STDERR_BYTES:
            self._streams["stderr"].mark_end()

    def audit(self, kind: str, detail: Mapping[str, JsonValue]) -> None:
        """It is saved within a moment, and no later than the next `record`."""
        entry = AuditEntry(self._services.clock.now(), self.job.id, kind, detail)
        self._services.store.audit_unhurried(entry, self._sale.key)

    async def ask(self, question: Question) -> None:
        earlier = self._resources.approvals.earlier_approval(question, self.buyer, self._sale.trade)
        decision = earlier or await self._wait_for_ruling(question)
        self.audit("decision", {"step": question.step, "tool": question.action, **asdict(decision)})
        if not decision.approved:
            raise JobFailed("halted", decision.reason)

    async def _wait_for_ruling(self, question: Question) -> ApprovalOutcome:
        async with self._slot.released():
            with self._long_wait():
                return await self._resources.approvals.ask(
                    question,
                    self.job,
                    self.buyer,
                    self._sale.trade,
                    self._time_left_s(),
                    self._tell_approval,
                )

    def _tell_approval(self, approval: Approval) -> None:
        text = approval_line(approval, self._resources.buyer_driver.directory.name)
        told = approval if RUN_STATE in self.readable else None
        self.emit(RunEvent(type="note", text=text[:MAX_EVENT_CHARS], approval=told))

    @contextmanager
    def _long_wait(self) -> Iterator[None]:
        self.open_questions += 1
        self._resources.changed.set()
        try:
            yield
        finally:
            self.open_questions -= 1

    @cached_property
    def buyer_calls(self) -> BuyerCalls:
        driver = self._resources.buyer_driver
        stop_clock = partial(self.off_the_clock, None)
        return BuyerCalls(driver, self.blobs, self._sale, self.emit, self._long_wait, stop_clock)

    async def call_buyer(
        self, key: str, tool: str, arguments: bytes, flags: tuple[Flag, ...]
    ) -> str:
        self.reporter.announce()  # a buyer ignores the calls of a job that it has not seen start
        async with self._slot.released():
            try:
                return await self.buyer_calls.call(key, tool, arguments, flags)
            except (Invalid, Unavailable) as error:
                failure = error  # the job goes on, so it takes its slot again
        raise failure

    @contextmanager
    def off_the_clock(self, reason: Reason | None) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        began_at, before_s = loop.time(), self.reporter.setup_s
        timer: asyncio.TimerHandle

        def extend() -> None:
            """Stay a little ahead, so that neither side's deadline passes between two reports."""
            nonlocal timer
            spent_s = loop.time() - began_at
            self._set_setup(before_s + spent_s + _SETUP_REPORT_S + 3)
            if text := reason() if callable(reason) else reason:
                self.emit(RunEvent(type="note", text=f"{text} ({spent_s:.0f} s)"))
            timer = loop.call_later(_SETUP_REPORT_S, extend)

        timer = loop.call_later(0, extend)
        try:
            yield
        finally:
            timer.cancel()
