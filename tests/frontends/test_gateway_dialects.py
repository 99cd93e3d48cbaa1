"""Each SDK's route against each API of a model's server."""

import base64
import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import openai
import pytest
import pytest_asyncio

from askmesh import Testnet
from askmesh.frontends.gateway.models import Offered, served_as
from tests.support.cli import until
from tests.support.gateways import CITY, HELLO, ROUTES, anthropic_sdk, open_gateway
from tests.support.model import ModelServer, Raw, Refuse, Say, delta, sse, stream_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

APIS = ("openai", "responses", "anthropic")
IMAGE = "iVBORw0KGgo+/w=="
STOPS = {
    "chat": {"end": "stop", "calls": "tool_calls", "cut": "length", "filter": "content_filter"},
    "responses": {
        "end": "completed",
        "calls": "completed",
        "cut": "max_output_tokens",
        "filter": "content_filter",
    },
    "messages": {"end": "end_turn", "calls": "tool_use", "cut": "max_tokens", "filter": "refusal"},
}

each_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def model():
    with ModelServer() as server:
        yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(model):
    anthropic_sdk()  # now, or its import would stall the gateway in a test
    models = {api: model.table(api=api, model=f"{api}-model") for api in APIS}
    async with Testnet(1, config={"models": models}) as net, open_gateway(net, 10**9) as opened:
        yield opened


@pytest.fixture(params=ROUTES)
def route(request, gateway):
    route = ROUTES[request.param](gateway)
    route.stops = STOPS[request.param]
    return route


def refusals():
    return openai.APIStatusError, anthropic_sdk().APIStatusError


def sent(model):
    return json.dumps(model.requests[-1].body)


@each_api
@streamed_or_not
async def test_a_tool_loop_keeps_its_reasoning_signature_and_image(route, model, api, stream):
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    first = Say("Looking.", calls, "Hm é.", (30, 7), cached_tokens=20, delay_s=0.004 * stream)
    model.script = [first, '{"city": "Oslo"}']
    heard = await route.ask(api, stream=stream)
    assert (heard.text, heard.reasoning, heard.tokens) == ("Looking.", "Hm é.", (30, 20, 7))
    assert [(name, json.loads(given)) for _, name, given in heard.calls] == calls
    assert heard.stop == route.stops["calls"]

    results = [route.result(call_id, "-3", IMAGE) for call_id, *_ in heard.calls]
    heard = await route.ask(api, [*heard.history, *results], stream=stream, schema=CITY)
    assert (heard.text, heard.stop) == ('{"city": "Oslo"}', route.stops["end"])
    body = sent(model)
    assert (model.requests[-1].api, body.count(IMAGE), body.count(json.dumps(CITY))) == (api, 2, 2)
    wanted = {
        "openai": '"reasoning_content": "Hm',
        "responses": '"encrypted_content": "signed"',
        "anthropic": '"signature": "signed"',
    }
    assert wanted[api] in body
    assert "askmesh1:" not in body


@each_api
async def test_a_calls_arguments_arrive_while_they_are_written(route, model, api):
    events = stream_of(Say(calls=[("weather", {"city": "Llanfairpwllgwyngyll"})]), api)
    half = next(at for at, event in enumerate(events) if "Llan" in str(event)) + 1
    told = []

    async def start_is_heard():
        await until(lambda: any("Llan" in event.to_json(warnings=False) for event in told))

    model.script = [Raw([sse(*events[:half]), start_is_heard, sse(*events[half:])])]
    heard = await route.ask(api, stream=True, on_event=told.append)
    assert json.loads(heard.calls[0][2]) == {"city": "Llanfairpwllgwyngyll"}


@streamed_or_not
async def test_a_thought_signature_makes_the_round_trip(route, model, stream):
    extra = {"google": {"thought_signature": "g"}}
    made = {"index": 0, "id": "x", "function": {"name": "weather"}, "extra_content": extra}
    model.script = [Raw([sse(delta(tool_calls=[made]), delta("tool_calls"))]), "ok"]
    heard = await route.ask("openai", stream=stream)
    await route.ask("openai", [*heard.history, route.result("x", "-3", IMAGE)], stream=stream)
    assert model.requests[-1].body["messages"][1]["tool_calls"][0]["extra_content"] == extra


async def test_a_signature_comes_back_though_a_chat_client_drops_it(gateway, model):
    model.script = [Say(calls=[("weather", {})], reasoning="Hm."), "ok"]
    [made] = (await gateway.ask(model="anthropic")).choices[0].message.tool_calls
    result = {"role": "tool", "tool_call_id": made.id, "content": "-3"}
    history = [*HELLO, {"role": "assistant", "tool_calls": [made]}, result]
    await gateway.ask(model="anthropic", messages=history)
    assert '"signature": "signed"' in sent(model)


