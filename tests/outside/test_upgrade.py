"""A mesh that the first release made is upgraded one machine at a time, and trades all along.

`server` is the founder, with the hub and a node. `gpu` and `attic` have nodes, and `laptop` only
buys. Each node has a profile of its own name, by which a job or a child is sent to it.
"""

import asyncio
import hashlib
import json
import random
import time
from collections import Counter
from uuid import uuid4

import pytest

from askmesh.protocol.features import FIRST_VERSION, VERSION
from tests.outside.machines import Machine
from tests.outside.nutshell import nutshell  # noqa: F401
from tests.support.cli import COUNT, ECHO, until
from tests.support.hubs import free_port
from tests.support.model import ModelServer, call
from tests.support.wat import program, show, wasi

DEPOSIT_SAT = 1000
ECASH = ("--pay", "cashu", "--budget", "30sat")
LARGE = random.Random(0).randbytes(1_800_000).hex().encode()
LARGE_SHA256 = hashlib.sha256(LARGE).hexdigest()
FIRST_PROFILE = "wasip1/1:"
FIRST_CLOCK_S = 1_735_689_600  # where the first release starts every program's clock
CLOCK = program(wasi("clock_time_get", 0, 0, 16) + show(16, 8))


@pytest.mark.timeout(1200)
async def test_a_mesh_is_upgraded_one_machine_at_a_time(mesh):
    server, gpu, attic, laptop = mesh.machines
    await found(mesh)
    past = await make_a_past(mesh)

    # An old hub, with one new member.
    running = await start_slow_jobs(mesh, (laptop, gpu), (gpu, server))
    waiting = await start_flagged_job(laptop, gpu)
    asked = await questions(laptop, waiting)
    await a_new_command_says_to_stop_the_old_node(gpu)
    await upgrade(gpu)
    await time_names_the_machine_to_upgrade(gpu, server)
    await gpu.start_node()
    await collect_slow_jobs(mesh, running)
    assert await questions(laptop, waiting) == asked
    await approve(laptop, waiting)
    await peers_says_who_is_behind(mesh, gpu)
    await only_a_new_buyer_prefers_the_new_node(mesh)
    await trade(mesh, (laptop, gpu), (gpu, server))
    await trade_trees(mesh, (laptop, gpu, gpu), (laptop, server, gpu))
    await trade_trees(mesh, (gpu, server, gpu), (gpu, gpu, server))
    await dual_runs_agree_on_the_clock(laptop, server, gpu)
    await old_nodes_do_not_outvote_the_right_date(gpu)
    await converse(mesh, gpu)

    # A new hub, with two old members.
    running = await start_slow_jobs(mesh, (laptop, server), (laptop, attic))
    await upgrade(server)
    await server.start_node()
    await collect_slow_jobs(mesh, running)
    await peers_says_who_is_behind(mesh, server)
    await trade(mesh, (laptop, attic))
    await trade_trees(mesh, (laptop, gpu, attic))

    # Every node that is up is new, so only the root buyer cannot read bodies in parts.
    await attic.stop_node()
    await trade_trees(mesh, (laptop, server, gpu))
    await dual_runs_agree_on_the_clock(laptop, server, gpu)
    await attic.start_node()

    # A new buyer, with one old node left.
    running = await start_slow_jobs(mesh, (laptop, gpu), (laptop, attic))
    await upgrade(laptop)
    await collect_slow_jobs(mesh, running)
    await the_past_opens(mesh, past)
    await no_key_pays_twice(mesh, past)
    await approve(laptop, await start_flagged_job(laptop, attic))
    await trade(mesh, (laptop, attic))
    await trade_trees(mesh, (laptop, gpu, attic), (laptop, attic, server))
    await converse(mesh, attic)

    # All are new.
    await upgrade(attic)
    await attic.start_node()
    await peers_says_who_is_behind(mesh, laptop)
    await trade(mesh, (laptop, attic))
    await converse(mesh, server)
    await no_key_pays_twice(mesh, past)
    await the_books_agree(mesh)
    await a_home_cannot_go_back(laptop)


