import asyncio
import json
from types import SimpleNamespace

import openai
import pytest
import pytest_asyncio
import typer

from askmesh import Testnet
from askmesh.cli.gateway import DEFAULT_BUDGET, Allowance, parse_allowance
from askmesh.client.shared_budget import BudgetSpent
from askmesh.frontends.gateway.request_cost import most_cost
from askmesh.limits import DAY_S, STEP_FUEL
from askmesh.protocol.chat import LlmTask, Turn
from askmesh.protocol.jobs import cost_msat
from askmesh.protocol.offers import ModelOffer
from tests.support.cli import start, until
from tests.support.model import ModelServer, Raw, Say

on_the_mesh = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def model():
    with ModelServer() as server:
        yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def net(model):
    async with Testnet(1, config={"models": {"default": model.table()}}) as testnet:
        yield testnet


def job(cost_msat, given, ends=None):
    async def result(_):
        if ends:
            await ends.wait()
        return SimpleNamespace(outlay_msat=cost_msat)

    async def submit(budget_msat):
        given.append(budget_msat)
        return SimpleNamespace(id="job", result=result)

    return submit


@on_the_mesh
async def test_two_gateways_share_one_day_and_it_renews(net, monkeypatch):
    async with net.client() as one, net.client() as other:
        now, given, ends = [3 * DAY_S + 3600], [], asyncio.Event()
        first, second = one.daily_budget(1000), other.daily_budget(1000)
        for budget in (first, second):
            monkeypatch.setattr(budget, "_clock", SimpleNamespace(stamp=lambda: now[0]))
        holding = asyncio.create_task(first.spend(800, job(300, given, ends)))
        await until(lambda: given)
        waiting = asyncio.create_task(second.spend(800, job(700, given)))
        await second.spend(200, job(0, given))
        ends.set()
        await asyncio.gather(holding, waiting)
        assert given == [800, 200, 700]
        with pytest.raises(BudgetSpent, match="renews at midnight UTC, in 23 h 0 min"):
            await first.spend(1, job(1, given))
        now[0] += DAY_S
        await first.spend(5000, job(1, given))
        await until(lambda: second.left_msat < 1000)
        assert (given[-1], second.left_msat) == (1000, 999)


@on_the_mesh
async def test_a_killed_gateways_open_request_is_cancelled_and_counts_at_its_cost(net, model):
    model.script = [Say("Hello", usage=(1000, 500)), Raw([60])]
    async with net.client() as client:
        options = ["--budget", "50sat/day", "--listen", "127.0.0.1:0", "--json"]
        process = await start(client.home.path, "gateway", *options)
        try:
            served = json.loads(await process.stdout.readline())
            async with openai.AsyncOpenAI(
                base_url=served["url"], api_key=served["token"], max_retries=0
            ) as api:
                asked = {"model": "auto", "messages": [{"role": "user", "content": "Hi"}]}
                await api.chat.completions.create(**asked)
                budget = client.daily_budget(50_000)
                await until(lambda: budget.left_msat < 50_000)
                assert budget.left_msat == 48_000
                hanging = asyncio.create_task(api.chat.completions.create(**asked))
                await until(lambda: len(model.requests) == 2)
                named = "SELECT 1 FROM budget_holds WHERE job IS NOT NULL"
                await until(lambda: client.trader.services.store.db.execute(named).fetchone())
                process.kill()
                with pytest.raises(openai.APIConnectionError):
                    await hanging
        finally:
            if process.returncode is None:
                process.kill()
            _, said = await process.communicate()
        assert f"ANTHROPIC_BASE_URL={served['url'].removesuffix('/v1')} " in said.decode()
        given, budget = [], client.daily_budget(50_000)
        await until(lambda: client.jobs(1)[0].status == "cancelled")  # before any new request
        await budget.spend(50_000, job(0, given))
        stopped = client.jobs(1)[0]
        assert (stopped.status, given) == ("cancelled", [48_000 - stopped.cost_msat])
        assert stopped.cost_msat > 0


def test_the_default_lasts_a_coding_agents_working_day():
    default = parse_allowance(DEFAULT_BUDGET)
    assert default.is_daily
    assert default.msat // cost_msat(50_000 + STEP_FUEL, LlmTask.default_rate) > 8 * 60 * 4


def test_only_a_budget_by_the_day_renews():
    assert parse_allowance("50sat") == Allowance(50_000, is_daily=False)
    assert parse_allowance("5000 sat / day") == Allowance(5_000_000, is_daily=True)
    with pytest.raises(typer.BadParameter, match="only daily"):
        parse_allowance("5sat/week")


@pytest.mark.parametrize("text", ["word " * 24_000, "7" * 30_000], ids=["prose", "digits"])
def test_a_request_sets_aside_a_token_for_each_byte_and_a_quarter_more_for_a_cache(text):
    model = ModelOffer(name="m", model="m", family="m", context_tokens=1, max_output_tokens=8192)
    task = LlmTask(turns=(Turn(role="user", content=text),), max_tokens=64_000)
    _, msat = most_cost(task, [(model, LlmTask.default_rate)])
    assert STEP_FUEL < msat - len(text) * 1.25 - 8192 < 3000
