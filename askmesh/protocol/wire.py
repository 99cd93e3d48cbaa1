"""The base of every type that crosses a process boundary, and its common fields."""

import hashlib
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from askmesh.errors import Invalid
from askmesh.limits import MAX_FUEL, MAX_MSAT, MAX_TEXT_CHARS

Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
JobId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
TradeId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.[0-9]{1,6}$")]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS)]
Reason = Annotated[str, Field(max_length=2000)]
Url = Annotated[str, Field(max_length=500)]
Msat = Annotated[int, Field(ge=0, le=MAX_MSAT)]
Fuel = Annotated[int, Field(ge=0, le=MAX_FUEL)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Rate = Annotated[int, Field(ge=0, le=10**18)]  # msat per 10^9 fuel
ExecutorName = Literal["wasm", "agent", "llm"]
Pay = Literal["tab", "cashu"]


class Wire(BaseModel):
    """Strict, frozen, and checked once, where it enters."""

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

    @classmethod
    def decode(cls, data: str | bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise Invalid(f"malformed {cls.__name__.lower()}: {first_problem(error)}") from None

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self)


def first_problem(error: ValidationError) -> str:
    """One line on the first thing wrong. It never repeats the input, which may be private."""
    problem = error.errors(include_input=False, include_url=False)[0]
    place = ".".join(str(part)[:80] for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")[:300]
    return f"{place}: {message}" if place else message


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
