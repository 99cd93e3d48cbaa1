"""A caller sends its whole history with each request, so each message of it is read only once."""

import marshal
from collections.abc import Callable, Iterable
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import to_json

from askmesh.dialects.encoding_cache import TURN_JSON
from askmesh.dialects.json_shapes import Lenient, Members
from askmesh.errors import UsageError
from askmesh.limits import MIB
from askmesh.protocol.chat import Turn
from askmesh.protocol.wire import first_problem
from askmesh.recent_values import RecentValues

Shape = TypeVar("Shape", bound=Lenient)

_RECENT_TURNS = RecentValues[tuple[Turn, ...]](64 * MIB)
_EXACT_BYTES = 2  # the last version of marshal whose bytes depend on the value alone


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
            found = tuple(read(messages))
            json_bytes = sum(map(len, TURN_JSON.each(found)))
            _RECENT_TURNS.put(key, found, len(key[1]) + 2 * json_bytes)  # as objects and as JSON
        turns += found
        start += len(group)
    return turns


def parse(field: str, index: int, message: Members, shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate_json(to_json(message))
    except ValidationError as error:
        raise UsageError(f"{field}.{index}.{first_problem(error)}") from None
