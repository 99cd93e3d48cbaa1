"""A model's provider, paid by the call in real ecash."""

import asyncio

import pytest

from askmesh.errors import JobFailed
from tests.outside.nutshell import mint, nutshell  # noqa: F401
from tests.outside.purses import purse  # noqa: F401
from tests.support.asking import asking
from tests.support.model import Raw, Refuse, Say, sse, stream_of

# ruff: noqa: F811


async def test_the_provider_gets_its_price_and_the_node_keeps_the_rest(purse, mint, nutshell):
    node, provider = await purse(1000), await purse()
    fees, loop = nutshell.fees_sat(), asyncio.get_running_loop()

    async def take(token):
        gained_msat = await provider.wallet.receive(token)
        return await provider.wallet.send(gained_msat - 10_000)

    async def sell(seen):
        taking = asyncio.run_coroutine_threadsafe(take(seen.headers["x-cashu"]), loop)
        change = {"X-Cashu": await asyncio.wrap_future(taking)}
        return Raw([sse(*stream_of(Say("42"), seen.api))], headers=change)

    async with asking(sell, node.wallet, ecash_mint=mint.url, ecash_msat=100_000) as ask:
        assert (await ask()).turn.content == "42"
        ask.server.script = [Refuse(400, "the token was never redeemed")]
        with pytest.raises(JobFailed, match="never redeemed"):
            await ask()
    assert 0 < provider.sat <= 10
    assert node.sat + provider.sat == 1000 - (nutshell.fees_sat() - fees)
