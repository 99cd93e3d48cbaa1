import asyncio
import gc
import json
import re
import time
import weakref
from functools import partial

import pytest

from askmesh.dialects.encoding_cache import EncodingCache
from askmesh.errors import JobFailed
from askmesh.executors.models import http as server_module
from askmesh.executors.models.base import ModelRequest
from askmesh.protocol.chat import MAX_IMAGE_TOKENS, Image, Steering, Turn
from tests.support.asking import CALC, QUESTION, asking, meter
from tests.support.cli import until
from tests.support.model import Raw, Refuse, Say, call, delta, sse, stream_of


async def failure(awaitable):
    with pytest.raises(JobFailed) as caught:
        await awaitable
    return caught.value


async def test_a_reply_is_streamed_and_charged_by_the_token_at_the_models_price(api):
    async with asking([Say("42 é🙂", reasoning="Easy.")], api=api, fuel_per_token=3) as ask:
        reply = await ask()
    assert (reply.turn.content, reply.turn.reasoning, reply.stop) == ("42 é🙂", "Easy.", "end")
    assert ask.told == [("reasoning", "Easy."), ("output", "42 é🙂")]
    assert (ask.meter.used, reply.usage.estimated) == (45, False)


@pytest.mark.parametrize("broken", ['{"expression": 6*7"}', '{"expression": 1e999}', "[1]"])
async def test_broken_arguments_reach_the_caller_and_go_back_as_valid_json(api, broken):
    async with asking([Say(calls=[("calc", broken)]), "ok"], api=api) as ask:
        turn = (await ask(tools=[CALC])).turn
        await ask(turn, Turn(role="tool", content="bad", call_id=turn.calls[0].id), tools=[CALC])
    assert turn.calls[0].arguments == broken
    assert re.search(r'"arguments": "{}"|"input": {}', json.dumps(ask.sent))


async def test_a_reply_cut_inside_a_call_has_no_calls(api):
    cut = Say(calls=[("calc", {"expression": "1"}), ("calc", '{"expr')], cut=True)
    async with asking([cut], api=api) as ask:
        reply = await ask(tools=[CALC])
    assert (reply.stop, reply.turn.calls) == ("length", ())


@pytest.mark.parametrize("usage", [None, (0, 0), (-5, -5), (10, 0)])
async def test_missing_usage_is_estimated_high_and_marked(api, usage):
    async with asking([Say("word " * 100, usage=usage)], api=api) as ask:
        reply = await ask()
    assert reply.usage.estimated
    assert reply.usage.output_tokens > 100
    assert ask.meter.used == reply.usage.input_tokens + reply.usage.output_tokens > 110


async def test_the_output_limit_shrinks_to_the_meter_and_a_cut_there_is_out_of_fuel(api):
    def fill(seen):
        return Say("and on", cut=True, usage=(10, seen.max_tokens))

    async with asking(fill, api=api) as ask:
        ask.meter = meter(200)
        assert (await failure(ask())).code == "out_of_fuel"
    assert 100 < ask.server.requests[-1].max_tokens < ask.meter.used <= 200


async def test_what_a_provider_writes_to_its_cache_costs_a_quarter_more():
    usage = {"input_tokens": 10, "cache_creation_input_tokens": 400, "output_tokens": 5}
    content = [{"type": "text", "text": "ok"}]
    whole = {"type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}
    events = [{"type": "message_start", "message": whole | {"content": []}}]
    events.append({"type": "content_block_start", "index": 0, "content_block": content[0]})
    events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
    script = [Raw([sse(*events, {"type": "message_stop"})])]
    async with asking(script, api="anthropic", fuel_per_token=2) as ask:
        await ask()
    assert ask.meter.used == 2 * (10 + 500 + 5)


async def test_the_meter_must_cover_a_prompt_that_is_all_written_to_the_cache():
    long = Turn(role="user", content="word " * 4000)
    held = {}
    for api in ("anthropic", "openai"):
        async with asking(["ok"], api=api, max_output_tokens=10**6) as ask:
            ask.meter = meter(12_000)
            await ask(long)
        held[api] = 12_000 - ask.server.requests[-1].max_tokens
    assert held["anthropic"] == pytest.approx(held["openai"] * 1.25, rel=0.02)


async def test_nothing_is_sent_when_the_prompt_cannot_be_paid_for():
    async with asking(["never"]) as ask:
        ask.meter = meter(20)
        assert (await failure(ask())).code == "out_of_fuel"
    assert ask.server.requests == []


async def test_the_output_limit_leaves_room_for_the_prompt_in_the_window():
    async with asking(["ok"], context_tokens=2000) as ask:
        await ask(Turn(role="user", content="x" * 3000))
    assert 250 <= ask.sent["max_tokens"] < 1000


async def test_a_cancelled_call_pays_for_what_was_streamed():
    async with asking([Raw([sse(delta(content="word " * 100)), 60])]) as ask:
        task = asyncio.create_task(ask())
        while not ask.told:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
    assert 100 < ask.meter.used == 10**6 - ask.meter.remaining


@pytest.mark.parametrize(
    "fault",
    [
        Refuse(429),
        Refuse(500),
        Refuse(529),
        Say(""),
        Say(" \n"),
        Say(reasoning="only thinking"),
        Raw([]),
        Raw([], hang_up=True),
        Raw([sse({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}})]),
        Raw([b"event: error\ndata: upstream died\n\n"]),
        Raw([b"data: {not json}\n\n"]),
        Raw([b'{"choices": [{"message": {"content": "4'], "application/json"),
    ],
)
async def test_a_temporary_error_is_retried_free_of_charge(api, fault):
    async with asking([fault, "42"], api=api) as ask:
        assert (await ask()).turn.content == ask.output == "42"
    assert ask.meter.used == 15


