"""Drives a node's sales."""

import logging
from collections import Counter
from contextlib import suppress
from functools import partial

from askmesh.backoff import FOREVER, Backoff, doubling
from askmesh.errors import AskmeshError, Invalid, StorageError, Unavailable
from askmesh.limits import DAY_S
from askmesh.market.buyer.tool_callers import may_call
from askmesh.market.effects import Resumed
from askmesh.market.seller import admission, machine
from askmesh.market.seller.admission import Refusal, SellerStatus
from askmesh.market.seller.machine import Claimed, Effect, Finished, Input, Sale, sale_key
from askmesh.ports import HasTools, Requester, Trade
from askmesh.protocol.asks import Ask, job_of, read_ask
from askmesh.protocol.buyer_tools import ToolReply, ToolRequest
from askmesh.protocol.features import QUOTED_TOOLS
from askmesh.protocol.messages import MAX_QUOTED_TOOLS, Accept, Progress, Quote, Settled, ToSeller
from askmesh.protocol.nostr.events import Event
from askmesh.protocol.offers import Offer
from askmesh.protocol.payment import Pay
from askmesh.protocol.receipts import Receipt, sign_public_receipt, sign_receipt
from askmesh.supervisor import Crashed
from askmesh.trading.driver import Driver, tally
from askmesh.trading.seller.job_context import RunningJob
from askmesh.trading.seller.resources import NodeResources
from askmesh.trading.store import ledger
from askmesh.trading.store.audit import AuditEntry

log = logging.getLogger(__name__)

_CLAIM_FOR_S = 7 * DAY_S


