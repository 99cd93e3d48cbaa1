import asyncio

import pytest

from askmesh.errors import Invalid, JobFailed, Unavailable, UsageError
from askmesh.executors.models import ecash
from tests.support.asking import asking
from tests.support.model import Raw, Refuse, Say, sse, stream_of

PAID = {"ecash_mint": "http://127.0.0.1:1", "ecash_msat": 10_000}


class Bank:
    """A purse, and the mint behind it."""

    def __init__(self):
        self.balance_msat = 100_000
        self.unspent = {}
        self.issued = 0
        self.outages = 0

    def issue(self, msat):
        self.issued += 1
        self.unspent[token := f"cashuB{self.issued}"] = msat
        return token

    def take(self, seen, price_msat):
        """The provider redeems a request's token, and makes the header with the change."""
        return {"X-Cashu": self.issue(self.unspent.pop(seen.headers["x-cashu"]) - price_msat)}

    async def send(self, amount_msat, mint):
        if amount_msat > self.balance_msat:
            raise UsageError("the wallet is empty")
        self.balance_msat -= amount_msat
        await asyncio.sleep(0.01)
        return self.issue(amount_msat)

    async def receive(self, token):
        if self.outages:
            self.outages -= 1
            raise Unavailable("the mint is down")
        if token not in self.unspent:
            raise Invalid("already spent")
        self.balance_msat += (msat := self.unspent.pop(token))
        return msat


@pytest.fixture
def bank(monkeypatch):
    monkeypatch.setattr(ecash, "RECOVERY_WAITS_S", (0, 0.01, 0.01, 0.01))
    return Bank()


@pytest.mark.parametrize("outages", [0, 2])
async def test_a_call_is_paid_and_its_change_kept(api, bank, outages):
    def provider(seen):
        return Raw([sse(*stream_of(Say("42"), api))], headers=bank.take(seen, 3000))

    bank.outages = outages
    async with asking(provider, bank, api=api, **PAID) as ask:
        assert (await ask()).turn.content == "42"
    assert (bank.balance_msat, bank.unspent) == (97_000, {})


@pytest.mark.parametrize("redeems", [True, False])
async def test_a_failed_call_costs_nothing_and_shows_no_token(bank, redeems):
    def provider(seen):
        return Refuse(502, seen.headers["x-cashu"], bank.take(seen, 0) if redeems else {})

    async with asking(provider, bank, **PAID) as ask:
        with pytest.raises(JobFailed, match=r"502: \[token\]$"):
            await ask()
    assert (bank.balance_msat, bank.unspent) == (100_000, {})


async def test_the_change_of_a_cancelled_call_is_fetched_once_it_is_ready(bank):
    refunds = [Refuse(425)]

    async def provider(seen):
        refunds.append(Raw([], headers=bank.take(seen, 1000)))
        await asyncio.sleep(60)

    async with asking(provider, bank, **PAID) as ask:
        ask.server.refund = lambda token: refunds.pop(0)
        task = asyncio.create_task(ask())
        while len(refunds) < 2:
            await asyncio.sleep(0.01)
        task.cancel()
    assert (bank.balance_msat, bank.unspent) == (99_000, {})


async def test_a_call_cancelled_while_its_token_is_made_loses_nothing(bank):
    async with asking([], bank, **PAID) as ask:
        task = asyncio.create_task(ask())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    assert (bank.balance_msat, bank.issued, ask.server.requests) == (100_000, 1, [])


async def test_an_empty_wallet_is_the_sellers_fault(bank):
    bank.balance_msat = 0
    async with asking([], bank, **PAID) as ask:
        with pytest.raises(JobFailed, match="cannot pay") as caught:
            await ask()
    assert caught.value.code == "model"
