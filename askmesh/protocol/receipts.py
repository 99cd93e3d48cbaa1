"""Kind 30811: the seller's signed account of a job.

The event is encrypted to the buyer, and its public `commit` tag is the hash of the plaintext. So
the buyer can prove to anyone what the seller signed, without giving away a key.
"""

import hmac
import secrets
from typing import Annotated, Literal

from annotated_types import MaxLen
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from pydantic_core import to_json

from askmesh.errors import Invalid
from askmesh.limits import KIB, MAX_CHILDREN, MAX_FILES, MAX_STDERR_BYTES, RECEIPT_LIFE_S
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import Reply, Usage
from askmesh.protocol.environments import Pins
from askmesh.protocol.folders import FolderChanges
from askmesh.protocol.nostr.events import PROTOCOL, Event, Kind, sign, sign_private
from askmesh.protocol.nostr.keys import Keys
from askmesh.protocol.reports import Failure, Step, Verdict
from askmesh.protocol.wire import (
    Count,
    Fuel,
    Hex32,
    Msat,
    Rate,
    Reason,
    TradeId,
    Wire,
    for_relays,
    sha256,
)
from askmesh.structs import Struct

_MAX_QUOTED_BYTES = 32 * KIB


class Receipt(Wire):
    blind: Hex32
    """Keeps the public commitment from being guessed."""
    trade: TradeId
    ask: Hex32
    job: Hex32
    """The job's commitment."""
    status: Literal["completed", "failed", "cancelled"]
    error: Failure | None
    output_sha256: Hex32
    fuel_used: Fuel
    rate: Rate
    fees_msat: Msat = 0
    """What mints took when the seller paid for children."""
    cost_msat: Msat
    profile: Reason
    report: Body
    sealed: bool = False
    """Whether the report is encrypted under the key that payment reveals."""


class Proof(Wire):
    """One trade, as both sides signed it. `job` and `receipt` are the bytes that were sent."""

    ask: Event
    job: str
    event: Event
    receipt: str
    key: Hex32 | None = None


class Report(Wire):
    """All that a job produced. The receipt covers it by hash."""

    output: Body
    stderr: Annotated[bytes, MaxLen(MAX_STDERR_BYTES)] = b""
    exit_code: int | None = None
    files: Body | None = None
    trace: tuple[Step, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    usage: Usage | None = None
    reply: Reply | None = None
    conversation: Body | None = None
    children: Annotated[tuple[Proof, ...], MaxLen(MAX_CHILDREN)] = ()
    pins: Pins = ()
    changes: FolderChanges | None = None
    stats: Annotated[tuple[tuple[Count, Count], ...], MaxLen(MAX_FILES)] = ()
    """A command's `FileStat` for each entry of `files`. An entry may be an empty folder."""


class Delivery(Struct):
    """A receipt as it reaches its buyer."""

    event: Event
    text: str
    receipt: Receipt


def receipt_tag(keys: Keys, peer: str, buyer: str, trade: str) -> str:
    """The receipt's `d`, which only the two sides can link to the trade."""
    return hmac.digest(keys.conversation_key(peer), f"{buyer}:{trade}".encode(), "sha256").hex()


def sign_receipt(
    keys: Keys, buyer: str, trade: str, text: str, created_at: int, took_s: float | None = None
) -> Event:
    plaintext = text.encode()
    tags = [
        ["d", receipt_tag(keys, buyer, buyer, trade)],
        ["commit", sha256(plaintext)],
        ["scheme", "sha256-blind/1", "nip44/2"],
        ["expiration", str(created_at + RECEIPT_LIFE_S)],
    ]
    if took_s is not None:
        tags.append(["took_ms", str(round(took_s * 1000))])
    return sign_private(keys, Kind.RECEIPT, buyer, tags, plaintext, created_at)


def finished_at(receipt: Event, began_at: float) -> float:
    """When the work ended. The event's own date is that of its latest delivery."""
    took_ms = receipt.tag("took_ms") or ""
    is_given = took_ms.isdecimal() and len(took_ms) < 16
    return began_at + int(took_ms) / 1000 if is_given else max(began_at, receipt.created_at)


def read_receipt(keys: Keys, event: Event) -> Delivery:
    plaintext = event.decrypt(keys)
    receipt = Receipt.decode(plaintext)
    return Delivery(event, plaintext.decode(), receipt)


def sign_public_receipt(keys: Keys, text: str, output: str | None, created_at: int) -> Event:
    """The result in the clear. The report stays private, since it shows the job's input."""
    receipt = Receipt.decode(text)
    commit = sha256(text.encode())
    if len(to_json(for_relays(to_json(output)))) > _MAX_QUOTED_BYTES:
        output = None  # its escapes would make the event too large
    content = receipt.model_dump(exclude={"blind", "report", "sealed"}) | {"output": output}
    tags = [
        ["d", commit],
        ["commit", commit],
        ["scheme", "sha256-blind/1", "clear"],
        ["e", receipt.ask],
        ["x", receipt.output_sha256],
        ["expiration", str(created_at + RECEIPT_LIFE_S)],
        ["t", PROTOCOL],
    ]
    return sign(keys, Kind.RECEIPT, tags, for_relays(to_json(content)), created_at)


def seal(report: bytes, key: bytes) -> bytes:
    nonce = secrets.token_bytes(12)
    return nonce + ChaCha20Poly1305(key).encrypt(nonce, report, None)


def unseal(sealed: bytes, key: bytes) -> bytes:
    try:
        return ChaCha20Poly1305(key).decrypt(sealed[:12], sealed[12:], None)
    except (InvalidTag, ValueError):
        raise Invalid("the key does not open the sealed report") from None
