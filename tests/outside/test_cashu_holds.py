"""Holds, claims and refunds, against a real mint that charges a sat for up to ten inputs."""

import asyncio
import json
import random
import secrets
from dataclasses import dataclass

import pytest

from askmesh.errors import Invalid, Unavailable, UsageError
from askmesh.planes.settlement.cashu import htlc
from askmesh.planes.settlement.cashu.htlc import Lock, Payment
from askmesh.planes.settlement.cashu.proofs import Blinded
from askmesh.planes.settlement.cashu.store import MintRequest
from askmesh.ports import Trade
from tests.outside.nutshell import mint, nutshell  # noqa: F401
from tests.outside.purses import Purse, cut_short, purse  # noqa: F401

# ruff: noqa: F811


@dataclass
class Deal:
    buyer: Purse
    seller: Purse

    def __post_init__(self):
        job = f"{secrets.token_hex(16)}.1"
        self.trade = Trade(job, self.buyer.keys.public, self.seller.keys.public)
        self.lock = self.seller.cashu.lock(self.trade)

    async def hold(self, wanted_msat=50_000, limit_msat=10**6, time_left_s=0):
        self.held = await self.buyer.cashu.hold(
            self.trade,
            self.lock,
            wanted_msat=wanted_msat,
            limit_msat=limit_msat,
            time_left_s=time_left_s,
        )
        self.payment = Payment.decode(self.held.payment)
        return self

    async def check(self):
        await self.seller.cashu.check(self.trade, self.held.payment, self.held.spendable_msat, 0)
        return self

    async def expire(self):
        await asyncio.sleep(self.payment.terms.locktime + 1.1 - self.buyer.clock.now())

    async def claim(self, cost_msat):
        await self.seller.cashu.claim(self.trade, cost_msat)

    async def settle(self, cost_msat):
        return await self.buyer.cashu.settle(self.trade, cost_msat)


@pytest.fixture
async def deal(purse):
    return Deal(await purse(1000), await purse())


@pytest.fixture
async def brief(purse):
    """A deal whose hold is checked, and ends in seconds."""
    deal = Deal(await purse(1000), await purse(claim_window_s=1))
    deal.seller.clock.ahead_s = -60
    return await (await deal.hold()).check()


async def test_the_claim_reveals_the_key_and_returns_the_change(deal):
    await (await deal.hold()).check()
    assert (deal.held.spendable_msat, deal.buyer.cashu.outstanding_msat()) == (50_000, 51_000)
    settling = asyncio.create_task(deal.settle(6_001))
    await deal.claim(6_001)
    paid = await settling
    assert (paid.msat, paid.key, paid.excess_msat) == (9_000, deal.seller.cashu.key(deal.trade), 0)
    assert (deal.buyer.sat, deal.seller.sat, deal.buyer.cashu.outstanding_msat()) == (991, 7, 0)


async def test_every_step_can_be_repeated_by_another_process(deal, purse):
    first = (await (await deal.hold()).check()).held
    deal.buyer, deal.seller = await purse(like=deal.buyer), await purse(like=deal.seller)
    assert (await (await deal.hold()).check()).held == first
    await deal.claim(5000)
    await deal.claim(5000)
    assert await deal.settle(5000) == await deal.settle(5000)
    assert (deal.buyer.sat, deal.seller.sat) == (993, 5)


async def test_rounding_and_fees_stay_inside_the_limit(purse, nutshell):
    buyer, seller, dice = await purse(5000), await purse(), random.Random(7)
    fees = nutshell.fees_sat()
    for _ in range(15):
        limit, before = dice.randrange(3000, 300_000), buyer.sat
        deal = Deal(buyer, seller)
        await (await deal.hold(dice.choice([limit, dice.randrange(limit)]), limit)).check()
        cost = dice.choice([deal.held.spendable_msat, dice.randint(0, deal.held.spendable_msat)])
        await deal.claim(cost)
        assert cost <= (await deal.settle(cost)).msat == (before - buyer.sat) * 1000 <= limit
    assert buyer.sat + seller.sat == 5000 - (nutshell.fees_sat() - fees)


async def test_a_budget_of_the_whole_wallet_can_be_held(deal):
    assert (await deal.hold(10**6, 10**6)).held.spendable_msat == 998_000


