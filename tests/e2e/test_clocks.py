"""Real processes whose clocks are wrong."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest

from askmesh import Testnet
from tests.support.cli import COUNT, cli, finish, until
from tests.support.hubs import reserved_port

SKEWED = """
import sys, time
off_s, right = float(sys.argv.pop(1)), time.time
time.time = lambda: right() + off_s
from askmesh.__main__ import main
from askmesh.market.buyer import machine
machine.LEASE_S = 4  # how long a buyer bears with a seller that cannot hear it
main()
"""


async def start(home, off_s, *arguments):
    command, pipe = (sys.executable, "-c", SKEWED, off_s, "--home", home), asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        *map(str, (*command, *arguments)), stdin=pipe, stdout=pipe, stderr=pipe
    )


@asynccontextmanager
async def node(home, off_s):
    """Gives the process, and its log as that grows."""
    process, log = await start(home, off_s, "node", "--json", "--tethered"), []

    async def follow():
        async for line in process.stderr:
            log.append(line.decode())

    following = asyncio.create_task(follow())
    try:
        yield process, log
    finally:
        process.kill()
        await process.wait()
        await following


async def test_a_node_and_its_own_hub_sell_at_once_after_a_start_with_a_fast_clock(tmp_path):
    await cli(tmp_path, "init", "--hub", f"127.0.0.1:{reserved_port()}")
    async with node(tmp_path, 1200) as (process, _):
        await process.stdout.readline()
    async with node(tmp_path, 0) as (process, _):
        await process.stdout.readline()
        assert (await cli(tmp_path, "run", COUNT)).text == "0"
        assert "clock" not in (await cli(tmp_path, "peers")).text


async def test_a_node_on_another_machines_hub_sells_at_once_after_one(tmp_path):
    async with Testnet(1, home=tmp_path) as net:
        await net.nodes[0].stop()
        async with node(net.nodes[0].home, 1200) as (_, log):
            await until(lambda: any("clock" in line for line in log))
        await net.nodes[0].start()
        assert (await cli(tmp_path, "run", COUNT)).text == "0"


@pytest.mark.parametrize(("off_s", "way"), [(400, "ahead of"), (-400, "behind")])
async def test_a_nodes_wrong_clock_is_named_on_both_sides(tmp_path, off_s, way):
    async with Testnet(1, home=tmp_path) as net:
        await net.nodes[0].stop()
        async with node(net.nodes[0].home, off_s) as (process, log):
            await process.stdout.readline()
            buyer = await start(tmp_path, 0, "run", COUNT, "--timeout", 3)
            ran, peers = await asyncio.gather(finish(buyer), cli(tmp_path, "peers"))
            for said in (ran.stderr, peers.text):
                assert "the clock of node-1 is " in said and f" s {way} this machine's" in said
            assert any(f" s {way} the relay's" in line for line in log)
            assert any("the clock of client is" in line for line in log)


async def test_a_buyers_wrong_clock_is_named(tmp_path):
    async with Testnet(1, home=tmp_path):
        buyers = [
            await start(tmp_path, off_s, "run", COUNT, "--timeout", 4) for off_s in (400, -400)
        ]
        for ran in await asyncio.gather(*map(finish, buyers)):
            assert ran.code == 1
            assert "clock" in ran.stderr.splitlines()[-1]
