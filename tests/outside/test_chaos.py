"""A thousand jobs on real processes, which are killed at random. Run alone, it is the client."""

import asyncio
import json
import os
import random
import sqlite3
import sys
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pytest

import askmesh
from askmesh import Client, Testnet
from askmesh.errors import Unavailable

JOBS = 1000
AT_ONCE = 24
EXAMPLES = Path(askmesh.__file__).parent / "examples"


def text_of(number):
    words = 6000 if number % 10 in (1, 2) else 1 + number % 7  # the first is over 16 KiB
    return f"word{number} ".encode() * words


def expected(number):
    words = len(text_of(number).split())
    if number % 10 == 0:
        return str(2 * words)
    return text_of(number).decode().strip() if number % 2 else str(words)


async def submit(client, number):
    key, text = f"job-{number}", text_of(number)
    if number % 10:
        program = EXAMPLES / ("echo.wat" if number % 2 else "count.wat")
        return await client.submit_run(program, text, key=key)
    count = {"executor": "wasm", "module": "count.wat", "input": text.decode()}
    plan = [
        {"id": "a", "action": "sub_ask", "input": count},
        {"id": "b", "action": "sub_ask", "input": count},
        {"action": "calc", "input": {"expression": "{{a.output}} + {{b.output}}"}},
    ]
    files = {"count.wat": EXAMPLES / "count.wat"}
    return await client.submit_agent("Count twice.", plan=plan, files=files, depth=1, key=key)


async def buy(home, numbers):
    """Print a line for each job's ending. A job that never reached a node is submitted again."""

    async def work(client):
        for number in numbers:
            while (result := await try_once(client, number)) is None:
                await asyncio.sleep(0.5)
            is_right = result.output.decode().strip() == expected(number)
            error = result.error and result.error.message
            print(json.dumps([number, result.id, result.status, is_right, error]), flush=True)

    async with Client(home) as client:
        await asyncio.gather(*(work(client) for _ in range(AT_ONCE)))


async def try_once(client, number):
    with suppress(Unavailable):  # its input cannot be uploaded
        result = await (await submit(client, number)).result()
        return None if result.status == "unserved" else result
    return None


class Buyer:
    """The client process, which is started on the jobs whose endings have not been seen."""

    name = "the client"

    def __init__(self, home):
        self.endings = {}
        self.progressed = asyncio.Event()
        self._home = home

    async def start(self):
        numbers = [str(number) for number in range(JOBS) if number not in self.endings]
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", __file__, self._home, *numbers, stdout=asyncio.subprocess.PIPE
        )
        self.reading = asyncio.create_task(self._read(self._process))

    async def kill(self):
        with suppress(ProcessLookupError):
            self._process.kill()
        await self.reading

    async def wait_for(self, count):
        while len(self.endings) < min(count, JOBS):
            assert not self.reading.done(), "the client gave up"
            self.progressed.clear()
            await self.progressed.wait()

    async def _read(self, process):
        async for line in process.stdout:
            number, *ending = json.loads(line)
            self.endings[number] = ending
            self.progressed.set()
        await process.wait()
        self.progressed.set()


async def wreak_havoc(net, buyer, rng):
    """Kill one or two processes after every few jobs, and start them again a moment later."""
    kills, victims = Counter(), [buyer, net.hub, *net.nodes]

    async def bounce(victim):
        await victim.kill()
        kills[victim.name] += 1
        is_long = victim in net.nodes and rng.random() < 0.15  # so that its leases lapse
        await asyncio.sleep(12 if is_long else rng.uniform(0, 1))
        await victim.start()

    for count in range(20, JOBS - 100, 45):
        await buyer.wait_for(count + rng.randrange(20))
        unharmed = [victim for victim in victims if not kills[victim.name]]
        chosen = rng.sample(unharmed or victims, 1) + rng.sample(victims, rng.randrange(2))
        await asyncio.gather(*map(bounce, dict.fromkeys(chosen)))
    return kills


def rows(home, query):
    with closing(sqlite3.connect(Path(home) / "state.db")) as db:
        return db.execute(query).fetchall()


def open_trades(home):
    query = "SELECT trade FROM ledger GROUP BY side, peer, trade HAVING count(*) != 2"
    return rows(home, query)


def settlements(homes, side):
    """Each as its buyer, its seller, the trade and the amount."""
    query = f"SELECT peer, trade, msat FROM ledger WHERE kind = 'settle' AND side = '{side}'"
    return sorted(
        (*((me, peer) if side == "buy" else (peer, me)), trade, msat)
        for me, home in homes.items()
        for peer, trade, msat in rows(home, query)
    )


@pytest.mark.timeout(1500)
async def test_a_thousand_jobs_finish_correctly_while_every_process_is_killed_at_random():
    seed = int(os.environ.get("CHAOS_SEED", 0))
    async with Testnet(3) as net:
        buyer = Buyer(net.home)
        await buyer.start()
        try:
            kills = await wreak_havoc(net, buyer, random.Random(seed))
            await buyer.wait_for(JOBS)
        finally:
            await buyer.kill()
        print(f"killed: {dict(kills)}")
        assert len(kills) == 5
        right = ["completed", True, None]
        assert {number: end for number, end in buyer.endings.items() if end[1:] != right} == {}

        async with net.client() as client:
            homes = {client.home.keys.public: net.home} | {n.pubkey: n.home for n in net.nodes}
            for number, (job_id, *_) in buyer.endings.items():
                assert (await submit(client, number)).id == job_id
            async with asyncio.timeout(600):  # sellers repeat their receipts ever more slowly
                while any(map(open_trades, homes.values())):
                    await asyncio.sleep(0.5)

        bought = settlements(homes, "buy")
        assert bought == settlements(homes, "sell")
        paid = Counter(trade.partition(".")[0] for _, _, trade, msat in bought if msat)
        assert set(paid.values()) == {1}
        mine = rows(net.home, "SELECT trade FROM ledger WHERE kind = 'settle' AND msat > 0")
        assert len(mine) == JOBS
        for node in net.nodes:
            assert "Traceback" not in node.log.read_text()


if __name__ == "__main__":
    asyncio.run(buy(sys.argv[1], map(int, sys.argv[2:])))
