"""Custom tools and namespaces, which only this dialect has, as plain functions."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import from_json, to_json

from askmesh.dialects.asked import misshapen_tool, schemaless_tool, tool_of
from askmesh.dialects.responses.shapes import ResponseItem, ResponseTool
from askmesh.protocol.chat import JsonObject, ToolCall, ToolSpec

_RUN_BY_CALLER = ("shell", "local_shell", "apply_patch", "computer", "computer_use_preview")
_ONE_TEXT: JsonObject = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text"}},
    "required": ["input"],
    "additionalProperties": False,
}


class CallersTool(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self) -> None:
        self.specs: list[ToolSpec] = []
        self._by_name: dict[str, CallersTool] = {}

    def add(self, place: str, tools: Iterable[ResponseTool], namespace: str | None = None) -> None:
        """A provider's own tools are left out."""
        for at, tool in enumerate(tools):
            if tool.type == "function" and (
                not tool.name or (tool.input_schema and not tool.parameters)
            ):
                raise misshapen_tool(
                    f"{place}.{at}", '{"type": "function", "name": …, "parameters": …}'
                )
            name = _flat_name(tool.name, namespace)
            if tool.type == "namespace":
                self.add(f"{place}.{at}.tools", tool.tools or (), tool.name)
            elif tool.type in _RUN_BY_CALLER:
                raise schemaless_tool(tool.type)
            elif tool.type in ("function", "custom") and name not in self._by_name:
                is_custom = tool.type == "custom"
                self._by_name[name] = CallersTool(tool.name, namespace, is_custom)
                parameters = _ONE_TEXT if is_custom else tool.parameters
                self.specs.append(tool_of(name, _description(tool), parameters, tool.strict))

    def callers(self, name: str) -> CallersTool:
        return self._by_name.get(name) or CallersTool(name)


def call_of(item: ResponseItem) -> ToolCall:
    given = {"input": item.input or ""} if item.type == "custom_tool_call" else item.arguments
    arguments = given if isinstance(given, str) else to_json(given or {}).decode()
    name = _flat_name(item.name or "", item.namespace)
    return ToolCall(id=item.call_id or "", name=name, arguments=arguments)


def custom_input(arguments: str) -> str | None:
    """A custom tool's text, from the arguments so far of the function that stands for it."""
    with suppress(ValueError):
        match from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
    return None


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _description(tool: ResponseTool) -> str | None:
    match tool.format:
        case {"syntax": str(syntax), "definition": str(grammar)}:
            rule = f"The text in `input` must follow this {syntax} grammar:\n{grammar}"
            return f"{tool.description or ''}\n\n{rule}".lstrip()
    return tool.description
