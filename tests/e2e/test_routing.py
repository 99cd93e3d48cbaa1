"""Model calls on a mesh of two nodes, each with a scripted server of its own."""

import asyncio
import json
import secrets
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import openai
import pytest
import pytest_asyncio

from askmesh import Testnet
from askmesh.client.shared_budget import SharedBudget
from askmesh.frontends.gateway.server import Gateway
from askmesh.frontends.listener import FrontendSocket
from askmesh.limits import MAX_INLINE_BYTES
from askmesh.protocol.chat import Image, LlmTask, ToolSpec, Turn
from askmesh.settings.file import update_toml
from tests.support.cli import ECHO, cli, until
from tests.support.model import ModelServer, Raw, Refuse, Say, call, delta, sse

pytestmark = pytest.mark.asyncio(loop_scope="module")

CALL_MSAT = 515


class Pool:
    """The first node has a small window. The second has another model, which can see."""

    def __init__(self, net, first, second):
        self.net, self.first, self.second = net, first, second

    def answer(self, first, second=None):
        self.first.script, self.second.script = first, second or first
        self.first.requests.clear()
        self.second.requests.clear()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pool():
    with ModelServer() as first, ModelServer() as second:
        seeing = second.table(slots=10, context_tokens=10**6, capabilities=["tools", "vision"])
        tables = (first.table(slots=10, context_tokens=8000), seeing | {"model": "seeing"})
        config = {"node": {"slots": 1}, "models": {"default": tables[0]}}
        async with Testnet(2, config=config) as net:
            await net.nodes[1].stop()
            update_toml(net.nodes[1].home / "config.toml", {"models": {"default": tables[1]}})
            await net.nodes[1].start()
            yield Pool(net, first, second)


@asynccontextmanager
async def connected(pool):
    async with pool.net.client() as client:
        while sum(bool(node.offer.models) for node in (await client.nodes()).values()) < 2:
            await asyncio.sleep(0.05)
        yield client


@pytest_asyncio.fixture(loop_scope="module")
async def client(pool):
    async with connected(pool) as opened:
        yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def api(client):
    async with (
        Gateway(client, SharedBudget(10**9), {}).serve(FrontendSocket(token="key")) as url,
        openai.AsyncOpenAI(base_url=url, api_key="key", max_retries=0) as opened,
    ):
        yield opened.chat.completions


def user(text, **more):
    return Turn(role="user", content=text, **more)


def said(result):
    return Turn(role="assistant", content=result.output.decode())


def long_history(kilobytes):
    roles = ("user", "assistant")
    return [Turn(role=roles[n % 2], content=secrets.token_hex(500)) for n in range(kilobytes)]


def blob_bytes(pool):
    files = Path(pool.net.home, "hub").rglob("*")
    return sum(one.stat().st_size for one in files if len(one.name) == 64 and one.is_file())


async def test_conversations_with_one_system_prompt_spread_and_then_stay(pool, client):
    pool.answer(lambda _: Say("slowly", delay_s=0.01), lambda _: "quickly")

    async def converse(number):
        turns, sellers = [], []
        for turn in range(6):
            turns.append(user(f"question {turn} of {number}"))
            result = await client.llm(turns, system="Be brief.", model="default")
            turns.append(said(result))
            sellers.append(result.seller)
        return sellers

    conversations = await asyncio.gather(*map(converse, range(8)))
    assert len({sellers[0] for sellers in conversations}) == 2
    assert all(len(set(sellers)) == 1 for sellers in conversations)


async def test_a_prompt_goes_where_it_fits_and_an_image_where_it_is_seen(pool, client):
    pool.answer(lambda _: "Hello")
    image = Image.of(b"\x89PNG and so on")
    prompts = [[user("word " * 8000)], [user("What is this?", images=(image,))]] * 4
    results = await asyncio.gather(*map(client.llm, prompts))
    assert [result.profile for result in results] == ["seeing"] * 8


async def test_a_conversation_that_names_no_model_keeps_its_first(pool, client):
    pool.answer(lambda _: "Hello")
    first = await client.llm([user("Hi")], to="node-1")
    pool.answer(lambda _: Refuse(429, "slow down"), lambda _: "another model")
    task = LlmTask(turns=(user("Hi"), said(first), user("And?")), verbatim=True)
    result = await (await client.submit(task)).result()
    assert (result.error.server.status, pool.second.requests) == (429, [])


