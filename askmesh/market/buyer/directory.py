"""What a buyer knows of sellers, and which of them it asks first."""

import heapq
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import field

from askmesh.limits import CLOCK_SKEW_S, MAX_MSAT
from askmesh.market.buyer.model_calls import ModelCalls
from askmesh.market.buyer.orders import Order
from askmesh.market.placement import hardware_lack, width
from askmesh.protocol.features import FEATURES, VERSION, is_behind
from askmesh.protocol.jobs import TASK_TYPES
from askmesh.protocol.model_fit import best_suited, sees_and_calls
from askmesh.protocol.offers import OFFER_RENEWAL_S, ModelOffer, Offer
from askmesh.protocol.roster import Roster
from askmesh.structs import Struct

SHORTLIST = 4
_CROWDED_S = 1.0
_LATE_OFFER_S = 10.0
_OFFLINE_S = 2 * OFFER_RENEWAL_S - 3  # room for one whose clock is a little slow
QUEUE_PER_SLOT = 16
"""A seller declines for now when this many jobs a slot are running or queued."""


class Listing(Struct):
    offer: Offer
    created_at: int
    expires_at: int
    renewed_at: float
    """On this machine's clock."""
    lead_s: int = 0
    """How far the seller's clock is ahead of this machine's, as far as is known."""
    drift_s: float = 0
    """How far this machine's stamps were from its steady clock, when the offer came."""

    @property
    def is_skewed(self) -> bool:
        """Whether the two would take each other's messages for stale ones."""
        return abs(self.lead_s) >= CLOCK_SKEW_S

    def is_live(self, stamp: int) -> bool:
        return self.expires_at > stamp and self.offer.slots > 0

    def is_online(self, stamp: int) -> bool:
        """Whether it is still being renewed. The offer of a killed node stays live for minutes."""
        age_s = stamp - self.drift_s - self.renewed_at
        # A slow clock makes a new offer look old.
        return age_s + min(0, self.lead_s) <= _OFFLINE_S and self.is_live(stamp)


class Record(Struct):
    """This buyer's own history with a seller."""

    paid_msat: int = 0
    """For good results, and counted only for strangers."""
    silent_at: int | None = None
    """The time of the offer under which it stopped answering."""
    blocked: str | None = None


class Candidate(Struct):
    seller: str
    rate: int
    slots: int
    """How many jobs like this one it runs at once."""
    busy: int
    fuel_per_token: int = 1
    silent: bool = False
    unproven: bool = False
    is_self: bool = False
    behind: bool = False
    uncompiled: bool = False
    model: ModelOffer | None = None
    """The one that would take a model call."""

    @property
    def price(self) -> int:
        return self.rate * self.fuel_per_token

    @property
    def rank(self) -> tuple[bool, bool, bool, int, bool, bool, float]:
        """Lower is better. A parent's own node comes after any other with a free slot."""
        load = self.busy / self.slots
        return (self.silent, self.unproven, self.behind, self.price, load >= 1, self.is_self, load)


_NO_RECORD = Record()


