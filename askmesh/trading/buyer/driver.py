"""Drives this process's purchases."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice

from askmesh.errors import AskmeshError, Outage, StorageError, Unavailable
from askmesh.home import Presence
from askmesh.market.buyer import closed_trades, machine, state
from askmesh.market.buyer.orders import Order
from askmesh.market.buyer.state import Award, BuyerView, Effect, Input, Purchase
from askmesh.market.effects import Resumed
from askmesh.ports import Trade
from askmesh.protocol.asks import job_of
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import REUPLOAD
from askmesh.protocol.messages import Settled, ToBuyer
from askmesh.protocol.nostr.events import Event, Kind
from askmesh.protocol.progress import RunEvent
from askmesh.protocol.receipts import Delivery, read_receipt, receipt_tag
from askmesh.protocol.results import Result
from askmesh.structs import Struct
from askmesh.supervisor import Crashed
from askmesh.trading.buyer.conversations import Conversations
from askmesh.trading.buyer.exposure import Exposure, OverExposed
from askmesh.trading.buyer.histories import HistoryUploads
from askmesh.trading.buyer.receipt_check import examine
from askmesh.trading.buyer.reputation import Reputation
from askmesh.trading.buyer.seller_load import SellerLoad
from askmesh.trading.driver import Driver
from askmesh.trading.driver_services import Services
from askmesh.trading.reuploads import Reuploads
from askmesh.trading.store import ledger
from askmesh.trading.store.purchases import Purchases, as_paid
from askmesh.trading.store.stream_events import drop_oldest
from askmesh.trading.store.writer import Write

log = logging.getLogger(__name__)

_FETCH_BATCH = 200


class News(Struct):
    """What one saved step means to those who follow a purchase."""

    purchase: Purchase
    events: list[RunEvent]
    result: Result | None


Follower = Callable[[News | AskmeshError], None]
CrossChecker = Callable[["BuyerDriver", Purchase], Awaitable[state.Concluded]]


class BuyerDriver(Driver[Purchase, Input, Effect]):
    def __init__(
        self,
        services: Services,
        reputation: Reputation,
        processes: Presence,
        cross_check: CrossChecker,
    ) -> None:
        super().__init__(services)
        self.reputation = reputation
        self.directory = reputation.directory
        self.purchases = Purchases(services.store.db, services.blobs.read)
        self.followers: dict[str, list[Follower]] = {}
        self.reuploads = Reuploads(services)
        self.conversations = Conversations()
        self.histories = HistoryUploads()
        self._load = SellerLoad(self, reputation, self.conversations)
        self._exposure = Exposure(self.purchases, self.directory)
        self._processes = processes
        self._cross_check = cross_check
        self._to_fetch: dict[str, state.FetchReceipt] = {}
        self._to_repeat: list[Callable[[], object]] = []
        services.supervisor.listeners.append(self._notify_all)

    def start(self, order: Order, claim: Write | None = None) -> None:
        """Buy a job whose id is new. `store.saved(its id)` says whether it was saved.

        `claim` runs in the same transaction. If it raises `Conflict`, this job alone is undone.
        """
        self._take_up(machine.new_purchase(order, self.services.clock.now()), claim)

    def find(self, job_id: str) -> Purchase | None:
        return self.states.get(job_id) or self.purchases.load(job_id)

    def cancel(self, job_id: str) -> None:
        store, job = self.services.store, job_id
        if self.adopt(job_id):
            job = self._saved_with(job_id, self.states[job_id])
            self.feed(job_id, state.Withdrawn())
        elif self.purchases.owner(job_id):
            store.stage(partial(self.purchases.request_cancel, job_id), job)
        self._repeat_if_unsaved(partial(self.cancel, job_id), job)

    def adopt(self, job_id: str) -> bool:
        """Drive an open purchase here if its process is gone. Says whether it is driven here."""
        owner = None if job_id in self.states else self.purchases.owner(job_id)
        if owner and self._is_gone(owner):
            self._take_over([(job_id, owner)])
        return job_id in self.states

    def adopt_all(self, *, roots_only: bool = False) -> list[Purchase]:
        """Drive all that dead processes left. Children are for the home's node to take up."""
        owners = [owner for owner in self.purchases.owners() if self._is_gone(owner)]
        return self._take_over(
            [pair for owner in owners for pair in self.purchases.left_by(owner, roots_only)]
        )

    def repeat_unsaved(self) -> None:
        """The cancels and take-overs that could not be saved."""
        while self._to_repeat:
            self._to_repeat[0]()
            del self._to_repeat[0]

    def obey_cancels(self) -> None:
        """Those from the home's other processes."""
        for job_id in self.purchases.cancel_requests():
            if job_id in self.states or not self.purchases.owner(job_id):
                purchase = self.states.get(job_id)
                job = self._saved_with(job_id, purchase) if purchase else job_id
                self.feed(job_id, state.Withdrawn())
                self.services.store.stage(partial(self.purchases.clear_cancel, job_id), job)

    def count_other_holds(self) -> None:
        if self._exposure.refresh(self.states):
            self._load.use_room()

    def on_online(self) -> None:
        for job_id in list(self.states):
            self.feed(job_id, state.Reconnected())

    def on_message(self, seller: str, message: ToBuyer) -> None:
        self._route(seller, message.trade, state.Heard(seller, message))

    def on_receipt(self, event: Event) -> None:
        delivery = read_receipt(self.services.keys, event)
        self._route(event.pubkey, delivery.receipt.trade, delivery)

    def _route(self, seller: str, trade: str, signal: state.Heard | Delivery) -> None:
        purchase = self.states.get(job_of(trade))
        if purchase:
            self.reputation.mark_heard(seller)
            self.feed(job_of(trade), signal)
        if not closed_trades.has_missed_settled(purchase, trade, signal):
            return
        if (paid := ledger.was_paid(self.services.store.db, seller, trade)) is not None:
            self.services.sender.send(seller, Settled(trade=trade, paid=paid))

    def _is_gone(self, owner: str) -> bool:
        return owner != self._processes.token and not self._processes.is_alive(owner)

    def _take_over(self, orphans: list[tuple[str, str]]) -> list[Purchase]:
        """Nothing acts before it is saved, so a take-over that another process wins is undone."""
        # A verified job takes its runs along, since it can rule only on runs that are driven here.
        stored, taken = self.purchases, []
        runs = [(run.order.job.id, old) for whole, old in orphans for run in stored.parts_of(whole)]
        for job_id, owner in orphans + runs:
            is_left = job_id not in self.states and stored.owner(job_id) == owner
            if is_left and (purchase := stored.load(job_id)):
                claim = partial(stored.take_over, job_id, owner, self._processes.token)
                self._take_up(purchase, claim)
                job = self._saved_with(job_id, purchase)
                self._repeat_if_unsaved(partial(self.adopt, job_id), job)
                taken.append(purchase)
        return taken

    def _repeat_if_unsaved(self, action: Callable[[], object], job: str) -> None:
        self.services.store.first(
            lambda error: self._to_repeat.append(action) if error else None, job
        )

    def _take_up(self, purchase: Purchase, claim: Write | None) -> None:
        job_id = purchase.order.job.id
        if claim:
            self.services.store.stage(claim, self._saved_with(job_id, purchase))
        self.drive(job_id, purchase, Resumed(), is_new=True)

    def _saved_with(self, key: str, purchase: Purchase) -> str:
        """A verified job must not end unless the rulings on its runs are saved too."""
        return (purchase.order.withheld and purchase.order.part_of) or key

    def _step(self, purchase: Purchase, signal: Input) -> tuple[Purchase, list[Effect]]:
        services, relay = self.services, self.services.relay
        view = BuyerView(
            services.clock.now(),
            services.clock.stamp(),
            services.keys,
            self.directory,
            relay.online,
            relay.paced or services.store.is_stalled,
            relay.trouble,
            relay.refusal,
            relay.skew_s,
        )
        return machine.step(purchase, signal, view)

    def _save(self, purchase: Purchase) -> None:
        self.purchases.save(purchase, self._processes.token, self.services.clock.now())

    def _moved(self, key: str, old: Purchase | None, new: Purchase | None) -> None:
        self.services.store.jobs_in_flight += (new is not None) - (old is not None)
        self._load.moved(key, old, new)

    def _stage(self, key: str, old: Purchase, new: Purchase, effects: list[Effect]) -> None:
        job, freed, locked = self._saved_with(key, new), old.ecash_award, new.ecash_award
        store = self.services.store
        if freed is not locked:
            store.stage(partial(self._exposure.save, key, freed, locked), job)
        for effect in effects:
            match effect:
                case state.Tell():
                    store.stage(partial(self.purchases.add_event, key, effect.event), job)
                    if new.stream_events:
                        store.stage(partial(drop_oldest, store.db, key, effect.event.number), job)
                    name, result = new.order.conversation, effect.result
                    if result:
                        self._load.learn_from_call(new.order, result)
                    if name and result and result.conversation and result.status == "completed":
                        put = self.purchases.conversations.put
                        store.stage(partial(put, name, result.conversation, new.order.origin), job)
                case state.Credit():
                    self.reputation.credit(effect.seller, effect.msat, job)
                case state.Block():
                    self.reputation.block(effect.seller, effect.reason, effect.evidence, job)
                case _:
                    self._load.note(new, effect)

    def _is_harmless(self, purchase: Purchase, effect: Effect) -> bool:
        return isinstance(effect, state.Examine) and not purchase.order.job.payment.locks_funds

    def _act(self, key: str, purchase: Purchase, effects: list[Effect]) -> None:
        events, result = [], None
        for effect in effects:
            match effect:
                case state.Tell():
                    events.append(effect.event)
                    result = effect.result
                case state.Publish():
                    self.services.sender.publish(effect.event, can_wait=effect.can_wait)
                case state.MakeHold():
                    hold = partial(self._hold, purchase, effect.award)
                    self._spawn_once(key, f"hold {effect.award.trade}", hold)
                case state.Examine():
                    check = partial(self._examine, purchase, effect)
                    self._spawn_once(key, f"examine {effect.proof.event.id}", check)
                case state.FetchReceipt():
                    self._to_fetch[key] = effect
                    self._spawn_once(key, "fetch", self._fetch_receipts)
                case state.CrossCheck():
                    self._spawn_once(key, f"check {key}", partial(self._conclude, purchase))
                case state.CancelRuns():
                    for run in self.purchases.parts_of(key):
                        self.cancel(run.order.job.id)
        if events and key in self.followers:
            self._notify(key, News(purchase, events, result and as_paid(result, purchase)))

    def _unsaved(self, key: str, lost: Purchase, error: StorageError) -> None:
        self._notify(key, error)
        if isinstance(error, OverExposed):
            self.count_other_holds()
            self.resume_later(key, 0)

    def _crashed(self, key: str, error: Exception) -> None:
        self._notify(key, Crashed(f"the work on job {key[:8]}", error))

    def _notify_all(self, failure: Crashed) -> None:
        for job_id in list(self.followers):
            self._notify(job_id, failure)

    def _notify(self, key: str, news: News | AskmeshError) -> None:
        for follower in list(self.followers.get(key, ())):
            follower(news)

    async def _hold(self, purchase: Purchase, award: Award) -> None:
        job = purchase.order.job
        try:
            hold = await self.services.settlement(job.pay).hold(
                Trade(award.trade, self.services.keys.public, award.seller),
                award.lock,
                wanted_msat=award.hold_msat,
                limit_msat=award.limit_msat,
                time_left_s=max(0.0, purchase.deadline - self.services.clock.now()),
            )
        except AskmeshError as error:
            reason = f"{error.message}. {error.advice}".rstrip(". ")
            self.feed(job.id, state.NotHeld(award.trade, reason))
        else:
            self.feed(job.id, state.Held(award.trade, hold.payment, hold.spendable_msat))

    async def _examine(self, purchase: Purchase, effect: state.Examine) -> None:
        job_id = purchase.order.job.id

        def on_slow(how_far: str, _: float) -> None:
            self.feed(job_id, state.Observed(RunEvent(type="note", text=how_far)))

        award, ask_again = effect.award, partial(self._ask_again, effect.award)
        conversations, name = self.purchases.conversations, purchase.order.conversation or ""
        has_pack = partial(conversations.has_pack, name)
        try:
            outcome, bodies, packs = await examine(
                self.services, purchase, award, effect.proof, ask_again, on_slow, has_pack
            )
        except (StorageError, Outage) as error:
            self._notify(job_id, error)
            self.resume_later(job_id)
            return
        current = self.states.get(job_id)
        if current is None or current.delivery != effect.proof:
            return
        self.feed(job_id, outcome)
        if bodies:
            keep = partial(self.purchases.keep, job_id, bodies)
            self.services.store.stage(keep, self._saved_with(job_id, purchase))
        if packs:
            keep = partial(conversations.keep_packs, name, packs)
            self.services.store.stage(keep, self._saved_with(job_id, purchase))

    async def _ask_again(self, award: Award, body: Body, attempt: int) -> bool:
        listing = self.directory.listings.get(award.seller)
        if listing and REUPLOAD not in listing.offer.features:
            return False
        return await self.reuploads.request(award.seller, award.trade, body, attempt)

    async def _conclude(self, purchase: Purchase) -> None:
        try:
            self.feed(purchase.order.job.id, await self._cross_check(self, purchase))
        except StorageError:
            self.resume_later(purchase.order.job.id)

    async def _fetch_receipts(self) -> None:
        """One query at a time, since a relay allows few subscriptions."""
        keys, relay = self.services.keys, self.services.relay
        while job_ids := list(islice(self._to_fetch, _FETCH_BATCH)):
            fetches = [self._to_fetch.pop(job_id) for job_id in job_ids]
            awards = (fetch.award for fetch in fetches)
            tags = [receipt_tag(keys, one.seller, keys.public, one.trade) for one in awards]
            try:
                events = await relay.query([{"kinds": [int(Kind.RECEIPT)], "#d": tags}])
            except Unavailable:
                continue  # the machines ask again
            for event in events:
                try:
                    self.on_receipt(event)
                except AskmeshError as error:
                    log.info("dropped a receipt from %s: %s", event.pubkey[:8], error)
            for job_id, fetch in zip(job_ids, fetches, strict=True):
                self.feed(job_id, state.ReceiptsFetched(fetch.at))