async def test_no_prefix_of_a_stream_passes_for_a_shorter_reply(api):
    stream = sse(*stream_of(Say("The answer", [("calc", {"expression": "6*7"})]), api))
    ending = re.search(
        rb'"finish_reason": "tool|"stop_reason"|"response.completed"', stream
    ).start()
    async with asking([], api=api) as ask:
        for size in range(0, ending, 37):
            ask.server.script = lambda _, size=size: Raw([stream[:size]])
            assert (await failure(ask(tools=[CALC]))).code == "model"
    assert ask.meter.used == 0


async def test_retries_are_bounded_and_end_in_the_providers_words():
    async with asking(lambda _: Refuse(503, "GPU on fire")) as ask:
        error = await failure(ask())
    assert (error.code, error.message) == ("model", "model default: HTTP 503: GPU on fire")
    assert len(ask.server.requests) == 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Refuse(400, "context too long"), "context too long"),
        (Refuse(429, "tomorrow", {"Retry-After": "86400"}), "tomorrow"),
        (Refuse(429, "later", {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), "later"),
        (Refuse(307, "moved", {"Location": "/v1/messages"}), "307"),
        (Raw([b"<!doctype html>"], "text/html"), "web page"),
        (Raw([sse(delta(content="Well"), delta("content_filter"))]), "content_filter"),
        (Raw([sse(delta(refusal="I will "), delta("stop", refusal="not"))]), "I will not"),
        (Raw([sse({"error": {"code": 402, "message": "no credit"}})]), "no credit"),
        (Raw([b'error: {"code":400,"message":"window full"}\n\n']), "window full"),
    ],
)
async def test_a_permanent_error_is_not_retried(fault, cause):
    async with asking([fault, "never"]) as ask:
        assert cause in (await failure(ask())).message
    assert len(ask.server.requests) == 1


async def test_retry_after_is_honoured():
    async with asking([Refuse(429, headers={"Retry-After": "0.2"}), "ok"]) as ask:
        start = time.monotonic()
        await ask()
    assert time.monotonic() - start >= 0.19


async def test_a_silent_server_times_out():
    async with asking([Raw([sse(delta(content="4")), 60])], timeout_s=0.1) as ask:
        assert "silent" in (await failure(ask())).message


async def test_an_endless_stream_is_cut_off(monkeypatch):
    monkeypatch.setattr(server_module, "MAX_STREAM_BYTES", 100_000)
    async with asking([Raw([b": still here" * 10_000, 60])]) as ask:
        assert "the reply is over" in (await failure(ask())).message


async def test_a_stream_left_open_after_its_end_does_not_hold_the_reply(api):
    async with asking([Raw([sse(*stream_of(Say("42"), api)), 600])], api=api) as ask:
        assert (await ask()).turn.content == "42"


async def test_a_prompt_that_the_server_shortened_in_silence_is_a_failure():
    async with asking([Say("A summary", usage=(4096, 3))]) as ask:
        error = await failure(ask(Turn(role="user", content="many words " * 5000)))
    assert "read only 4096 tokens" in error.message


async def test_a_call_left_as_text_is_no_answer():
    async with asking(lambda _: '<tool_call>{"name": "calc"}</tool_call>') as ask:
        assert "actions" in (await failure(ask(tools=[CALC]))).message


