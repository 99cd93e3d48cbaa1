"""Books ecash that left the wallet after the buyer had given its trade up."""

from askmesh.market.effects import Book
from askmesh.ports import Trade
from askmesh.protocol.asks import job_of
from askmesh.protocol.payment import ECASH
from askmesh.trading.buyer.driver import BuyerDriver
from askmesh.trading.store import ledger


async def book_hold(driver: BuyerDriver, trade: Trade, paid_msat: int, taken_msat: int) -> bool:
    """Says False while the job is open, since its receipt may still be read."""
    store, purchases, loss = driver.services.store, driver.purchases, f"{trade.id}.taken"
    purchase = driver.find(job_id := job_of(trade.id))
    order = purchase.order if purchase else None
    # A verified job has paid what its runs have. A sale's bill for its children must stay as it is.
    whole = order.part_of if order and order.withheld else None
    payers = [] if order is None or order.part_of != whole else [job_id, *filter(None, [whole])]
    if any(one and one.is_open for one in (purchase, whole and driver.find(whole))):
        return False

    def is_booked() -> bool:
        return any(ledger.was_paid(store.db, trade.seller, name) for name in (trade.id, loss))

    def book() -> None:
        if is_booked():  # by another process
            return
        for kind in ("reserve", "settle") if paid_msat else ():
            line = Book("buy", kind, trade.seller, loss, paid_msat, ECASH.name)
            ledger.book(store.db, line, driver.services.clock.now())
        purchases.end_hold(payers, paid_msat)

    # Only of a cancelled job may a seller take the price of the burnt fuel.
    if taken_msat and not (purchase and purchase.cancelled_at) and not is_booked():
        reason = f"it took {taken_msat} msat for {trade.id} with no result"
        driver.reputation.block(trade.seller, reason, None, loss)
    store.stage(book, loss)
    await store.saved(loss)
    return True