class SellerDriver(Driver[Sale, Input, Effect]):
    def __init__(self, resources: NodeResources, offer: Offer) -> None:
        super().__init__(resources.buyer_driver.services)
        self.resources = resources
        self.offer = offer
        self.works: dict[str, RunningJob] = {}
        self.declined = 0
        self._is_draining = False
        self._held_msat: Counter[str] = Counter()
        self._admitted: set[str] = set()  # but not yet saved, so that no slot counts them
        self._spoiled: set[str] = set()  # by a failed save, and still to be closed
        self._working = 0

    def resume(self) -> None:
        for sale in self.resources.sales.open():
            self.drive(sale.key, sale, Resumed())

    def adopt_purchases(self) -> None:
        """Look after what dead processes left, and cancel any child whose parent has ended."""
        buyer_driver = self.resources.buyer_driver
        buyer_driver.adopt_all()
        for job_id, child in list(buyer_driver.states.items()):
            if child.order.job.parent and child.cancelled_at is None:
                parent = self.states.get(child.order.part_of or "")
                if not (parent and parent.is_working):
                    buyer_driver.cancel(job_id)

    async def drain(self) -> None:
        """Take no more work, hand back what has not begun, and wait for the rest.

        A job that waits for a person is not waited for, since its question outlives a restart.
        """
        self._is_draining = True
        for key, work in list(self.works.items()):
            if refusal := admission.refuse_on_drain(work.job, has_begun=work.has_begun):
                self.feed(key, refusal)
        while self._working > sum(work.open_questions > 0 for work in self.works.values()):
            self.resources.changed.clear()
            await self.resources.changed.wait()
        await self.services.store.drain()

    def on_ask(self, event: Event) -> None:
        ask = read_ask(event)
        status = self._status(event.pubkey, ask.pay)
        if refusal := admission.refuse_ask(event, ask, status):
            self._decline(event.pubkey, ask.trade, refusal)
            return
        trade = Trade(ask.trade, event.pubkey, self.services.keys.public)
        lock, rate = self.services.settlement(ask.pay).lock(trade), self.offer.rates[ask.executor]
        tools = self._quoted_tools(event.pubkey, ask)
        quote = Quote(trade=ask.trade, rate=rate, busy=status.busy, lock=lock, tools=tools)
        self.services.sender.send(event.pubkey, quote)

    def _quoted_tools(self, buyer: str, ask: Ask) -> tuple[str, ...]:
        executor, me = self.resources.executors.get(ask.executor), self.services.keys.public
        if QUOTED_TOOLS not in ask.features or not isinstance(executor, HasTools):
            return ()
        is_member = buyer == me or buyer in self.services.members.roster.members
        requester = Requester(buyer, is_member, is_operator=buyer == me)
        return tuple(executor.tools_for(requester)[:MAX_QUOTED_TOOLS])

    def on_tool_answer(self, buyer: str, answer: ToolReply) -> None:
        if work := self.works.get(sale_key(buyer, answer.trade)):
            work.buyer_calls.on_answer(answer)

    def on_tool_request(self, seller: str, request: ToolRequest) -> None:
        """Pass on the call of a child that this node has hired."""
        child = self.resources.buyer_driver.states.get(job_of(request.trade))
        work = self.works.get(child.order.part_of or "") if child else None
        if child and work and may_call(child, seller, request):
            work.buyer_calls.pass_up(request)

    def on_message(self, buyer: str, message: ToSeller) -> None:
        key = sale_key(buyer, message.trade)
        if key in self.states:
            self.feed(key, message)
            if not isinstance(message, Settled):  # which is a buyer's answer to late progress
                self._keep_lease(self.states[key])
        elif isinstance(message, Settled):
            return
        elif sale := self.resources.sales.load(buyer, message.trade):
            self.drive(key, sale, message)
        elif key in self.works:  # its sale could not be saved, and its run has yet to stop
            self._decline(buyer, message.trade, admission.NO_DISK)
        elif isinstance(message, Accept):
            self._admit(buyer, message)
        else:
            self._decline(buyer, message.trade, admission.NO_SUCH_JOB)

    def on_roster(self) -> None:
        """A removal takes effect at once, also on work in hand."""
        roster = self.services.members.roster
        for key, sale in list(self.states.items()):
            if refusal := admission.refuse_on_removal(sale.job, sale.buyer, sale.account, roster):
                self.feed(key, refusal)

    def _keep_lease(self, sale: Sale) -> None:
        """A job whose start or result waits for the write lock has no reporter to speak for it."""
        if self.services.store.is_stalled and sale.is_open and sale.key not in self.works:
            alive = Progress(trade=sale.trade, run=sale.runs, setup_s=sale.setup_s)
            self.services.sender.send(sale.buyer, alive)

    def _admit(self, buyer: str, accept: Accept) -> None:
        services = self.services
        is_booked = ledger.was_sold(services.store.db, buyer, accept.trade)
        request = admission.read_request(accept, buyer, services.keys.public, is_booked=is_booked)
        if isinstance(request, Refusal):
            self._decline(buyer, accept.trade, request)
            return
        status = self._status(buyer, request.job.pay)
        refusal = admission.refuse_request(request, status)
        if refusal and not admission.returns_hold(request.job, status):
            self._decline(buyer, accept.trade, refusal)
            return
        sale = machine.new_sale(request, status, services.clock.now())
        if refusal:  # saved, since releasing the hold reveals the key that would seal a result
            self.declined += 1
            self.drive(sale.key, sale, refusal, is_new=True)
            return
        self.drive(sale.key, sale, Resumed(), is_new=True)
        if sale.key not in self.works:
            self._admitted.add(sale.key)
            self.services.store.then(lambda _: self._admitted.discard(sale.key), sale.key)

    def _decline(self, buyer: str, trade: str, refusal: Refusal) -> None:
        self.declined += 1
        log.debug("declined %s from %s: %s", trade, buyer[:8], refusal.reason)
        is_member = buyer in self.services.members.roster.members
        self.services.sender.send(buyer, refusal.decline(trade), urgent=is_member)

    def _status(self, buyer: str, pay: Pay) -> SellerStatus:
        services, node = self.services, self.resources.settings.node
        stamp, me, roster = services.clock.stamp(), services.keys.public, services.members.roster
        account, left_msat = admission.allowance_of(buyer, pay, me, roster, node)
        if account and left_msat is not None:
            left_msat -= ledger.used_today(self.services.store.db, account, stamp)
        return SellerStatus(
            offer=self.offer,
            stamp=stamp,
            not_member=roster.refusal(buyer),
            is_own=buyer == me,
            draining=self._is_draining,
            busy=self.resources.slots.busy + len(self._admitted),
            running=self._working,
            account=account,
            allowance_msat=left_msat,
            held_msat=self._held_msat[account] if account else 0,
            members=roster.members,
        )

    def _step(self, state: Sale, signal: Input) -> tuple[Sale, list[Effect]]:
        now, key = self.services.clock.now(), state.key
        is_running, is_spoiled = key in self.works, key in self._spoiled
        return machine.step(state, signal, now, is_running=is_running, is_spoiled=is_spoiled)

    def _save(self, state: Sale) -> None:
        self.resources.sales.save(state, self.services.clock.now())

    def _moved(self, key: str, old: Sale | None, new: Sale | None) -> None:
        for sale, sign in ((old, -1), (new, 1)):
            if sale and sale.is_working:
                self._working += sign
                self.services.store.jobs_in_flight += sign
                if sale.account:
                    tally(self._held_msat, sale.account, sign * sale.budget_msat)
        if new is None:
            self._spoiled.discard(key)
        self.resources.changed.set()

    def _stage(self, key: str, old: Sale, new: Sale, effects: list[Effect]) -> None:
        store, now, job = self.services.store, self.services.clock.now(), new.job
        if new.runs == 0:
            return
        if old.runs == 0:
            detail = {"buyer": new.buyer, "executor": job.executor, "commit": new.commit}
            store.audit(AuditEntry(now, job.id, "start", detail), key)
        if old.is_working and not new.is_working:
            done = new.finished or Finished("", "unserved", 0, 0)
            end = AuditEntry(
                now, job.id, "end", {"status": done.status, "cost_msat": done.cost_msat}
            )
            store.audit(end, key)
            has_error = done.receipt and done.status == "failed"
            error = Receipt.decode(done.receipt).error if has_error else None
            code = f": {error.code}" if error else ""
            log.info("%s job %s%s", job.executor, done.status, code, extra={"job": job.id})
            self._use(key, new.account, new.used_msat)
            if work := self.works.get(key):
                work.is_void = True  # at once, or it could add to the journal that is being deleted

    def _use(self, key: str, account: str | None, msat: int) -> None:
        """Draw on an allowance. Until that is saved, it counts as held."""
        if account and msat:
            store, stamp = self.services.store, self.services.clock.stamp()
            store.stage(partial(ledger.use, store.db, account, msat, stamp), key)
            tally(self._held_msat, account, msat)
            store.first(lambda _: tally(self._held_msat, account, -msat), key)

    def _is_harmless(self, sale: Sale, effect: Effect) -> bool:
        if not isinstance(effect, machine.StartWork) or sale.job.payment.locks_funds:
            return False
        executor = self.resources.executors.get(sale.job.executor)
        return sale.job.task_type.is_isolated or bool(executor and executor.costs_only_time)

    def _act(self, key: str, state: Sale, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case machine.StartWork():
                    self.works[key] = RunningJob(
                        self.resources, state, self.offer, partial(self.feed, key)
                    )
                    self._spawn(key, partial(self._work, key, state.account))
                case machine.StopWork() if key in self.works:
                    self.works[key].stop(void=not state.is_open)
                case machine.Inform() if key in self.works:
                    self.works[key].reporter.answer(effect.status)
                case machine.Deliver():
                    self._deliver(state, effect.finished)
                case machine.Claim():
                    claim = partial(self._claim, state, effect.finished)
                    self._spawn_once(key, f"claim {key}", claim)
                case machine.GiveBack():
                    self._spawn(key, partial(self._give_back, state))

    def _unsaved(self, key: str, lost: Sale, error: StorageError) -> None:
        """The job in hand goes back to its buyer. A saved result is still delivered."""
        saved = self.states.get(key)
        if saved and saved.finished:
            if lost.delivered_at > saved.delivered_at:
                self._deliver(saved, saved.finished)
            return
        self._decline(lost.buyer, lost.trade, admission.NO_DISK)
        if saved:
            self._spoiled.add(key)
        if work := self.works.get(key):
            work.stop(void=True)

    def _crashed(self, key: str, error: Exception) -> None:
        """A job that has no result yet goes back to its buyer."""
        self.feed(key, Refusal(Crashed("the work", error).message))

    async def _work(self, key: str, account: str | None) -> None:
        work = self.works[key]
        try:
            ending = await work.run()
        finally:
            del self.works[key]
        if ending:
            self.feed(key, ending)
        if not ((sale := self.states.get(key)) and sale.finished):
            self._use(key, account, work.spent_msat)  # walking away does not make a job free

    def _deliver(self, sale: Sale, finished: Finished) -> None:
        if public := self._public_receipt(sale, finished):
            self.services.sender.publish(public)
        self.services.sender.publish(self._receipt(sale, finished))

    def _receipt(self, sale: Sale, finished: Finished) -> Event:
        keys, stamp = self.services.keys, self.services.clock.stamp()
        is_prompt = sale.delivered_at < sale.created_at + 0.1  # so its date says as much
        took_s = None if is_prompt else max(0.0, sale.finished_at - sale.created_at)
        return sign_receipt(keys, sale.buyer, sale.trade, finished.receipt, stamp, took_s)

    def _public_receipt(self, sale: Sale, finished: Finished) -> Event | None:
        if not sale.job.public:
            return None
        keys, stamp = self.services.keys, self.services.clock.stamp()
        return sign_public_receipt(keys, finished.receipt, finished.public_output, stamp)

    async def _give_back(self, sale: Sale) -> None:
        """One try will do, since the hold comes back by its locktime in any case."""
        trade = Trade(sale.trade, sale.buyer, self.services.keys.public)
        settlement = self.services.settlement(sale.job.pay)
        with suppress(AskmeshError):
            await settlement.check(trade, sale.payment, 0, 0)
        with suppress(AskmeshError):
            await settlement.claim(trade, 0)

    async def _claim(self, sale: Sale, finished: Finished) -> None:
        trade = Trade(sale.trade, sale.buyer, self.services.keys.public)
        # The limit is on our clock, since the loop's stops while a laptop sleeps.
        backoff = Backoff(doubling(0.5, 10), for_s=FOREVER)
        if public := self._public_receipt(sale, finished):
            self.services.relay.send(public)  # a relay that refuses it must not hold up the result
        is_published = False
        while True:
            try:
                if not is_published:
                    await self.services.relay.publish(self._receipt(sale, finished))
                    is_published = True
                await self.services.settlement(sale.job.pay).claim(trade, finished.cost_msat)
            except (Unavailable, StorageError) as error:
                log.warning("cannot claim yet: %s", error, extra={"job": sale.job.id})
                if self.services.clock.now() > sale.finished_at + _CLAIM_FOR_S:
                    break
                await backoff.wait()
            except Invalid as error:
                log.warning("cannot claim: %s", error, extra={"job": sale.job.id})
                break
            else:
                self.feed(sale.key, Claimed(paid=True))
                return
        self.feed(sale.key, Claimed(paid=False))