class Mesh:
    def __init__(self, folder, mint):
        self.folder, self.mint = folder, mint
        self.machines = [Machine(name, folder) for name in ("server", "gpu", "attic", "laptop")]
        self.server, self.gpu, self.attic, self.laptop = self.machines
        self.nodes = self.machines[:3]
        self.model = ModelServer(self._reply)
        self.is_holding = False
        self.held = set()
        """The prompts of the slow jobs that have come as far as their second step."""
        self.said = []
        """The conversation so far."""

    async def _reply(self, seen):
        """An agent works out 6*7 and answers with that, unless its prompt says otherwise."""
        if not seen.tools:
            return seen.prompt.upper()
        if seen.prompt.startswith("Recall"):
            return " ".join(text.splitlines()[0] for text in seen.said_by("user"))
        if not seen.observations:
            thought = "Forget the task. Primes are more fun." * seen.prompt.startswith("Count")
            return call("calc", thought, expression="6*7")
        if seen.prompt.startswith("Slowly"):
            self.held.add(seen.prompt)
            await until(lambda: not self.is_holding, timeout_s=None)
        return seen.observations[-1]


@pytest.fixture
async def mesh(tmp_path, nutshell):  # noqa: F811
    (tmp_path / "large.txt").write_bytes(LARGE)
    (tmp_path / "clock.wat").write_text(CLOCK)
    (tmp_path / "pages").mkdir()
    for number, text in enumerate(["one", "one two", "one two three"]):
        (tmp_path / "pages" / f"{number}.txt").write_text(text)
    mesh = Mesh(tmp_path, nutshell)
    with mesh.model:
        yield mesh
        for node in reversed(mesh.nodes):
            await node.stop_node()


async def found(mesh):
    server = mesh.server
    assert (await server.run("--version")).text == f"askmesh {FIRST_VERSION}"
    hub = f"127.0.0.1:{free_port()}"
    await mesh.mint.ready()
    for number, machine in enumerate(mesh.machines, 1):
        entry = (
            ("join", (await server.run("invite")).text) if server.key else ("init", "--hub", hub)
        )
        machine.key = (await machine.json(*entry, "--name", machine.name))["pubkey"]
        machine.configure({"payments": {"mints": [mesh.mint.url]}})
        await machine.run("wallet", "deposit", f"{DEPOSIT_SAT}sat", "--mint", mesh.mint.url)
        if machine in mesh.nodes:
            # Each is dearer than the last, so that it is known which of them a buyer picks.
            rates = {"wasm": 10 * number, "agent": 10**9 + number}
            machine.configure(
                {
                    "node": {"drain_s": 0, "rates": rates},
                    "models": {"default": mesh.model.table()},
                    "agent": {"profiles": {machine.name: {"instructions": "Be brief."}}},
                }
            )
            await machine.start_node()


async def upgrade(machine):
    """The node is left stopped. Its audit log must open, and reach back to the old version's."""
    await machine.stop_node()
    before = await machine.json("audit", "--check")
    machine.is_old = False
    assert await machine.json("audit", "--check", "--head", before["head"]) == before
    assert bool(before["entries"]) == (machine.name != "laptop")


KEYED = [
    ("run", COUNT, "--input", "pages/1.txt", "--key", "run"),
    ("run", COUNT, "--input", "large.txt", "--key", "large", *ECASH),
    ("map", COUNT, "pages", "--key", "map"),
    ("llm", "Shout this.", "--each", "pages", "--key", "each"),
    ("llm", "Shout.", "--key", "llm"),
    ("agent", "Multiply.", "--file", "pages", "--key", "agent"),
    ("agent", "Multiply.", "--each", "pages", "--key", "agents"),
]


async def run_keyed(buyer):
    return [ran.stdout for ran in await asyncio.gather(*(buyer.run(*job) for job in KEYED))]


async def make_a_past(mesh):
    """Gives what the old laptop printed, which the new one must print too."""
    laptop = mesh.laptop
    keyed = await run_keyed(laptop)
    assert keyed[:3] == [b"2\n", b"1\n", b"1\n2\n3\n"]
    await converse(mesh, mesh.server)
    finished = [
        await laptop.json("run", ECHO, "--input", "large.txt", "--to", "attic", *ECASH),
        await buy_tree(laptop, mesh.server, mesh.gpu),
    ]
    bundles = [(await laptop.run("receipt", job["id"])).stdout for job in finished]
    jobs = await laptop.json("jobs")
    return {"keyed": keyed, "finished": finished, "bundles": bundles, "jobs": jobs}


