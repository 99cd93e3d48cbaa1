"""Reads a caller's request for a message."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from pydantic import JsonValue
from pydantic_core import to_json

from askmesh.dialects import content
from askmesh.dialects.asked import (
    ANY_MODEL,
    Asked,
    CallersRequest,
    SchemaFormat,
    chosen_tools,
    misshapen_tool,
    schemaless_tool,
    stops_of,
    task_of,
    tool_of,
)
from askmesh.dialects.echo import PLAIN_REASONING, unwrap
from askmesh.dialects.json_shapes import Lenient, Members
from askmesh.dialects.messages.reply_writer import MessageWriter
from askmesh.dialects.messages.shapes import BlockSource, ContentBlock, signed_thinking
from askmesh.dialects.recent_turns import read_turns
from askmesh.protocol.chat import JsonObject, ToolCall, ToolSpec, Turn

# Claude Code's first system block differs in each request, so no server could cache what follows.
_ATTRIBUTION = "x-anthropic-billing-header:"
_RUN_BY_CALLER = ("bash_", "text_editor_", "computer_", "browser_", "memory_")


class _Message(Lenient):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class _Tool(Lenient):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: JsonObject | None = None
    parameters: JsonValue = None
    """OpenAI's name for the schema, which is read only to be refused."""
    strict: bool | None = None


class _ToolChoice(Lenient):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Lenient):
    type: str
    budget_tokens: int | None = None
    display: str | None = None

    def steering(self) -> int | str | None:
        if self.type == "enabled":
            return self.budget_tokens
        return "disabled" if self.type == "disabled" else "adaptive"


class _Output(Lenient):
    effort: str | None = None
    format: SchemaFormat | None = None


class _Request(CallersRequest):
    model: str = ANY_MODEL
    system: str | list[ContentBlock] | None = None
    messages: list[Members]
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: SchemaFormat | None = None
    chat_template_kwargs: JsonObject | None = None
    stream: bool | None = None


def read_request(body: bytes) -> Asked:
    request = _Request.model_validate_json(body)
    tools = list(_functions(request.tools or []))
    choice, output = request.tool_choice or _ToolChoice(), request.output_config or _Output()
    schema = output.format or request.output_format
    steering: Members = {
        "stop": stops_of(request.stop_sequences),
        "top_p": request.top_p,
        "top_k": request.top_k,
        "tool_choice": "required" if choice.type in ("any", "tool") else choice.type,
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        "thinking": request.thinking and request.thinking.steering(),
        "reasoning_effort": output.effort,
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    if request.thinking and request.thinking.display == "summarized":
        steering["reasoning_summary"] = "auto"
    task = task_of(
        request.model,
        content.with_one_system_turn(_all_turns(request)),
        chosen_tools(tools, [choice.name]) if choice.type == "tool" else tools,
        request.max_tokens,
        steering,
        output_schema=schema.output_schema() if schema else None,
        temperature=request.temperature,
    )
    stream = bool(request.stream)
    return Asked(task, stream, partial(MessageWriter, stream=stream))


def _functions(tools: list[_Tool]) -> Iterator[ToolSpec]:
    """A provider's own tools are left out."""
    for at, tool in enumerate(tools):
        is_own = tool.type in (None, "custom")
        if tool.type == "function" or (is_own and tool.parameters and tool.input_schema is None):
            raise misshapen_tool(f"tools.{at}", '{"name": …, "input_schema": …}')
        if is_own:
            yield tool_of(tool.name, tool.description, tool.input_schema, tool.strict)
        elif tool.type and tool.type.startswith(_RUN_BY_CALLER):
            raise schemaless_tool(tool.type)


def _all_turns(request: _Request) -> list[Turn]:
    system = [part for part in _parts(request.system) if not _is_attribution(part)]
    turns = read_turns("messages", zip(request.messages), _Message, _turns)
    return [content.turn_of("system", system), *turns] if system else turns


def _turns(messages: list[_Message]) -> Iterator[Turn]:
    for message in messages:
        if isinstance(message.content, str):
            yield content.turn_of(message.role, [message.content])
        elif message.role == "assistant":
            yield _assistants_turn(message.content)
        else:
            results = [block for block in message.content if block.type == "tool_result"]
            rest = [block for block in message.content if block.type != "tool_result"]
            for result in results:
                fields = {"call_id": result.tool_use_id, "is_error": bool(result.is_error)}
                yield content.turn_of("tool", _parts(result.content), **fields)
            if rest or not results:
                yield content.turn_of(message.role, _parts(rest))


def _is_attribution(part: content.Part) -> bool:
    return isinstance(part, str) and part.startswith(_ATTRIBUTION) and "\n" not in part


def _assistants_turn(blocks: list[ContentBlock]) -> Turn:
    """What a provider's own tools did in an earlier turn is left out."""
    calls = tuple(
        ToolCall(id=one.id or "", name=one.name or "", arguments=to_json(one.input or {}).decode())
        for one in blocks
        if one.type == "tool_use"
    )
    reasoning = "".join(block.thinking or "" for block in blocks)
    texts = [block.text or "" for block in blocks if block.type == "text"]
    echo = _echo(blocks) or (PLAIN_REASONING if reasoning else None)
    return content.turn_of("assistant", texts, reasoning=reasoning, calls=calls, echo=echo)


def _echo(blocks: list[ContentBlock]) -> JsonValue:
    for block in reversed(blocks):
        if echo := unwrap(block.signature or block.data):
            return echo
    thinking = signed_thinking(blocks)
    return {"thinking": thinking} if thinking else None


def _parts(given: str | list[ContentBlock] | JsonObject | None) -> list[content.Part]:
    if isinstance(given, dict):
        raise content.unsupported_part("an object as a tool's result")
    if isinstance(given, list):
        return [_part(block) for block in given]
    return [given] if given else []


def _part(block: ContentBlock) -> content.Part:
    match block.type, block.source:
        case "text", _:
            return block.text or ""
        case "tool_reference", _:  # a deferred tool is in the prompt like any other
            return f"The tool {block.tool_name} can be called."
        case "image", BlockSource() as source:
            data = source.data if source.type == "base64" else None
            return content.image_from_base64(source.media_type, data)
        case "document", BlockSource(type="text", data=str(text)):
            return text
    raise content.unsupported_part(block.type)
