"""Buys a batch of calls as one job, on its share of the pool's budget."""

import asyncio
import math
import pickle
import secrets
from collections.abc import Iterable
from functools import partial
from weakref import WeakKeyDictionary

from askmesh.client.client import Client
from askmesh.client.functions.calls import PendingCall, PlannedBatch
from askmesh.client.functions.pins import ResolvedPins
from askmesh.client.functions.planner import start_within_s
from askmesh.client.functions.printing import show_note
from askmesh.client.functions.record import PoolRecord
from askmesh.client.functions.values import lost, restore
from askmesh.client.handle import Handle
from askmesh.client.orders import submit
from askmesh.client.shared_budget import BudgetSpent, SharedBudget
from askmesh.client.tasks import TaskDraft
from askmesh.client.terms import Terms, callers_fault, new_job
from askmesh.errors import AskmeshError, JobFailed, Missing, Unavailable
from askmesh.limits import DAY_S, MAX_FUEL, MAX_TIMEOUT_S
from askmesh.market.buyer.map_budget import MAX_IN_FLIGHT, MapBudget
from askmesh.market.buyer.orders import order_for
from askmesh.market.seller.admission import SLOTS_BUSY
from askmesh.pickling.shared_values import Shared
from askmesh.protocol.bodies import Body
from askmesh.protocol.functions import FunctionTask, pack_calls
from askmesh.protocol.messages import MAX_REUPLOADS
from askmesh.protocol.progress import RunEvent
from askmesh.protocol.results import Result
from askmesh.trading.store.keyed_items import claim

_NOTHING = pickle.dumps((int, (), {}))
_SHUN_S = 60.0  # for a node that could not do a job, such as build its Python
_RECOUNT_S = 0.05
_TRIALS = 2
_KEYWORDS = {
    "--budget": "budget_msat",
    "--cpus": "cpus",
    "--gpus": "gpus",
    "--memory": "memory_bytes",
    "--on": "`on`",
    "--timeout": "timeout_s",
}


