"""Which field of a request a server has turned down, if a call can do without it."""

import re
from collections.abc import Hashable, Iterator

from askmesh.dialects.errors import ModelError
from askmesh.dialects.json_shapes import Members
from askmesh.dialects.request_writer import SAMPLING, ModelRequest, effort_of
from askmesh.limits import MIB
from askmesh.protocol.chat import Steering
from askmesh.recent_values import RecentValues

SCHEMA_FIELDS = ("response_format", "text.format", "output_config")

_UNSUPPORTED = re.compile(
    r"(?i)unsupported|not support|deprecated|not permitted|unknown|unrecognized"
)
_ECHO = re.compile(
    r"(?i)signature|`thinking`|encrypted.content|reasoning_(content|details)"
    r"|\.content\b.*array too long"
)
_DISPENSABLE = {
    **{name: name for name in (*SAMPLING, "stream_options", "temperature", "cache_control")},
    **{name: name for name in ("parallel_tool_calls", "verbosity", "thinking")},
    "max_tokens": "max_completion_tokens",  # which then takes its place
    "include": r"\binclude\b|(?i:encrypted content)",
    "reasoning_effort": "reasoning_effort|thinking",
    "reasoning": r"\breasoning\b|thinking",
    "effort": "effort",
}
"""Each with the words by which a server's error names it."""
_REFUSED_BY_NAME = ("max_tokens", "stream_options", "cache_control", "include", "prompt_cache_key")
"""With any other, one buyer's value may be the cause."""
_METERING = frozenset({"max_tokens", "stream_options"})
"""Without these, a server may write with no limit, or not say how much it wrote."""


class RefusedFields:
    """What one call leaves out. An error may quote a buyer's words, which can name any field."""

    def __init__(self, known: frozenset[str]) -> None:
        self._suspected = known
        self._cleared: set[str] = set()
        """Those without which the error stayed the same."""
        self._latest: tuple[str, str] | None = None

    @property
    def names(self) -> frozenset[str]:
        return self._suspected - (self._cleared & _METERING)

    @property
    def proven(self) -> frozenset[str]:
        """Once the call has succeeded, those that were the trouble."""
        return self._suspected - self._cleared

    def learn(self, error: ModelError, controls: Members, steering: Steering | None) -> str | None:
        """The field to try without next, if the error names one."""
        if self._latest and self._latest[1] == str(error):
            self._cleared.add(self._latest[0])
        named = _named_fields(error, controls, steering)
        if field := next((name for name in named if name not in self._suspected), None):
            self._suspected |= {field}
            self._latest = field, str(error)
        return field


class KnownRefusals:
    """What a model has refused before, which later calls leave out from the start."""

    def __init__(self) -> None:
        self._known = RecentValues[bool](4 * MIB)

    def of(self, request: ModelRequest) -> frozenset[str]:
        keys = _keys(request) if self._known else {}
        return frozenset(field for field, key in keys.items() if self._known.get(key))

    def note(self, request: ModelRequest, refused: frozenset[str]) -> None:
        for field, key in _keys(request).items() if refused or self._known else ():
            if field in refused:
                self._known.put(key, True, 0)
            else:
                self._known.remove(key)


def _keys(request: ModelRequest) -> dict[str, Hashable]:
    """A model may take a sampling field with other values, or while it does not reason."""
    steering = request.steering or Steering()
    values = {"temperature": request.temperature, "top_p": steering.top_p, "seed": steering.seed}
    effort = effort_of(steering)
    return {name: (effort, name, values.get(name)) for name in (*_REFUSED_BY_NAME, *values)}


def _named_fields(error: ModelError, controls: Members, steering: Steering | None) -> Iterator[str]:
    if error.status not in (400, 422):
        return
    message, sent = str(error), set(controls)
    for outer in ("text", "output_config"):
        if isinstance(inner := controls.get(outer), dict):
            sent |= {*inner, *(f"{outer}.{name}" for name in inner)}
    if _UNSUPPORTED.search(message):
        for field, words in _DISPENSABLE.items():
            if field in sent and re.search(words, message):
                yield field
    if not (steering and steering.strict_schema):  # words alone would promise less than was asked
        yield from (field for field in SCHEMA_FIELDS if field in sent and field in message)


def refuses_echo(error: ModelError) -> bool:
    """Whether reasoning that went back is the trouble: another model's, or another prompt's."""
    return error.status in (400, 422) and bool(_ECHO.search(str(error)))