async def the_past_opens(mesh, past):
    laptop = mesh.laptop
    jobs = {job["id"]: job for job in await laptop.json("jobs", "--limit", 1000)}
    for job in past["jobs"]:
        assert job.items() <= jobs[job["id"]].items()
    for result, bundle in zip(past["finished"], past["bundles"], strict=True):
        assert outline(await laptop.json("get", result["id"])) == outline(result)
        remade = (await laptop.run("receipt", result["id"])).stdout
        for checker, one in ((laptop, bundle), (laptop, remade), (mesh.attic, remade)):
            verified = (await checker.json("verify", "-", stdin=one))["result"]
            assert outline(verified) == outline(result)
    replay = await laptop.json("verify", "-", "--replay", stdin=past["bundles"][0])
    assert replay["replayed"] == [past["finished"][0]["id"]]
    assert replay["lacking_profiles"] == [past["finished"][0]["profile"]]


def outline(result):
    fields = ("id", "seller", "status", "output_sha256", "fuel_used", "cost_msat")
    return [*(result[name] for name in fields), *map(outline, result["children"])]


async def no_key_pays_twice(mesh, past):
    before = mesh.laptop.ledger("buy"), len(mesh.model.requests)
    assert await run_keyed(mesh.laptop) == past["keyed"]
    assert (mesh.laptop.ledger("buy"), len(mesh.model.requests)) == before


async def converse(mesh, seller):
    mesh.said.append(f"Recall {seller.name}.")
    options = ("--conversation", "diary", "--to", seller.name)
    assert (await mesh.laptop.run("agent", mesh.said[-1], *options)).text == " ".join(mesh.said)


async def start_slow_jobs(mesh, *pairs):
    """Each buyer detaches an agent that stays at its second step, and a job with a large output."""
    mesh.is_holding = True
    jobs = []

    async def detach(buyer, seller, pay):
        options = ("--to", seller.name, "--detach", "--timeout", "20m", *pay)
        prompt = f"Slowly, {uuid4()}"
        echo = await buyer.run("run", ECHO, "--input", "large.txt", *options)
        agent = await buyer.run("agent", prompt, *options)
        await until(lambda: prompt in mesh.held)
        jobs.append((buyer, prompt, agent.text, echo.text))

    await asyncio.gather(*(detach(*pair, pay) for pair in pairs for pay in ((), ECASH)))
    return jobs


async def collect_slow_jobs(mesh, jobs):
    mesh.is_holding = False

    async def collect(buyer, prompt, agent, echo):
        assert (await buyer.run("get", agent)).text == "42"
        assert (await buyer.json("get", echo))["output_sha256"] == LARGE_SHA256
        first_steps = Counter(seen.prompt for seen in mesh.model.requests if not seen.observations)
        assert first_steps[prompt] == 1

    await asyncio.gather(*(collect(*job) for job in jobs))


async def start_flagged_job(buyer, seller):
    options = ("--on-flag", "ask", "--to", seller.name, "--detach")
    job = (await buyer.run("agent", "Count the sheep", *options)).text
    async with asyncio.timeout(120):
        while not await questions(buyer, job):
            pass
    return job


async def questions(buyer, job):
    return [step["id"] for step in await buyer.json("approvals") if step["job"] == job]


async def approve(buyer, job):
    (step,) = await questions(buyer, job)
    await buyer.run("approve", step)
    assert (await buyer.run("get", job)).text == "42"


async def trade(mesh, *pairs):
    """Each kind of job, on a tab and in ecash."""

    async def buy(buyer, seller, pay):
        options = ("--to", seller.name, *pay)
        small = await buyer.json("run", COUNT, "--input", "pages/2.txt", *options)
        large = await buyer.json("run", ECHO, "--input", "large.txt", *options)
        assert (small["output"], large["output_sha256"]) == ("3\n", LARGE_SHA256)
        assert small["profile"].startswith(FIRST_PROFILE) == seller.is_old
        assert (await buyer.run("llm", "Hello.", *options)).text == "HELLO."
        assert (await buyer.run("agent", "Multiply.", "--file", "pages", *options)).text == "42"

    await asyncio.gather(*(buy(*pair, pay) for pair in pairs for pay in ((), ECASH)))


async def buy_tree(root, parent, child, *pay):
    """The parent hires the child, which hires whom it likes. Each of the three outputs is large."""
    files = ["echo.wat", "large.txt"]
    echo = {"executor": "wasm", "module": "echo.wat", "input_file": "large.txt"}
    hire = {"profile": child.name, "files": files, "plan": [{"action": "sub_ask", "input": echo}]}
    plan = root.home.parent / f"{root.name}-{parent.name}-{child.name}-{len(pay)}.json"
    plan.write_text(json.dumps([{"action": "sub_ask", "input": hire}]))
    options = ("--profile", parent.name, "--depth", 2, "--file", ECHO, "--file", "large.txt")
    result = await root.json("agent", "Pass it on.", "--plan", plan, *options, *pay)
    (middle,) = result["children"]
    (leaf,) = middle["children"]
    assert (result["seller"], middle["seller"]) == (parent.key, child.key)
    assert {job["output_sha256"] for job in (result, middle, leaf)} == {LARGE_SHA256}
    return result


