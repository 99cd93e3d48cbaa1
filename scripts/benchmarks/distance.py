"""Jobs over slow links, where the count of round trips is what matters."""

import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median

from askmesh.home import Home
from askmesh.settings.file import update_toml
from scripts.benchmarks import work
from scripts.benchmarks.frontends import BUDGET, chat, frontend
from scripts.benchmarks.measuring import MB, in_turns, p50_ms
from scripts.benchmarks.processes import server
from scripts.benchmarks.tables import spread

HISTORY_WORDS = 3600  # said twice
DELAY_MS = 50
ROUND_TRIP_MS = 4 * DELAY_MS  # from the buyer through the hub to the seller, and back


@dataclass
class Trips:
    HEAD = ("Work", "On loopback", f"With {DELAY_MS} ms each way on each link", "Round trips")

    work: str
    near_ms: list[float]
    far_ms: list[float]

    def cells(self):
        trips = (median(self.far_ms) - median(self.near_ms)) / ROUND_TRIP_MS
        return self.work, spread(self.near_ms, "ms"), spread(self.far_ms, "ms"), f"{trips:.1f}"


async def reroute(net, address):
    mesh = {"relays": [f"ws://{address}"], "blossom": [f"http://{address}"]}
    for home in (net.home, *(node.home for node in net.nodes)):
        update_toml(Home(home).config, {"mesh": mesh})
    for node in net.nodes:
        await node.stop()
        await node.start()


@asynccontextmanager
async def jobs_on(net):
    async def follow_up():
        history[:] = await chat(gateway, 50, history=history)

    async with (
        net.client() as client,
        work.executor(net.home) as pool,
        frontend(net.home, "gateway", *BUDGET) as gateway,
    ):
        history = await chat(gateway, HISTORY_WORDS)
        yield {
            "`Client.run`": partial(work.echo, client),
            "`Client.run`, 1 MB in and out": partial(work.echo, client, MB),
            "`Client.run`, verified on two nodes": partial(work.echo, client, verify="dual"),
            "`Client.map`, 1,000 items": partial(work.echo_map, client, 1000),
            "A job, its child and its grandchild": partial(work.tree, client, 1, 1),
            "`run`, whole process": partial(work.echo_by_cli, net.home),
            "`Client.exec`": partial(work.cat, client),
            "`exec`, whole process": partial(work.cat_by_cli, net.home),
            "`Client.exec_each`, 100 inputs": partial(work.cat_each, client, 100),
            "One function call": partial(work.tiny_call, pool),
            "`Executor.map`, 1,000 calls": partial(work.map_calls, pool, 1000),
            "`Executor.map`, 300 calls of 15 KB and 50 ms": partial(work.map_waits, pool, 300),
            "A gateway request": partial(chat, gateway, 50),
            "A follow-up turn, after 50 KB": follow_up,
            "`Client.embed`, one text": partial(work.embed, client, 1),
            "`Client.embed`, 500 texts": partial(work.embed, client, 500),
            "An agent that calls its buyer's tool": partial(work.agent_with_tool, client, 1),
        }


async def delay():
    with tempfile.TemporaryDirectory() as folder:
        mesh = partial(work.mesh_with_model, 2, native=work.local_wheels(folder))
        async with (
            mesh() as (near, _),
            mesh() as (far, _),
            server("delay", far.relay.rpartition(":")[2], DELAY_MS / 1000) as address,
        ):
            await reroute(far, address)
            async with jobs_on(near) as near_jobs, jobs_on(far) as far_jobs:
                for name in near_jobs:
                    measures = [partial(p50_ms, jobs[name], 1) for jobs in (near_jobs, far_jobs)]
                    await in_turns(*measures, rounds=1)
                    yield Trips(name, *await in_turns(*measures, rounds=3))