@streamed_or_not
@pytest.mark.parametrize(
    ("api", "say", "stop"),
    [
        ("openai", Say(""), "end"),
        ("responses", Say(cut=True), "cut"),
        ("anthropic", Say(reasoning="Hm", cut=True), "cut"),
        ("openai", Raw([sse(delta("content_filter"))]), "filter"),
    ],
)
async def test_a_reply_with_no_text_ends_as_it_did_at_its_server(
    route, model, api, say, stop, stream
):
    model.script = [say]
    heard = await route.ask(api, stream=stream)
    assert (heard.text, heard.stop) == ("", route.stops[stop])


async def test_the_rarer_stop_reasons_reach_a_caller_of_the_same_api(gateway, model):
    details = {"reason": "reasoning_deadline_exceeded"}
    late = {"status": "incomplete", "incomplete_details": details}
    model.script = [
        Raw([json.dumps(one).encode()])
        for one in (late, {"stop_reason": "schema_enforcement_failed"})
    ]
    response = await gateway.api.responses.create(model="responses", input="Hi")
    thinking = {"type": "adaptive", "display": "summarized"}
    message = await gateway.anthropic.messages.create(
        model="anthropic",
        max_tokens=9,
        thinking=thinking,
        messages=[{"role": "user", "content": "Hi"}],
    )
    assert response.incomplete_details.reason == details["reason"]
    assert message.stop_reason == "schema_enforcement_failed"
    assert model.requests[-1].body["thinking"] == thinking


async def test_a_refusal_and_logprobs_reach_a_chat_caller(gateway, model):
    chance = {"token": "No", "logprob": -0.5, "bytes": None, "top_logprobs": []}
    chunk = delta("stop", refusal="No")
    chunk["choices"][0]["logprobs"] = {"content": [chance]}
    model.script = [Raw([sse(chunk)])]
    [choice] = (await gateway.ask(model="openai", logprobs=True)).choices
    assert (choice.message.refusal, choice.logprobs.content[0].logprob) == ("No", -0.5)
    assert model.requests[-1].body["logprobs"] is True


async def test_a_stop_sequence_is_named_even_where_the_server_takes_none(gateway, model):
    model.script = ["one END two"]
    reply = await gateway.anthropic.messages.create(
        model="responses", max_tokens=50, messages=HELLO, stop_sequences=["END"]
    )
    assert (reply.content[0].text, reply.stop_reason) == ("one ", "stop_sequence")
    assert reply.stop_sequence == "END"


@streamed_or_not
@pytest.mark.parametrize(
    ("refusal", "status"),
    [
        (Refuse(400, "too long", fields={"code": "context_length_exceeded"}), 400),
        (Refuse(429, "slow down", {"Retry-After": "7"}, {"code": "rate_limit_exceeded"}), 429),
        (Refuse(503, "loading", fields={"code": "unavailable"}), 503),
        (Refuse(401, "the seller's key is wrong"), 502),
    ],
)
async def test_a_servers_error_is_passed_on_at_once_and_free(
    route, gateway, model, refusal, status, stream
):
    model.script, spent_msat = [refusal, "never"], gateway.shared_budget.spent_msat
    with pytest.raises(refusals(), match=refusal.message) as caught:
        await route.ask("openai", stream=stream)
    response = caught.value.response
    assert (response.status_code, gateway.shared_budget.spent_msat) == (status, spent_msat)
    assert response.json()["error"]["code"] == refusal.fields.get("code", "model")
    assert response.headers.get("Retry-After") == refusal.headers.get("Retry-After")
    assert ("type" in response.json()) == isinstance(caught.value, anthropic_sdk().APIStatusError)


@pytest.mark.parametrize("strict", [False, True])
async def test_a_refused_schema_is_asked_for_in_words_unless_it_is_strict(gateway, model, strict):
    model.script = [Refuse(400, "Invalid schema for response_format"), "{}"]
    named = {"name": "city", "schema": CITY, "strict": strict}
    with pytest.raises(openai.BadRequestError) if strict else nullcontext():
        await gateway.ask(
            model="openai", response_format={"type": "json_schema", "json_schema": named}
        )
    assert ("city" in model.requests[-1].system) != strict


