"""Reads a caller's request for a response."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Literal

from pydantic import JsonValue

from askmesh.dialects import content
from askmesh.dialects.asked import (
    ANY_MODEL,
    Asked,
    CallersRequest,
    SchemaFormat,
    chosen_tools,
    task_of,
)
from askmesh.dialects.echo import PLAIN_REASONING, unwrap
from askmesh.dialects.json_shapes import Lenient, Members
from askmesh.dialects.recent_turns import parse, read_turns
from askmesh.dialects.request_writer import SAMPLING
from askmesh.dialects.responses.reply_writer import ResponseWriter
from askmesh.dialects.responses.shapes import ItemPart, ResponseItem, ResponseTool
from askmesh.dialects.responses.tools import Toolbox, call_of
from askmesh.errors import UsageError
from askmesh.protocol.chat import PHASES, Phase, ToolSpec, Turn

_PASSED_ON = (*SAMPLING, "parallel_tool_calls")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ENDS_TURN = ("message", *_RESULTS)
_STORED_ELSEWHERE = ("item_reference", "compaction")
_SHOWN = {"instructions", "max_output_tokens", "previous_response_id", "temperature", "reasoning"}
"""The members of a request that its response repeats, with those that are passed on."""


@dataclass(frozen=True, slots=True)
class AskedResponse(Asked):
    history: tuple[Turn, ...] | None
    """What a later request goes on from, before the reply. None if nothing is to be stored."""


class _Text(Lenient):
    format: SchemaFormat | None = None
    verbosity: str | None = None


class _Reasoning(Lenient):
    effort: str | None = None
    summary: str | None = None


class _Request(CallersRequest):
    model: str = ANY_MODEL
    instructions: str | None = None
    input: str | list[Members] = []
    previous_response_id: str | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponseTool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    stream: bool | None = None
    store: bool | None = None
    background: Literal[False] | None = None
    conversation: None = None
    prompt: None = None


def read_request(body: bytes, history_of: Callable[[str], Sequence[Turn]]) -> AskedResponse:
    request = _Request.model_validate_json(body)
    given, earlier = request.input, request.previous_response_id
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    turns = read_turns("input", _groups(items), ResponseItem, _turns)
    history = (*(history_of(earlier) if earlier else ()), *turns)
    toolbox = Toolbox()
    toolbox.add("tools", request.tools or ())
    for at, item in enumerate(items):
        if item.get("type") == "additional_tools":
            toolbox.add(f"input.{at}.tools", parse("input", at, item, ResponseItem).tools or ())
    extra = request.model_extra or {}
    text, reasoning = request.text or _Text(), request.reasoning or _Reasoning()
    steering: Members = {name: extra.get(name) for name in _PASSED_ON}
    tools, steering["tool_choice"] = _chosen(toolbox.specs, request.tool_choice)
    steering |= text.format.steering() if text.format else {}
    steering.update(verbosity=text.verbosity, reasoning_effort=reasoning.effort)
    steering["reasoning_summary"] = None if reasoning.summary == "none" else reasoning.summary
    task = task_of(
        request.model,
        content.with_one_system_turn(history, request.instructions),
        tools,
        request.max_output_tokens,
        steering,
        output_schema=text.format.output_schema() if text.format else None,
        temperature=request.temperature,
    )
    stream, store = bool(request.stream), request.store is not False
    shown: Members = request.model_dump(include=_SHOWN) | {
        "store": store,
        "top_p": extra.get("top_p"),
        "metadata": extra.get("metadata") or {},
        "parallel_tool_calls": extra.get("parallel_tool_calls") is not False,
        "tool_choice": "auto",
        "tools": [],
    }
    named = {"tools", "tool_choice", "text"}
    shown |= request.model_dump(include=named, exclude_unset=True, exclude_none=True, by_alias=True)
    new_writer = partial(ResponseWriter, toolbox, shown, stream=stream)
    return AskedResponse(task, stream, new_writer, history if store else None)


def _chosen(
    tools: list[ToolSpec], choice: str | ResponseTool | None
) -> tuple[list[ToolSpec], str | None]:
    if not isinstance(choice, ResponseTool):
        return tools, choice
    return chosen_tools(tools, [tool.name for tool in choice.tools or [choice]]), choice.mode


def _groups(items: list[Members]) -> Iterator[tuple[Members, ...]]:
    """An assistant's turn may be several items. It ends at a result, or another role's message."""
    start = 0
    for end, item in enumerate(items, 1):
        if item.get("type", "message") in _ENDS_TURN and item.get("role") != "assistant":
            yield tuple(items[start:end])
            start = end
    yield tuple(items[start:])


def _turns(items: list[ResponseItem]) -> Iterator[Turn]:
    for is_assistants, run in groupby(filter(_is_kept, items), _is_assistants):
        if is_assistants:
            yield _assistants_turn(list(run))
            continue
        for item in run:
            if item.type in _RESULTS:
                yield content.turn_of("tool", _parts(item.output), call_id=item.call_id)
            else:
                yield content.turn_of(item.role or "", _parts(item.content))


def _is_kept(item: ResponseItem) -> bool:
    """What a provider's own tools did in an earlier turn is left out."""
    if item.type in _STORED_ELSEWHERE:
        raise UsageError(f"send the items themselves, in place of one of type {item.type}")
    return item.type in ("message", "reasoning", *_CALLS, *_RESULTS)


def _is_assistants(item: ResponseItem) -> bool:
    return item.role == "assistant" or item.type in ("reasoning", *_CALLS)


def _assistants_turn(items: list[ResponseItem]) -> Turn:
    thoughts = [item for item in items if item.type == "reasoning"]
    reasoning = "".join(item.reasoning for item in thoughts)
    parts: list[content.Part] = []
    phases: list[tuple[int, Phase]] = []
    for item in items:
        if item.type == "message":
            if phase := PHASES.get(item.phase):
                # Each text is followed by the newline that joins it to the next.
                phases.append((sum(len(one) + 1 for one in parts if isinstance(one, str)), phase))
            parts += _parts(item.content)
    return content.turn_of(
        "assistant",
        parts,
        phases=tuple(phases),
        reasoning=reasoning,
        calls=tuple(call_of(item) for item in items if item.type in _CALLS),
        echo=_echo(thoughts) or (PLAIN_REASONING if reasoning else None),
    )


def _echo(thoughts: list[ResponseItem]) -> JsonValue:
    for item in reversed(thoughts):
        if echo := unwrap(item.encrypted_content):
            return echo
    encrypted = [item.encrypted() for item in thoughts if item.encrypted_content]
    return {"encrypted": encrypted} if encrypted else None


def _parts(given: str | list[ItemPart] | None) -> list[content.Part]:
    return [_part(part) for part in given] if isinstance(given, list) else [given or ""]


def _part(part: ItemPart) -> content.Part:
    if part.type in ("input_text", "output_text", "text", "refusal"):
        return part.text or part.refusal or ""
    if part.type == "input_image":
        return content.image_from_url(part.image_url, part.detail)
    raise content.unsupported_part(part.type)
