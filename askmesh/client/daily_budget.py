"""A budget that renews at midnight UTC, is saved in the home, and is shared by its gateways."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from askmesh.backoff import wait_at_most
from askmesh.client.handle import Handle
from askmesh.client.shared_budget import BudgetHold, SharedBudget
from askmesh.limits import DAY_S
from askmesh.mesh_session import Session
from askmesh.storage.database import writing
from askmesh.trading.store import budget_holds

_LOOK_AGAIN_S = 0.25  # for what another gateway gives back


class DailyBudget(SharedBudget):
    def __init__(self, session: Session, total_msat: int) -> None:
        super().__init__(total_msat)
        services = session.trader.services
        self._db, self._clock, self._presence = services.store.db, services.clock, session.presence
        self._store, self._buyer_driver = services.store, session.trader.buyer_driver
        self._unsaved: dict[int, int] = {}  # the cost of each hold that has ended
        self._end_orphans()

    @property
    def left_msat(self) -> int:
        return max(self.total_msat - budget_holds.spent_msat(self._db, self._clock.stamp()), 0)

    def refusal(self) -> str:
        hours, minutes = divmod((DAY_S - self._clock.stamp() % DAY_S + 59) // 60, 60)
        return (
            f"{self.left_msat:,} msat are left of today's budget of {self.total_msat:,}; "
            f"it renews at midnight UTC, in {hours} h {minutes} min, and --budget raises it"
        )

    @asynccontextmanager
    async def _hold(self, wanted_msat: int) -> AsyncIterator[BudgetHold]:
        while not (taken := await self._take(wanted_msat)):
            self._returned.clear()
            await wait_at_most(self._returned, _LOOK_AGAIN_S)
        hold_id, hold = taken
        try:
            yield hold
        finally:
            self._unsaved[hold_id] = hold.cost_msat
            self._store.stage_unhurried(self._save_costs)

    async def _take(self, wanted_msat: int) -> tuple[int, BudgetHold] | None:
        self._end_orphans()
        taken = None
        async with writing(self._db) as db:
            self._save_costs()
            me, stamp = self._presence.token, self._clock.stamp()
            held_msat, left_msat = budget_holds.held_msat(db, stamp), self.left_msat
            if not held_msat or left_msat - held_msat >= wanted_msat:
                hold_id = budget_holds.hold(db, me, msat := min(wanted_msat, left_msat), stamp)
                taken = hold_id, BudgetHold(msat, on_job=partial(self._name_job, hold_id))
        self._unsaved.clear()
        return taken

    def _name_job(self, hold_id: int, handle: Handle) -> None:
        self._store.stage_unhurried(partial(budget_holds.name_job, self._db, hold_id, handle.id))

    def _end_orphans(self) -> None:
        """Nobody waits for a dead gateway's jobs. One that cannot be found counts in full."""
        holds = budget_holds.of_others(self._db, self._presence.token)
        alive = set(filter(self._presence.is_alive, {owner for _, owner, _, _ in holds}))
        for hold_id, owner, msat, job_id in holds:
            if owner in alive:
                continue
            purchase = self._buyer_driver.purchases.load(job_id) if job_id else None
            if purchase is None:
                self._unsaved[hold_id] = msat
            elif purchase.ending:
                self._unsaved[hold_id] = purchase.paid_msat + purchase.at_risk_msat
            else:
                self._buyer_driver.cancel(purchase.order.job.id)

    def _save_costs(self) -> None:
        """To save one twice does no harm."""
        for hold_id, cost_msat in self._unsaved.items():
            budget_holds.settle(self._db, hold_id, cost_msat)
