"""What one side of a dialect writes, its other side reads back. Seeded."""

import json
import random
import tracemalloc

import pytest
from pydantic_core import to_json

from askmesh.dialects import recent_turns
from askmesh.dialects.completions import request_reader as completions
from askmesh.dialects.completions.request_writer import Completions
from askmesh.dialects.draft import Draft
from askmesh.dialects.json_shapes import without_nulls
from askmesh.dialects.messages import request_reader as messages
from askmesh.dialects.messages.request_writer import Messages
from askmesh.dialects.reply_writer import Head
from askmesh.dialects.request_writer import ModelRequest, Prompt
from askmesh.dialects.responses import request_reader as responses
from askmesh.dialects.responses.request_writer import Responses
from askmesh.dialects.sse import EventStream
from askmesh.errors import UsageError
from askmesh.limits import MIB
from askmesh.protocol.chat import Image, Reply, Steering, ToolCall, ToolSpec, Turn, Usage
from askmesh.recent_values import RecentValues
from tests.support.json_values import distort

DIALECTS = {
    "completions": (Completions, completions.read_request),
    "responses": (Responses, lambda body: responses.read_request(body, lambda _: ())),
    "messages": (Messages, messages.read_request),
}
EMPTY = {"completions": "messages", "responses": "input", "messages": "messages"}

pytestmark = pytest.mark.parametrize("name", DIALECTS)


def words(rng):
    return "w" + "".join(rng.choices(["é", "🙂", '"', "\\", "}", "\n", " a", "\u2028"], k=5)) + "."


def some_calls(rng):
    arguments = (to_json({"x": words(rng)}).decode() for _ in range(rng.randrange(3)))
    return tuple(ToolCall(id=f"c{rng.getrandbits(40)}", name="f", arguments=a) for a in arguments)


def with_images(rng, role, count, **fields):
    text = words(rng)
    places = sorted(rng.choice([0, len(text)]) for _ in range(count))
    images = tuple(
        Image(media_type="image/png", data=b"\x89PNG" + rng.randbytes(9), at=at) for at in places
    )
    return Turn(role=role, content=text, images=images, **fields)


def some_request(rng, name):
    turns = [Turn(role="system", content=words(rng))] * rng.randrange(2)
    for _ in range(rng.randrange(1, 4)):
        turns.append(with_images(rng, "user", rng.randrange(3)))
        calls = some_calls(rng)
        turns.append(Turn(role="assistant", content=words(rng), calls=calls))
        most_images = 0 if name == "completions" else 2  # whose tool messages hold none
        turns += [
            with_images(rng, "tool", rng.randint(0, most_images), call_id=call.id) for call in calls
        ]
    tool = ToolSpec(
        name="f", description=words(rng), parameters={"type": "object"}, strict=rng.random() < 0.5
    )
    steering = Steering(
        top_p=rng.choice([None, 0.5]),
        top_k=rng.choice([None, 3]),
        tool_choice=rng.choice(["auto", "required"]),
        parallel_tool_calls=rng.choice([None, False]),
        reasoning_effort=rng.choice([None, "high"]),
    )
    schema = rng.choice([None, {"type": "array"}])
    return ModelRequest(turns, [tool], schema, 99, 0.25, steering, verbatim=True)


def body_of(name, request):
    writer = DIALECTS[name][0]("m")
    controls = without_nulls(writer.controls(request, request.max_tokens, set(), stream=False))
    return b"%b,%b}" % (to_json(controls)[:-1], writer.prompt(request).members)


def test_a_request_is_read_as_it_was_written(name):
    rng = random.Random(1)
    for _ in range(100):
        request = some_request(rng, name)
        task = DIALECTS[name][1](body_of(name, request)).task
        assert (list(task.turns), list(task.tools)) == (request.turns, request.tools)
        assert task.steering.model_copy(update={"schema_name": None}) == request.steering
        assert (task.output_schema, task.max_tokens) == (request.output_schema, 99)


def test_a_distorted_request_is_read_or_refused_with_a_cause(name):
    rng, refused = random.Random(2), 0
    for _ in range(300):
        body = distort(json.loads(body_of(name, some_request(rng, name))), rng)
        try:
            DIALECTS[name][1](json.dumps(body).encode())
        except (ValueError, UsageError) as error:  # pydantic's is a ValueError
            assert type(error).__name__ in ("ValidationError", "UsageError")
            refused += 1
    assert 0 < refused < 300


def some_reply(rng):
    calls, reasoning = some_calls(rng), rng.choice(["", words(rng)])
    signed = {"type": "thinking", "thinking": reasoning, "signature": "s"}
    echoes = [
        {"thinking": [signed]},
        {"thinking": [signed, {"type": "redacted_thinking", "data": "d"}]},
        {"encrypted": [{"summary": [], "encrypted_content": "e"}] * 2},
    ]
    if calls:
        echoes.append({"extra_content": {calls[0].id: {"google": {"thought_signature": "g"}}}})
    turn = Turn(
        role="assistant",
        content=rng.choice(["", words(rng)]),
        reasoning=reasoning,
        calls=calls,
        echo=rng.choice([None, *echoes]),
    )
    usage = Usage(
        input_tokens=50, output_tokens=9, cached_tokens=20, cache_write_tokens=5, reasoning_tokens=4
    )
    stop = rng.choice(["length", "tool_calls" if calls else "end"])
    return Reply(turn=turn, stop=stop, usage=usage, model="m")


