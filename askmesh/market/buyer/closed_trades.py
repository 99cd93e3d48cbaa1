"""What a buyer does when a seller acts on a trade that the buyer has closed."""

from askmesh.market.buyer.state import Heard, Purchase
from askmesh.protocol.messages import Decline, Quote
from askmesh.protocol.receipts import Delivery


def _is_current(purchase: Purchase | None, trade: str) -> bool:
    return bool(purchase and purchase.award and purchase.award.trade == trade)


def has_missed_settled(purchase: Purchase | None, trade: str, signal: Heard | Delivery) -> bool:
    """A seller that is still at work on a closed trade has missed the buyer's last word."""
    is_answer = isinstance(signal, Heard) and isinstance(signal.message, Quote | Decline)
    return not (is_answer or _is_current(purchase, trade))
