"""The base of every type that crosses a process boundary, and its common fields."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from annotated_types import Ge, Le, Lt, MaxLen, MinLen
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from askmesh.errors import Invalid, Unsupported
from askmesh.limits import (
    MAX_FILE_TIME_US,
    MAX_FILES,
    MAX_FUEL,
    MAX_MSAT,
    MAX_TEXT_CHARS,
    MAX_TIMEOUT_S,
)

Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
JobId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
TradeId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.[0-9]{1,6}$")]
Name = Annotated[str, MinLen(1), MaxLen(200)]
Text = Annotated[str, MaxLen(MAX_TEXT_CHARS)]
Reason = Annotated[str, MaxLen(2000)]
Url = Annotated[str, MaxLen(500)]
Msat = Annotated[int, Ge(0), Le(MAX_MSAT)]
Fuel = Annotated[int, Ge(0), Le(MAX_FUEL)]
Count = Annotated[int, Ge(0), Lt(2**63)]
Rate = Annotated[int, Ge(0), Le(10**18)]  # msat per 10^9 fuel
Seconds = Annotated[float, Ge(0), Le(MAX_TIMEOUT_S)]
UnixTime = Annotated[int, Ge(0), Lt(2**33)]  # its nanoseconds fit WASI's 64 bits
FileTimes = Annotated[tuple[Annotated[int, Ge(0), Le(MAX_FILE_TIME_US)], ...], MaxLen(MAX_FILES)]
"""Of a task's `files`: see the module `file_times`."""
Features = Annotated[tuple[Name, ...], MaxLen(256)]

_DISPUTED = {code: f"\\u{code:04x}" for code in (0x7F, 0x2028, 0x2029)}
_UNKNOWN = ("extra_forbidden", "literal_error", "union_tag_invalid")


class Wire(BaseModel):
    """Strict, frozen, and checked once, where it enters.

    A field is sent only when it is used, so its default is part of the protocol and never changes.
    """

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

    @classmethod
    def decode(cls, data: str | bytes) -> Self:
        """Passes over the fields that only a newer askmesh knows."""
        return cls._decode(data, "ignore")

    @classmethod
    def decode_whole(cls, data: str | bytes) -> Self:
        """For what is obeyed or vouched for. Raises `Unsupported` if any of it is unknown."""
        return cls._decode(data, "forbid")

    @classmethod
    def _decode(cls, data: str | bytes, extra: Literal["ignore", "forbid"]) -> Self:
        try:
            return cls.model_validate_json(data, extra=extra)
        except ValidationError as error:
            raise problem_in(cls.__name__.lower(), error) from None

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


def problem_in(what: str, error: ValidationError) -> Invalid:
    kind = error.errors(include_input=False, include_url=False)[0]["type"]
    if kind in _UNKNOWN:
        return Unsupported(f"unknown in the {what}: {first_problem(error)}")
    return Invalid(f"malformed {what}: {first_problem(error)}")


def first_problem(error: ValidationError) -> str:
    """One line on the first thing wrong. It never repeats the input, which may be private."""
    problem = error.errors(include_input=False, include_url=False)[0]
    return problem_at(problem["loc"], problem["msg"])


def problem_at(location: Iterable[object], message: str) -> str:
    # Pydantic follows a dictionary's wrong key with "[key]".
    place = ".".join(str(part)[:80] for part in location if part != "[key]")
    message = message.removeprefix("Value error, ")[:300]
    return f"{place}: {message}" if place else message


def for_relays(text: bytes) -> str:
    """JSON that goes inside an event, without the characters that relays hash in different ways."""
    return text.decode().translate(_DISPUTED)


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
