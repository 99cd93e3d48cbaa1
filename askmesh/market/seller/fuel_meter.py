"""Meters one job's fuel against its budget, on which its children also draw."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from askmesh.errors import JobFailed
from askmesh.protocol.jobs import cost_msat

# Children never get what the parent needs to finish: one more step, plus the tokens to read its
# history again, for which the fuel burnt so far is a ceiling.
_LAST_STEP_FUEL = 1000
_HISTORY_FUEL = 20_000
_CUT_BY = (
    "--budget raises it, as far as the seller's node.daily_cap_msat or "
    "node.free_msat_per_day allows, or with ecash, your payments.new_seller_msat"
)


class FuelMeter:
    def __init__(
        self,
        budget_msat: int,
        fuel_max: int,
        rate: int,
        used: int = 0,
        *,
        is_cut: bool = False,
        payer: str = "",
    ) -> None:
        """`is_cut` says that the job was given less than the budget that its buyer set."""
        self._is_cut = is_cut
        self._budget_msat = budget_msat
        self._fuel_max = fuel_max
        self._rate = rate
        self._reserved_fuel = 0
        self._children: dict[str, int] = {}
        self._children_msat = 0
        self.used = used
        self.payer = payer

    @property
    def remaining(self) -> int:
        return max(0, min(self._fuel_max, self._affordable) - self.used - self._reserved_fuel)

    def require(self, fuel: int) -> None:
        if fuel > self.remaining:
            raise self._exhausted(0 if self.used else self._reserved_fuel + fuel)

    def charge(self, fuel: int) -> None:
        remaining = self.remaining
        self.used += min(fuel, remaining)
        if fuel > remaining:
            raise self._exhausted()

    @contextmanager
    def reserve(self, fuel: int) -> Iterator[None]:
        self.require(fuel)
        self._reserved_fuel += fuel
        try:
            yield
        finally:
            self._reserved_fuel -= fuel

    def shares(self, asked_msat: Sequence[int | None], most_msat: int) -> list[int]:
        """Budgets for children that start together, within `most_msat` in all.

        One that names no amount gets an equal share, with one share kept for later children.
        """
        kept_fuel = (
            self.used + self._reserved_fuel + _LAST_STEP_FUEL + min(self.used, _HISTORY_FUEL)
        )
        own_msat = cost_msat(min(kept_fuel, self._fuel_max), self._rate)
        spare = max(0, min(most_msat, self._budget_msat - self._children_msat - own_msat))
        named = sum(amount for amount in asked_msat if amount is not None)
        fair = max(spare - named, 0) // (asked_msat.count(None) + 1) or spare // len(asked_msat)
        wishes = [fair if amount is None else amount for amount in asked_msat]
        total = sum(wishes)
        return wishes if total <= spare else [wish * spare // total for wish in wishes]

    def commit(self, child: str, msat: int) -> None:
        """Reserve a child's budget as it starts, or replace that with its cost as it ends."""
        self._children_msat += msat - self._children.get(child, 0)
        self._children[child] = msat

    @property
    def _affordable(self) -> int:
        if self._rate == 0:
            return self._fuel_max
        return (self._budget_msat - self._children_msat) * 10**9 // self._rate

    def _exhausted(self, first_fuel: int = 0) -> JobFailed:
        if self._affordable < self._fuel_max:
            advice = _CUT_BY if self._is_cut else "--budget raises it"
            message = f"the budget of {self._budget_msat:,} msat covers no more; {advice}"
            if first_fuel > 1:
                message += f". To start takes {cost_msat(first_fuel, self._rate):,} msat or more"
            return JobFailed("out_of_budget", message)
        return JobFailed(
            "out_of_fuel", f"the job's {self._fuel_max:,} fuel is burnt; --fuel raises it"
        )
