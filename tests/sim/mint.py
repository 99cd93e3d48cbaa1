"""Ecash without coins or fees: holds that are claimed once, or come back at their locktime."""

import asyncio
import hashlib
from dataclasses import dataclass

from askmesh.errors import Invalid
from askmesh.ports import Hold, Paid

_CLAIM_WINDOW_S = 200


@dataclass
class Locked:
    msat: int
    locktime: float
    taken_msat: int | None = None


class Purse:
    """The `Settlement` port, over the holds that a whole world shares."""

    def __init__(self, process):
        self._process, self._holds = process, process.world.holds
        self._time = process.world.loop.time

    def lock(self, trade):
        return "lock"

    def key(self, trade):
        return hashlib.sha256(trade.id.encode()).digest()

    def outstanding_msat(self):
        me = self._process.home.keys.public
        return sum(
            hold.msat
            for trade, hold in self._holds.items()
            if trade.buyer == me and hold.taken_msat is None and self._time() <= hold.locktime
        )

    async def hold(self, trade, lock, *, wanted_msat, limit_msat, time_left_s):
        await self._call()
        locktime = self._time() + time_left_s + _CLAIM_WINDOW_S
        return Hold("payment", self._holds.setdefault(trade, Locked(wanted_msat, locktime)).msat)

    async def check(self, trade, payment, hold_msat, time_left_s):
        await self._call()
        if trade not in self._holds or self._holds[trade].taken_msat is not None:
            raise Invalid("the hold is forged or spent")

    async def claim(self, trade, cost_msat):
        await self._call()
        hold = self._holds[trade]
        if hold.taken_msat is None:
            if self._time() > hold.locktime:
                raise Invalid("the buyer has taken its hold back")
            hold.taken_msat = cost_msat
        await self._call()  # the reply can be lost, too

    async def settle(self, trade, cost_msat):
        hold, pause_s = self._holds[trade], 0.02
        await self._call()
        while hold.taken_msat is None:
            if self._time() > hold.locktime:
                raise Invalid("the seller did not claim its hold in time")
            await asyncio.sleep(pause_s := pause_s * 2)
        return Paid(hold.taken_msat, self.key(trade), max(0, hold.taken_msat - cost_msat))

    async def _call(self):
        self._process.survives_effect()
        await self._process.link.visit("the mint")
