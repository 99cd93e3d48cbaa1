"""The strings that travel inside a script's function or class, which may hold a secret."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any, cast

# Anything larger is data, and would be searched again at every call.
_MAX_TEXT_CHARS = 16_384
_MAX_VALUES = 256
_PICKLING_METHODS = frozenset({"__getstate__", "__reduce__", "__reduce_ex__"})


@dataclass(frozen=True, slots=True)
class ScriptText:
    variable: str
    user: str
    """The name of the function or class."""
    text: str = field(repr=False)


def script_texts(user: str, variables: Iterable[tuple[str, object]]) -> Iterator[ScriptText]:
    for variable, root in variables:
        values = [root]
        for value in values:
            if type(value) is not str:
                values += islice(_parts(value), _MAX_VALUES - len(values))
            elif len(value) <= _MAX_TEXT_CHARS:
                yield ScriptText(variable, user, value)


def _parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list | tuple):
        return cast(Iterable[object], value)
    if kind in (SimpleNamespace, Namespace) or _is_sent_as_it_is(kind):
        state = object.__getstate__(value)  # its attributes, also those in slots
        return () if state is None else (state,)
    return ()


def _is_sent_as_it_is(kind: type) -> bool:
    """Of a script's class. One that does its own pickling may leave its secrets out."""
    if kind.__module__ != "__main__" or issubclass(kind, Enum):
        return False
    own = (base for base in kind.__mro__ if base.__module__ == "__main__")
    return all(_PICKLING_METHODS.isdisjoint(vars(base)) for base in own)
