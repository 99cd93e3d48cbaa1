"""One request to a model over all of its attempts, and what it has cost so far."""

import time
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import to_json

from askmesh.dialects.content import base64_of
from askmesh.dialects.request_writer import ModelRequest, RequestWriter
from askmesh.dialects.token_estimates import (
    TYPICAL_IMAGE_TOKENS,
    cache_surcharge,
    image_chars,
    text_tokens,
    tokens_by_kind,
)
from askmesh.executors.models.prompts import instruct, schema_rule
from askmesh.model_speed import Speed
from askmesh.protocol.chat import MAX_IMAGE_TOKENS, ToolSpec, Turn, Usage

_FASTEST_TOKENS_PER_S = 200


class Counted(NamedTuple):
    """An earlier prompt of the same job, with the server's count of it."""

    turns: tuple[Turn, ...]
    tools: tuple[ToolSpec, ...]
    size_bytes: int
    tokens: int

    def starts(self, request: ModelRequest) -> bool:
        start = tuple(request.turns[: len(self.turns)])
        return self.tokens > 0 and (start, tuple(request.tools)) == (self.turns, self.tools)


class ModelCall:
    def __init__(
        self, dialect: RequestWriter, request: ModelRequest, earlier: Counted | None
    ) -> None:
        self.dialect, self._earlier = dialect, earlier
        self.max_tokens = 0
        self.sent_at: float | None = None
        """When the attempt that is with the server began."""
        self._prepare(request if request.verbatim else _explained(request))

    def _prepare(self, request: ModelRequest) -> None:
        self.request = request
        self.prompt = self.dialect.prompt(request)
        images = [image for turn in request.turns for image in turn.images]
        text = self.prompt.members
        # A server may put these in the prompt too.
        if request.verbatim and request.output_schema:
            text += to_json(request.output_schema)
        if request.steering and request.steering.schema_description:
            text += to_json(request.steering.schema_description)
        if request.steering and request.steering.chat_template_kwargs:
            text += to_json(request.steering.chat_template_kwargs)
        self._text, self._images = text, images
        self._text_bytes = len(text) - image_chars(images)
        self.input_tokens = text_tokens(self._text_bytes) + len(images) * TYPICAL_IMAGE_TOKENS
        self.reset()

    def held_tokens(self, *, at_worst: bool, is_cached: bool = False) -> int:
        """For the prompt. No token is shorter than a byte."""
        text = self._most_text_tokens() if at_worst else self._high_text_tokens()
        text += cache_surcharge(text) if is_cached else 0
        return text + len(self._images) * MAX_IMAGE_TOKENS

    def counted(self) -> Counted:
        turns, tools = tuple(self.request.turns), tuple(self.request.tools)
        return Counted(turns, tools, self._text_bytes, self.reply.input_tokens)

    def _most_text_tokens(self) -> int:
        if (known := self._earlier) is None or not known.starts(self.request):
            return self._text_bytes
        return min(self._text_bytes, known.tokens + max(self._text_bytes - known.size_bytes, 0))

    def _high_text_tokens(self) -> int:
        of_images = sum(tokens_by_kind(base64_of(image).encode()) for image in self._images)
        return max(text_tokens(self._text_bytes), tokens_by_kind(self._text) - of_images)

    def reset(self) -> None:
        self.reply, self.sent_at = self.dialect.new_reply(self.request, self.prompt), None

    def explain_schema(self) -> None:
        self._prepare(_explained(self.request))

    def drop_echoes(self) -> bool:
        """False if there was none."""
        turns = self.request.turns
        if not any(turn.echo for turn in turns):
            return False
        bare = [turn.model_copy(update={"echo": None}) if turn.echo else turn for turn in turns]
        self._prepare(replace(self.request, turns=bare))
        return True

    @property
    def took_s(self) -> float:
        return 0 if self.sent_at is None else time.monotonic() - self.sent_at

    def usage(self) -> Usage:
        """The server's counts, and a high estimate for any that it left out."""
        reply = self.reply
        input_tokens, output_tokens = reply.input_tokens, reply.output_tokens
        estimated = input_tokens <= 0 or output_tokens <= 0
        if input_tokens <= 0:
            input_tokens = self._high_text_tokens() + len(self._images) * TYPICAL_IMAGE_TOKENS
        if output_tokens <= 0:
            written = min(text_tokens(reply.size_bytes()), self.max_tokens)
            output_tokens = self.max_tokens if reply.stop == "length" else written
        return Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            estimated=estimated,
            cached_tokens=max(0, min(reply.cached_tokens, input_tokens)),
            cache_write_tokens=max(0, min(reply.cache_write_tokens, input_tokens)),
            reasoning_tokens=max(0, min(reply.reasoning_tokens, output_tokens)),
        )

    def unseen_tokens(self, speed: Speed) -> int:
        """What a server that has sent nothing yet has written, at its usual pace."""
        if self.reply.size_bytes():
            return 0
        written = speed.written_within(self.took_s, self.input_tokens)
        return min(written, int(self.took_s * _FASTEST_TOKENS_PER_S), self.max_tokens)


def _explained(request: ModelRequest) -> ModelRequest:
    if request.output_schema is None or not request.explain_schema:
        return request
    turns = instruct(request.turns, schema_rule(request.output_schema))
    return replace(request, turns=turns, explain_schema=False)
