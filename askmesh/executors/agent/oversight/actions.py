"""What an agent is about to do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import JsonValue


@dataclass(frozen=True, slots=True)
class Action:
    key: str
    """Names the call within its job, the same after a restart."""
    step: int
    thought: str
    tool: str
    input: JsonValue
    risk: Literal["read", "write", "external", "destructive"]
    sandboxed: bool

    @property
    def is_harmless(self) -> bool:
        return self.risk == "read" or self.sandboxed


def leaves(value: JsonValue, *, keys: bool = False) -> Iterator[str]:
    """Every text, number and truth value in `value`, as text."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            stack.extend(reversed(item.values()))
            if keys:
                yield from item
        elif isinstance(item, list):
            stack.extend(reversed(item))
        elif item is not None:
            yield str(item).lower()