async def test_an_agent_works_on_a_responses_server(gateway, model):
    model.script = [Say(calls=[("calc", {"expression": "6*7"})], reasoning="Hm."), "42"]
    result = await gateway.client.agent("What is 6*7?", model="responses")
    assert (result.output, model.requests[-1].observations) == (b"42", ["42"])
    assert '"encrypted_content": "signed"' in sent(model)


async def test_a_key_tries_again_after_a_server_refused_the_request(gateway, model):
    model.script = [Refuse(400, "the window is too small"), "ok"]
    first, second = [await gateway.client.llm("Hello", key="again") for _ in range(2)]
    assert (first.error.code, first.error.server.status) == ("invalid_request", 400)
    assert second.output == b"ok"


async def test_a_full_window_is_said_in_each_callers_words(gateway, model):
    model.script = lambda _: Refuse(400, "too big", fields={"type": "exceed_context_size_error"})
    with pytest.raises(openai.BadRequestError) as caught:
        await gateway.api.responses.create(model="openai", input="Hello")
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic_sdk().BadRequestError, match="prompt is too long"):
        await gateway.anthropic.messages.create(model="openai", max_tokens=9, messages=HELLO)


async def test_an_error_in_a_stream_is_raised_by_the_sdk(route, model):
    told, error = [], {"error": {"type": "overloaded_error", "message": "busy now"}}
    model.script = [Raw([sse(delta(content="Hel")), lambda: until(lambda: told), sse(error)])]
    with pytest.raises((openai.APIError, anthropic_sdk().APIError), match="busy now"):
        await route.ask("openai", stream=True, on_event=told.append)


async def test_the_fields_that_shape_a_reply_arrive(gateway, model):
    model.script = ["ok"]
    tools = [{"type": "function", "function": {"name": "f", "parameters": CITY, "strict": True}}]
    passed = {
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False, "preserve_reasoning": True},
        "top_k": 20,
        "min_p": 0.1,
        "presence_penalty": 1,
        "frequency_penalty": 0.5,
        "repeat_penalty": 1.1,
        "logit_bias": {"5": -100},
        "parallel_tool_calls": False,
        "tools": tools,
        "response_format": {"type": "json_object"},
        "messages": HELLO,
    }
    await gateway.ask(model="openai", extra_body=passed)
    assert passed.items() <= model.requests[-1].body.items()


async def test_fields_that_say_nothing_are_taken_as_unset(gateway, model):
    model.script = ["ok"]
    await gateway.ask(model="openai", max_tokens=-1, stop="", functions=[])
    assert (model.requests[-1].max_tokens, "stop" in model.requests[-1].body) == (8192, False)


