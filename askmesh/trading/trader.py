"""One process's part in the mesh: it routes the relays' events, and prunes the database."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from askmesh.errors import AskmeshError, Invalid, StorageError, Unavailable
from askmesh.home import Presence
from askmesh.limits import CLOCK_SKEW_S
from askmesh.market.buyer.directory import SellerDirectory, lead_in_words
from askmesh.market.buyer.state import Concluded, Purchase
from askmesh.ports import BlobServers, Filter, Relay, Sandbox, Settlement, TaskExecutor
from askmesh.protocol.asks import job_of
from askmesh.protocol.buyer_tools import ToolReply, ToolRequest
from askmesh.protocol.messages import (
    Accept,
    Cancel,
    Decline,
    Message,
    Progress,
    Quote,
    Reupload,
    Reuploaded,
    Settled,
    Status,
    read_messages,
)
from askmesh.protocol.nostr.events import Event, Kind
from askmesh.protocol.offers import OPEN_TOPIC, Offer, mesh_topic
from askmesh.protocol.payment import Pay
from askmesh.settings.file import Settings
from askmesh.storage.database import Locked, data_version
from askmesh.supervisor import Supervisor
from askmesh.trading.approvals.inbox import Approvals
from askmesh.trading.buyer.driver import BuyerDriver
from askmesh.trading.buyer.reputation import Reputation
from askmesh.trading.driver_services import Services
from askmesh.trading.members import Members
from askmesh.trading.sender import Sender
from askmesh.trading.store import audit, batches, retention
from askmesh.trading.store.writer import Writer

if TYPE_CHECKING:
    from askmesh.trading.buyer.tool_host import ToolHost, Toolset
    from askmesh.trading.seller.driver import SellerDriver
    from askmesh.trading.seller.offer import OfferPublisher

log = logging.getLogger(__name__)

_SWEEP_S = 0.5
_PRUNE_S = 30.0
_MENTION_S = 60.0


class Trader:
    def __init__(
        self,
        *,
        settings: Settings,
        members: Members,
        presence: Presence,
        relay: Relay,
        blobs: BlobServers,
        settlement: Callable[[Pay], Settlement],
        local_sandbox: Sandbox,
    ) -> None:
        keys, clock, supervisor = members.keys, members.clock, Supervisor()
        store, sender = Writer(members.db), Sender(keys, relay, clock, supervisor)
        directory = SellerDirectory(
            keys.public, lambda: members.roster, settings.payments.new_seller_msat
        )
        self.settings = settings
        self.services = Services(
            keys, clock, relay, blobs, settlement, store, sender, members, supervisor
        )
        self.directory = directory
        self.reputation = Reputation(store, directory, clock)
        self.buyer_driver = BuyerDriver(
            self.services, self.reputation, presence, partial(_cross_check, local_sandbox)
        )
        self.approvals = Approvals(
            keys,
            relay,
            clock,
            is_member=lambda key: key in members.roster.members,
            has_bought=lambda job_id: self.buyer_driver.find(job_id) is not None,
            node_of=self._node_of,
        )
        self.seller_driver: SellerDriver | None = None
        self.offer_publisher: OfferPublisher | None = None
        self.online = asyncio.Event()
        """Set once the roster and the offers have first been read."""
        self.presence = presence
        self._tool_host: ToolHost | None = None
        self._hears_strangers = False
        self._clock_mentioned_at: dict[str, float] = {}

    def start(self) -> None:
        self.keep_roster()
        self._subscribe_mail()
        self.services.spawn(self._prune(), "the pruning of old jobs")

    def keep_roster(self) -> None:
        """The part of `start` that a hub needs, which neither buys nor sells."""
        services, members = self.services, self.services.members
        services.relay.on_online(self._on_online)
        members.listeners.append(self._on_new_roster)
        mesh = [
            self._roster_filter(),
            _filter(Kind.OFFER, **{"#t": [mesh_topic(members.founder)]}),
            *([self._mail(Kind.JOIN)] if members.is_founder else []),
        ]
        services.relay.subscribe("mesh", mesh, self._on_event)
        services.spawn(self._sweep(), "the sweep of the database")

    def _node_of(self, job_id: str) -> str | None:
        purchase = self.buyer_driver.find(job_id)
        return purchase.seller_at_work if purchase else None

    def sell(
        self, executors: Mapping[str, TaskExecutor], offer: Offer
    ) -> tuple["SellerDriver", "OfferPublisher"]:
        """Become the home's node, and take up what an earlier one left."""
        from askmesh.trading.approvals.requests import ApprovalRequests
        from askmesh.trading.seller.driver import SellerDriver
        from askmesh.trading.seller.offer import OfferPublisher
        from askmesh.trading.seller.resources import NodeResources
        from askmesh.trading.seller.slots import Slots
        from askmesh.trading.store.sales import Sales

        services, settings = self.services, self.settings
        approvals = ApprovalRequests(
            services.keys, services.relay, services.clock, services.store, settings.oversight
        )
        sales, slots = Sales(services.store.db), Slots(offer)
        resources = NodeResources(self.buyer_driver, sales, approvals, slots, executors, settings)
        self.seller_driver = SellerDriver(resources, offer)
        self.offer_publisher = OfferPublisher(self.seller_driver)
        self._subscribe_mail()
        if offer.open:
            self.services.spawn(self.meet_strangers())  # for the children of open jobs
        self.seller_driver.resume()
        self.seller_driver.on_roster()
        self.seller_driver.adopt_purchases()
        self.offer_publisher.renew()
        self.services.spawn(self.offer_publisher.keep_up(), "the renewal of the offer")
        self.services.spawn(self.offer_publisher.follow_load(), "the offer's load")
        return self.seller_driver, self.offer_publisher

    def serve_tools(self, job_id: str, toolset: "Toolset") -> None:
        """Answer a job's calls of this process's own tools, until the job ends."""
        if self._tool_host is None:
            from askmesh.trading.buyer.tool_host import ToolHost

            self._tool_host = ToolHost(self.buyer_driver, self.presence, self.settings.oversight)
        self._tool_host.serve(job_id, toolset)

    async def meet_strangers(self) -> None:
        """Read the open market's offers, and follow them from now on."""
        if not self._hears_strangers:
            offers = [_filter(Kind.OFFER, limit=500, **{"#t": [OPEN_TOPIC]})]
            self.services.relay.subscribe("open", offers, self._on_event)
            with suppress(Unavailable):  # the subscription brings them once a relay is back
                for event in await self.services.relay.query(offers):
                    self._on_event(event)
            self._hears_strangers = True

    async def close(self) -> None:
        self.buyer_driver.close()
        if self.seller_driver:
            self.seller_driver.resources.approvals.stopping = True
            self.seller_driver.close()
        await self.services.close()

    def _mail(self, *kinds: Kind, **more: object) -> Filter:
        return _filter(*kinds, **{"#p": [self.services.keys.public]}, **more)

    def _subscribe_mail(self) -> None:
        # Only what is new: a receipt that came earlier is fetched by its tag. Some relays take a
        # limit of 0 for none, and `since` would hide the replies of a peer whose clock is slow.
        kinds = [Kind.MESSAGE, Kind.RECEIPT, *([Kind.ASK] if self.seller_driver else [])]
        self.services.relay.subscribe("mail", [self._mail(*kinds, limit=1)], self._on_event)

    def _on_online(self) -> None:
        members = self.services.members
        if members.is_founder and members.event and not members.is_provisional:
            self.services.relay.send(members.event)
        if self.online.is_set():
            self.services.spawn(self._read_roster_again(), "the check of the roster")
        if self.offer_publisher:
            self.offer_publisher.renew()
        self.online.set()
        self.buyer_driver.on_online()

    def _on_new_roster(self, event: Event) -> None:
        if self.services.members.is_founder:
            self.services.relay.send(event)
        if self.seller_driver:
            self.seller_driver.on_roster()

    def _on_event(self, event: Event) -> None:
        services = self.services
        try:
            match event.kind:
                case Kind.MESSAGE:
                    self._on_messages(event)
                case Kind.RECEIPT:
                    self.buyer_driver.on_receipt(event)
                case Kind.ASK if self.seller_driver:
                    if (lead_s := event.created_at - services.clock.stamp()) > CLOCK_SKEW_S:
                        self._mention_clock(event.pubkey, lead_s)
                    self.seller_driver.on_ask(event)
                case Kind.OFFER:
                    self.reputation.on_offer(event, services.relay.skew_s)
                case Kind.ROSTER:
                    self._on_roster(event)
                case Kind.JOIN:
                    services.spawn(self._admit(event))
        except AskmeshError as error:
            log.info("dropped a kind %d event from %s: %s", event.kind, event.pubkey[:8], error)

    async def _read_roster_again(self) -> None:
        """A subscription leaves out what it has seen, such as a restored hub's old roster."""
        with suppress(Unavailable):
            for event in await self.services.relay.query([self._roster_filter()]):
                self._on_event(event)

    def _roster_filter(self) -> Filter:
        return _filter(Kind.ROSTER, authors=[self.services.members.founder], limit=1)

    def _on_roster(self, event: Event) -> None:
        """A relay that has an older one is handed ours."""
        services, members = self.services, self.services.members
        if members.adopt(event):
            services.store.stage(partial(members.save, event), "roster")
        elif members.event and event.created_at < members.event.created_at:
            services.relay.send(members.event)

    async def _admit(self, join: Event) -> None:
        try:
            await self.services.members.on_join(join)
        except AskmeshError as error:
            log.info("dropped a join from %s: %s", join.pubkey[:8], error)

    def _on_messages(self, event: Event) -> None:
        peer, age_s = event.pubkey, self.services.clock.stamp() - event.created_at
        if abs(age_s) > CLOCK_SKEW_S:
            self._mention_clock(peer, -age_s)
        if age_s > CLOCK_SKEW_S:
            raise Invalid(f"it is {age_s} s old, or its sender's clock is slow")
        for message in read_messages(self.services.keys, event):
            try:
                self._on_message(peer, message)
            except AskmeshError as error:
                log.info("dropped a message from %s: %s", peer[:8], error)

    def _on_message(self, peer: str, message: Message | Invalid) -> None:
        match message:
            case Invalid():
                raise message
            case Quote() | Decline() | Progress():
                self.buyer_driver.on_message(peer, message)
            case Accept() | Status() | Cancel() | Settled() if self.seller_driver:
                self.seller_driver.on_message(peer, message)
            case Reupload() if self._is_party(peer, message.trade):
                self.buyer_driver.reuploads.on_request(peer, message)
            case ToolRequest() if self._tool_host:
                self._tool_host.on_request(peer, message)
            case ToolRequest() if self.seller_driver:
                self.seller_driver.on_tool_request(peer, message)
            case ToolReply() if self.seller_driver:
                self.seller_driver.on_tool_answer(peer, message)
            case Reuploaded():
                self.buyer_driver.reuploads.on_answer(peer, message)

    def _is_party(self, peer: str, trade: str) -> bool:
        purchase = self.buyer_driver.states.get(job_of(trade))
        if purchase and purchase.award and purchase.award.seller == peer:
            return True
        return (
            self.seller_driver is not None
            and self.seller_driver.resources.sales.load(peer, trade) is not None
        )

    def _mention_clock(self, peer: str, lead_s: int) -> None:
        name, now = self.services.members.roster.members.get(peer), self.services.clock.now()
        if self.seller_driver and name and now > self._clock_mentioned_at.get(peer, 0) + _MENTION_S:
            self._clock_mentioned_at[peer] = now
            lead = lead_in_words(lead_s)
            log.warning("the clock of %s is %s this machine's, so we cannot trade", name, lead)

    async def _sweep(self) -> None:
        """Notice what the home's other processes have saved, or left behind."""
        db, seen = self.services.store.db, None
        while True:
            await asyncio.sleep(_SWEEP_S)
            try:
                if self.seller_driver:
                    self.seller_driver.adopt_purchases()
                if (version := data_version(db)) != seen:
                    self.services.members.refresh()
                    self.reputation.refresh()
                    seen = version
                self.buyer_driver.repeat_unsaved()
                self.buyer_driver.obey_cancels()
                self.buyer_driver.count_other_holds()
                if any(purchase.order.job.open for purchase in self.buyer_driver.states.values()):
                    await self.meet_strangers()
            except StorageError as error:
                log.warning("%s", error)

    async def _prune(self) -> None:
        while True:
            await asyncio.sleep(_PRUNE_S)
            while self.prune():
                await asyncio.sleep(0.01)

    def prune(self) -> bool:
        # A clock that is years fast must not make everything look old.
        now = self.services.clock.now() - max(0, self.services.relay.skew_s)
        db = self.services.store.db
        try:
            batches.close_interrupted(db, self.presence.is_alive, now)
            audit.prune(db, self.settings.oversight, now)
            return retention.prune(db, self.settings.storage, now)
        except StorageError as error:
            log.log(logging.DEBUG if isinstance(error, Locked) else logging.WARNING, "%s", error)
            return False


async def _cross_check(sandbox: Sandbox, driver: BuyerDriver, purchase: Purchase) -> Concluded:
    from askmesh.trading.buyer.cross_check import RunBuyer  # few jobs are verified

    return await RunBuyer(sandbox, driver, purchase).verify()


def _filter(*kinds: Kind, **conditions: object) -> Filter:
    return {"kinds": [int(kind) for kind in kinds], **conditions}