@pytest.mark.parametrize(
    "turn",
    [user("word " * 8000), user("And this?", images=(Image.of(b"\x89PNG and so on"),))],
    ids=["window", "image"],
)
async def test_a_conversation_that_names_no_model_leaves_one_that_it_outgrows(pool, client, turn):
    pool.answer(lambda _: "Hello")
    first = await client.llm([user("Hi")], to="node-1")
    assert (await client.llm([user("Hi"), said(first), turn])).profile == "seeing"


async def test_the_command_says_when_a_reply_was_cut_off(pool, tmp_path):
    pool.answer(lambda _: Say("So far", cut=True))
    (tmp_path / "a.txt").write_text("a")
    for more in ([], ["--each", tmp_path / "a.txt"]):
        ran = await cli(pool.net.home, "llm", "Hi", "--max-tokens", 5, "--json", *more)
        assert "cut off at its token limit" in ran.stderr
        assert json.loads(ran.stdout)["is_cut"] is True


async def test_the_bundle_of_a_cut_reply_keeps_its_released_form(pool, client, tmp_path):
    pool.answer(lambda _: Say("So far", cut=True))
    result, bundle = await client.llm("Hi", max_tokens=5), tmp_path / "bundle.json"
    bundle.write_bytes((await cli(pool.net.home, "receipt", result.id)).stdout)
    assert "is_cut" not in json.loads(bundle.read_bytes())["result"]
    verified = await cli(pool.net.home, "verify", bundle, "--json")
    assert json.loads(verified.stdout)["result"]["is_cut"] is True


async def test_a_models_refusal_is_not_taken_to_another_node(pool, client):
    pool.answer(lambda _: Raw([sse(delta("stop", refusal="I will not"))]))
    result = await client.llm("Do it")
    assert (result.cost_msat > 0, len(pool.first.requests + pool.second.requests)) == (True, 1)
    assert "I will not" in result.error.message


async def test_requests_leave_a_server_that_dies_and_are_paid_once(pool, client, api):
    pool.answer(lambda _: Raw([lambda: until(lambda: False)]), lambda seen: seen.prompt)

    async def ask(number):
        messages = [{"role": "user", "content": f"request {number}"}]
        stream = await api.create(model="auto", messages=messages, stream=True)
        chunks = [chunk async for chunk in stream]
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    replies = asyncio.gather(*map(ask, range(20)))
    await until(lambda: pool.first.requests)
    pool.first.__exit__()
    try:
        assert await replies == [f"request {number}" for number in range(20)]
    finally:
        pool.first.__enter__()
    assert len(pool.second.requests) == 20
    assert [job.cost_msat for job in client.jobs(20)] == [CALL_MSAT] * 20


@pytest.mark.parametrize("ending", ["cancelled", "timeout"])
async def test_calls_avoid_a_server_on_which_one_has_hung(pool, client, ending):
    pool.answer(lambda _: "Hello")
    first = await client.llm([user("Hi")], to="node-1", model="default")
    pool.answer(lambda _: Raw([lambda: until(lambda: False)]), lambda _: "Still here")
    follow_up = [user("Hi"), said(first), user("And?")]
    timeout_s = 1.2 if ending == "timeout" else 60
    hanging = await client.submit_llm(follow_up, model="default", timeout_s=timeout_s)
    await asyncio.sleep(1.2)
    ended = await (hanging.result() if ending == "timeout" else hanging.cancel())
    assert (ended.error.code, ended.seller) == (ending, first.seller)
    assert (await client.llm(follow_up, model="default", timeout_s=5)).output == b"Still here"


async def test_a_conversation_stays_with_a_server_that_was_slow_to_refuse_a_turn(pool, client):
    async def refuse(_):
        await asyncio.sleep(1.2)
        return Refuse(400, "too long")

    pool.answer(lambda _: "Hello")
    first = await client.llm([user("Hi")], to="node-1", model="default")
    follow_up = [user("Hi"), said(first), user("And?")]
    pool.answer(refuse)
    assert (await client.llm(follow_up, model="default")).error.code == "invalid_request"
    pool.answer(lambda _: "Hello")
    assert (await client.llm(follow_up, model="default")).seller == first.seller


async def test_a_batch_loses_nothing_to_an_overloaded_server_and_never_retries_there(
    pool, client, tmp_path
):
    pool.answer(lambda _: Refuse(429, headers={"Retry-After": "50"}), lambda _: "done")
    for number in range(12):
        (tmp_path / f"{number}.txt").write_text(f"text {number}")
    ran = await cli(pool.net.home, "llm", "Read:", "--each", *tmp_path.iterdir(), "--json")
    assert [json.loads(line)["status"] for line in ran.stdout.splitlines()] == ["completed"] * 12
    prompts = [seen.prompt for seen in pool.first.requests]
    assert len(prompts) == len(set(prompts)) > 0


