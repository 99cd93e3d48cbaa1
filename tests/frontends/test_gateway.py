import asyncio
import json
import re
import signal
from unittest.mock import AsyncMock

import openai
import pydantic
import pytest
import pytest_asyncio

from askmesh import Testnet
from askmesh.frontends.gateway import models
from tests.support.cli import cli, finish, start, until
from tests.support.gateways import HELLO, open_gateway
from tests.support.model import ModelServer, Raw, Refuse, Say, delta, sse

pytestmark = pytest.mark.asyncio(loop_scope="module")

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("weather", "time")
]


@pytest.fixture(scope="module")
def model():
    with ModelServer() as server:
        yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def net(model):
    async with Testnet(1, config={"models": {"default": model.table()}}) as testnet:
        yield testnet


@pytest_asyncio.fixture(loop_scope="module")
async def gateway(net):
    async with open_gateway(net) as opened:
        yield opened


async def test_the_meshs_models_are_listed(gateway):
    assert [one.id async for one in gateway.api.models.list()] == ["auto", "default", "scripted"]
    assert (await gateway.api.models.retrieve("scripted")).id == "scripted"


async def test_a_request_is_one_job_with_its_settings_passed_on(gateway, model):
    model.script = [Say("Hi é", reasoning="Greet.")]
    parts = [{"type": "text", "text": "Hello"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    passed = {"temperature": 0, "top_p": 0.5, "seed": 7, "stop": ["END"], "max_tokens": 50}
    reply = await gateway.ask(model="scripted", messages=messages, user="ignored", **passed)
    [choice] = reply.choices
    assert (choice.message.content, choice.message.reasoning_content) == ("Hi é", "Greet.")
    assert (choice.finish_reason, reply.usage.total_tokens) == ("stop", 15)
    assert model.requests[-1].turns == [("system", "Be brief."), ("user", "Hello")]
    assert passed.items() <= model.requests[-1].body.items()
    job = await gateway.client.attach(reply.id.removeprefix("chatcmpl-")).result()
    assert job.cost_msat == gateway.shared_budget.spent_msat == 515


async def test_words_arrive_while_the_model_is_still_writing(gateway, model):
    chunks = []
    rest = sse(delta(content=" world"), delta("stop"))
    model.script = [Raw([sse(delta(content="Hello")), lambda: until(lambda: chunks), rest])]
    async for chunk in await gateway.ask(stream=True, stream_options={"include_usage": True}):
        chunks.append(chunk)
    *deltas, last = chunks
    assert [chunk.choices[0].delta.content for chunk in deltas] == ["Hello", " world", None]
    assert (deltas[-1].choices[0].finish_reason, last.choices) == ("stop", [])
    assert last.usage.completion_tokens > 0


@pytest.mark.parametrize("streamed", [False, True])
async def test_tool_calls_go_out_and_their_results_come_back(gateway, model, streamed):
    model.script = [Say(calls=[("weather", {"city": "Oslo"}), ("time", {})]), "Cold."]
    if streamed:
        async with gateway.api.chat.completions.stream(
            model="auto", messages=HELLO, tools=TOOLS
        ) as stream:
            [choice] = (await stream.get_final_completion()).choices
    else:
        [choice] = (await gateway.ask(tools=TOOLS)).choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}, {}]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "-3"} for call in calls]
    reply = await gateway.ask(messages=[*HELLO, choice.message, *results], tools=TOOLS)
    assert reply.choices[0].message.content == "Cold."
    assert model.requests[-1].observations == ["-3", "-3"]


async def test_a_named_tool_is_the_only_choice(gateway, model):
    model.script = [Say(calls=[("time", {})])]
    await gateway.ask(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}})
    seen = model.requests[-1]
    assert (seen.tools, seen.body["tool_choice"]) == (["time"], "required")


async def test_a_reply_under_a_response_format_is_the_callers_to_judge(gateway, model):
    class City(pydantic.BaseModel):
        name: str

    model.script = ['{"name": "Oslo"}', '{"name": 3}']
    parse = gateway.api.chat.completions.parse
    reply = await parse(model="auto", messages=HELLO, response_format=City)
    assert reply.choices[0].message.parsed == City(name="Oslo")
    with pytest.raises(pydantic.ValidationError, match="name"):
        await parse(model="auto", messages=HELLO, response_format=City)


