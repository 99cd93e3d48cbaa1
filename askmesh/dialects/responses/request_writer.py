"""Writes a request for a server of the Responses API."""

from collections.abc import Iterator, Set

from pydantic_core import to_json

from askmesh.dialects.content import Part, data_url, parts_of
from askmesh.dialects.echo import echo_for, objects_in, reasoning_field, strings_in
from askmesh.dialects.json_shapes import Members, arguments_of, json_array, without_nulls
from askmesh.dialects.partial_reply import PartialReply
from askmesh.dialects.request_writer import (
    ModelRequest,
    Prompt,
    RequestWriter,
    effort_of,
    schema_format,
    shared_controls,
)
from askmesh.dialects.responses.reply_reader import ResponseReader
from askmesh.dialects.responses.shapes import call_json
from askmesh.protocol.chat import Steering, ToolSpec, Turn


class Responses(RequestWriter):
    """No item is sent with an id, which could name something in the seller's own account."""

    route = "responses"

    def prompt(self, request: ModelRequest) -> Prompt:
        prompt = b'"input":' + json_array(filter(None, self._turns.each(request.turns)))
        return Prompt(prompt + self._tools_member(request))

    def controls(
        self, request: ModelRequest, max_tokens: int, refused: Set[str], *, stream: bool
    ) -> Members:
        steering = request.steering or Steering()
        text: Members = {"verbosity": None if "verbosity" in refused else steering.verbosity}
        if (schema := schema_format(request)) is not None and "text.format" not in refused:
            # Here a schema is strict unless it says otherwise, and strictness refuses most schemas.
            named = {"type": "json_schema", "strict": False, **schema}
            text["format"] = named if schema else {"type": "json_object"}
        reasoning = {"effort": effort_of(steering), "summary": steering.reasoning_summary}
        return shared_controls(request) | {
            "max_output_tokens": max_tokens,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "reasoning": without_nulls(reasoning) or None,
            "text": without_nulls(text) or None,
        }

    def new_reply(self, request: ModelRequest, prompt: Prompt) -> PartialReply:
        stops = request.steering.stop if request.steering else ()
        return ResponseReader(self._model, stops, verbatim=request.verbatim)

    def _tool(self, tool: ToolSpec) -> bytes:
        return to_json({"type": "function", **tool.model_dump()})

    def _encode(self, turn: Turn) -> bytes:
        said = [_part(part) for part in parts_of(turn)] if turn.images else turn.content
        if turn.role == "tool":
            return to_json(
                {"type": "function_call_output", "call_id": turn.call_id, "output": said}
            )
        if turn.role != "assistant":
            return to_json({"type": "message", "role": turn.role, "content": said})
        items = list(_messages(turn))
        for call in turn.calls:
            items.append(call_json(call.id, call.name, to_json(arguments_of(call)).decode()))
        return to_json([*self._reasoning(turn), *items])[1:-1] if items else b""

    def _reasoning(self, turn: Turn) -> list[Members]:
        items: list[Members] = []
        for entry in objects_in(echo_for(turn, self._model).get("encrypted")):
            if encrypted := strings_in(entry, "encrypted_content"):
                parts = (strings_in(part, "text") for part in objects_in(entry.get("summary")))
                summary = [{"type": "summary_text", **part} for part in parts]
                items.append({"type": "reasoning", "summary": summary, **encrypted})
        if not items and turn.reasoning and reasoning_field(turn):
            text = {"type": "reasoning_text", "text": turn.reasoning}
            items.append({"type": "reasoning", "summary": [], "content": [text]})
        return items


def _messages(turn: Turn) -> Iterator[Members]:
    """An assistant's words, in one message for each phase."""
    starts = [(0, None), *turn.phases]
    ends = [*(at for at, _ in turn.phases), None]
    for (start, phase), end in zip(starts, ends, strict=True):
        if said := turn.content[start:end].removesuffix("" if end is None else "\n"):
            text = {"type": "output_text", "text": said}
            message = {"type": "message", "role": "assistant", "content": [text], "phase": phase}
            yield without_nulls(message)


def _part(part: Part) -> Members:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": data_url(part), "detail": part.detail}