class BatchJobs:
    def __init__(
        self,
        client: Client,
        template: FunctionTask,
        budget_msat: int,
        max_workers: int | None,
        *,
        trust: bool,
    ) -> None:
        """`template` is every job's task, but for its calls and what they need."""
        self.cost_msat = 0
        self.record = PoolRecord(client.trader)
        self.pins = ResolvedPins(template.pool)
        self._client = client
        self._trader = client.trader
        self._template = template
        self._trust = trust
        self.max_workers = max_workers or 2 * MAX_IN_FLIGHT
        self._terms: Terms = {"timeout_s": min(template.call_timeout_s + DAY_S, MAX_TIMEOUT_S)}
        with callers_fault():
            job = new_job(template, template.calls, {"budget_msat": budget_msat}, None, 0)
        self._order = order_for(job, template)
        self._budget = SharedBudget(budget_msat)
        # Half, since each core has a second batch on its way.
        self._shares = MapBudget(budget_msat // 2, self._order, self._trader.directory)
        self._bodies: WeakKeyDictionary[Shared, Body] = WeakKeyDictionary()
        self._uploads: WeakKeyDictionary[Shared, asyncio.Lock] = WeakKeyDictionary()
        self._shunned_until: dict[str, float] = {}
        self._room: tuple[dict[str, int], int] = {}, 0
        self._counted_at = 0.0
        self._is_tight = False
        self._trials_msat = 0
        """What the batches of unknown cost hold of a tight budget."""

    def slots(self) -> dict[str, int]:
        """How many batches each node runs at once. One in trouble counts only if all are."""
        clock = self._trader.services.clock
        fit, now = self._trader.directory.candidates(self._order, (), clock.stamp()), clock.now()
        well = [
            one for one in fit if not one.silent and self._shunned_until.get(one.seller, 0) < now
        ]
        return {one.seller: one.slots for one in sorted(well or fit, key=lambda one: one.rate)}

    def room(self) -> tuple[dict[str, int], int]:
        """The `slots`, and the most jobs to have at once, as they were a moment ago."""
        now = self._trader.services.clock.now()
        if not self._room[0] or abs(now - self._counted_at) > _RECOUNT_S:
            stamp = self._trader.services.clock.stamp()
            slots = min(max(self._trader.directory.slots(self._order, stamp), 2), MAX_IN_FLIGHT)
            self._room = self.slots(), min(2 * slots, self.max_workers)
            self._is_tight, self._counted_at = self._shares.is_tight(stamp), now
        return self._room

    def may_try(self, running: Iterable[PlannedBatch]) -> bool:
        """On a tight budget, few calls of unknown cost run at once, so that each gets enough."""
        return not self._is_tight or sum(batch.expected_s is None for batch in running) < _TRIALS

    async def buy(self, batch: PlannedBatch, *, is_alone: bool = False) -> Result:
        """A batch with no call has its environment resolved."""
        batch.sent_at = math.inf
        least_msat = batch.calls[0].least_msat if batch.calls else 0
        stamp, meant_for = self._trader.services.clock.stamp(), batch.seller
        share = self._shares.share_msat(MAX_FUEL, least_msat, stamp, is_last=False)
        trial_msat = 0
        if self._is_tight and batch.expected_s is None and not least_msat:
            left_msat = self._budget.left_msat
            wanted_msat = 3 * left_msat // 4 if is_alone else left_msat // _TRIALS
            share = trial_msat = max(share, min(wanted_msat, left_msat - self._trials_msat))
        self._trials_msat += trial_msat
        try:
            result = await self._budget.spend(
                share, partial(self._submit, batch), partial(self._on_event, batch)
            )
        except BudgetSpent:
            raise self._over_budget() from None
        finally:
            self._trials_msat -= trial_msat
        self.cost_msat += result.outlay_msat
        if batch.calls:
            self._shares.learn(result)
        has_moved = meant_for not in (None, result.seller) and not batch.copy_of
        if has_moved and (purchase := self._trader.buyer_driver.find(result.id)):
            until = self._trader.services.clock.now() + _SHUN_S
            self._shunned_until |= dict.fromkeys(purchase.refusals, until)
        return result

    def give_more(
        self, call: PendingCall, batch: PlannedBatch, result: Result, *, is_last: bool
    ) -> bool:
        """Whether a call that outgrew its share of the budget is to run again on a larger one."""
        left_msat = self._budget.left_msat
        call.least_msat = (
            MapBudget.retry_msat(result, batch.budget_msat, left_msat, is_last=is_last) or 0
        )
        return call.least_msat > 0

    async def resend(self, batch: PlannedBatch, result: Result) -> dict[PendingCall, AskmeshError]:
        """Restore what a node found missing. Gives the calls for which that cannot be done."""
        missing = set(result.output.decode(errors="replace").split())
        restored: dict[str, bool] = {}
        failed: dict[PendingCall, AskmeshError] = {}
        batch.setup.modules_body = None
        for call in batch.calls:
            for shared in call.call.shared:
                if shared.sha256 in missing and (body := self._bodies.pop(shared, None)):
                    await self._trader.services.blobs.restore(body)
            call.resends += 1
            if call.resends > MAX_REUPLOADS:
                failed[call] = Missing("the blob servers keep losing the call's arguments")
                continue
            for body, value in call.inputs:
                if body.sha256 in missing and body.sha256 not in restored:
                    restored[body.sha256] = await restore(self._trader, value, call.resends - 1)
                if not restored.get(body.sha256, True):
                    failed[call] = lost(value)
        return failed

    def error_of(self, result: Result) -> AskmeshError:
        """Why a job gave no outcome, in the words of `Executor`."""
        code = result.error.code if result.error else "invalid"
        message = result.error.message if result.error else "the node ran none of the calls"
        for option, keyword in _KEYWORDS.items():
            message = message.replace(option, keyword)
        if code == "out_of_budget":
            return self._over_budget()
        if result.status == "unserved" or code == "node":
            return Unavailable(f"no node can run the call: {message}")
        return JobFailed(code, message)

    def _over_budget(self) -> BudgetSpent:
        return BudgetSpent(
            f"too little is left of the pool's budget of {self._budget.total_msat:,} msat; "
            "budget_msat raises it"
        )

    async def _submit(self, batch: PlannedBatch, budget_msat: int) -> Handle:
        copied = batch.copy_of and batch.copy_of.seller
        draft = TaskDraft(
            await self._task(batch), prefer=batch.seller, avoid=(copied,) if copied else ()
        )
        job_id, db = secrets.token_hex(16), self._trader.services.store.db
        claimed = [] if batch.copy_of else [call for call in batch.calls if call.key]
        for position, call in enumerate(claimed):
            call.position = position
        terms: Terms = {**self._terms, "budget_msat": budget_msat}
        claims = partial(claim, db, claimed, job_id) if claimed else None
        batch.budget_msat, batch.sent_at = budget_msat, self._trader.services.clock.now()
        handle = batch.handle = await submit(
            self._trader, draft, terms, job_id, claims, self.record.start
        )
        for call in claimed:
            call.claimed_by = job_id
        if batch.is_withdrawn:
            handle.withdraw()
        return handle

    async def _task(self, batch: PlannedBatch) -> FunctionTask:
        setup, put = batch.setup, self._client.uploads.put
        if setup.modules and setup.modules_body is None:
            setup.modules_body = await put(setup.modules)
        bodies = {body.sha256: body for call in batch.calls for body, _ in call.inputs}
        for shared in {shared for call in batch.calls for shared in call.call.shared}:
            bodies[shared.sha256] = self._bodies.get(shared) or await self._upload(shared)
        pickles = [
            call.call.bind([body.sha256 for body, _ in call.inputs]) for call in batch.calls
        ] or [_NOTHING]
        name = batch.calls[0].kind.partition(" ")[0][:100] if batch.calls else "the environment"
        small = {name: body.data for name, body in bodies.items() if body.data is not None}
        fields = {
            "name": f"{name} [{len(pickles)} calls]" if len(pickles) > 1 else name,
            "environment": setup.environment if setup.pinned is None else setup.pinned,
            "modules": setup.modules_body,
            "shared": tuple(body for body in bodies.values() if body.blob),
            "calls": await put(pack_calls(pickles, small)),
            "initializer": self._template.initializer if batch.calls else None,
            "values_from": None if self._trust else batch.values_from,
            "start_within_s": start_within_s(batch),
        }
        return self._template.model_copy(update=fields)

    async def _upload(self, shared: Shared) -> Body:
        async with self._uploads.setdefault(shared, asyncio.Lock()):
            if shared not in self._bodies:
                self._bodies[shared] = await self._client.uploads.put(shared.data)
            return self._bodies[shared]

    def _on_event(self, batch: PlannedBatch, event: RunEvent) -> None:
        if event.type == "started" and event.seller != batch.seller:
            batch.seller, batch.sent_at = event.seller, self._trader.services.clock.now()
            batch.has_moved = True
        elif event.type == "note" and SLOTS_BUSY.reason not in event.text:
            show_note(
                f"{self._client.name(batch.seller)}: {event.text}" if batch.seller else event.text
            )
