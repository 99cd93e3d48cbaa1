"""Settlement on a tab. No money moves: the two ledgers are the whole of it."""

from askmesh.ports import Hold, Paid, Trade


class Tab:
    def lock(self, trade: Trade) -> str:
        return ""

    async def hold(
        self, trade: Trade, lock: str, *, wanted_msat: int, limit_msat: int, time_left_s: float
    ) -> Hold:
        return Hold("", wanted_msat)

    def outstanding_msat(self) -> int:
        return 0

    async def check(self, trade: Trade, payment: str, hold_msat: int, time_left_s: float) -> None:
        """A member's word is enough."""

    def key(self, trade: Trade) -> bytes | None:
        return None

    async def claim(self, trade: Trade, cost_msat: int) -> None:
        """The buyer books the cost, and says so."""

    async def settle(self, trade: Trade, cost_msat: int) -> Paid:
        return Paid(cost_msat, None)
