"""Strangers trade for ecash: real processes, whose homes share a hub and a mint but no roster."""

import asyncio
import json
import os
import re
import signal
import sqlite3
from contextlib import closing

import pytest

from askmesh import Client
from askmesh.home import Home
from askmesh.planes.settlement.cashu.tokens import read_token
from askmesh.ports import Trade
from askmesh.settings.file import update_toml
from askmesh.testnet import Process
from tests.e2e.test_buyer_tools import Shop
from tests.outside.nutshell import foreign_invoice, mint, nutshell  # noqa: F401
from tests.outside.purses import purse  # noqa: F401
from tests.support.cli import COUNT, cli, finish, start
from tests.support.context import step
from tests.support.hubs import free_port
from tests.support.manual import ROOT, blocks, run_example
from tests.support.model import ModelServer, Raw, Refuse, call, delta, sse

# ruff: noqa: F811

ECASH = ("--open", "--pay", "cashu", "--json")


class Market:
    def __init__(self, folder, mint):
        self.folder, self.mint = folder, mint
        self.processes, self.homes = [], []
        self.deposited_sat = 0
        self.earlier_fees_sat = mint.mint.fees_sat()

    async def open(self):
        self.hub = f"127.0.0.1:{free_port()}"
        await succeed(self.folder / "hub", "init", "--hub", self.hub)
        update_toml(self.folder / "hub" / "config.toml", {"hub": {"open": True}})
        await self.run(self.folder / "hub", "hub")

    async def home(self, name, sat=0):
        home, url = self.folder / name, f"http://{self.hub}"
        await succeed(home, "init", "--relay", url, "--blossom", url)
        if sat:
            await succeed(home, "wallet", "deposit", f"{sat}sat", "--mint", self.mint.url)
        self.deposited_sat += sat
        self.homes.append(home)
        return home

    async def seller(self, name, sat=0, *, node=(), payments=(), **tables):
        home = await self.home(name, sat)
        payments = {"mints": [self.mint.url], **dict(payments)}
        node = {"open": True, **dict(node)}
        update_toml(home / "config.toml", {"node": node, "payments": payments, **tables})
        return await self.run(home, "node", "--log-level", "debug")

    async def balances(self):
        """Each home's sat, once nothing is held or in transit. They must account for every sat."""
        async with asyncio.timeout(120):
            while True:
                wallets = [
                    (await succeed(h, "wallet", "balance", "--json")).json for h in self.homes
                ]
                accounts = [account for wallet in wallets for account in wallet["mints"]]
                if not any(one["held_sat"] or one["moving_sat"] for one in accounts):
                    break
                await asyncio.sleep(1)
        # A claim may have ended between two of the commands.
        wallets = [(await succeed(h, "wallet", "balance", "--json")).json for h in self.homes]
        sats = [wallet["ecash_msat"] // 1000 for wallet in wallets]
        fees_sat = self.mint.mint.fees_sat() - self.earlier_fees_sat
        assert sum(sats) == self.deposited_sat - fees_sat
        return sats

    def check_logs(self, *more):
        text = "".join([*(process.log.read_text() for process in self.processes), *more])
        sent = "".join(body for _, body in self.mint.requests)
        secrets = set(re.findall(r'(?:preimage\\"|"secret"|"C"): \\?"([0-9a-f]{64,66})', sent))
        assert secrets
        assert [secret for secret in secrets if secret in text] == []
        assert not re.search("cashu[AB]|Traceback", text), text

    async def run(self, home, *command):
        self.processes.append(Process(home.name, Home(home), *command))
        await self.processes[-1].start()
        return self.processes[-1]


async def succeed(home, *arguments, **more):
    ran = await cli(home, *arguments, **more)
    assert ran.code == 0, (ran.stderr, ran.stdout)
    return ran


@pytest.fixture
async def market(tmp_path, mint):
    market = Market(tmp_path, mint)
    try:
        await market.open()
        yield market
    finally:
        for process in market.processes:
            await process.kill()


async def test_a_stranger_sells_a_wasm_job(market):
    buyer, _ = await market.home("buyer", 1000), await market.seller("seller")
    arguments = ("run", COUNT, "--input", "-", "--budget", "50sat", *ECASH)
    ran = await succeed(buyer, *arguments, stdin=b"one two three")
    assert (ran.json["output"].strip(), ran.json["paid_msat"]) == ("3", 3000)
    assert await market.balances() == [997, 1]
    bundle = (await succeed(buyer, "receipt", ran.json["id"])).stdout
    (buyer / "bundle.json").write_bytes(bundle)
    await succeed(buyer, "verify", buyer / "bundle.json")
    market.check_logs(ran.stderr)


async def test_the_guides_commands_fund_a_wallet_and_pay_a_stranger(market):
    buyer, _ = await market.home("buyer"), await market.seller("seller")
    commands = "".join(blocks("sh", [ROOT / "docs/guides/payments.md"]))
    commands = commands.replace("https://mint.example", market.mint.url)
    printed = await run_example("sh", commands, ROOT, buyer)
    assert int(printed.split()[-1]) == len((ROOT / "README.md").read_bytes().split())
    market.deposited_sat += 1000
    assert await market.balances() == [997, 1]


async def test_a_two_level_tree_is_paid_for_from_each_sellers_own_wallet(market):
    def model(seen):
        if seen.observations:
            return json.loads(seen.observations[0])["output"] + "!"
        if seen.tools and "Lead" in seen.prompt:
            return call("sub_ask", task="Find a greeting", executor="agent")
        return call("sub_ask", task="Say hi", executor="llm") if seen.tools else "hi"

    with ModelServer(model) as server:
        models = {"default": server.table()}
        buyer = await market.home("buyer", 1000)
        update_toml(buyer / "config.toml", {"payments": {"new_seller_msat": 500_000}})
        await market.seller("agents", 600, node={"executors": ["agent"]}, models=models)
        talker = await market.seller("talker", node={"executors": ["llm"]}, models=models)
        ran = await succeed(buyer, "agent", "Lead", "--depth", "2", "--budget", "400sat", *ECASH)
    leaf = ran.json["children"][0]["children"][0]
    assert (ran.json["output"], leaf["seller"], leaf["depth"]) == ("hi!!", talker.pubkey, 2)
    left, agents, earned = await market.balances()
    assert (left, earned) == (1000 - ran.json["paid_msat"] // 1000, 1)
    assert agents > 600
    market.check_logs(ran.stderr)


async def test_a_batch_shares_its_holds_and_stays_inside_its_budget(market, mint, tmp_path):
    buyer, _ = await market.home("buyer", 1000), await market.seller("seller")
    inputs = [tmp_path / f"{number}.txt" for number in range(200)]
    for number, path in enumerate(inputs):
        path.write_text("word " * number)
    ran = await succeed(buyer, "map", COUNT, *inputs, "--budget", "40sat", *ECASH)
    assert [int(json.loads(line)["output"]) for line in ran.text.splitlines()] == [*range(200)]
    assert [path for path, _ in mint.requests].count("swap") <= 20
    assert (await market.balances())[0] >= 960


async def test_a_batch_counts_the_mints_fees_against_its_budget(market, tmp_path):
    with ModelServer(lambda seen: "hi") as server:
        buyer = await market.home("buyer", 1000)
        await market.seller("seller", models={"default": server.table()})
        inputs = [tmp_path / f"{number}.txt" for number in range(30)]
        for path in inputs:
            path.write_text(path.name)
        ran = await cli(buyer, "llm", "Greet", "--each", *inputs, "--budget", "60sat", *ECASH)
    statuses = [json.loads(line)["status"] for line in ran.text.splitlines()]
    assert (await market.balances())[0] >= 940
    assert statuses.count("completed") >= 10


async def test_a_stranger_calls_the_buyers_function(market):
    buyer, _ = await market.home("buyer", 100), await market.seller("seller")
    shop, terms = Shop(), {"open": True, "pay": "cashu", "budget_msat": 50_000}
    async with Client(buyer) as client:
        result = await client.agent("", plan=[step("order", item="x")], tools=[shop.order], **terms)
    assert (result.error, shop.orders) == (None, [("x", 1)])
    assert (await market.balances())[1] > 0


async def test_a_buyer_may_be_offline_when_its_job_ends(market, mint):
    buyer, _ = await market.home("buyer", 100), await market.seller("seller")
    detached = asyncio.Event()
    held_back = mint.delay("checkstate", detached.wait)
    job = await succeed(buyer, "run", COUNT, "--budget", "50sat", "--detach", *ECASH[:-1])
    detached.set()
    await held_back
    assert await market.balances() == [97, 1]
    assert (await succeed(buyer, "get", job.text)).text == "0"


STEPS = {
    "before the hold": ("swap", "before", ""),
    "after the hold": ("swap", "after", ""),
    "at the check": ("checkstate", "before", ""),
    "before the claim": ("swap", "before", "preimage"),
    "after the claim": ("swap", "after", "preimage"),
    "at the change": ("restore", "after", ""),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("victim", ["buyer", "seller", "mint"])
async def test_a_death_at_any_step_loses_no_money(market, mint, nutshell, victim, step):
    buyer = await market.home("buyer", 1000)
    seller = await market.seller("seller", payments={"claim_window_s": 20})
    buyer_driver = await start(buyer, "run", COUNT, "--budget", "50sat", "--timeout", "30", *ECASH)
    pid = {"buyer": buyer_driver.pid, "seller": seller.pid, "mint": nutshell.process.pid}[victim]
    path, when, having = STEPS[step]
    await mint.trap(path, when, lambda: os.kill(pid, signal.SIGKILL), having=having)
    if victim == "seller":
        await seller.kill()
        await seller.start()
    if victim == "mint":
        await nutshell.restart()
    ran = await finish(buyer_driver)
    if victim == "buyer":
        (job,) = (await succeed(buyer, "jobs", "--json")).json
        ran = await cli(buyer, "get", job["id"], "--json")
    outcome = ran.json["status"], ran.json["output"], *await market.balances()
    delivered, refunded = ("completed", "0\n", 997, 1), ("unserved", "", 998, 0)
    assert outcome in ((delivered, refunded) if victim == "mint" else (delivered,)), ran.json
    market.check_logs(ran.stderr)


@pytest.mark.parametrize(("path", "having"), [("checkstate", ""), ("swap", "preimage")])
async def test_a_hold_comes_back_by_itself_when_the_seller_never_returns(
    market, mint, path, having
):
    buyer = await market.home("buyer", 1000)
    seller = await market.seller("seller", payments={"claim_window_s": 5})
    mint.trap(path, "before", lambda: os.kill(seller.pid, signal.SIGKILL), having=having)
    ran = await cli(buyer, "run", COUNT, "--budget", "50sat", "--timeout", "5", *ECASH[:-1])
    assert (
        ran.code == 1 and "(0 paid, and a hold of up to 50,000 left with its seller)" in ran.stderr
    )
    await market.run(buyer, "node")
    with closing(sqlite3.connect(buyer / "state.db")) as db:
        async with asyncio.timeout(90):
            while db.execute("SELECT 1 FROM wallet_holds WHERE ending IS NULL").fetchall():
                await asyncio.sleep(0.2)
    assert await market.balances() == [998, 0]
    assert (await succeed(buyer, "jobs", "--json")).json[0]["cost_msat"] == 2000


async def rob(market, purse, path, having):
    """Kill the seller at a request of its own, and claim the whole hold in its name."""
    buyer = await market.home("buyer", 1000)
    seller = await market.seller("seller", payments={"claim_window_s": 8})
    buyer_driver = await start(buyer, "run", COUNT, "--budget", "50sat", "--timeout", "8", *ECASH)
    await market.mint.trap(
        path, "before", lambda: os.kill(seller.pid, signal.SIGKILL), having=having
    )
    with closing(sqlite3.connect(seller.home / "state.db")) as db:
        name, payment = db.execute("SELECT trade, payment FROM wallet_payments").fetchone()
    thief = await purse(keys=Home(seller.home).keys, claim_window_s=1)
    trade = Trade(name.split(":")[2], Home(buyer).keys.public, seller.pubkey)
    await thief.cashu.check(trade, payment, 0, 0)
    await thief.cashu.claim(trade, 10_000)
    return buyer, await finish(buyer_driver)


async def blocked(home):
    return [
        peer["blocked"] for peer in (await succeed(home, "peers", "--json")).json if peer["blocked"]
    ]


async def test_a_seller_that_takes_more_than_its_bill_is_blocked(market, purse):
    buyer, ran = await rob(market, purse, "swap", "preimage")
    assert ran.json["paid_msat"] == 12_000
    assert len(await blocked(buyer)) == 1


async def test_a_seller_that_takes_the_hold_and_delivers_nothing_is_blocked(market, purse):
    buyer, ran = await rob(market, purse, "checkstate", "")
    assert ran.code == 1
    await market.run(buyer, "node")
    async with asyncio.timeout(90):
        while not (reasons := await blocked(buyer)):
            await asyncio.sleep(1)
    assert "took 10000 msat" in reasons[0].replace(",", "")
    assert (ran.json["paid_msat"], ran.json["at_risk_msat"]) == (0, 50_000)
    later = (await cli(buyer, "get", ran.json["id"], "--json")).json
    assert (later["paid_msat"], later["at_risk_msat"]) == (12_000, 0)
    assert (await succeed(buyer, "jobs", "--json")).json[0]["cost_msat"] == 12_000


async def test_a_seller_that_misses_a_cancel_is_paid_on_record_and_not_blocked(market, mint):
    buyer, seller = await market.home("buyer", 1000), await market.seller("seller")
    stopped = mint.trap("checkstate", "before", lambda: os.kill(seller.pid, signal.SIGKILL))
    running = await start(buyer, "run", COUNT, "--budget", "50sat", *ECASH)
    await stopped
    running.send_signal(signal.SIGINT)
    assert (await finish(running)).json["status"] == "cancelled"
    await market.run(seller.home, "node")
    assert await market.balances() == [997, 1]
    await market.run(buyer, "node")
    async with asyncio.timeout(30):
        while (await succeed(buyer, "jobs", "--json")).json[0]["cost_msat"] != 3000:
            await asyncio.sleep(0.2)
    assert await blocked(buyer) == []


async def test_a_node_pays_its_model_provider_and_keeps_the_change(market, mint, purse):
    provider, loop = await purse(), asyncio.get_running_loop()

    async def take_payment(token):
        return await provider.wallet.send(await provider.wallet.receive(token) - 5000)

    async def model(seen):
        token = {name.lower(): value for name, value in seen.headers.items()}["x-cashu"]
        taking = asyncio.run_coroutine_threadsafe(take_payment(token), loop)
        headers = {"X-Cashu": await asyncio.wrap_future(taking)}
        return Raw([sse(delta("stop", content="hi"), "[DONE]")], headers=headers)

    with ModelServer(model) as server:
        models = {"default": server.table(ecash_mint=mint.url, ecash_msat=100_000)}
        node = await market.seller("node", 1000, models=models)
        assert (await succeed(node.home, "llm", "Greet")).text == "hi"
    market.deposited_sat -= provider.sat
    assert (provider.sat, await market.balances()) == (4, [992])
    market.check_logs()


async def test_change_that_was_owed_to_a_killed_node_is_collected(market, mint, purse):
    provider, loop, owed = await purse(), asyncio.get_running_loop(), {}

    async def take_payment(token):
        owed[token] = await provider.wallet.send(await provider.wallet.receive(token) - 5000)

    async def model(seen):
        asyncio.run_coroutine_threadsafe(take_payment(seen.headers["x-cashu"]), loop)
        await asyncio.Future()

    async def awaited():
        return (await succeed(node.home, "wallet", "balance", "--json")).json["change"]

    with ModelServer(model) as server:
        server.refund = lambda token: Raw([], headers={"X-Cashu": owed[token]})
        models = {"default": server.table(ecash_mint=mint.url, ecash_msat=100_000)}
        node = await market.seller("node", 1000, models=models)
        await succeed(node.home, "llm", "Greet", "--detach")
        async with asyncio.timeout(120):
            while not owed:
                await asyncio.sleep(0.05)
            await node.kill()
            assert [(one["is_owed"], one["sat"]) for one in await awaited()] == [(True, 100)]
            server.script = lambda seen: Refuse(400)
            await market.run(node.home, "node")
            while await awaited():
                await asyncio.sleep(0.5)
    market.deposited_sat -= provider.sat
    assert provider.sat == 4
    assert (await market.balances())[0] >= 990
    market.check_logs()


async def test_commands_that_spend_at_once_never_pick_the_same_proofs(market):
    alice, bob = await market.home("alice", 1024), await market.home("bob")
    sends = await asyncio.gather(*(succeed(alice, "wallet", "send", "37sat") for _ in range(8)))
    secrets = [proof.secret for ran in sends for proof in read_token(ran.text).proofs]
    assert len(secrets) == len(set(secrets)) == 8 * 3
    receive = ("wallet", "receive", "--mint", market.mint.url)
    await asyncio.gather(*(succeed(bob, *receive, stdin=ran.stdout) for ran in sends))
    assert (await market.balances())[1] == 8 * 36
    market.check_logs(*(ran.stderr for ran in sends))


async def test_a_wallet_is_backed_up_restored_and_emptied_over_lightning(market, mint, tmp_path):
    phrase = (await succeed(await market.home("lost", 500), "wallet", "backup")).text
    saved, new = tmp_path / "my phrase.txt", tmp_path / "new"
    saved.write_text(phrase.title().replace(" ", "\r\n"), encoding="utf-8-sig")
    ran = await succeed(new, "wallet", "restore", saved, "--mint", mint.url, "--json")
    assert ran.json == {"restored_msat": 500_000, "ecash_msat": 500_000}
    invoice = "LIGHTNING:" + (await foreign_invoice(tmp_path, 400)).upper()
    assert (await cli(new, "wallet", "withdraw", invoice, "--max-fee", "1sat")).code == 2
    paid = (await succeed(new, "wallet", "withdraw", invoice, "--json")).json
    assert 400_000 < paid["spent_msat"] == 500_000 - paid["ecash_msat"] < 410_000


async def test_a_home_that_has_only_the_key_finds_its_ecash(market, mint, tmp_path):
    nsec = (await succeed(await market.home("lost", 100), "key", "export")).stdout
    await succeed(home := tmp_path / "new", "key", "import", stdin=nsec)
    phrase = (await succeed(home, "wallet", "backup")).stdout
    await succeed(home, "wallet", "restore", "--mint", mint.url, stdin=phrase)
    assert (await succeed(home, "wallet", "balance", "--json")).json["ecash_msat"] == 100_000
