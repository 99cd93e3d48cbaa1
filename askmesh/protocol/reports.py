"""The parts of a job's account of itself: why it failed, and the steps that it took."""

from typing import Literal, Self

from pydantic import JsonValue

from askmesh.errors import JobFailed
from askmesh.protocol.wire import Count, Fuel, Name, Reason, Text, Wire

Status = Literal["completed", "failed", "cancelled", "unserved"]

# The seller's own failures, for which the buyer pays nothing.
SELLER_FAULTS = frozenset({"model", "node"})


class Failure(Wire):
    code: Name
    message: Reason

    @classmethod
    def of(cls, error: JobFailed) -> Self:
        return cls(code=error.code, message=error.message[:2000])


def cancellation() -> Failure:
    return Failure(code="cancelled", message="cancelled by the buyer")


class Flag(Wire):
    detector: Name
    severity: Literal["low", "medium", "high"]
    reason: Reason
    evidence: Reason = ""


class Step(Wire):
    """One tool call."""

    step: Count
    thought: Text
    action: Name
    input: JsonValue
    observation: Text
    fuel: Fuel
    flags: tuple[Flag, ...] = ()


class Verdict(Wire):
    """Whether one attempt met one criterion of a goal."""

    attempt: Count
    criterion: Text
    met: bool
    decided_by: Name
    evidence: Text