async def test_the_largest_hold_fits_in_an_accept(purse):
    deal = Deal(await purse(2**25), await purse())
    await (await deal.hold(10**11, 10**11)).check()
    assert len(deal.payment.pieces) == htlc.MAX_HOLD_PROOFS
    assert len(deal.held.payment) < 12_000


async def test_a_hold_that_cannot_be_made_says_why(deal, purse, mint):
    with pytest.raises(UsageError, match="too little ecash"):
        await deal.hold(2 * 10**6, 2 * 10**6)
    with pytest.raises(UsageError, match="leaves nothing after the fees"):
        await deal.hold(1, 2999)
    mint.requests.clear()
    with pytest.raises(UsageError, match="none of the seller's mints"):
        await Deal(await purse(mints=()), deal.seller).hold()
    assert (mint.requests, deal.buyer.sat) == ([], 1000)


async def test_holds_made_at_once_from_one_proof_wait_for_each_others_change(purse):
    buyer, seller = await purse(1024), await purse()
    processes = [buyer, await purse(like=buyer)]
    deals = await asyncio.gather(*(Deal(processes[n % 2], seller).hold() for n in range(12)))
    await asyncio.gather(*(deal.check() for deal in deals))
    assert buyer.sat == 1024 - 12 * 52


async def test_the_seller_refuses_a_hold_that_would_not_pay_it(deal, purse):
    buyer, seller = deal.buyer, deal.seller
    payment = (await deal.hold()).held.payment
    with pytest.raises(Invalid, match="not locked to this trade"):
        await seller.cashu.check(Deal(buyer, seller).trade, payment, 1000, 0)
    later = deal.payment.terms.model_copy(update={"locktime": 2**40})
    with pytest.raises(Invalid, match="forged"):
        forged = deal.payment.model_copy(update={"terms": later})
        await seller.cashu.check(deal.trade, forged.encode(), 1000, 0)
    with pytest.raises(Invalid, match="after fees"):
        await seller.cashu.check(deal.trade, payment, 50_001, 0)
    with pytest.raises(Invalid, match="too soon"):
        await seller.cashu.check(deal.trade, payment, 50_000, 400)
    with pytest.raises(Invalid, match="does not accept"):
        await (await purse(keys=seller.keys, mints=())).cashu.check(deal.trade, payment, 1000, 0)
    await deal.claim(0)
    with pytest.raises(Invalid, match="already spent"):
        await deal.check()
    assert ((await deal.settle(0)).msat, buyer.sat, seller.sat) == (2000, 998, 0)


async def test_a_trade_whose_key_may_be_out_is_never_worked_on(deal, mint, purse):
    await (await deal.hold()).check()
    await cut_short(mint, "swap", "before", deal.claim(0))
    with pytest.raises(Invalid, match="already spent"):
        await deal.check()
    deal.buyer = await purse(100, keys=deal.buyer.keys)
    with pytest.raises(Invalid, match="another hold"):
        await (await deal.hold()).check()


async def test_an_overcharge_shows(deal):
    await (await deal.hold()).check()
    await deal.claim(50_000)
    paid = await deal.settle(5000)
    assert (paid.msat, paid.excess_msat) == (52_000, 45_000)


async def test_an_unclaimed_hold_comes_back_and_a_late_claim_fails(brief):
    with pytest.raises(Invalid, match="did not claim"):
        await brief.settle(5000)
    with pytest.raises(Invalid, match="took its hold back"):
        await brief.claim(5000)
    assert (brief.buyer.sat, brief.seller.sat) == (998, 0)


async def test_a_saved_refund_that_the_mint_refuses_is_made_anew(brief, mint, purse, monkeypatch):
    def without_preimage(proofs, keys, witnessed=htlc.witnessed):
        for proof in witnessed(proofs, keys):
            witness = json.dumps({"signatures": json.loads(proof.witness)["signatures"]})
            yield proof.model_copy(update={"witness": witness})

    with monkeypatch.context() as patch:
        patch.setattr(htlc, "witnessed", lambda *given: [*without_preimage(*given)])
        await cut_short(mint, "swap", "before", brief.settle(5000))
    restarted = await purse(like=brief.buyer)
    assert len(restarted.wallet.account().wallet_store.unfinished()) == 1
    assert await restarted.cashu.catch_up() == []
    assert (restarted.sat, restarted.cashu.outstanding_msat()) == (998, 0)


