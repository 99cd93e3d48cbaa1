"""Jobs over slow links, where the count of round trips is what matters."""

from dataclasses import dataclass
from functools import partial
from statistics import median

from askmesh import Testnet
from askmesh.home import Home
from askmesh.settings.file import update_toml
from scripts.benchmarks import work
from scripts.benchmarks.measuring import MB, in_turns, p50_ms
from scripts.benchmarks.processes import server
from scripts.benchmarks.tables import spread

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


def jobs_on(net, client):
    return {
        "`Client.run`": partial(work.echo, client),
        "`Client.run`, 1 MB in and out": partial(work.echo, client, MB),
        "`Client.run`, verified on two nodes": partial(work.echo, client, verify="dual"),
        "`Client.map`, 1,000 items": partial(work.echo_map, client, 1000),
        "A job, its child and its grandchild": partial(work.tree, client, 1, 1),
        "`run`, whole process": partial(work.echo_by_cli, net.home),
    }


async def delay():
    async with (
        work.mesh(2) as (near, near_client),
        Testnet(2) as far,
        server("delay", far.relay.rpartition(":")[2], DELAY_MS / 1000) as address,
    ):
        await reroute(far, address)
        async with far.client() as far_client:
            meshes = jobs_on(near, near_client), jobs_on(far, far_client)
            for name in meshes[0]:
                measures = [partial(p50_ms, jobs[name], 1) for jobs in meshes]
                await in_turns(*measures, rounds=1)
                yield Trips(name, *await in_turns(*measures))
