"""A caller sends its whole history with each request, so each message of it is read only once."""

import marshal
import re
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import to_json

from askmesh.dialects.encoding_cache import TURN_JSON
from askmesh.dialects.json_shapes import Lenient, Members
from askmesh.errors import UsageError
from askmesh.limits import MIB
from askmesh.protocol.chat import Turn
from askmesh.protocol.wire import first_problem, problem_at
from askmesh.recent_values import RecentValues

Shape = TypeVar("Shape", bound=Lenient)

_RECENT_TURNS = RecentValues[tuple[Turn, ...]](64 * MIB)
_EXACT_BYTES = 2  # the last version of marshal whose bytes depend on the value alone
_OBJECT_BYTES, _MEMBER_BYTES = 2000, 150  # what Python takes for a model, and for a value of JSON
_KIND = re.compile(r"str$|[A-Z]|.*\[")  # how pydantic names one member of a union


def read_turns(
    field: str,
    groups: Iterable[tuple[Members, ...]],
    shape: type[Shape],
    read: Callable[[list[Shape]], Iterable[Turn]],
) -> list[Turn]:
    """`groups` are the messages of the request's `field`, split where no turn spans two groups."""
    turns: list[Turn] = []
    start = 0
    for group in groups:
        key = shape, marshal.dumps(group, _EXACT_BYTES)
        if (found := _RECENT_TURNS.get(key)) is None:
            messages = [parse(field, at, one, shape) for at, one in enumerate(group, start)]
            found = _read(field, start, messages, read)
            _RECENT_TURNS.put(key, found, len(key[1]) + sum(map(_size_bytes, found)))
        turns += found
        start += len(group)
    return turns


def parse(field: str, index: int, message: Members, shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate_json(to_json(message))
    except ValidationError as error:
        # Of a value that fits no kind that it may have, the deepest problem is the telling one.
        problem = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
        names = (part for part in problem["loc"] if not _KIND.match(str(part)))
        raise UsageError(problem_at((field, index, *names), problem["msg"])) from None


def _read(
    field: str, start: int, messages: list[Shape], read: Callable[[list[Shape]], Iterable[Turn]]
) -> tuple[Turn, ...]:
    try:
        return tuple(read(messages))
    except (ValidationError, UsageError) as error:
        problem = error.message if isinstance(error, UsageError) else first_problem(error)
        others = f" to {start + len(messages) - 1}" if len(messages) > 1 else ""
        raise UsageError(f"{field}.{start}{others}: {problem}") from None


def _size_bytes(turn: Turn) -> int:
    """As JSON and as objects. One emoji makes each character of a text take four bytes."""
    [text] = TURN_JSON.each([turn])
    texts = turn.content, turn.reasoning, *(call.arguments for call in turn.calls)
    echo = to_json(turn.echo)
    held_bytes = sum(map(sys.getsizeof, texts)) + sum(len(image.data) for image in turn.images)
    held_bytes += len(echo) + _MEMBER_BYTES * (echo.count(b",") + echo.count(b"{"))
    return len(text) + held_bytes + _OBJECT_BYTES * (1 + len(turn.calls) + len(turn.images))
