"""Writes a request for a server of chat completions."""

from collections.abc import Set
from typing import NamedTuple

from pydantic import JsonValue
from pydantic_core import to_json

from askmesh.dialects.completions.reply_reader import CompletionReader
from askmesh.dialects.completions.shapes import call_json
from askmesh.dialects.content import Part, data_url, parts_of
from askmesh.dialects.echo import echo_for, objects_in, reasoning_field, strings_in
from askmesh.dialects.json_shapes import Members, arguments_of, json_array
from askmesh.dialects.partial_reply import PartialReply
from askmesh.dialects.request_writer import (
    ModelRequest,
    Prompt,
    RequestWriter,
    effort_of,
    schema_format,
    shared_controls,
)
from askmesh.protocol.chat import JsonObject, ToolSpec, Turn

_DETAIL_STRINGS = ("type", "id", "format", "text", "summary", "data", "signature")


class _Encoded(NamedTuple):
    message: bytes
    is_result: bool
    images: bytes
    """A tool's message holds only text, so these follow in one of the user's."""


class Completions(RequestWriter):
    route = "chat/completions"

    def prompt(self, request: ModelRequest) -> Prompt:
        messages: list[bytes] = []
        images: list[bytes] = []
        for turn in self._turns.each(request.turns):
            if images and not turn.is_result:
                messages.append(_images_message(images))
                images = []
            messages.append(turn.message)
            if turn.images:
                images.append(turn.images)
        if images:
            messages.append(_images_message(images))
        prompt = b'"messages":' + json_array(messages)
        return Prompt(prompt + self._tools_member(request))

    def controls(
        self, request: ModelRequest, max_tokens: int, refused: Set[str], *, stream: bool
    ) -> Members:
        controls = shared_controls(request)
        controls["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] = max_tokens
        if stream:
            controls["stream_options"] = {"include_usage": True}
        if schema := schema_format(request):
            controls["response_format"] = {"type": "json_schema", "json_schema": schema}
        elif schema is not None:
            controls["response_format"] = {"type": "json_object"}
        if steering := request.steering:
            controls["stop"] = steering.stop or None
            controls.update(reasoning_effort=effort_of(steering), verbosity=steering.verbosity)
            if steering.top_logprobs is not None:
                controls.update(logprobs=True, top_logprobs=steering.top_logprobs or None)
        return controls

    def new_reply(self, request: ModelRequest, prompt: Prompt) -> PartialReply:
        return CompletionReader(self._model, verbatim=request.verbatim)

    def _tool(self, tool: ToolSpec) -> bytes:
        return b'{"type":"function","function":%b}' % tool.encode()

    def _encode(self, turn: Turn) -> _Encoded:
        message: Members = {"role": turn.role, "content": turn.content}
        if turn.name:
            message["name"] = turn.name
        images = b""
        if turn.role == "tool":
            message["tool_call_id"] = turn.call_id
            images = to_json([_part(image) for image in turn.images])[1:-1]
        elif turn.images:
            message["content"] = [_part(part) for part in parts_of(turn)]
        if turn.calls:
            message["tool_calls"] = [
                call_json(call.id, call.name, to_json(arguments_of(call)).decode())
                for call in turn.calls
            ]
            self._send_back(turn, message)
        return _Encoded(to_json(message), turn.role == "tool", images)

    def _send_back(self, turn: Turn, message: Members) -> None:
        if name := reasoning_field(turn):
            message[name] = turn.reasoning
        echo = echo_for(turn, self._model)
        if details := objects_in(echo.get("reasoning_details")):
            message["reasoning_details"] = [_detail(detail) for detail in details]
        if isinstance(extras := echo.get("extra_content"), dict):
            for call in message["tool_calls"]:
                if signatures := _signatures(extras.get(call["id"])):
                    call["extra_content"] = signatures


def _images_message(images: list[bytes]) -> bytes:
    return b'{"role":"user","content":%b}' % json_array(images)


def _part(part: Part) -> Members:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    detail = {} if part.detail == "auto" else {"detail": part.detail}
    return {"type": "image_url", "image_url": {"url": data_url(part), **detail}}


def _detail(detail: JsonObject) -> JsonObject:
    index = {"index": detail["index"]} if isinstance(detail.get("index"), int) else {}
    return strings_in(detail, *_DETAIL_STRINGS) | index


def _signatures(extra: JsonValue) -> JsonObject:
    """Each provider's, such as `google.thought_signature`. Its other extras may cost money."""
    found: JsonObject = {}
    for provider, members in extra.items() if isinstance(extra, dict) else ():
        if isinstance(members, dict):
            names = [name for name in members if name.endswith("signature")]
            if signed := strings_in(members, *names):
                found[provider] = signed
    return found
