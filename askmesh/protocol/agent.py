"""What an agent job asks for."""

from typing import Annotated, Literal

from pydantic import Field

from askmesh.limits import DEFAULT_STEPS, MAX_STEPS
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import JsonObject
from askmesh.protocol.wire import Name, Text, Wire

OnFlag = Literal["record", "ask", "halt"]


class Plan(Wire):
    """Tool calls to make in order, in place of a model."""

    steps: tuple[JsonObject, ...]


class Goal(Wire):
    """What an answer must meet."""

    criteria: tuple[JsonObject, ...]


class AgentTask(Wire):
    executor: Literal["agent"] = "agent"
    task: Text
    context: Text = ""
    files: Body | None = None
    max_steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] = DEFAULT_STEPS
    tools: Annotated[tuple[Name, ...], Field(max_length=256)] | None = None
    """Patterns. None asks for the tools that are granted by default."""
    output_schema: JsonObject | None = None
    plan: Plan | None = None
    goal: Goal | None = None
    profile: Name | None = None
    model: Name | None = None
    conversational: bool = False
    """Whether the report is to carry the conversation, for the buyer to keep."""
    conversation: Body | None = None
    """The conversation so far, from an earlier report."""
    on_flag: OnFlag | None = None