@each_api
async def test_nothing_that_costs_the_seller_more_reaches_its_server(route, model, api):
    model.script = ["ok"]
    costly = {"best_of": 9, "n_predict": 10**6, "service_tier": "priority", "speed": "fast"}
    costly |= {"prompt_cache_retention": "24h", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    costly |= {"web_search_options": {}, "mcp_servers": [{"name": "costly"}], "ignore_eos": True}
    costly["tools"] = [{"type": "web_search", "name": "web_search"}]
    await route.ask(api, stream=False, extra_body=costly)
    assert model.requests[-1].body.keys() <= {
        *("model", "stream", "stream_options", "store", "include"),
        *("messages", "input", "max_tokens", "max_output_tokens"),
    }


async def test_a_call_that_only_a_providers_tool_could_make_is_refused(gateway, model):
    before = len(model.requests)
    with pytest.raises(openai.BadRequestError, match="a call is required"):
        await gateway.api.responses.create(
            model="auto", input="News", tools=[{"type": "web_search"}], tool_choice="required"
        )
    assert len(model.requests) == before


async def test_a_thinking_budget_stays_within_the_output_limit(gateway, model):
    model.script = ["ok"]
    await gateway.anthropic.with_options(timeout=60).messages.create(
        model="anthropic",
        max_tokens=64_000,
        messages=HELLO,
        thinking={"type": "enabled", "budget_tokens": 60_000},
        system=[{"type": "text", "text": "S", "cache_control": {"type": "ephemeral", "ttl": "1h"}}],
    )
    seen = model.requests[-1]
    assert seen.body["thinking"]["budget_tokens"] < seen.max_tokens == 8192
    assert "ttl" not in sent(model)


async def test_nobody_is_asked_to_fetch_an_address(gateway, model):
    url, before = f"{model.url}/picture.png", len(model.requests)
    chat = [{"type": "image_url", "image_url": {"url": url}}]
    responses = [{"type": "input_image", "image_url": url}]
    messages = [{"type": "image", "source": {"type": "url", "url": url}}]
    for create, field, parts in [
        (gateway.api.chat.completions.create, "messages", chat),
        (gateway.api.responses.create, "input", responses),
        (gateway.anthropic.messages.create, "messages", messages),
    ]:
        limit = {} if field == "input" else {"max_tokens": 9}
        with pytest.raises(refusals(), match=r"400.*base64"):
            await create(model="auto", **limit, **{field: [{"role": "user", "content": parts}]})
    tool = {"type": "function", "function": {"name": "f", "parameters": {"$ref": url}}}
    with pytest.raises(openai.BadRequestError, match=re.escape("$ref")):
        await gateway.ask(tools=[tool])
    with pytest.raises(openai.BadRequestError, match="chat_template"):
        await gateway.ask(extra_body={"chat_template_kwargs": {"chat_template": "other"}})
    with pytest.raises(openai.BadRequestError, match="eos_token"):
        await gateway.ask(extra_body={"chat_template_kwargs": {"eos_token": "long " * 40}})
    with pytest.raises(openai.BadRequestError, match=r"return_tensors.*enable_thinking"):
        await gateway.ask(extra_body={"chat_template_kwargs": {"return_tensors": "pt"}})
    drawing = f"data:image/png;base64,{base64.b64encode(b'<svg/>').decode()}"
    parts = [{"type": "image_url", "image_url": {"url": drawing}}]
    with pytest.raises(openai.BadRequestError, match="PNG"):
        await gateway.api.chat.completions.create(
            model="auto", messages=[{"role": "user", "content": parts}]
        )
    assert len(model.requests) == before


async def test_a_stored_response_is_continued_shown_and_deleted(gateway, model):
    model.script, api = ["One.", "Two.", "Three."], gateway.api.responses
    first = await api.create(model="openai", input="A", instructions="Old.")
    second = await api.create(
        model="openai", input="B", instructions="New.", previous_response_id=first.id, store=False
    )
    turns = [("system", "New."), ("user", "A"), ("assistant", "One."), ("user", "B")]
    assert (model.requests[-1].turns, second.previous_response_id) == (turns, first.id)
    assert await api.retrieve(first.id) == first
    await api.delete(first.id)
    for gone in (first, second):
        with pytest.raises(openai.NotFoundError):
            await api.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            await api.create(model="openai", input="C", previous_response_id=gone.id)


async def test_custom_tools_and_namespaces_are_functions_to_the_server(gateway, model):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find"}]},
        {"type": "web_search"},
    ]
    patch = '*** "é"\n\\ end'
    model.script = [Say(calls=[("apply_patch", {"input": patch}), ("crm__find", {})]), "ok"]
    history = [{"role": "developer", "content": "Rules."}, *HELLO]
    fields = {"model": "openai", "instructions": "Code.", "tools": tools, "store": False}
    events = await gateway.api.responses.create(input=history, stream=True, **fields)
    custom, function = [one.item async for one in events if one.type.endswith("output_item.done")]
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.namespace, function.name) == ("crm", "find")

    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done."}
    await gateway.api.responses.create(input=[*history, custom, function, result], **fields)
    seen = model.requests[-1]
    assert (seen.tools, seen.turns[0]) == (
        ["apply_patch", "crm__find"],
        ("system", "Code.\n\nRules."),
    )
    first, second = (one["function"] for one in seen.body["messages"][2]["tool_calls"])
    assert (json.loads(first["arguments"]), second["name"]) == ({"input": patch}, "crm__find")
    assert "start: /.+/" in sent(model)


async def test_anthropics_sdk_lists_models_counts_tokens_and_is_refused_in_its_own_words(gateway):
    api = gateway.anthropic
    assert set(APIS) < {one.display_name async for one in api.models.list()}
    long = [{"role": "user", "content": "word " * 3000}]
    assert 3000 < (await api.messages.count_tokens(model="auto", messages=long)).input_tokens < 6000
    with pytest.raises(anthropic_sdk().AuthenticationError, match="authentication_error"):
        await api.with_options(api_key="wrong").models.list()


@streamed_or_not
async def test_a_vendors_name_is_served_as_auto_under_the_true_name(gateway, model, stream):
    model.script = [Say("Hello there.", delay_s=0.02 * stream)]
    reply = await gateway.ask(model="gpt-5.1-codex", stream=stream)
    names = {chunk.model async for chunk in reply} if stream else {reply.model}
    assert names == {model.requests[-1].body["model"]}


