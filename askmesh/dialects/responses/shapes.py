"""The JSON that requests and replies have in common."""

from pydantic import JsonValue

from askmesh.dialects.json_shapes import Lenient, Members
from askmesh.protocol.chat import JsonObject


class ItemPart(Lenient):
    type: str = ""
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class ResponseTool(Lenient):
    """A tool, a namespace of tools, or the choice of some."""

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    input_schema: JsonValue = None
    """Anthropic's name for the schema, which is read only to be refused."""
    strict: bool | None = None
    format: JsonObject | None = None
    tools: "list[ResponseTool] | None" = None
    mode: str = "required"


class ResponseItem(Lenient):
    """An item of a request's input or of a reply's output."""

    type: str = "message"
    id: str | None = None
    role: str | None = None
    phase: str | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None
    tools: list[ResponseTool] | None = None

    @property
    def parts(self) -> list[ItemPart]:
        if isinstance(self.content, str):
            return [ItemPart(type="output_text", text=self.content)]
        return self.content or []

    @property
    def reasoning(self) -> str:
        return "\n\n".join(part.text or "" for part in self.parts or self.summary or ())

    def encrypted(self) -> JsonValue:
        """One entry of the echo's member `encrypted`."""
        summary: list[JsonValue] = [{"text": part.text or ""} for part in self.summary or ()]
        return {"summary": summary, "encrypted_content": self.encrypted_content}


def call_json(call_id: str, name: str, arguments: str) -> Members:
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
