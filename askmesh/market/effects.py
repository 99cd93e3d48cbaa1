"""What both machines can ask of their driver."""

from dataclasses import dataclass
from typing import Literal

from askmesh.protocol.messages import Message
from askmesh.protocol.wire import Pay


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True, slots=True)
class Resumed:
    """The state was loaded after a restart, so effects that it still owes are due again."""


@dataclass(frozen=True, slots=True)
class Send:
    to: str
    message: Message


@dataclass(frozen=True, slots=True)
class Book:
    """A line of the ledger. Each trade is reserved, then settled or voided exactly once."""

    side: Literal["buy", "sell"]
    kind: Literal["reserve", "settle", "void"]
    peer: str
    trade: str
    msat: int
    pay: Pay


@dataclass(frozen=True, slots=True)
class Wake:
    """Send a `Tick` at this time, in place of any that was asked for before."""

    at: float
