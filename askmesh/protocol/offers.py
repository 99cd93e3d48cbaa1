"""Kind 11803: what a seller does, and at what price."""

from typing import Annotated

from pydantic import Field

from askmesh.errors import Invalid
from askmesh.protocol.events import PROTOCOL, Event, Kind, sign
from askmesh.protocol.keys import Keys
from askmesh.protocol.wire import Count, ExecutorName, Name, Rate, Url, Wire

OFFER_LIFE_S = 300
RATE_UNIT = "msat_per_gfuel"
OPEN_TOPIC = f"{PROTOCOL}:open"
_TAG_CHARS = 500  # some relays refuse a tag of over 1,024 UTF-16 units


class ModelOffer(Wire):
    name: Name
    """The seller's name for it, such as `default`."""
    model: Name
    """The provider's name for it. A buyer may ask by either."""
    family: Name
    context_tokens: Count
    capabilities: Annotated[tuple[Name, ...], Field(max_length=16)] = ()
    fuel_per_token: Annotated[int, Field(ge=1, le=10**6)] = 1


class Offer(Wire):
    name: Name
    rates: Annotated[dict[ExecutorName, Rate], Field(min_length=1)]
    slots: Annotated[int, Field(ge=0, le=10**6)]
    """Zero withdraws the offer."""
    busy: Count = 0
    max_depth: Count = 0
    max_memory_bytes: Count = 0
    models: Annotated[tuple[ModelOffer, ...], Field(max_length=64)] = ()
    profiles: Annotated[tuple[Name, ...], Field(max_length=64)] = ()
    runtimes: Annotated[dict[Name, Name], Field(max_length=16)] = {}
    """Each runtime's name and hash."""
    mints: Annotated[tuple[Url, ...], Field(max_length=16)] = ()
    open: bool = False
    """Whether strangers are served."""
    free: bool = False
    """Whether strangers are served without ecash, within a quota."""


def mesh_topic(founder: str) -> str:
    return f"{PROTOCOL}:{founder}"


def sign_offer(keys: Keys, offer: Offer, founder: str, created_at: int) -> Event:
    text = offer.encode().decode()
    tags = [
        *(["executor", name, RATE_UNIT, str(rate)] for name, rate in offer.rates.items()),
        *(["offer", text[at : at + _TAG_CHARS]] for at in range(0, len(text), _TAG_CHARS)),
        ["expiration", str(created_at + OFFER_LIFE_S)],
        ["t", PROTOCOL],
        ["t", mesh_topic(founder)],
        *([["t", OPEN_TOPIC]] if offer.open else []),
    ]
    return sign(keys, Kind.OFFER, tags, "", created_at)


def read_offer(event: Event) -> Offer:
    if event.expires_at is None:
        raise Invalid("the offer never expires")
    return Offer.decode("".join(event.tag_values("offer")))
