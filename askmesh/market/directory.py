"""What a buyer knows of sellers, and which of them it asks first."""

import heapq
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from askmesh.limits import MAX_MSAT, MIB
from askmesh.market.orders import Order
from askmesh.protocol.offers import ModelOffer, Offer
from askmesh.protocol.roster import Roster

SHORTLIST = 4
_CROWDED_S = 1.0
QUEUE_PER_SLOT = 16
"""A seller declines for now when this many jobs a slot are running or queued."""


@dataclass(frozen=True, slots=True)
class Listing:
    offer: Offer
    created_at: int
    expires_at: int

    def is_live(self, stamp: int) -> bool:
        return self.expires_at > stamp and self.offer.slots > 0


@dataclass(frozen=True, slots=True)
class Record:
    """This buyer's own history with a seller."""

    paid_msat: int = 0
    """For good results, and counted only for strangers."""
    silent_at: int | None = None
    """The time of the offer under which it stopped answering."""
    blocked: str | None = None


@dataclass(frozen=True, slots=True)
class Candidate:
    seller: str
    rate: int
    slots: int
    busy: int
    fuel_per_token: int = 1
    silent: bool = False
    unproven: bool = False
    is_self: bool = False

    @property
    def rank(self) -> tuple[bool, bool, int, bool, bool, float]:
        """Lower is better. A parent's own node comes after any other with a free slot."""
        price = self.rate * self.fuel_per_token
        load = self.busy / self.slots
        return (self.silent, self.unproven, price, load >= 1, self.is_self, load)


_NO_RECORD = Record()


@dataclass(slots=True)
class Directory:
    me: str
    roster: Callable[[], Roster]
    new_seller_msat: int
    listings: dict[str, Listing] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    awarded: Counter[str] = field(default_factory=Counter)
    """How many of this process's jobs each seller has."""
    declined_at: dict[str, float] = field(default_factory=dict)
    """When each of those last put a job off."""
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

    def exposure_msat(self, seller: str) -> int:
        """The most to risk at once. A stranger can never take much more than it has earned."""
        if seller in self.roster().members:
            return MAX_MSAT
        return self.new_seller_msat + self.record(seller).paid_msat

    def shortlist(self, order: Order, skip: Collection[str], stamp: int) -> list[Candidate]:
        fit = [
            self._candidate(order, seller, listing)
            for seller, listing in self._live(order, stamp)
            if seller not in skip and self._unfit(order, seller, listing.offer) is None
        ]
        # Ties fall differently for each job, which spreads work without a random number.
        salt = order.job.id
        return heapq.nsmallest(
            SHORTLIST, fit, key=lambda one: (one.rank, zlib.crc32((one.seller + salt).encode()))
        )

    def slots(self, order: Order, stamp: int) -> int:
        """How many jobs like this one the mesh can run at once."""
        offers = [(seller, listing.offer) for seller, listing in self._live(order, stamp)]
        return sum(offer.slots for seller, offer in offers if not self._unfit(order, seller, offer))

    def unfit(self, order: Order, stamp: int) -> dict[str, str]:
        """Why each node that is up cannot be asked."""
        reasons = {
            seller: self._unfit(order, seller, listing.offer)
            for seller, listing in self._live(order, stamp)
        }
        return {seller: reason for seller, reason in reasons.items() if reason}

    def _live(self, order: Order, stamp: int) -> list[tuple[str, Listing]]:
        job, members = order.job, self.roster().members
        return [
            (seller, listing)
            for seller, listing in self.listings.items()
            if listing.is_live(stamp)
            and job.to in (None, seller)
            and (seller in members or (job.open and listing.offer.open))
        ]

    def _unfit(self, order: Order, seller: str, offer: Offer) -> str | None:
        job, needs = order.job, order.needs
        is_member = seller in self.roster().members
        if blocked := self.record(seller).blocked:
            return f"is blocked, since {blocked}"
        if seller in order.avoid:
            return "has run this job already"
        if (needs.any_model or needs.model) and not _models(order, offer):
            return f"has no model {needs.model}" if needs.model else _NO_MODEL
        if job.executor not in offer.rates:
            return f"runs no {job.executor} jobs"
        if needs.runtime and needs.runtime not in offer.runtimes:
            return _NO_RUNTIME.format(needs.runtime)
        if needs.profile and needs.profile not in offer.profiles:
            return f"has no profile {needs.profile} (it has {', '.join(offer.profiles)})"
        if needs.memory_bytes > offer.max_memory_bytes:
            return f"gives a job at most {offer.max_memory_bytes // MIB} MiB (see --memory)"
        if job.max_depth > offer.max_depth:
            return f"allows a depth of at most {offer.max_depth}"
        if job.pay == "cashu":
            return None if offer.mints else "takes no ecash"
        return None if is_member or offer.free else "takes only ecash (see --pay cashu)"

    def _candidate(self, order: Order, seller: str, listing: Listing) -> Candidate:
        offer, record = listing.offer, self.record(seller)
        models = _models(order, offer) if order.needs.any_model else []
        return Candidate(
            seller,
            offer.rates[order.job.executor],
            offer.slots,
            self.awarded[seller],
            fuel_per_token=models[0].fuel_per_token if models else 1,
            silent=record.silent_at == listing.created_at,
            unproven=seller not in self.roster().members and record.paid_msat == 0,
            is_self=seller == self.me and order.job.parent is not None,
        )


_NO_MODEL = "has no working model (add [models.default] to its config.toml)"
_NO_RUNTIME = "has no {0} runtime (on that machine, install askmesh with the `{0}` extra)"


def _models(order: Order, offer: Offer) -> list[ModelOffer]:
    return [one for one in offer.models if order.needs.model in (None, one.name, one.model)]
