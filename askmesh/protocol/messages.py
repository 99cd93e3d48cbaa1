"""Kind 28810: private messages between a buyer and a seller. Each is harmless when repeated."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field

from askmesh.limits import KIB, MAX_SETUP_S
from askmesh.protocol.events import Event, Kind, sign_private
from askmesh.protocol.jobs import Seconds
from askmesh.protocol.keys import Keys
from askmesh.protocol.progress import RunEvent
from askmesh.protocol.wire import Count, Msat, Rate, Reason, TradeId, Wire

# The largest padded size of NIP-44 whose base64 still fits an event.
MAX_ENVELOPE_BYTES = 40 * KIB


class Quote(Wire):
    type: Literal["quote"] = "quote"
    trade: TradeId
    rate: Rate
    busy: Count
    """The jobs that are running or queued there."""
    lock: Annotated[str, Field(max_length=10 * KIB)] = ""


class Decline(Wire):
    type: Literal["decline"] = "decline"
    trade: TradeId
    reason: Reason
    for_now: bool = False
    """Whether asking again later may help."""


class Accept(Wire):
    type: Literal["accept"] = "accept"
    trade: TradeId
    ask: Event
    job: str
    """The JSON whose hash the ask commits to."""
    rate: Rate
    hold_msat: Msat
    time_left_s: Seconds
    """Relative, so that the two clocks need not agree."""
    patient: bool
    """Whether the buyer would rather queue here than ask around."""
    payment: str = ""


class Progress(Wire):
    """Renews the seller's lease, and carries the job's events from index `first` on."""

    type: Literal["progress"] = "progress"
    trade: TradeId
    run: Count
    """Grows when the seller restarts the job, which starts the indexes again."""
    first: Count = 0
    events: tuple[RunEvent, ...] = ()
    setup_s: Annotated[float, Field(ge=0, le=MAX_SETUP_S)] = 0


class Status(Wire):
    """Asks for the receipt, or else for progress from an index on."""

    type: Literal["status"] = "status"
    trade: TradeId
    run: Count = 0
    first: Count = 0


class Cancel(Wire):
    type: Literal["cancel"] = "cancel"
    trade: TradeId


class Settled(Wire):
    """The buyer's last word: it has booked the receipt's cost, or has given the trade up."""

    type: Literal["settled"] = "settled"
    trade: TradeId
    paid: bool


ToBuyer = Quote | Decline | Progress
ToSeller = Accept | Status | Cancel | Settled
Message = ToBuyer | ToSeller


class Envelope(Wire):
    messages: tuple[Annotated[Message, Field(discriminator="type")], ...]


def sign_messages(keys: Keys, to: str, messages: Iterable[Message], now: int) -> Iterator[Event]:
    """As few events as will hold the messages, in order."""
    for group in _groups(message.encode() for message in messages):
        envelope = b'{"messages":[' + b",".join(group) + b"]}"
        yield sign_private(keys, Kind.MESSAGE, to, [], envelope, now)


def read_messages(keys: Keys, event: Event) -> tuple[Message, ...]:
    return Envelope.decode(event.decrypt(keys)).messages


def _groups(parts: Iterable[bytes]) -> Iterator[list[bytes]]:
    group: list[bytes] = []
    size = 0
    for part in parts:
        if group and size + len(part) > MAX_ENVELOPE_BYTES - KIB:
            yield group
            group, size = [], 0
        group.append(part)
        size += len(part) + 1
    if group:
        yield group
