"""The buyer's side of a trade in ecash: lock a hold, and learn from the mint how it ended."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from askmesh.backoff import FOREVER, Backoff, doubling
from askmesh.errors import Invalid, UsageError
from askmesh.planes.settlement.cashu import htlc
from askmesh.planes.settlement.cashu.account import MintAccount
from askmesh.planes.settlement.cashu.denominations import split
from askmesh.planes.settlement.cashu.htlc import HtlcTerms, Lock, Payment, Piece, operation_name
from askmesh.planes.settlement.cashu.mint import State
from askmesh.planes.settlement.cashu.operations import AlreadySpent, OperationDraft
from askmesh.planes.settlement.cashu.proofs import MSAT_PER_SAT, EcashProof, Output, sat_for, total
from askmesh.planes.settlement.cashu.store import MintRequest
from askmesh.planes.settlement.cashu.trade_store import HoldEnding, Stake
from askmesh.planes.settlement.cashu.wallet import Wallet
from askmesh.ports import Clock, Hold, Paid, Trade
from askmesh.storage.database import writing

_POLL_PAUSES_S = doubling(0.04, 15)


@dataclass
class Holds:
    wallet: Wallet
    clock: Clock

    async def hold(
        self, trade: Trade, lock: str, *, wanted_msat: int, limit_msat: int, time_left_s: float
    ) -> Hold:
        quoted = Lock.decode(lock)
        stake = self.wallet.trades.stake(trade)
        account = self.wallet.account(stake.mint) if stake else self._shared_account(quoted)
        await account.mint.require(*htlc.NUTS)
        terms = HtlcTerms(
            refund_key=htlc.lock_key(htlc.trade_keys(self.wallet.keys, "refund", trade)),
            locktime=self.clock.stamp() + int(time_left_s) + 1 + quoted.window_s,
            nonce=secrets.token_hex(32),
        )
        wanted_sat, limit_sat = max(1, sat_for(wanted_msat)), limit_msat // MSAT_PER_SAT

        def plan(draft: OperationDraft) -> MintRequest:
            sat, inputs = _size(draft, account, wanted_sat, limit_sat)
            keyset = draft.fee_schedule.active.id
            locked = [
                Output(
                    amount=amount,
                    id=keyset,
                    secret=terms.secret(quoted, i),
                    r=secrets.token_hex(32),
                )
                for i, amount in enumerate(split(sat))
            ]
            kept = draft.change(inputs, sat)
            stake = Stake(
                trade=trade,
                mint=account.mint.url,
                lock=quoted,
                terms=terms,
                change=draft.blanks(sat),
                spendable_sat=draft.fee_schedule.net(sat),
                outlay_sat=sat + draft.fee_schedule.fee(inputs),
            )
            self.wallet.trades.add_hold(stake, sat)
            return MintRequest(inputs=inputs, kept=kept, locked=locked)

        async with account.locked():
            locked = (await account.perform(operation_name("hold", trade), plan)).locked
        stake = self._known_stake(trade)
        payment = Payment(
            mint=stake.mint,
            keyset=locked[0].id,
            terms=stake.terms,
            pieces=tuple(Piece(amount=one.amount, C=one.C, dleq=one.dleq) for one in locked),
            change=tuple(output.blinded.B_ for output in stake.change),
        )
        return Hold(payment.encode().decode(), min(wanted_msat, stake.spendable_sat * MSAT_PER_SAT))

    async def settle(self, trade: Trade, cost_msat: int) -> Paid:
        """While any of the hold is locked, the seller could still take it, so this waits."""
        backoff = Backoff(_POLL_PAUSES_S, for_s=FOREVER)  # the hold's locktime ends it
        while (ending := await self.conclude(trade)) is None:
            await backoff.wait()
        if cost_msat and ending.preimage is None and ending.taken_sat == 0:
            raise Invalid("the seller did not claim its hold in time, so the result stays sealed")
        await self.wallet.trades.mark_reported(trade)
        excess_sat = max(0, ending.taken_sat - sat_for(cost_msat))
        return Paid(ending.paid_sat * MSAT_PER_SAT, ending.preimage, excess_sat * MSAT_PER_SAT)

    def outstanding_msat(self) -> int:
        return self.wallet.balance().held_msat

    async def conclude(self, trade: Trade) -> HoldEnding | None:
        """Collect the change, and after the locktime the refund. None while any is still locked."""
        if ending := self.wallet.trades.ending(trade):
            return ending
        stake = self._known_stake(trade)
        account = self.wallet.account(stake.mint)
        operation = account.wallet_store.finished(operation_name("hold", trade))
        if operation is None:
            return None
        states = await account.mint.states(operation.locked)
        if any(one.state != "SPENT" for one in states):
            if self.clock.stamp() <= stake.terms.locktime:
                return None
            await self._refund(account, trade, operation.locked)
            states = await account.mint.states(operation.locked)
        left = _not_spent(operation.locked, states)
        if (await account.mint.fee_schedule()).worth(left) > 0:
            return None
        found = (htlc.preimage_in(one.witness, stake.lock) for one in states)
        claimed = [proof for proof in operation.locked if proof not in left]
        return await self._end(account, stake, claimed, next(filter(None, found), None))

    async def ripe(self, mint: str) -> list[Trade]:
        """The open holds that `conclude` could end now, found with one request for them all."""
        account = self.wallet.account(mint)
        stakes = [stake for stake in self.wallet.trades.open() if stake.mint == mint]
        watched = {
            stake.trade: operation.locked[0]
            for stake in stakes
            if (operation := account.wallet_store.finished(operation_name("hold", stake.trade)))
        }
        spent = {proof.secret for proof in await account.mint.those("SPENT", [*watched.values()])}
        overdue = {stake.trade for stake in stakes if stake.terms.locktime < self.clock.stamp()}
        return [one for one, proof in watched.items() if one in overdue or proof.secret in spent]

    def _shared_account(self, lock: Lock) -> MintAccount:
        shared = [one for one in self.wallet.balance().mints if one.mint in lock.mints]
        if not shared:
            theirs = ", ".join(ascii(mint[:100]) for mint in lock.mints[:4]) or "none"
            raise UsageError(
                f"the wallet has none of the seller's mints ({theirs})",
                "If you trust one, run `askmesh wallet deposit AMOUNT --mint URL`.",
            )
        richest = max(shared, key=lambda one: one.spendable_sat + one.moving_sat)
        return self.wallet.account(richest.mint)

    async def _refund(
        self, account: MintAccount, trade: Trade, locked: Sequence[EcashProof]
    ) -> None:
        """The seller may claim until the mint has refunded, so losing that race is no error."""
        async with account.locked():
            states = await account.mint.states(locked)
            unspent = _not_spent(locked, states)
            is_in_use = any(one.state == "PENDING" for one in states)
            if is_in_use or (await account.mint.fee_schedule()).worth(unspent) <= 0:
                return
            inputs = htlc.witnessed(unspent, htlc.trade_keys(self.wallet.keys, "refund", trade))
            with suppress(AlreadySpent):
                await account.perform(
                    operation_name("refund", trade),
                    lambda draft: MintRequest(inputs=inputs, kept=draft.change(inputs)),
                )

    async def _end(
        self,
        account: MintAccount,
        stake: Stake,
        spent: Sequence[EcashProof],
        preimage: bytes | None,
    ) -> HoldEnding:
        change = await account.mint.recover(stake.change)
        back_sat, name = total(change), operation_name("refund", stake.trade)
        if account.wallet_store.operation(name):
            async with account.locked():
                refund = await account.resume(name)
            if refund:
                refunded = {proof.secret for proof in refund.request.inputs}
                spent = [proof for proof in spent if proof.secret not in refunded]
                back_sat += total(refund.request.kept)
        taken_sat = (await account.mint.fee_schedule()).worth(spent) - total(change)
        ending = HoldEnding(
            paid_sat=max(0, stake.outlay_sat - back_sat),
            taken_sat=max(0, taken_sat),
            preimage=preimage,
        )
        async with writing(self.wallet.db):
            account.wallet_store.add(change)
            self.wallet.trades.end_hold(stake.trade, ending)
        return ending

    def _known_stake(self, trade: Trade) -> Stake:
        stake = self.wallet.trades.stake(trade)
        if stake is None:
            raise Invalid("the wallet has no hold for this trade")
        return stake


def _size(
    draft: OperationDraft, account: MintAccount, wanted_sat: int, limit_sat: int
) -> tuple[int, list[EcashProof]]:
    """The hold that covers the most of what is wanted, with both of its fees inside the limit."""
    sat = min(draft.fee_schedule.gross(wanted_sat), limit_sat, htlc.MAX_HOLD_SAT)
    while sat > 0 and draft.fee_schedule.net(sat) > 0:
        inputs = draft.inputs(sat)
        fee_sat = draft.fee_schedule.fee(inputs or draft.wallet_store.spendable())
        if sat + fee_sat > limit_sat:
            sat = limit_sat - fee_sat
        elif inputs is None:
            raise account.too_little(sat)
        else:
            return sat, inputs
    raise UsageError(
        f"a budget of {limit_sat:,} sat leaves nothing after the fees of {account.mint.url}",
        "Raise --budget.",
    )


def _not_spent(proofs: Sequence[EcashProof], states: Sequence[State]) -> list[EcashProof]:
    return [proof for proof, one in zip(proofs, states, strict=True) if one.state != "SPENT"]
