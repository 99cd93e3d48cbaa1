"""Settlement in ecash: the seller's claim reveals the key to its result."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from askmesh.errors import AskmeshError
from askmesh.planes.settlement.cashu.account import try_each
from askmesh.planes.settlement.cashu.claims import Claims
from askmesh.planes.settlement.cashu.holds import Holds
from askmesh.planes.settlement.cashu.proofs import MSAT_PER_SAT
from askmesh.planes.settlement.cashu.store import forget_history
from askmesh.ports import Trade

TEND_EVERY_S = 65.0  # over a minute, so that a mint's rate limit does not count the rounds up
_TIDY_EVERY_S = 3600

log = logging.getLogger(__name__)


@dataclass
class Cashu(Claims, Holds):
    """Both sides of a trade, and the upkeep of the wallet."""

    on_hold_ended: Callable[[Trade, int, int], Awaitable[bool]] | None = None
    """Hears what a hold that was never settled has cost, and how much of that its seller took."""

    async def tend(self) -> None:
        """Runs until it is cancelled."""
        tidy_at = time.monotonic() + TEND_EVERY_S
        while True:
            pause_s, began_at = TEND_EVERY_S, self.clock.stamp()
            try:
                is_tidying = time.monotonic() >= tidy_at
                troubles = await self.catch_up(check_sent=is_tidying)
                await self._report()
                if is_tidying:
                    await forget_history(self.wallet.db)
                    tidy_at += _TIDY_EVERY_S
                pause_s = self._pause_s(began_at)
            except AskmeshError as error:
                troubles = [error]
            for message in {trouble.message for trouble in troubles}:
                log.warning("the wallet has unfinished business: %s", message)
            await asyncio.sleep(pause_s)

    async def catch_up(self, *, check_sent: bool = False) -> list[AskmeshError]:
        """Do all that can be done now. Returns what stood in the way."""
        troubles = await self.wallet.catch_up(check_sent=check_sent)
        for mint in self.wallet.mints():
            try:
                ripe = await self.ripe(mint)
                troubles += await try_each(partial(self.conclude, one) for one in ripe)
            except AskmeshError as error:
                troubles.append(error)
        return troubles

    def _pause_s(self, began_at: int) -> float:
        """Until the next locktime, which may have passed since the round began."""
        locktimes = [stake.terms.locktime for stake in self.wallet.trades.open()]
        waits = [max(1, one + 1 - self.clock.stamp()) for one in locktimes if one >= began_at]
        return min([TEND_EVERY_S, *waits])

    async def _report(self) -> None:
        if self.on_hold_ended is None:
            return
        for stake in self.wallet.trades.unreported():
            if ending := self.wallet.trades.ending(stake.trade):
                costs_msat = ending.paid_sat * MSAT_PER_SAT, ending.taken_sat * MSAT_PER_SAT
                if await self.on_hold_ended(stake.trade, *costs_msat):
                    await self.wallet.trades.mark_reported(stake.trade)
