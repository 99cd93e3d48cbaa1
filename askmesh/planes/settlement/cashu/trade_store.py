"""What the wallet keeps on disk of trades: the holds that it made, and those it was given."""

import sqlite3
from collections.abc import Sequence

from askmesh.planes.settlement.cashu.htlc import (
    HtlcTerms,
    Lock,
    Payment,
    operation_name,
    trade_name,
)
from askmesh.planes.settlement.cashu.proofs import Output
from askmesh.ports import Trade
from askmesh.protocol.wire import Wire
from askmesh.storage.database import writing
from askmesh.storage.rows import Column


class Stake(Wire):
    """What the buyer must remember of a hold."""

    trade: Trade
    mint: str
    lock: Lock
    terms: HtlcTerms
    change: Sequence[Output]
    spendable_sat: int
    outlay_sat: int
    """The hold, and the fee for making it."""


class HoldEnding(Wire):
    paid_sat: int
    """All that left the wallet for good."""
    taken_sat: int
    """The seller's part of that. The rest went in fees."""
    preimage: bytes | None


class TradeStore:
    """A write that is not async needs a transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._stakes = Column(db, "wallet_holds", "stake", "operation", Stake.decode)
        self._endings = Column(db, "wallet_holds", "ending", "operation", HoldEnding.decode)

    def add_hold(self, stake: Stake, sat: int) -> None:
        name = operation_name("hold", stake.trade)
        self._db.execute(
            "INSERT INTO wallet_holds (operation, mint, stake, sat, locktime)"
            " VALUES (?, ?, ?, ?, ?)",
            (name, stake.mint, stake.encode(), sat, stake.terms.locktime),
        )

    def end_hold(self, trade: Trade, ending: HoldEnding) -> None:
        query = "UPDATE wallet_holds SET ending = ? WHERE operation = ?"
        self._db.execute(query, (ending.encode(), operation_name("hold", trade)))

    async def mark_reported(self, trade: Trade) -> None:
        query = "UPDATE wallet_holds SET is_reported = 1 WHERE operation = ?"
        async with writing(self._db):
            self._db.execute(query, (operation_name("hold", trade),))

    def stake(self, trade: Trade) -> Stake | None:
        return self._stakes.read_one("operation = ?", operation_name("hold", trade))

    def ending(self, trade: Trade) -> HoldEnding | None:
        where = "operation = ? AND ending IS NOT NULL"
        return self._endings.read_one(where, operation_name("hold", trade))

    def open(self) -> list[Stake]:
        return self._stakes.read("ending IS NULL ORDER BY locktime")

    def unreported(self) -> list[Stake]:
        """Those that are over, without the market having asked how."""
        return self._stakes.read("NOT is_reported AND ending IS NOT NULL ORDER BY locktime")

    async def add_payment(self, trade: Trade, payment: Payment, stamp: int) -> None:
        row = (trade_name(trade), payment.encode(), stamp)
        async with writing(self._db):
            self._db.execute("INSERT OR IGNORE INTO wallet_payments VALUES (?, ?, ?)", row)

    async def drop_payment(self, trade: Trade) -> None:
        async with writing(self._db):
            self._db.execute("DELETE FROM wallet_payments WHERE trade = ?", (trade_name(trade),))

    def payment(self, trade: Trade) -> Payment | None:
        query = "SELECT payment FROM wallet_payments WHERE trade = ?"
        row = self._db.execute(query, (trade_name(trade),)).fetchone()
        return Payment.decode(row[0]) if row else None
