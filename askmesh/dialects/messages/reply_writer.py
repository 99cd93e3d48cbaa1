"""Writes a message for a caller."""

from pydantic_core import from_json

from askmesh.dialects.echo import wrap
from askmesh.dialects.error_bodies import anthropic_error
from askmesh.dialects.json_shapes import Members, arguments_of
from askmesh.dialects.messages.shapes import (
    redacted_json,
    stop_reason,
    thinking_json,
    tool_use_json,
)
from askmesh.dialects.reply_writer import ReplyWriter
from askmesh.errors import Invalid
from askmesh.protocol.chat import Reply, Usage
from askmesh.protocol.progress import TextKind
from askmesh.protocol.reports import ServerError


class MessageWriter(ReplyWriter):
    id_prefix = "msg_"

    def __init__(self, *, stream: bool) -> None:
        super().__init__(stream=stream)
        self._blocks: list[Members] = []
        self._open_type: str | None = None

    def fail(self, error: ServerError) -> None:
        self._send_named("error", error=anthropic_error(error)["error"])

    def _begin(self) -> None:
        self._send_named("message_start", message=self._message(Usage()))

    def _write(self, kind: TextKind, text: str) -> None:
        match kind:
            case "output":
                self._extend({"type": "text", "text": ""}, "text", text)
            case "reasoning":
                self._extend(thinking_json("", ""), "thinking", text)
            case "echo":
                self._sign(text)
            case "call":
                call = self.written.calls[-1]
                self._open(tool_use_json(call.id, call.name, {}))
            case "arguments" if self._open_type == "tool_use":
                self._delta(type="input_json_delta", partial_json=text)

    def _sign(self, echo: str) -> None:
        """With the server's own signature where that says it all, and else with the whole echo."""
        is_first = len(self._blocks) == int(self._open_type == "thinking")
        match from_json(echo).get("thinking"):
            case [{"thinking": self.written.reasoning, "signature": str(signature)}] if is_first:
                self._extend(thinking_json("", ""), "signature", signature)
            case [{"type": "redacted_thinking", "data": str(data)}] if not self._blocks:
                self._open(redacted_json(data))
            case _ if self._open_type == "thinking":
                self._extend(thinking_json("", ""), "signature", wrap(echo))
            case _:
                self._open(redacted_json(wrap(echo)))
        self._close()

    def _end(self, reply: Reply) -> Members:
        if reply.refusal:
            self._write("output", reply.refusal)
        self._close()
        uses = (block for block in self._blocks if block["type"] == "tool_use")
        for block, call in zip(uses, reply.turn.calls, strict=True):
            block["input"] = arguments_of(call)
            # The tool would run on its defaults. A stream or a length stop shows the damage.
            is_lost = not block["input"] and "".join(call.arguments.split()) not in ("{}", "null")
            if is_lost and not self._stream and reply.stop != "length":
                raise Invalid(
                    f"the model called {call.name} with arguments that are no JSON object"
                )
        ending = {"stop_reason": stop_reason(reply), "stop_sequence": reply.stop_sequence}
        message = self._message(reply.usage) | ending
        self._send_named("message_delta", delta=ending, usage=message["usage"])
        self._send_named("message_stop")
        return message

    def _message(self, usage: Usage) -> Members:
        cached_tokens = usage.cached_tokens + usage.cache_write_tokens
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.head.model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": max(0, usage.input_tokens - cached_tokens),
                "cache_read_input_tokens": usage.cached_tokens,
                "cache_creation_input_tokens": usage.cache_write_tokens,
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            },
        }

    def _extend(self, empty: Members, member: str, text: str) -> None:
        if self._open_type != empty["type"]:
            self._open(empty)
        self._blocks[-1][member] += text
        self._delta(**{"type": f"{member}_delta", member: text})

    def _open(self, block: Members) -> None:
        self._close()
        self._send_named("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._open_type = block["type"]

    def _delta(self, **delta: str) -> None:
        self._send_named("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _close(self) -> None:
        if self._open_type:
            self._open_type = None
            self._send_named("content_block_stop", index=len(self._blocks) - 1)
