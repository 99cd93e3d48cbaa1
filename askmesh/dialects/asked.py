"""A caller's request, in whichever dialect it came, as a task and a way to write its reply."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, Field

from askmesh.dialects.json_shapes import Lenient, Members, without_nulls
from askmesh.dialects.reply_writer import ReplyWriter
from askmesh.dialects.request_writer import ANY_OBJECT
from askmesh.errors import UsageError
from askmesh.protocol.chat import JsonObject, LlmTask, Steering, ToolSpec, Turn

ANY_MODEL = "auto"
_GRAMMARS = (
    *("grammar", "json_schema", "regex", "ebnf", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
"""How llama.cpp, SGLang and vLLM constrain a reply. Its caller would trust one that was not."""


@dataclass(frozen=True, slots=True)
class Asked:
    task: LlmTask
    stream: bool
    new_writer: Callable[[], ReplyWriter]


class CallersRequest(Lenient):
    """Unknown fields are ignored, except those that would change the reply's shape."""

    model_config = ConfigDict(extra="allow")

    def model_post_init(self, _: object) -> None:
        if name := next(filter((self.model_extra or {}).get, _GRAMMARS), None):
            raise UsageError(f"{name}: the mesh constrains a reply only by a JSON Schema format")


class SchemaFormat(Lenient):
    type: str = "json_schema"
    name: str | None = None
    description: str | None = None
    schema_: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = None

    def output_schema(self) -> JsonObject | None:
        if self.type not in ("text", "json_object", "json_schema"):
            raise UsageError(f"no model of the mesh takes the format {self.type[:80]}")
        if self.type == "text":
            return None
        return ANY_OBJECT if self.schema_ is None else self.schema_

    def steering(self) -> Members:
        return {
            "schema_name": self.name,
            "schema_description": self.description or None,
            "strict_schema": self.strict,
        }


def tool_of(
    name: str, description: str | None, parameters: JsonObject | None, strict: bool | None
) -> ToolSpec:
    return ToolSpec(
        name=name,
        description=description or "",
        parameters=parameters or {"type": "object", "properties": {}},
        strict=bool(strict),
    )


def schemaless_tool(kind: str) -> UsageError:
    """For a tool that its caller runs, but only one provider's models know how to call."""
    return UsageError(f"tools: {kind[:80]} has no schema; give it as a function with one")


def misshapen_tool(place: str, shape: str) -> UsageError:
    """As a rule it is written for another API. To leave it out would hide that."""
    return UsageError(f"{place}: in this API, a function is given as {shape}")


def chosen_tools(tools: Iterable[ToolSpec], names: Collection[str]) -> list[ToolSpec]:
    """The others are left out, since some servers pass over a choice by name in silence."""
    chosen = [tool for tool in tools if tool.name in names]
    if not chosen:
        raise UsageError("tool_choice: it names no function that is in tools")
    return chosen


def stops_of(stop: str | list[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))


def task_of(
    model: str,
    turns: Iterable[Turn],
    tools: Iterable[ToolSpec],
    max_tokens: int | None,
    steering: Members,
    **fields: Any,
) -> LlmTask:
    turns, tools = tuple(turns), tuple(tools)
    if not turns:
        raise UsageError("the request has no message for the model")
    if steering.get("tool_choice") == "required" and not tools:
        raise UsageError("tool_choice: a call is required, but no tool is one that you run")
    return LlmTask(
        turns=turns,
        model=None if model == ANY_MODEL else model,
        tools=tools,
        max_tokens=None if max_tokens == -1 else max_tokens,  # llama.cpp's word for no limit
        steering=Steering(**without_nulls(steering)),
        **fields,
    )
