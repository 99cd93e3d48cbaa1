"""What makes two keyed calls the same job, in a form that later versions must keep."""

import hashlib

from pydantic_core import to_json

from askmesh.protocol.agent import AgentTask, Criterion, Goal, Parallel, Plan, PlannedCall, ToolUse
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import LlmTask, Steering, ToolCall, ToolSpec, Turn
from askmesh.protocol.jobs import Job
from askmesh.protocol.tasks import Task
from askmesh.protocol.wasm import WasmTask
from askmesh.protocol.wire import Wire

# The keys in users' homes hash these fields, in this order, even at their defaults. Never add to
# them: any other field counts once it differs from its default.
_ALWAYS_HASHED: dict[type, str] = {
    WasmTask: "executor program runtime input files args env seed memory_bytes item_fuel",
    AgentTask: "executor task context files max_steps tools output_schema plan goal profile model"
    " conversational on_flag",
    LlmTask: "executor turns model tools output_schema max_tokens temperature steering",
    Turn: "role content reasoning calls call_id echo",
    ToolCall: "id name arguments",
    ToolSpec: "name description parameters",
    Steering: "stop top_p seed tool_choice",
    Plan: "steps",
    Parallel: "parallel thought",
    PlannedCall: "action input id thought may_fail",
    ToolUse: "action input",
    Goal: "criteria max_attempts",
    Criterion: "description check",
}
# A fresh checkout of the same files is the same job, and so is a turn that is asked for again.
_NEVER_HASHED = ("file_times", "item_times", "empty_folders", "sends_project")


def identities(key: str, task: Task, job: Job, conversation: str | None) -> list[bytes]:
    """A new job is saved under the first. An earlier one may be under any."""
    terms = (key, conversation, job.max_depth, job.verify, job.public, job.to)
    return [hashlib.sha256(canonical([terms, form])).digest() for form in task.key_forms()]


def item_key(identity: bytes, input_sha256: str, repeat: int) -> bytes:
    """Names one input of a batch. `repeat` counts the equal inputs before it."""
    name = f"{input_sha256}:{repeat}" if repeat else input_sha256
    return hashlib.sha256(identity + name.encode()).digest()[:20]


def canonical(value: object) -> bytes:
    """JSON that depends neither on the wire's encoding nor on where a body is stored."""
    return to_json(_plain(value), bytes_mode="base64")


def _plain(value: object) -> object:
    if isinstance(value, Body):
        return value.sha256
    if isinstance(value, Wire):
        return {name: _plain(getattr(value, name)) for name in _hashed_fields(value)}
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value


def _hashed_fields(value: Wire) -> list[str]:
    kind = type(value)
    always = next(
        (_ALWAYS_HASHED[one] for one in kind.__mro__ if one in _ALWAYS_HASHED), ""
    ).split()
    return always + [
        name
        for name, field in sorted(kind.model_fields.items())
        if name not in always
        and name not in _NEVER_HASHED
        and getattr(value, name) != field.get_default(call_default_factory=True)
    ]