@pytest.mark.parametrize(("status", "asked"), [(400, 1), (503, 2)])
async def test_only_a_servers_own_fault_is_tried_elsewhere_and_its_error_is_kept(
    pool, api, status, asked
):
    pool.answer(lambda _: Refuse(status, "in its own words"))
    with pytest.raises(openai.APIStatusError, match="in its own words") as caught:
        await api.create(model="auto", messages=[{"role": "user", "content": "Hi"}])
    assert caught.value.status_code == status
    assert len(pool.first.requests + pool.second.requests) == asked


async def test_a_reply_that_has_begun_is_not_bought_again(pool, api):
    chunks = []
    start = [sse(delta(content="Hello")), lambda: until(lambda: chunks)]
    pool.answer(lambda _: Raw(start, hang_up=True))
    with pytest.raises(openai.APIError):
        async for chunk in await api.create(
            model="auto", messages=[{"role": "user", "content": "Hi"}], stream=True
        ):
            chunks.append(chunk)
    assert len(pool.first.requests + pool.second.requests) == 1


async def test_open_model_calls_do_not_hold_up_the_same_clients_program(pool, client):
    may_end = []
    pool.answer(lambda _: Raw([lambda: until(lambda: may_end), sse(delta("stop", content="Hi"))]))
    calls = asyncio.gather(*(client.llm("Hi", to="node-1") for _ in range(20)))
    await until(lambda: len(pool.first.requests) == 10)
    assert (await client.run(ECHO, b"free", to="node-1")).output == b"free"
    may_end.append(True)
    assert {result.status for result in await calls} == {"completed"}


async def test_a_long_history_travels_once_even_if_everyone_else_loses_it(pool, client):
    pool.answer(lambda _: "Hello")
    turns = long_history(200)
    turns[0] = user("See this.", images=(Image.of(b"\x89PNG" + secrets.token_bytes(50_000)),))
    tools = [ToolSpec(name="big", description=secrets.token_hex(20_000), parameters={})]

    async def go_on():
        turns.append(user(secrets.token_hex(1500)))
        result = await client.llm(turns, tools=tools)
        seen = pool.second.requests[-1]
        assert seen.turns == [(turn.role, turn.content) for turn in turns]
        assert (seen.tools, "data:image/png" in str(seen.body["messages"][0])) == (["big"], True)
        turns.append(said(result))

    before = blob_bytes(pool)
    await go_on()
    whole = blob_bytes(pool)
    for _ in range(12):
        await go_on()
    assert whole - before > 300_000
    assert MAX_INLINE_BYTES < blob_bytes(pool) - whole < 12 * 3500

    await pool.net.nodes[1].stop()
    shutil.rmtree(pool.net.nodes[1].home / "blobs")
    for blob in Path(pool.net.home, "hub").rglob("*"):
        if len(blob.name) == 64 and blob.is_file():
            blob.unlink()
    await pool.net.nodes[1].start()
    async with connected(pool):
        await go_on()


async def test_a_key_finds_a_long_prompt_however_it_was_cut(pool, client):
    pool.answer(lambda _: "Hello")
    turns = [*long_history(40), user("And?")]
    await client.llm(turns[:21])
    first = await client.llm(turns, key="once")
    async with connected(pool) as other:
        assert (await other.llm(turns, key="once")).id == first.id


async def test_an_agent_whose_server_fails_between_steps_moves_and_is_paid_once(pool, client):
    def script(seen):
        if not seen.observations:
            return call("calc", expression="6*7")
        return faults.pop() if faults else "42"

    faults = []
    pool.answer(script)
    sound = await client.agent("Work it out")
    faults.append(Refuse(404, "the model is gone"))
    moved = await client.agent("Work it out")
    assert (moved.output, faults) == (b"42", [])
    assert client.jobs(1)[0].cost_msat == sound.cost_msat

    def send() -> None:
        """Act on the world."""

    for options in ({"tools": [send]}, {"to": pool.net.nodes[0].name}):
        faults.append(Refuse(404, "the model is gone"))
        stayed = await client.agent("Work it out", **options)
        assert (stayed.error.code, stayed.cost_msat, len(stayed.trace)) == ("model", 0, 1)


async def test_requests_leave_a_node_that_has_died(pool, client):
    pool.answer(lambda _: "Hello")
    await pool.net.nodes[0].kill()
    results = await asyncio.gather(*(client.llm(f"request {number}") for number in range(6)))
    assert [one.output for one in results] == [b"Hello"] * 6
    assert [job.cost_msat for job in client.jobs(6)] == [CALL_MSAT] * 6
