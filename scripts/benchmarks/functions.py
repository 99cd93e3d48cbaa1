"""`askmesh.Executor` against Dask distributed and joblib's processes, with two workers each."""

import asyncio
import json
import secrets
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from functools import partial

import psutil

from askmesh import Testnet
from scripts.benchmarks import work
from scripts.benchmarks.measuring import WrongOutput, expect, in_turns
from scripts.benchmarks.processes import exchange, module, python_of
from scripts.benchmarks.tables import Target, number

ROUNDS = 3
SEARCH_ROUNDS = 9  # a round ends when its last batch does, which varies by a tenth
DASK = "Dask distributed"
TWO_WORKERS = {"slots": 2}
BATCH_CALLS = 200
_RUNNING_S, _STOPPED_S = 0.01, 0.09


@asynccontextmanager
async def pool(*arguments, python=sys.executable):
    """Gives a function that runs one of the measures of `peers.pools`."""

    async def measure(name, argument):
        if not (answer := await exchange(process, f"{name} {argument}")):
            raise WrongOutput(f"{name} failed on {arguments[0]}")
        return json.loads(answer)

    async with module("peers.pools", *arguments, python=python) as process:
        yield measure
        process.stdin.close()  # a kill would leave its workers behind
        await process.wait()


async def rows():
    with tempfile.TemporaryDirectory() as folder:
        mesh = partial(work.mesh_with_wheels, folder, node=TWO_WORKERS)
        async with mesh() as (net, _), pool("askmesh", net.home) as ours:
            async with pool("dask", python=python_of("dask")) as dask:
                async for row in against_dask(ours, dask):
                    yield row
            async with mesh(nodes=2) as (mixed, _):
                yield await with_slow_node(ours, mixed)
        config = {"native": work.local_wheels(folder), "node": TWO_WORKERS}
        async with Testnet(1, config=config) as net:
            yield await grid_search(net.home)


async def against_dask(ours, dask):
    async def compare(name, count, dask_count, figure):
        async def measure(side, count):
            return figure(await side(name, count), count)

        mine, theirs = await in_turns(
            partial(measure, ours, count), partial(measure, dask, dask_count), rounds=ROUNDS
        )
        return {"ours": mine, "theirs": theirs}

    async def warm_up(name):
        first_s = await ours(name, 1)
        for side in (ours, dask):
            await side(name, 20)
        return first_use(first_s)

    note = await warm_up("tiny_map")
    figures = await compare("one_call", 100, 100, lambda took_s, _: 1000 * took_s)
    yield Target("One function call, p50", "ms", peer=DASK, **figures, at_most=0.5, note=note)

    for title, name, count, dask_count, times in (
        ("{:,} separate `submit`s", "submits", 3000, 500, 10),
        ("`Executor.map` of {:,} tiny calls", "tiny_map", 10_000, 1000, 20),
    ):
        figures = await compare(name, count, dask_count, lambda took_s, calls: calls / took_s)
        peer = f"{DASK}, {dask_count:,} calls"
        yield Target(title.format(count), "calls/s", peer=peer, **figures, at_least=times)

    note = await warm_up("pandas_map")
    figures = await compare("pandas_map", 400, 400, lambda took_s, _: took_s)
    yield Target("400 small pandas calls", "s", peer=DASK, **figures, at_most=0.5, note=note)


async def grid_search(home):
    """No other client of the home may be open, since it would read the search's mail too."""
    async with pool("joblib", "askmesh", home) as ours, pool("joblib", "loky", home) as theirs:

        async def on_both():
            seed = secrets.randbits(32)
            our_s, scores = await ours("search", seed)
            their_s, wanted = await theirs("search", seed)
            expect(scores, wanted)
            return our_s, their_s

        (first_s, *our_s), (_, *their_s) = zip(
            *[await on_both() for _ in range(1 + SEARCH_ROUNDS)], strict=True
        )
    name, peer = "A scikit-learn grid search", "joblib's processes"
    return Target(name, "s", our_s, peer, their_s, at_most=1.15, note=first_use(first_s))


async def with_slow_node(alone, mixed):
    async def slowed():
        slowing = asyncio.create_task(slow_down(psutil.Process(mixed.nodes[-1].pid)))
        try:
            return await joined("batch", BATCH_CALLS)
        finally:
            slowing.cancel()
            with suppress(asyncio.CancelledError):
                await slowing

    async with pool("askmesh", mixed.home) as joined:
        for side in (alone, joined):
            await side("batch", 40)
        ours, theirs = await in_turns(slowed, partial(alone, "batch", BATCH_CALLS), rounds=ROUNDS)
    name = "A batch, with a node ten times slower"
    return Target(name, "s", ours, "without that node", theirs, at_most=1)


async def slow_down(node):
    """Keeps a node and its workers stopped for nine tenths of the time."""
    family = [node]
    while True:
        stopped = family
        try:
            apply(psutil.Process.suspend, stopped)
            family = [node, *node.children(recursive=True)]
            await asyncio.sleep(_STOPPED_S)
        finally:
            apply(psutil.Process.resume, stopped)
        await asyncio.sleep(_RUNNING_S)


def apply(action, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def first_use(took_s):
    return f"the first {number(took_s)} s, with building its environment from local wheels"
