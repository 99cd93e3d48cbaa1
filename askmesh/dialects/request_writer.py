"""What a node needs of a dialect to call a server."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from askmesh.dialects.encoding_cache import EncodingCache
from askmesh.dialects.json_shapes import Members, json_array, without_nulls
from askmesh.dialects.partial_reply import PartialReply
from askmesh.protocol.chat import Effort, JsonObject, Steering, ToolSpec, Turn

ANY_OBJECT: JsonObject = {"type": "object"}
SAMPLING = (
    *("top_p", "seed", "top_k", "min_p", "typical_p", "presence_penalty", "frequency_penalty"),
    *("repeat_penalty", "repetition_penalty", "logit_bias", "chat_template_kwargs"),
    "prompt_cache_key",
)
"""The fields of `Steering` that both of OpenAI's APIs spell as we do, where a server has them."""

_EFFORTS: tuple[tuple[int, Effort], ...] = ((16_384, "high"), (4096, "medium"), (0, "low"))


@dataclass(frozen=True, slots=True)
class ModelRequest:
    turns: Sequence[Turn]
    tools: Sequence[ToolSpec] = ()
    output_schema: JsonObject | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    steering: Steering | None = None
    explain_schema: bool = True
    """False if the turns already say what the output must look like."""
    verbatim: bool = False
    """As in `LlmTask`."""
    patient: bool = True
    """False if its buyer would rather ask another node than wait out a server's trouble."""
    outage_s: float = 0
    """How long a server that is down, or still loading, is waited for."""

    @property
    def enforced_schema(self) -> JsonObject | None:
        """A grammar for the answer would leave a local model no way to call a tool."""
        return self.output_schema if self.verbatim or not self.tools else None


class Prompt(NamedTuple):
    members: bytes
    """The members of the request's JSON that hold its turns and tools."""
    digest: str = ""
    """What the reply's signatures are bound to, in a dialect that binds them."""


class RequestWriter(ABC):
    route: ClassVar[str]

    def __init__(self, model: str) -> None:
        self._model = model
        self._turns = EncodingCache(self._encode)
        self._tools = EncodingCache(self._tool)

    def headers(self, key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def prompt(self, request: ModelRequest) -> Prompt: ...

    @abstractmethod
    def controls(
        self, request: ModelRequest, max_tokens: int, refused: Set[str], *, stream: bool
    ) -> Members:
        """The other members. Those that are None or `refused` are not sent."""

    @abstractmethod
    def new_reply(self, request: ModelRequest, prompt: Prompt) -> PartialReply: ...

    @abstractmethod
    def _encode(self, turn: Turn) -> Any: ...

    @abstractmethod
    def _tool(self, tool: ToolSpec) -> bytes: ...

    def _tools_member(self, request: ModelRequest) -> bytes:
        return b',"tools":' + json_array(self._tools.each(request.tools)) if request.tools else b""


# What OpenAI's two APIs have in common


def shared_controls(request: ModelRequest) -> Members:
    controls: Members = {"temperature": request.temperature}
    if steering := request.steering:
        controls.update((name, getattr(steering, name)) for name in SAMPLING)
        if request.tools:
            controls["parallel_tool_calls"] = steering.parallel_tool_calls
            if steering.tool_choice != "auto":
                controls["tool_choice"] = steering.tool_choice
    return controls


def schema_format(request: ModelRequest) -> Members | None:
    """The members of a `json_schema` format: none if any object will do, and None for text."""
    if (schema := request.enforced_schema) is None:
        return None
    steering = request.steering or Steering()
    if request.verbatim and schema == ANY_OBJECT and not steering.schema_name:
        return {}
    optional = {
        "description": steering.schema_description,
        "strict": steering.strict_schema or None,
    }
    return {"name": steering.schema_name or "answer", "schema": schema, **without_nulls(optional)}


def effort_of(steering: Steering) -> Effort | None:
    """For a dialect that has no budget for thinking."""
    if steering.thinking == "disabled":
        return "none"
    if steering.reasoning_effort or not isinstance(steering.thinking, int):
        return steering.reasoning_effort
    return next(effort for tokens, effort in _EFFORTS if steering.thinking >= tokens)