async def test_fields_that_a_server_refuses_are_left_out_from_then_on():
    def picky(seen):
        if "max_tokens" in seen.body:
            return Refuse(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        if "temperature" in seen.body:
            return Refuse(400, "`temperature` is deprecated for this model.")
        if "stream_options" in seen.body:
            return Refuse(422, "stream_options: Extra inputs are not permitted")
        return "ok"

    async with asking(picky) as ask:
        await ask(temperature=0.0, max_tokens=9)
        await ask(temperature=0.0, max_tokens=9)
    assert (len(ask.server.requests), ask.sent["max_completion_tokens"]) == (5, 9)


async def test_one_jobs_error_does_not_change_the_next_jobs_request():
    error = Refuse(400, "unknown tool temperature")
    async with asking([error, error, "ok"]) as ask:
        await failure(ask(temperature=0.5))
        await ask(temperature=0.5)
    assert ask.sent["temperature"] == 0.5


async def test_a_schema_that_the_server_refuses_is_still_asked_for_in_words(api):
    field = {"openai": "response_format", "responses": "text.format"}.get(api, "output_config")
    script = [Refuse(400, f"{field}: too fancy"), "```json\n[1]\n```", "[2]"]
    async with asking(script, api=api) as ask:
        assert (await ask(output_schema={"type": "array"})).turn.content == ask.output == "[1]"
        assert '{"type":"array"}' in ask.server.requests[-1].system
        await ask(output_schema={"type": "array"})
    assert [field.removesuffix(".format") in seen.body for seen in ask.server.requests] == [
        True,
        False,
        True,
    ]


async def test_options_are_sent_and_cannot_lift_the_output_limit(api):
    limit = "max_output_tokens" if api == "responses" else "max_tokens"
    async with asking(["ok"], api=api, options={"top_k": 3, limit: 10**6}) as ask:
        await ask(max_tokens=7)
    assert (ask.sent["top_k"], ask.sent[limit]) == (3, 7)


async def test_the_key_is_sent_and_never_shown(api, monkeypatch):
    key = "sk-test-0123456789abcdef"
    monkeypatch.setenv("TEST_KEY", f"{key}\r\n")
    quoted = Refuse(401, f"Wrong key: {key}, or sk-te*****cdef.")
    async with asking([quoted], api=api, key_env="TEST_KEY") as ask:
        message = (await failure(ask())).message
    header = "x-api-key" if api == "anthropic" else "authorization"
    assert ask.server.requests[0].headers[header].endswith(key)
    assert message == "model default: HTTP 401: Wrong key: [key], or [key]"


async def test_calls_at_once_keep_their_replies_apart(api):
    async with asking(lambda seen: call("calc", expression=seen.prompt), api=api) as ask:
        turns = [Turn(role="user", content=str(number)) for number in range(50)]
        replies = await asyncio.gather(*(ask(turn, tools=[CALC]) for turn in turns))
    echoed = [json.loads(reply.turn.calls[0].arguments)["expression"] for reply in replies]
    assert echoed == [turn.content for turn in turns]


def test_a_turn_is_encoded_once_and_forgotten_with_its_history():
    class Encoded:
        pass

    memo, turn = EncodingCache(lambda _: Encoded()), Turn(role="user")
    first = weakref.ref(memo.each([turn])[0])
    assert memo.each([turn]) == [first()]
    del turn
    gc.collect()
    assert first() is None


async def test_an_image_needs_room_in_the_meter_for_the_most_that_it_may_cost(api):
    turn = Turn(role="user", images=(Image.of(b"GIF89a" + bytes(300_000)),))
    async with asking(["ok"], api=api) as ask:
        ask.meter = meter(MAX_IMAGE_TOKENS)
        assert (await failure(ask(turn))).code == "out_of_fuel"
        ask.meter = meter(MAX_IMAGE_TOKENS + 500)
        await ask(turn)
    assert [seen.max_tokens < 500 for seen in ask.server.requests] == [True]


async def test_a_value_that_one_buyer_sent_does_not_cost_the_next_its_field():
    async with asking([Refuse(400, "Unsupported value: 'reasoning_effort'"), "a", "b"]) as ask:
        await ask(steering=Steering(reasoning_effort="max"))
        await ask(steering=Steering(reasoning_effort="low"))
    sent = [seen.body.get("reasoning_effort") for seen in ask.server.requests]
    assert sent == ["max", None, "low"]


async def test_a_prompt_that_is_slow_to_read_is_streamed_and_its_time_is_not_billed_as_output():
    async with asking([Raw([600])]) as ask:
        model = ask.models.pick()
        model.speed.record(1, 10**6, took_s=3601, streamed_s=1)
        task = asyncio.create_task(model.complete(ModelRequest([QUESTION]), ask.meter))
        await until(lambda: ask.server.requests)
        await asyncio.sleep(0.3)
        task.cancel()
        await asyncio.wait([task])
    assert ask.server.requests[0].body["stream"]
    assert 0 < ask.meter.used < 50


async def test_a_reply_that_nobody_follows_is_asked_for_whole_and_is_not_free_if_cancelled():
    script = [Say("ok", usage=(10, 100_000)), Raw([600])]
    async with asking(script) as ask:
        complete = partial(ask.models.pick().complete, ModelRequest([QUESTION], max_tokens=50))
        await complete(meter())
        task = asyncio.create_task(complete(ask.meter))
        await until(lambda: len(ask.server.requests) == 2)
        await asyncio.sleep(0.3)
        task.cancel()
        await asyncio.wait([task])
    assert [seen.body["stream"] for seen in ask.server.requests] == [True, False]
    assert ask.meter.used > 50


@pytest.mark.parametrize(
    "first", [delta(content="<tool_call> The answer."), delta(reasoning_content="The answer.")]
)
async def test_a_whole_reply_that_was_passed_on_is_paid_for_though_it_is_of_no_use(first):
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 200}}
    parts = [sse(first), lambda: until(lambda: ask.told), sse(delta("stop"), usage)]
    async with asking([Raw(parts), Refuse(400)]) as ask:
        await failure(ask(tools=[CALC]))
    assert ask.meter.used == 300


