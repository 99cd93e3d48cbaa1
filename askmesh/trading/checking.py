"""Verified jobs: the same job from different sellers, compared."""

from askmesh.market.orders import Ending
from askmesh.market.purchase import Concluded, Purchase
from askmesh.ports import Sandbox
from askmesh.protocol.reports import Failure
from askmesh.trading.buying import Buying


async def cross_check(referee: Sandbox | None, buying: Buying, purchase: Purchase) -> Concluded:
    return Concluded(Ending("unserved", Failure(code="no_seller", message="not verified")), 0)