def written(name, reply, rng, *, stream):
    """The reply's pieces arrive in random sizes, and some only with its end."""
    hello = {EMPTY[name]: [{"role": "user", "content": "Hi"}], "stream": stream}
    hello["stream_options"] = {"include_usage": True}
    writer = DIALECTS[name][1](json.dumps(hello).encode()).new_writer()
    writer.head, heard = Head("job", "m", 1), Draft()
    pieces = list(Draft().catch_up(Draft.of(reply.turn), ended=True))
    for kind, text in pieces[: rng.randint(0, len(pieces))]:
        size = len(text) if kind == "call" else rng.randint(1, len(text))
        for at in range(0, len(text), size):
            heard.add(kind, text[at : at + size])
            writer.advance(heard)
    return writer.finish(reply), writer.take()


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_read_as_it_was_written(name, stream):
    rng = random.Random(3)
    for _ in range(100):
        reply = some_reply(rng)
        whole, events = written(name, reply, rng, stream=stream)
        reader = DIALECTS[name][0]("m").new_reply(ModelRequest([], verbatim=True), Prompt(b""))
        for data in EventStream().feed(events) if stream else [to_json(whole)]:
            reader.read(data, whole=not stream)
        counts = {field: getattr(reader, field) for field in reply.usage.model_fields_set}
        read = reader.finished(Usage(**counts))
        assert (read.stop, read.usage) == (reply.stop, reply.usage)
        assert read.turn.model_copy(update={"echo": reply.turn.echo}) == reply.turn


def test_any_servers_echo_comes_back_through_a_caller_of_this_dialect(name):
    rng = random.Random(4)
    for _ in range(100):
        reply = some_reply(rng)
        whole, _ = written(name, reply, rng, stream=True)
        if reply.turn.echo is None:
            continue
        back = whole.get("output") or [
            whole["choices"][0]["message"] if "choices" in whole else whole
        ]
        [turn] = DIALECTS[name][1](to_json({EMPTY[name]: back})).task.turns
        assert reply.turn.echo.items() <= turn.echo.items()
        assert turn.model_copy(update={"echo": reply.turn.echo}) == reply.turn


def test_a_history_that_grows_is_read_only_once(name):
    rng = random.Random(5)
    for _ in range(30):
        turns = [turn for turn in some_request(rng, name).turns if turn.role != "system"]
        later = [*turns, Turn(role="user", content=words(rng))]
        first, second = (
            DIALECTS[name][1](body_of(name, ModelRequest(each, max_tokens=9))).task.turns
            for each in (later, [*later, Turn(role="assistant", content=words(rng))])
        )
        assert list(first) == later
        assert all(old is new for old, new in zip(first, second[:-1], strict=True))


def test_messages_that_python_finds_equal_are_kept_apart(name):
    for arguments in ('{"a":1,"b":2}', '{"b":2,"a":1}', '{"a":true,"b":2}', '{"a":1.0,"b":2}'):
        call = ToolCall(id="c", name="f", arguments=arguments)
        turns = [Turn(role="user", content="Go"), Turn(role="assistant", calls=(call,))]
        body = body_of(name, ModelRequest(turns, max_tokens=9)).replace(
            to_json(arguments), arguments.encode()
        )
        [read] = DIALECTS[name][1](body).task.turns[1].calls
        assert read.arguments.replace(" ", "") == arguments


def test_a_wrong_message_is_named_by_its_place(name):
    said = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "assistant")]
    body = {EMPTY[name]: [*said, {"role": "user", "content": 5}]}
    with pytest.raises(UsageError, match=rf"^{EMPTY[name]}\.3\.content"):
        DIALECTS[name][1](to_json(body))


@pytest.mark.parametrize("written_for", DIALECTS)
def test_a_tool_that_is_written_for_another_api_is_refused(name, written_for):
    tool = ToolSpec(name="f", parameters={"type": "object"})
    request = ModelRequest([Turn(role="user", content="Go")], [tool], max_tokens=9)
    body = json.loads(body_of(name, request))
    body["tools"] = json.loads(body_of(written_for, request))["tools"]
    if name == written_for:
        assert DIALECTS[name][1](to_json(body)).task.tools == (tool,)
    else:
        with pytest.raises(UsageError, match=r"^tools\.0: in this API"):
            DIALECTS[name][1](to_json(body))


def test_an_error_deep_in_a_message_is_named_by_its_place(name):
    field, hello = EMPTY[name], {"role": "user", "content": "Hi"}
    errors = {
        rf"^{field}\.1\.content\.0\.text: ": [{"type": "text", "text": 5}],
        rf"^{field}\.1: .* not sound$": [{"type": "sound"}],
    }
    for error, parts in errors.items():
        with pytest.raises(UsageError, match=error):
            DIALECTS[name][1](to_json({field: [hello, {"role": "user", "content": parts}]}))
    with pytest.raises(UsageError, match="has no message"):
        DIALECTS[name][1](to_json({field: []}))


def test_the_turns_that_are_kept_take_no_more_memory_than_their_limit(name, monkeypatch):
    monkeypatch.setattr(recent_turns, "_RECENT_TURNS", RecentValues(MIB))
    rng = random.Random(6)

    def body(number):
        calls = tuple(ToolCall(id=f"c{number}.{n}", name="f", arguments="{}") for n in range(50))
        turns = [Turn(role="user", content=f"🙂{rng.randbytes(9000).hex()}")]
        turns.append(Turn(role="assistant", calls=calls))
        turns += [Turn(role="tool", content="1", call_id=call.id) for call in calls]
        return body_of(name, ModelRequest(turns, max_tokens=9))

    first, *bodies = map(body, range(30))
    DIALECTS[name][1](first)
    tracemalloc.start()
    for one in bodies:
        DIALECTS[name][1](one)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert MIB // 4 < held_bytes < 1.2 * MIB