@pytest.mark.parametrize(
    "ending",
    [
        delta("content_filter"),
        delta("stop", refusal="No"),
        delta(tool_calls=[{"index": n, "function": {"name": "calc"}} for n in range(129)]),
    ],
)
async def test_a_reply_that_the_prompt_made_unusable_is_paid_for(ending):
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 200}}
    async with asking([Raw([sse(usage, ending)])]) as ask:
        assert (await failure(ask())).server.blames_request
    assert ask.meter.used == 300


async def test_words_that_an_error_quotes_lift_no_limit_and_change_no_later_call():
    def quote(seen):
        if schema := seen.body.get("response_format"):
            return Refuse(400, f"Invalid response_format: {schema['json_schema']['schema']}")
        return "1"

    words = "unknown temperature stream_options max_completion_tokens"
    async with asking(quote) as ask:
        await ask(output_schema={"title": words}, temperature=0.5)
        assert {"max_tokens", "stream_options"} <= ask.sent.keys()
        await ask(temperature=0.5)
    assert {"max_tokens", "stream_options", "temperature"} <= ask.sent.keys()


@pytest.mark.parametrize(
    ("field", "bad", "good"), [("temperature", 1.5, 0), ("top_p", 0, 1), ("seed", -1, 7)]
)
async def test_a_refused_value_costs_no_other_value_its_field(field, bad, good):
    def given(value):
        return (
            {field: value} if field == "temperature" else {"steering": Steering(**{field: value})}
        )

    async with asking([Refuse(400, f"Unsupported value: '{field}'"), "a", "b", "c"]) as ask:
        await ask(**given(bad))
        await ask(**given(good))
        assert ask.sent[field] == good
        await ask(**given(bad))
    assert field not in ask.sent


async def test_a_field_that_is_refused_beside_reasoning_is_still_sent_without_it():
    async with asking([Refuse(400, "Unsupported parameter: 'temperature'"), "a", "b"]) as ask:
        await ask(temperature=0.5, steering=Steering(reasoning_effort="high"))
        await ask(temperature=0.5)
    assert ask.sent["temperature"] == 0.5


async def test_thinking_that_a_template_drops_is_no_sign_of_a_shortened_prompt():
    earlier = Turn(role="assistant", content=f"<think>{'word ' * 5000}</think>42")
    async with asking([Say("ok", usage=(2000, 3))]) as ask:
        assert (await ask(earlier, QUESTION)).turn.content == "ok"


@pytest.mark.parametrize(
    "fault",
    [
        Refuse(429, "You exceeded your current quota", fields={"code": "insufficient_quota"}),
        Refuse(400, "Your credit balance is too low to access the API."),
    ],
)
async def test_a_spent_account_is_the_sellers_trouble(fault):
    async with asking([fault]) as ask:
        assert (await failure(ask())).server.status == 402


@pytest.mark.parametrize(
    "address", ["192.0.2.7", "192.0.2.7:8000", "2001:db8::7", "http://gpu.example/v1?key=1"]
)
async def test_an_address_in_an_error_is_not_passed_on(address):
    async with asking([Refuse(400, f"At 10:30:00, std::bad_alloc from {address} failed")]) as ask:
        error = await failure(ask())
    assert error.server.message == "At 10:30:00, std::bad_alloc from [address] failed"
    assert address not in error.message