class SellerDirectory(Struct, frozen=False):
    me: str
    roster: Callable[[], Roster]
    new_seller_msat: int
    listings: dict[str, Listing] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    awarded: Counter[str] = field(default_factory=Counter)
    """How many of this process's jobs each seller has, apart from model calls."""
    calls: ModelCalls = field(default_factory=ModelCalls)
    declined_at: dict[str, float] = field(default_factory=dict)
    """When each seller that has a job of ours last put another off."""
    heard_at: dict[str, float] = field(default_factory=dict)
    """When each seller last spoke of any of this process's jobs."""
    locked_msat: Counter[str] = field(default_factory=Counter)
    """The ecash that this process's open awards lock to each seller."""

    def has_room(self, one: Candidate, now: float) -> bool:
        """After a decline, a buyer with jobs there waits for one to end before it asks again."""
        is_crowded = one.busy > 0 and now < self.declined_at.get(one.seller, 0) + _CROWDED_S
        return not (is_crowded or one.busy >= one.slots * QUEUE_PER_SLOT)

    def name(self, seller: str) -> str:
        return self.roster().members.get(seller, seller[:8])

    def record(self, seller: str) -> Record:
        return self.records.get(seller, _NO_RECORD)

    def all_have(self, feature: str, stamp: int, *, strangers_too: bool = False) -> bool:
        """Whether a job may use a feature that it could do without, and still go to any node."""
        sellers = self.listings if strangers_too else self.roster().members
        live = [one for key, one in self.listings.items() if key in sellers and one.is_live(stamp)]
        return bool(live) and all(feature in one.offer.features for one in live)

    def member_offers(self, stamp: int, to: str | None = None) -> list[Offer]:
        """Or that of the one seller to whom a job is addressed."""
        members = self.roster().members
        return [
            listing.offer
            for seller, listing in self.listings.items()
            if listing.is_online(stamp) and (seller == to if to else seller in members)
        ]

    def is_working_for_us(self, seller: str) -> bool:
        return seller in self.awarded or any(one == seller for one, _ in self.calls.running)

    def model_for(self, order: Order, seller: str) -> ModelOffer | None:
        listing = self.listings.get(seller)
        return _model(order, listing.offer) if listing else None

    def offer_due_at(self, seller: str) -> float:
        """By when a seller that is up will have renewed its offer."""
        listing = self.listings.get(seller)
        return listing.renewed_at + OFFER_RENEWAL_S + _LATE_OFFER_S if listing else 0

    def clock_trouble(self, seller: str) -> str | None:
        listing = self.listings.get(seller)
        if listing and listing.is_skewed:
            lead = lead_in_words(listing.lead_s)
            return f"the clock of {self.name(seller)} is {lead} this machine's"
        return None

    def exposure_msat(self, seller: str) -> int:
        """The most to risk at once. A stranger can never take much more than it has earned."""
        if seller in self.roster().members:
            return MAX_MSAT
        return self.new_seller_msat + self.record(seller).paid_msat

    def may_lock(self, seller: str, hold_msat: int, locked_msat: float) -> bool:
        """Whether one more hold would keep all that is locked to a seller within its exposure."""
        return not locked_msat or locked_msat + hold_msat <= self.exposure_msat(seller)

    def shortlist(self, order: Order, skip: Collection[str], stamp: int) -> list[Candidate]:
        def place(one: Candidate) -> tuple[object, ...]:
            # Ties fall differently for each job, which spreads work without a random number.
            tie = zlib.crc32((one.seller + order.job.id).encode())
            return (one.silent or one.seller != order.prefer, one.rank, tie)

        candidates = self.candidates(order, skip, stamp)
        # A chat call goes by speed, which its rank does not show.
        return heapq.nsmallest(len(candidates) if order.prompt else SHORTLIST, candidates, place)

    def slots(self, order: Order, stamp: int) -> int:
        """How many jobs like this one the mesh can run at once."""
        return sum(one.slots for one in self.candidates(order, (), stamp))

    def unfit(self, order: Order, stamp: int) -> dict[str, str]:
        """Why each node that is up cannot be asked."""
        reasons = {
            seller: self._unfit(order, seller, listing.offer)
            for seller, listing in self._live(order, stamp)
        }
        return {seller: reason for seller, reason in reasons.items() if reason}

    def candidates(self, order: Order, skip: Collection[str], stamp: int) -> list[Candidate]:
        """An older node keeps its old faults, so a job would rather queue for a newer one.

        It would also rather queue than wait minutes for its runtime to be compiled.
        """
        fit = [
            self._candidate(order, seller, listing, stamp)
            for seller, listing in self._live(order, stamp)
            if self._unfit(order, seller, listing.offer) is None
        ]
        if prompt := order.prompt:
            models = [one.model for one in fit if one.model and not one.silent]
            suited = best_suited(models, prompt.capabilities, prompt.tokens)
            fit = [one for one in fit if one.silent or one.model in suited]
        fit = [one for one in fit if one.seller not in skip]
        if order.needs.wants_vision:
            fit = [one for one in fit if self._can_see(order, one)] or fit
        has_newer = any(not (one.behind or one.silent or one.unproven) for one in fit)
        fit = [one for one in fit if not (has_newer and one.behind)]
        has_ready = any(not (one.uncompiled or one.silent or one.unproven) for one in fit)
        return [one for one in fit if not (has_ready and one.uncompiled)]

    def _can_see(self, order: Order, candidate: Candidate) -> bool:
        models = _models(order, self.listings[candidate.seller].offer)
        return not (candidate.silent or candidate.behind) and any(map(sees_and_calls, models))

    def _live(self, order: Order, stamp: int) -> list[tuple[str, Listing]]:
        job, members = order.job, self.roster().members
        is_open = job.open and not job.task_type.is_for_members
        return [
            (seller, listing)
            for seller, listing in self.listings.items()
            if listing.is_live(stamp)
            and job.to in (None, seller)
            and (seller in members or (is_open and listing.offer.open))
        ]

    def _unfit(self, order: Order, seller: str, offer: Offer) -> str | None:
        is_member = seller in self.roster().members
        if blocked := self.record(seller).blocked:
            return f"is blocked, since {blocked}"
        if seller in order.avoid:
            return "has run this job already"
        if lack := _lack(order, offer):
            return lack
        if order.job.payment.locks_funds:
            return None if offer.mints else "takes no ecash"
        return None if is_member or offer.free else "takes only ecash (see --pay cashu)"

    def _candidate(self, order: Order, seller: str, listing: Listing, stamp: int) -> Candidate:
        offer, record = listing.offer, self.record(seller)
        model = _model(order, offer)
        slots, busy = width(order.needs, offer), self.awarded[seller]
        is_silent = record.silent_at == listing.created_at or listing.is_skewed
        if model and order.job.task_type.needs_model:
            is_silent = is_silent or not listing.is_online(stamp)
            # Two servers that have one model share its calls.
            twins = {
                one.server: one.slots for one in _models(order, offer) if one.model == model.model
            }
            calls = sum(self.calls.running[seller, server] for server in twins)
            known = sum(twins.values())
            slots, busy = (known, calls) if known else (slots, busy + calls)
        return Candidate(
            seller,
            offer.rates[order.job.executor],
            slots,
            busy,
            fuel_per_token=model.fuel_per_token if model else 1,
            silent=is_silent,
            unproven=seller not in self.roster().members and record.paid_msat == 0,
            is_self=seller == self.me and order.job.parent is not None,
            behind=is_behind(offer.version),
            uncompiled=order.needs.runtime in offer.uncompiled,
            model=model if order.job.task_type.needs_model else None,
        )