async def test_a_reply_cut_by_max_tokens_says_so(gateway, model):
    model.script = [Say("It", cut=True)]
    assert (await gateway.ask(max_completion_tokens=5)).choices[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_models_failure_is_an_error_that_costs_nothing(gateway, model, stream):
    model.script = [Refuse(500, "out of memory")]
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        await gateway.ask(stream=stream)
    assert gateway.shared_budget.spent_msat == 0


async def test_a_stream_that_breaks_ends_in_an_error(gateway, model):
    chunks = []
    parts = [sse(delta(content="Hel")), lambda: until(lambda: chunks)]
    model.script = [Raw(parts, hang_up=True)]
    with pytest.raises(openai.APIError, match="broke"):
        async for chunk in await gateway.ask(stream=True):
            chunks.append(chunk)


async def test_a_caller_who_leaves_cancels_the_job_and_pays_only_what_was_burnt(gateway, model):
    model.script = [Raw([sse(delta(content="Once")), 600])]
    async with await gateway.ask(stream=True) as stream:
        first = await anext(stream)
    job = await gateway.client.attach(first.id.removeprefix("chatcmpl-")).result()
    assert job.status == "cancelled"
    assert await until(lambda: gateway.shared_budget.spent_msat) == job.cost_msat < 1000


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"model": "gpt-0"}, 404),
        ({"messages": []}, 400),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400),
        ({"n": 2}, 400),
        ({"max_tokens": 0}, 400),
        ({"temperature": 9}, 400),
        ({"tool_choice": {"type": "function", "function": {"name": "none"}}}, 400),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, 400),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401),
    ],
)
async def test_a_wrong_request_is_refused_before_any_job(gateway, fields, status):
    jobs = gateway.client.jobs()
    with pytest.raises(openai.APIStatusError) as caught:
        await gateway.ask(**fields)
    assert (caught.value.status_code, gateway.client.jobs()) == (status, jobs)
    assert caught.value.body["message"]


@pytest.mark.parametrize("budget_msat", [0, 300, 2000])
async def test_requests_at_once_never_pass_the_budget_and_the_rest_are_told(
    net, model, budget_msat
):
    model.script = lambda _: "ok"
    async with open_gateway(net, budget_msat) as gateway:
        asks = (gateway.ask(stream=False) for _ in range(6))
        endings = await asyncio.gather(*asks, return_exceptions=True)
    errors = [(one.status_code, one.code) for one in endings if isinstance(one, Exception)]
    assert errors == [(402, "insufficient_quota")] * (6 - budget_msat // 515)
    assert gateway.shared_budget.spent_msat <= budget_msat


async def test_a_reply_that_the_budget_cuts_short_is_given_to_whoever_paid_for_it(net, model):
    model.script = lambda seen: Say("So far", usage=(10, seen.body["max_tokens"]), cut=True)
    async with open_gateway(net, 3000) as gateway:
        [choice] = (await gateway.ask()).choices
        with pytest.raises(openai.APIStatusError, match=r"may cost up to [\d,]+ msat, and the"):
            await gateway.ask()
    assert (choice.message.content, choice.finish_reason) == ("So far", "length")
    assert 2900 < gateway.shared_budget.spent_msat <= 3000


async def test_a_schemas_description_is_paid_for_before_it_is_sent(net, model):
    model.requests.clear()
    named = {"name": "a", "description": "word " * 4000, "schema": {"type": "object"}}
    async with open_gateway(net, 2000) as gateway:
        with pytest.raises(openai.APIStatusError, match="may cost up to"):
            await gateway.ask(response_format={"type": "json_schema", "json_schema": named})
    assert (model.requests, gateway.shared_budget.spent_msat) == ([], 0)


async def test_a_base_url_may_lack_v1_and_a_wrong_one_is_told_the_routes(gateway, model):
    model.script = ["Hi"]
    root = str(gateway.api.base_url).removesuffix("/v1/")
    bare, doubled = (gateway.api.copy(base_url=root + path) for path in ("", "/v1/v1"))
    reply = await bare.chat.completions.create(model="auto", messages=HELLO)
    assert reply.choices[0].message.content == "Hi"
    with pytest.raises(openai.NotFoundError, match="no route GET /v1/v1/models; it serves POST"):
        await doubled.models.list()


async def test_a_model_that_is_away_is_worth_a_retry(gateway, model, monkeypatch):
    model.script = ["Hi"]
    await gateway.ask(model="scripted")
    [(offered, node)] = await models.on_offer(gateway.client)
    other = offered.model_copy(update={"name": "other", "model": "other"})
    monkeypatch.setattr(models, "on_offer", AsyncMock(return_value=[models.Offered(other, node)]))
    for name, status in ("scripted", 503), ("scirpted", 404):
        with pytest.raises(openai.APIStatusError) as caught:
            await gateway.ask(model=name)
        assert caught.value.status_code == status


async def test_the_commands_name_the_meshs_models(net):
    assert re.search(
        r"\nscripted +node-1 +[\d,]+ +chat, tools", (await cli(net.home, "peers")).text
    )
    refused = await cli(net.home, "llm", "Hi", "--model", "scirpted")
    assert "has no model scirpted (it has scripted)" in refused.stderr


async def test_a_mesh_with_no_node_says_so():
    async with Testnet(0) as empty, open_gateway(empty) as gateway:
        assert (await gateway.api.models.list()).data == []
        with pytest.raises(openai.InternalServerError, match="no node") as caught:
            await gateway.ask(stream=True)
    assert caught.value.status_code == 503


async def test_the_command_serves_until_it_is_stopped(net, model):
    model.script = ["Hi"]
    process = await start(net.home, "gateway", "--listen", "127.0.0.1:0", "--json")
    try:
        said = json.loads(await process.stdout.readline())
        async with openai.AsyncOpenAI(base_url=said["url"], api_key=said["token"]) as api:
            reply = await api.chat.completions.create(model="default", messages=HELLO)
    finally:
        process.send_signal(signal.SIGTERM)
    ran = await finish(process)
    assert (reply.choices[0].message.content, ran.code) == ("Hi", 0)
    assert "Spent 515 msat" in ran.stderr
