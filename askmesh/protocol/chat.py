"""A conversation with a model, in no provider's dialect, and the job that is one model call."""

import re
from itertools import pairwise
from operator import not_
from typing import TYPE_CHECKING, Annotated, Literal, Self

from annotated_types import Ge, Le, Lt, MaxLen
from pydantic import Field, JsonValue, model_validator

from askmesh.errors import Invalid
from askmesh.limits import MAX_IMAGE_BYTES, MIB
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import CHAT
from askmesh.protocol.tasks import Needs, Task
from askmesh.protocol.wire import Count, Name, Text, Wire

if TYPE_CHECKING:
    from askmesh.protocol.offers import Offer

JsonObject = dict[str, JsonValue]
Stop = Literal["end", "tool_calls", "length"]
StopCause = Literal[
    "stop_sequence", "content_filter", "refusal", "window", "broken_schema", "deadline"
]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
ImageDetail = Literal["auto", "low", "high"]
Phase = Literal["commentary", "final_answer"]
PHASES: dict[str | None, Phase] = {"commentary": "commentary", "final_answer": "final_answer"}

MAX_TURNS = 10_000
MAX_TOOLS = 256
MAX_PHASES = 256
MAX_HISTORY_PARTS = 64
MAX_IMAGE_TOKENS = 16_384
"""What a budget must hold for each image, whose true count only the model's server knows."""

_SIGNATURES: dict[MediaType, bytes] = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
}


class Image(Wire):
    """Always the bytes themselves, so that no server is asked to fetch anything."""

    media_type: MediaType
    data: Annotated[bytes, Field(min_length=1, repr=False)]
    at: Count = 0
    """How many characters of its turn's content come before it."""
    detail: ImageDetail = "auto"

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        """A server opens it by its content, and some formats name files or run programs."""
        if image_type(self.data) is None:
            raise ValueError("an image must be a PNG, JPEG, GIF or WebP")
        return self

    @classmethod
    def of(cls, data: bytes | memoryview) -> Self:
        """Raises `Invalid` unless the bytes begin as an image of a known type does."""
        if (media_type := image_type(data)) is None:
            raise Invalid("it is not a PNG, JPEG, GIF or WebP image")
        if len(data) > MAX_IMAGE_BYTES:
            raise Invalid(f"it is over {MAX_IMAGE_BYTES // MIB} MiB")
        return cls(media_type=media_type, data=bytes(data))


def image_type(data: bytes | memoryview) -> MediaType | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


class ToolSpec(Wire):
    name: Name
    description: Text = ""
    parameters: JsonObject
    strict: bool = False


class ToolCall(Wire):
    id: Name
    name: Name
    arguments: Text
    """JSON as the model wrote it, which may be broken."""


class Turn(Wire):
    role: Literal["system", "user", "assistant", "tool"]
    content: Text = ""
    reasoning: Text = ""
    calls: Annotated[tuple[ToolCall, ...], MaxLen(128)] = ()
    call_id: Name | None = None
    """In a tool turn, the call that it answers."""
    echo: JsonValue = None
    """What the provider requires to be sent back with this turn, such as signed thinking."""
    images: Annotated[tuple[Image, ...], MaxLen(256)] = ()
    is_error: bool = False
    """In a tool turn, whether the tool failed."""
    phases: Annotated[tuple[tuple[Count, Phase], ...], MaxLen(MAX_PHASES)] = ()
    """In an assistant's turn, after how many characters of its content each phase begins."""
    name: Name | None = None
    """Who speaks, where several share a role."""

    def model_post_init(self, _: object) -> None:
        """A validator would run again for each task that is given this turn."""
        if self.images and self.role not in ("user", "tool"):
            raise ValueError("only a user's turn or a tool's result may hold an image")
        if self.phases and any(a[0] > b[0] for a, b in pairwise(self.phases)):
            raise ValueError("the phases must be in order")


_Detail = Annotated[Count, Field(exclude_if=not_)]  # 0.1.0 refuses a bundle that shows one