_NO_MODEL = "has no working model (on that machine, run `askmesh node --models URL`)"
_HOW_TO_SELL = " (on that machine, run `askmesh node --{0}`; `askmesh doctor` says what it lacks)"
_NO_RUNTIME = "has no {0} runtime (on that machine, install askmesh with the `{0}` extra)"


def lead_in_words(lead_s: float) -> str:
    return f"{abs(lead_s):.0f} s {'ahead of' if lead_s > 0 else 'behind'}"


def _lack(order: Order, offer: Offer) -> str | None:
    job, needs = order.job, order.needs
    if (needs.any_model or needs.model) and not _models(order, offer):
        if not needs.model:
            return _NO_MODEL
        if any(needs.model in (one.name, one.model) for one in offer.embedding_models):
            return f"has {needs.model} as an embedding model, which cannot chat"
        names = ", ".join(one.model for one in offer.models[:8]) or "none"
        return f"has no model {needs.model} (it has {names}{', ...' if offer.models[8:] else ''})"
    if needs.embedding_model and not _models(order, offer):
        return f"has no embedding model {needs.embedding_model}"
    if job.executor not in offer.rates:
        entry, how = TASK_TYPES.get(job.executor), ""
        if entry and not entry.is_sold_by_default:
            how = _HOW_TO_SELL.format(entry.sold_with or job.executor)
        return f"runs no {job.executor} jobs{how}"
    if lacking := [FEATURES[name] for name in needs.features if name not in offer.features]:
        return f"has askmesh {offer.version}, which lacks {lacking[0]}: upgrade it to {VERSION}"
    if needs.runtime and needs.runtime not in offer.runtimes:
        return _NO_RUNTIME.format(needs.runtime)
    if needs.profile and needs.profile not in offer.profiles:
        return f"has no profile {needs.profile} (it has {', '.join(offer.profiles)})"
    if lack := hardware_lack(needs, offer):
        return lack
    if job.max_depth > offer.max_depth:
        return f"allows a depth of at most {offer.max_depth}"
    return None


def _model(order: Order, offer: Offer) -> ModelOffer | None:
    needs, prompt = order.needs, order.prompt
    if not (needs.any_model or needs.embedding_model):
        return None
    if prompt and needs.model is None:
        return next(iter(best_suited(offer.models, prompt.capabilities, prompt.tokens)), None)
    return next(iter(_models(order, offer)), None)


def _models(order: Order, offer: Offer) -> list[ModelOffer]:
    if identity := order.needs.embedding_model:
        return [one for one in offer.embedding_models if one.identity == identity]
    return [one for one in offer.models if order.needs.model in (None, one.name, one.model)]
