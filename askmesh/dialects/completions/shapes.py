"""The JSON that requests and replies have in common, and the words for each ending."""

from pydantic import JsonValue

from askmesh.dialects.json_shapes import Lenient, Members
from askmesh.dialects.partial_reply import Ending
from askmesh.protocol.chat import JsonObject, Reply

ENDINGS: dict[str, Ending] = {
    "stop": ("end", None),
    "tool_calls": ("tool_calls", None),
    "length": ("length", None),
    "content_filter": ("end", "content_filter"),
    # As other servers spell them
    "eos": ("end", None),
    "eos_token": ("end", None),
    "end_turn": ("end", None),
    "stop_sequence": ("end", "stop_sequence"),
    "function_call": ("tool_calls", None),
    "max_tokens": ("length", None),
    "model_length": ("length", "window"),
}


def finish_reason(reply: Reply) -> str:
    if reply.cause in ("content_filter", "refusal") and not reply.refusal:
        return "content_filter"
    return "stop" if reply.stop == "end" else reply.stop


class CalledFunction(Lenient):
    name: str | None = None
    arguments: str | JsonObject | None = None


class ChatCall(Lenient):
    index: int | None = None
    id: str | None = None
    function: CalledFunction | None = None
    extra_content: JsonValue = None


class ImageUrl(Lenient):
    url: str
    detail: str | None = None


class ChatPart(Lenient):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | str | None = None
    thinking: "list[ChatPart] | None" = None


class ChatMessage(Lenient):
    """A message of a request or a reply, or a change to one in a stream."""

    role: str | None = None
    name: str | None = None
    content: str | list[ChatPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[JsonObject] | None = None
    tool_calls: list[ChatCall] | None = None
    tool_call_id: str | None = None

    @property
    def reasoning_field(self) -> str | None:
        """A server that fills both puts the same words in each."""
        if self.reasoning_content:
            return "reasoning_content"
        return "reasoning" if self.reasoning else None


def call_json(call_id: str, name: str, arguments: str) -> Members:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
