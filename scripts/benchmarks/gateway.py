"""The gateway against LiteLLM's proxy, in front of one instant model that repeats 200 words."""

import asyncio
import json
from asyncio.subprocess import DEVNULL
from contextlib import asynccontextmanager, suppress
from functools import partial
from statistics import median

import aiohttp

from askmesh import Testnet
from askmesh.home import Home
from scripts.benchmarks import work
from scripts.benchmarks.frontends import chat, frontend
from scripts.benchmarks.measuring import in_turns, p50_ms, per_second
from scripts.benchmarks.processes import peer, server
from scripts.benchmarks.tables import Target, number

WORDS = 200
HISTORY_TURNS = 200  # of 1 KB each
AT_ONCE = 16


@asynccontextmanager
async def litellm(model_url):
    async with peer("litellm", model_url, stderr=DEVNULL) as process:
        said = json.loads(await process.stdout.readline())
        headers = {"Authorization": f"Bearer {said['token']}"}
        async with aiohttp.ClientSession(
            said["url"], headers=headers, raise_for_status=True
        ) as http:
            while process.returncode is None:
                with suppress(aiohttp.ClientConnectionError):
                    await chat(http, 1)
                    break
                await asyncio.sleep(0.5)
            yield http


@asynccontextmanager
async def bare_trade(model_url):
    """Its two sides take the places of a testnet's client and node."""
    async with Testnet(1) as net:
        await (node := net.nodes[0]).stop()
        async with (
            server("bare_trade", "seller", node.home, net.relay, model_url),
            server("bare_trade", "buyer", net.home, net.relay, node.pubkey) as address,
            aiohttp.ClientSession(f"http://{address}", raise_for_status=True) as http,
        ):
            yield http


async def compare(name, unit, measure, counts, bound, **shape):
    """`counts` has the requests in a round for our gateway, LiteLLM and perhaps the bare trade."""
    asks = [partial(chat, http, WORDS, **shape) for http in counts]
    for ask in asks:
        await ask()
    measures = map(partial, [measure] * len(asks), asks, counts.values())
    ours, theirs, *bare = await in_turns(*measures, rounds=3)
    note = ""
    if bare:
        figure = median(bare[0])
        note = f"a bare trade {number(figure)} {unit}, or {number(figure / median(theirs))}x"
    return Target(f"Gateway, {name}", unit, ours, "LiteLLM", theirs, note=note, **bound)


async def rows():
    async with work.mesh_with_model() as (net, _):
        model_url = Home(net.nodes[0].home).read_settings().models["default"].url
        async with (
            frontend(net.home, "gateway") as ours,
            litellm(model_url) as theirs,
            bare_trade(model_url) as bare,
        ):
            counts, history = {ours: 50, theirs: 50}, work.fresh_history(HISTORY_TURNS, 143)
            yield await compare(
                "one request, p50", "ms", p50_ms, counts | {bare: 50}, {"at_most": 0.33}
            )
            name = "200 KB of history, p50"
            yield await compare(name, "ms", p50_ms, counts, {"at_most": 0.5}, history=history)
            name, rate = f"{AT_ONCE} requests at once", partial(per_second, width=AT_ONCE)
            for how, counts in (
                ("", {ours: 640, theirs: 160, bare: 640}),
                (", streamed", {ours: 640, theirs: 32}),
            ):
                yield await compare(
                    name + how, "a second", rate, counts, {"at_least": 5}, stream=bool(how)
                )
