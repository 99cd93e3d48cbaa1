"""Reads a caller's request for a chat completion."""

from functools import partial
from typing import Literal

from pydantic import Field, JsonValue

from askmesh.dialects import content
from askmesh.dialects.asked import (
    ANY_MODEL,
    Asked,
    CallersRequest,
    SchemaFormat,
    chosen_tools,
    misshapen_tool,
    stops_of,
    task_of,
    tool_of,
)
from askmesh.dialects.completions.reply_writer import CompletionWriter
from askmesh.dialects.completions.shapes import ChatCall, ChatMessage, ChatPart, ImageUrl
from askmesh.dialects.echo import unwrap
from askmesh.dialects.json_shapes import Lenient, Members
from askmesh.dialects.recent_turns import read_turns
from askmesh.dialects.request_writer import SAMPLING
from askmesh.errors import UsageError
from askmesh.protocol.chat import JsonObject, ToolCall, ToolSpec, Turn
from askmesh.protocol.plan_references import as_text

_PASSED_ON = (*SAMPLING, "parallel_tool_calls", "reasoning_effort", "verbosity")


class _Function(Lenient):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class _Allowed(Lenient):
    mode: Literal["auto", "required"]
    tools: "list[_Tool]"


class _Tool(Lenient):
    """A tool, or the choice of one."""

    type: str = "function"
    function: _Function | None = None
    allowed_tools: _Allowed | None = None
    name: JsonValue = None
    """Where other APIs have it. It is read only to be refused."""


class _Format(SchemaFormat):
    json_schema: SchemaFormat | None = None


class _StreamOptions(Lenient):
    include_usage: bool | None = None


class _Request(CallersRequest):
    model: str = ANY_MODEL
    messages: list[Members]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    response_format: _Format | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    n: Literal[1] | None = None
    functions: list[JsonObject] | None = Field(None, max_length=0)
    audio: None = None


def read_request(body: bytes) -> Asked:
    request = _Request.model_validate_json(body)
    extra = request.model_extra or {}
    steering: Members = {name: extra.get(name) for name in _PASSED_ON}
    tools, steering["tool_choice"] = _tools(request)
    steering["stop"] = stops_of(request.stop)
    if request.logprobs:
        steering["top_logprobs"] = request.top_logprobs or 0
    schema = None
    if given := request.response_format:
        named = given.json_schema if given.type == "json_schema" else None
        schema = (named or given).output_schema()
        steering |= (named or given).steering()
    limit = request.max_completion_tokens
    task = task_of(
        request.model,
        read_turns("messages", zip(request.messages), ChatMessage, partial(map, _turn)),
        tools,
        request.max_tokens if limit is None else limit,
        steering,
        output_schema=schema,
        temperature=request.temperature,
    )
    stream = bool(request.stream)
    with_usage = bool(request.stream_options and request.stream_options.include_usage)
    return Asked(task, stream, partial(CompletionWriter, stream=stream, with_usage=with_usage))


def _tools(request: _Request) -> tuple[list[ToolSpec], str | None]:
    """A provider's own tools are left out."""
    if any(tool.type == "custom" for tool in request.tools or ()):
        raise UsageError("tools: a custom tool is served only at /v1/responses")
    for at, tool in enumerate(request.tools or ()):
        if tool.type == "function" and tool.name and tool.function is None:
            raise misshapen_tool(f"tools.{at}", '{"type": "function", "function": {"name": …}}')
    tools = [
        tool_of(one.name, one.description, one.parameters, one.strict)
        for one in _functions(request.tools or [])
    ]
    if not isinstance(choice := request.tool_choice, _Tool):
        return tools, choice
    allowed = choice.allowed_tools or _Allowed(mode="required", tools=[choice])
    return chosen_tools(tools, [one.name for one in _functions(allowed.tools)]), allowed.mode


def _functions(tools: list[_Tool]) -> list[_Function]:
    return [tool.function for tool in tools if tool.function]


def _turn(message: ChatMessage) -> Turn:
    said = message.content or message.refusal or ""
    return content.turn_of(
        message.role or "",
        [said] if isinstance(said, str) else map(_part, said),
        reasoning=message.reasoning_content or message.reasoning or "",
        calls=tuple(map(_call, message.tool_calls or ())),
        call_id=message.tool_call_id,
        echo=_echo(message) or None,
        name=None if message.role == "tool" else message.name or None,
    )


def _part(part: ChatPart) -> content.Part:
    match part.type, part.image_url:
        case "text" | "refusal", _:
            return part.text or part.refusal
        case "image_url", ImageUrl() as image:
            return content.image_from_url(image.url, image.detail)
        case "image_url", str() | None as url:
            return content.image_from_url(url, None)
    raise content.unsupported_part(part.type)


def _call(call: ChatCall) -> ToolCall:
    if call.function is None:
        raise UsageError("tool_calls: only a function can be called")
    arguments = as_text(call.function.arguments or "{}")
    return ToolCall(id=call.id or "", name=call.function.name or "", arguments=arguments)


def _echo(message: ChatMessage) -> JsonObject:
    for detail in message.reasoning_details or ():
        if echo := unwrap(detail.get("data")):
            return echo
    if not (calls := message.tool_calls):
        return {}
    members: Members = {
        "reasoning_field": message.reasoning_field,
        "reasoning_details": message.reasoning_details,
        "extra_content": {call.id: call.extra_content for call in calls if call.extra_content},
    }
    return {name: value for name, value in members.items() if value}
