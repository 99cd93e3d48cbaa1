"""When a buyer accepts a bill and its result, and how long it waits to fetch that result."""

from askmesh.errors import Invalid
from askmesh.limits import RECEIPT_LIFE_S
from askmesh.market.buyer.state import Award, Purchase, Rejected
from askmesh.protocol.output_schema import OutputSchema
from askmesh.protocol.receipts import Proof, Receipt
from askmesh.protocol.reports import Failure
from askmesh.protocol.results import Result

_FETCH_RETRY_S = 120.0


def check_bill(receipt: Receipt, award: Award) -> None:
    if receipt.rate != award.rate or receipt.cost_msat > award.hold_msat:
        raise Invalid("it bills more than was agreed")


def check_schema(purchase: Purchase, result: Result) -> None:
    schema = purchase.order.binding_schema(result)
    if schema is not None and (problem := OutputSchema(schema).problem(result.output)):
        raise Invalid(problem)


def rejection(
    purchase: Purchase, proof: Proof, code: str, why: Invalid, paid_msat: int
) -> Rejected:
    """What the seller has claimed by itself is gone. On credit, nothing is owed."""
    failure = Failure(code=code, message=f"the result is not valid: {why}"[:2000])
    return Rejected(failure, paid_msat if purchase.order.job.payment.locks_funds else 0, proof)


def fetch_retry_s(purchase: Purchase, now: float) -> float:
    return max(purchase.deadline - now, _FETCH_RETRY_S)


def outwaits_outage(purchase: Purchase, now: float) -> bool:
    """A result on a server that is down is kept waiting for, unless nobody wants it any more."""
    is_wanted = purchase.order.job.parent is None and purchase.cancelled_at is None
    return is_wanted and now < purchase.deadline + RECEIPT_LIFE_S