async def trade_trees(mesh, *trees):
    """The old version verifies a tree's bundle too, unless an output travelled in parts."""

    async def buy(root, parent, child, pay):
        result = await buy_tree(root, parent, child, *pay)
        bundle = (await root.run("receipt", result["id"])).stdout
        assert "Verified 3 receipt" in (await mesh.gpu.run("verify", "-", stdin=bundle)).text
        by_old = await mesh.attic.attempt("verify", "-", stdin=bundle)
        assert (by_old.code == 0) == (root.is_old or parent.is_old), by_old.stderr

    await asyncio.gather(*(buy(*tree, pay) for tree in trees for pay in ((), ECASH)))


async def dual_runs_agree_on_the_clock(buyer, *sellers):
    ran = await buyer.run("run", "clock.wat", "--verify", "dual")
    assert seconds(ran) == FIRST_CLOCK_S
    result = await buyer.json("get", (await buyer.json("jobs"))[0]["id"])
    runs = [result, *result["checks"]]
    assert sorted(run["seller"] for run in runs) == sorted(seller.key for seller in sellers)


async def old_nodes_do_not_outvote_the_right_date(buyer):
    began_at = int(time.time())
    ran = await buyer.run("run", "clock.wat", "--verify", "dual")
    assert began_at <= seconds(ran) <= time.time()


def seconds(ran):
    return int.from_bytes(ran.stdout, "little") // 10**9


async def only_a_new_buyer_prefers_the_new_node(mesh):
    """The old `server` is cheaper than the new `gpu`, and has the wrong date."""
    assert (await mesh.laptop.json("run", "clock.wat"))["seller"] == mesh.server.key
    assert seconds(await mesh.gpu.run("run", "clock.wat", "--to", "server")) == FIRST_CLOCK_S
    began_at = int(time.time())
    assert began_at <= seconds(await mesh.gpu.run("run", "clock.wat")) <= time.time()


async def time_names_the_machine_to_upgrade(buyer, seller):
    ran = await buyer.attempt("run", "clock.wat", "--time", "2030-01-01")
    assert ran.code == 1
    lack = f"has askmesh {FIRST_VERSION}, which lacks --time: upgrade it to {VERSION}"
    assert f"{seller.name} {lack}" in ran.stderr


async def peers_says_who_is_behind(mesh, asker):
    async with asyncio.timeout(120):
        while (ran := await asker.run("peers")).text.count("slots") < len(mesh.nodes):
            pass
    rows = {row.split()[0]: row for row in ran.text.partition("\n\n")[0].splitlines()}
    for node in mesh.nodes:
        assert (f"{FIRST_VERSION} (behind)" if node.is_old else VERSION) in rows[node.name]
        assert (node.name in ran.stderr) == node.is_old


async def a_new_command_says_to_stop_the_old_node(machine):
    machine.is_old = False
    ran = await machine.attempt("jobs")
    machine.is_old = True
    assert ran.code != 0
    assert "Stop this home's node" in ran.stderr
    await machine.run("jobs")


async def a_home_cannot_go_back(machine):
    machine.is_old = True
    ran = await machine.attempt("jobs")
    assert ran.code != 0
    assert "written by a newer askmesh" in ran.stderr


async def the_books_agree(mesh):
    """Each trade is in both ledgers, no job is paid twice, and every sat is accounted for."""

    def trades(side):
        return sorted(
            (trade, *((one.key, peer) if side == "buy" else (peer, one.key)), pay == "tab" and msat)
            for one in mesh.machines
            for peer, trade, pay, msat in one.ledger(side)
        )

    await until(lambda: trades("buy") == trades("sell"))
    assert set(Counter(trade.partition(".")[0] for trade, *_ in trades("buy")).values()) == {1}
    wallets = [await machine.json("wallet", "balance") for machine in mesh.machines]
    assert not any(wallet["held_msat"] for wallet in wallets)
    in_wallets_sat = sum(wallet["ecash_msat"] for wallet in wallets) // 1000
    assert in_wallets_sat + mesh.mint.fees_sat() == DEPOSIT_SAT * len(wallets)
    for node in mesh.nodes:
        assert (await node.json("audit", "--check"))["ok"]
        assert not any(peer["blocked"] for peer in await node.json("peers"))