async def test_a_claim_that_beats_the_refund_still_gives_the_buyer_the_key(brief, mint):
    await brief.expire()
    overtaken = mint.delay("swap", lambda: brief.claim(5000))
    assert (await brief.settle(5000)).key == brief.seller.cashu.key(brief.trade)
    assert (overtaken.done(), brief.buyer.sat, brief.seller.sat) == (True, 993, 5)


async def test_after_a_partial_claim_the_key_is_found_and_the_rest_refunded(brief):
    seller, trade = brief.seller, brief.trade
    last = brief.payment.proofs(Lock.decode(brief.lock))[-1:]
    inputs = htlc.witnessed(
        last, htlc.trade_keys(seller.keys, "claim", trade), seller.cashu.key(trade)
    )
    operations = seller.wallet.account()
    async with operations.locked():
        await operations.perform(
            "part", lambda draft: MintRequest(inputs=inputs, kept=draft.change(inputs))
        )
    paid = await brief.settle(31_000)
    assert (paid.key, paid.msat, paid.excess_msat) == (seller.cashu.key(trade), 34_000, 0)
    assert (brief.buyer.sat, seller.sat) == (966, 31)


async def test_a_buyer_that_spoils_its_change_outputs_still_pays(brief, purse):
    account = (await purse(2)).wallet.account()
    spoilt = Blinded(amount=1, id=brief.payment.keyset, B_=brief.payment.change[0])
    await account.mint.swap(account.wallet_store.spendable(), [spoilt])
    await brief.claim(5000)
    assert brief.seller.sat == 15
    assert (await brief.settle(5000)).key == brief.seller.cashu.key(brief.trade)


async def test_a_refund_waits_for_the_mints_clock(purse):
    deal = await Deal(await purse(1000), await purse()).hold()
    deal.buyer.clock.ahead_s = 10_000
    with pytest.raises(Unavailable):
        await deal.settle(0)
    assert (deal.buyer.sat, deal.buyer.cashu.outstanding_msat()) == (948, 51_000)


async def test_tending_refunds_abandoned_holds_and_reports_what_each_has_cost(brief, purse):
    unclaimed = await Deal(brief.buyer, brief.seller).hold()
    await brief.claim(20_000)
    restarted, taken = await purse(like=brief.buyer), []

    async def note(*news):
        taken.append(news)
        return True

    restarted.cashu.on_hold_ended = note
    await unclaimed.expire()
    tending = asyncio.create_task(restarted.cashu.tend())
    async with asyncio.timeout(60):
        while len(taken) < 2:
            await asyncio.sleep(0.05)
    tending.cancel()
    assert set(taken) == {(brief.trade, 22_000, 20_000), (unclaimed.trade, 2000, 0)}
    assert restarted.sat == 1000 - 22 - 2
    assert (await brief.settle(20_000)).key == brief.seller.cashu.key(brief.trade)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_hold_and_a_claim_that_are_cut_short_are_finished_once(deal, mint, when):
    await cut_short(mint, "swap", when, deal.hold())
    await (await deal.hold()).check()
    await cut_short(mint, "swap", when, deal.claim(5000))
    await deal.claim(5000)
    assert ((await deal.settle(5000)).msat, deal.buyer.sat, deal.seller.sat) == (7000, 993, 5)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_refund_that_is_cut_short_is_not_mistaken_for_a_claim(brief, mint, when):
    await cut_short(mint, "swap", when, brief.settle(5000))
    with pytest.raises(Invalid, match="did not claim"):
        await brief.settle(5000)
    assert brief.buyer.sat == 998


async def test_a_hold_is_claimed_and_restored_across_a_change_of_keyset(deal, purse, nutshell):
    await (await deal.hold()).check()
    await nutshell.rotate(fee_ppk=100)
    await deal.claim(5000)
    assert ((await deal.settle(5000)).msat, deal.buyer.sat) == (7000, 993)
    assert await (await purse()).wallet.restore(deal.buyer.wallet.phrase()) == 993_000