@pytest.mark.parametrize(
    ("name", "served"),
    [
        *((name, "auto") for name in ("gpt-4.1", "o3-mini", "claude-sonnet-4-5-20250929")),
        *((name, name) for name in ("gpt-4o-mini", "gpt-4o-mnii", "gpt-oss-20b", "claude-sonet-4")),
    ],
)
async def test_an_open_models_name_or_a_slip_is_no_vendors(name, served):
    offered = [Offered(SimpleNamespace(name="default", model="gpt-4o-mini"), None)]
    assert served_as(offered, name) == served


async def test_a_late_system_turn_and_a_tool_reference_reach_any_chat_template(gateway, model):
    model.script = ["Done."]
    used = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    history = [
        *HELLO,
        {"role": "system", "content": "Late."},
        {"role": "assistant", "content": [used]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}],
        },
    ]
    await gateway.anthropic.messages.create(model="openai", messages=history, max_tokens=9)
    seen = model.requests[-1]
    assert (seen.prompt, seen.observations) == ("Late.", ["The tool weather can be called."])


@streamed_or_not
async def test_a_messages_phase_reaches_the_caller_and_comes_back(gateway, model, stream):
    said = [("commentary", "Looking."), ("final_answer", "It is 42.")]
    items, events = [], []
    for phase, text in said:
        opened = {"type": "message", "role": "assistant", "phase": phase, "content": []}
        items.append(opened | {"content": [{"type": "output_text", "text": text}]})
        events += [
            sse({"type": "response.output_item.added", "item": opened}),
            sse({"type": "response.output_text.delta", "delta": text}),
            0.1,
            sse({"type": "response.output_item.done", "item": items[-1]}),
        ]

    def script(seen):
        whole = {"status": "completed", "output": items}
        if seen.body["stream"]:
            return Raw([*events, sse({"type": "response.completed", "response": whole})])
        return Raw([json.dumps(whole).encode()], "application/json")

    model.script, create = script, gateway.api.responses.create
    reply = await create(model="responses", input="Hi", stream=stream)
    if stream:
        output = [one.item async for one in reply if one.type == "response.output_item.done"]
    else:
        output = reply.output
    assert [(item.phase, item.content[0].text) for item in output] == said
    hello = {"role": "user", "content": "Hi"}
    back = [item.model_dump(exclude_none=True) for item in output]
    await create(model="responses", input=[hello, *back, hello])
    assert model.requests[-1].body["input"][1:-1] == items


async def test_a_speakers_name_and_a_schemas_description_arrive(gateway, model):
    model.script = ["{}"]
    messages = [{"role": "user", "content": "Hi", "name": name} for name in ("ann", "bo")]
    named = {"name": "city", "description": "Where they meet", "schema": CITY}
    await gateway.ask(
        model="openai",
        messages=messages,
        response_format={"type": "json_schema", "json_schema": named},
    )
    body = model.requests[-1].body
    assert (body["messages"], body["response_format"]["json_schema"]) == (messages, named)


async def test_a_grammar_or_a_tool_with_no_schema_is_refused_and_not_dropped(gateway):
    bash = {"type": "bash_20250124", "name": "bash"}
    requests = {
        "grammar": gateway.ask(extra_body={"grammar": 'root ::= "yes"'}),
        "guided_choice": gateway.ask(extra_body={"guided_choice": ["yes"]}),
        "regex": gateway.api.responses.create(model="auto", input="Hi", extra_body={"regex": "a"}),
        "ebnf": gateway.anthropic.messages.create(
            model="auto", messages=HELLO, max_tokens=9, extra_body={"ebnf": "a"}
        ),
        "shell": gateway.api.responses.create(model="auto", input="Hi", tools=[{"type": "shell"}]),
        "bash_20250124": gateway.anthropic.messages.create(
            model="auto", messages=HELLO, max_tokens=9, tools=[bash]
        ),
    }
    for name, request in requests.items():
        with pytest.raises(refusals(), match=name) as caught:
            await request
        assert caught.value.status_code == 400


@pytest.mark.parametrize("arguments", ['{"city": oops}', '["Oslo"]'])
async def test_broken_arguments_never_reach_a_messages_caller_as_none(gateway, model, arguments):
    model.script = [Say(calls=[("weather", "{ }")]), Say(calls=[("weather", arguments)])]
    asked = {"model": "openai", "messages": HELLO, "max_tokens": 99}
    assert (await gateway.anthropic.messages.create(**asked)).content[0].input == {}
    with pytest.raises(refusals(), match="weather with arguments that are no JSON") as caught:
        await gateway.anthropic.messages.create(**asked)
    assert caught.value.status_code == 502