class Usage(Wire):
    input_tokens: Count = 0
    output_tokens: Count = 0
    estimated: bool = False
    cached_tokens: _Detail = 0
    """The part of the input that was read from the server's cache."""
    cache_write_tokens: _Detail = 0
    """The part of the input that was written to it."""
    reasoning_tokens: _Detail = 0
    """A part of the output."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            estimated=self.estimated or other.estimated,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )

    def totals(self) -> "Usage":
        """For a buyer that cannot read the rest."""
        return Usage(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            estimated=self.estimated,
        )


class Reply(Wire):
    turn: Turn
    stop: Stop
    usage: Usage
    model: Name
    cause: StopCause | None = None
    """More on why it stopped. This and the rest are told only to a `verbatim` task."""
    stop_sequence: Name | None = None
    refusal: Text = ""
    """What the model said in place of an answer."""
    logprobs: tuple[JsonObject, ...] = ()


# Servers spread these over their own arguments, so another name could replace the template, the
# messages or a special token, or ask for work that no budget has counted.
_TemplateOption = Literal[
    "enable_thinking",
    "thinking",
    "thinking_mode",
    "thinking_option",
    "thinking_budget",
    "thinking_effort",
    "skip_thinking",
    "reasoning",
    "reasoning_effort",
    "reasoning_strength",
    "low_effort",
    "preserve_reasoning",
    "preserve_thinking",
    "preserved_thinking",
    "keep_past_thinking",
    "think_render_option",
    "clear_thinking",
    "drop_thinking",
    "truncate_history_thinking",
    "force_nonempty_content",
    "add_vision_id",
    "tools_in_user_message",
    "date_string",
    "current_date",
    "model_identity",
]
_TemplateOptions = dict[_TemplateOption, bool | int | float | Annotated[str, MaxLen(200)] | None]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Share = Annotated[float, Ge(0), Le(1)]
_Penalty = Annotated[float, Ge(-100), Le(100)]


class Steering(Wire):
    """The finer controls of a model call. No other field of a buyer's reaches a server."""

    stop: Annotated[tuple[Name, ...], MaxLen(16)] = ()
    top_p: _Share | None = None
    seed: Annotated[int, Ge(-(2**63)), Lt(2**63)] | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    top_k: Annotated[int, Ge(-1), Lt(2**31)] | None = None
    min_p: _Share | None = None
    typical_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repeat_penalty: _Penalty | None = None
    """As llama.cpp spells it."""
    repetition_penalty: _Penalty | None = None
    """As vLLM spells it."""
    logit_bias: Annotated[dict[_TokenId, _Penalty], MaxLen(1024)] | None = None
    top_logprobs: Annotated[int, Ge(0), Le(20)] | None = None
    """Asks for each token's log probability, with those of this many others."""
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_summary: Literal["auto", "concise", "detailed"] | None = None
    thinking: Literal["adaptive", "disabled"] | Count | None = None
    """A number is a budget of tokens, which counts within the output limit."""
    verbosity: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: _TemplateOptions | None = None
    prompt_cache_key: Name | None = None
    """The caller's name for the conversation."""
    schema_name: Name | None = None
    schema_description: Text | None = None
    strict_schema: bool = False

    @property
    def is_plain(self) -> bool:
        return self.model_dump(exclude_defaults=True).keys() <= _PLAIN_STEERING


_PLAIN_STEERING = frozenset({"stop", "top_p", "seed", "tool_choice"})


class HistoryPart(Wire):
    """Some of a prompt's tools and turns, which follow those of `earlier`."""

    earlier: Body | None = None
    tools: Annotated[tuple[ToolSpec, ...], MaxLen(MAX_TOOLS)] = ()
    turns: Annotated[tuple[Turn, ...], MaxLen(MAX_TURNS)] = ()


class LlmTask(Task):
    uses_model = needs_model = is_chat_call = True
    streams_output = True

    executor: Literal["llm"] = "llm"
    turns: Annotated[tuple[Turn, ...], MaxLen(MAX_TURNS)]
    model: Name | None = None
    tools: Annotated[tuple[ToolSpec, ...], MaxLen(MAX_TOOLS)] = ()
    output_schema: JsonObject | None = None
    max_tokens: Annotated[int, Ge(1), Le(10**6)] | None = None
    temperature: Annotated[float, Ge(0), Le(2)] | None = None
    steering: Steering | None = None
    verbatim: bool = False
    """Whether the buyer wants just what the server answers, and will judge that itself.

    An empty, refused or cut reply then completes, as does one that breaks the schema, and the
    server's errors are not waited out. Tool calls stream. The reply's text is in the output alone.
    """
    quiet: bool = False
    """Whether nobody follows the reply as it is written."""
    earlier: Body | None = None
    """A `HistoryPart`, whose tools and turns come before the task's own."""

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        if not (self.turns or self.earlier):
            raise ValueError("turns: a prompt needs at least one")
        return self

    @classmethod
    def lacks_model(cls, offer: "Offer") -> bool:
        return not offer.models

    @property
    def capabilities(self) -> tuple[str, ...]:
        """What its model should be able to do, the most needed first."""
        has_images = any(turn.images for turn in self.turns)
        return ("vision",) * has_images + ("tools",) * bool(self.tools)

    @property
    def needs(self) -> Needs:
        return Needs(any_model=True, model=self.model, features=() if self.is_plain else (CHAT,))

    @property
    def is_plain(self) -> bool:
        """Whether a node of version 0.1.0 can read it."""
        return not (
            self.verbatim
            or self.quiet
            or any(turn.images or turn.is_error or turn.phases or turn.name for turn in self.turns)
            or any(tool.strict for tool in self.tools)
            or (self.steering and not self.steering.is_plain)
        )

    @property
    def label(self) -> str:
        return self.turns[-1].content if self.turns else self.executor

    @property
    def answer_schema(self) -> JsonObject | None:
        return None if self.verbatim else self.output_schema

    @property
    def streams_reply(self) -> bool:
        return not self.quiet

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools)
