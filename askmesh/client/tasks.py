"""Each kind of task, built from a caller's arguments."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, TypeVar

from pydantic import BaseModel
from pydantic_core import to_json

from askmesh.client.inputs import (
    Document,
    Files,
    Program,
    Schema,
    put_files,
    put_program,
    read_document,
    read_schema,
)
from askmesh.client.terms import Terms
from askmesh.errors import Invalid, UsageError
from askmesh.limits import DEFAULT_MEMORY_BYTES, DEFAULT_STEPS
from askmesh.ports import Blobs
from askmesh.protocol.agent import AgentTask, Goal, OnFlag, Plan
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import LlmTask, ToolSpec, Turn
from askmesh.protocol.jobs import Job, Task
from askmesh.protocol.wasm import WasmTask
from askmesh.protocol.wire import Wire
from askmesh.trading.buying import Buying


class RunOptions(Terms, total=False):
    files: Files
    """They appear under /in."""
    args: Sequence[str]
    env: Mapping[str, str]
    seed: int
    memory_bytes: int


class _ModelOptions(TypedDict, total=False):
    model: str | None
    schema: Schema | None


class AgentOptions(Terms, _ModelOptions, total=False):
    files: Files
    context: str
    depth: int
    max_steps: int
    tools: Sequence[str] | None
    plan: Document | None
    goal: Document | None
    profile: str | None
    conversation: str | None
    on_flag: OnFlag | None


class LlmOptions(Terms, _ModelOptions, total=False):
    system: str | None
    tools: Sequence[ToolSpec]
    max_tokens: int | None
    temperature: float | None


@dataclass(frozen=True, slots=True)
class Draft:
    """A task, with what the buyer keeps to itself about it."""

    task: Task
    label: str = ""
    depth: int = 0
    schema: Schema | None = None
    conversation: str | None = None

    def identity(self, key: str, job: Job) -> bytes:
        """What makes two calls the same job. Where its bodies are stored does not count.

        Nor does a conversation's history, of which the first run has since become a part.
        """
        fields = self.task.model_dump(mode="json", exclude={"conversation"})
        fields |= {
            name: part.sha256
            for name, part in self.task
            if name in fields and isinstance(part, Body)
        }
        terms = (key, self.conversation, job.max_depth, job.verify, job.public, job.to)
        return hashlib.sha256(to_json([terms, fields])).digest()

    @property
    def value_type(self) -> type[BaseModel] | None:
        return self.schema if isinstance(self.schema, type) else None


async def wasm_task(blobs: Blobs, program: Program, options: RunOptions) -> tuple[WasmTask, str]:
    """The task without its input, and the program's name."""
    if isinstance(options.get("args"), str):
        raise UsageError("args is a list of strings")
    body, runtime, name = await put_program(blobs, program)
    task = WasmTask(
        program=body,
        runtime=runtime,
        files=await put_files(blobs, options.get("files", ())),
        args=tuple(options.get("args", ())),
        env=dict(options.get("env", {})),
        seed=options.get("seed", 0),
        memory_bytes=options.get("memory_bytes", DEFAULT_MEMORY_BYTES),
    )
    return task, name


async def agent_draft(buying: Buying, text: str, options: AgentOptions) -> Draft:
    blobs, name, tools = buying.desk.blobs, options.get("conversation"), options.get("tools")
    if not text.strip() and options.get("plan") is None:
        raise UsageError("the task is empty")
    history = buying.purchases.conversations.get(name) if name else None
    task = AgentTask(
        task=text,
        context=options.get("context", ""),
        max_steps=options.get("max_steps", DEFAULT_STEPS),
        tools=None if tools is None else (tools,) if isinstance(tools, str) else tuple(tools),
        output_schema=read_schema(options.get("schema")),
        plan=_read(Plan, options.get("plan")),
        goal=_read(Goal, options.get("goal")),
        profile=options.get("profile"),
        model=options.get("model"),
        on_flag=options.get("on_flag"),
        conversational=bool(name),
        conversation=await blobs.put(base64.b64decode(history)) if history else None,
        files=await put_files(blobs, options.get("files", ())),
    )
    return Draft(task, "", options.get("depth", 0), options.get("schema"), name)


def llm_draft(prompt: str | Sequence[Turn], options: LlmOptions) -> Draft:
    if isinstance(prompt, str) and not prompt.strip():
        raise UsageError("the prompt is empty")
    turns = [Turn(role="user", content=prompt)] if isinstance(prompt, str) else list(prompt)
    if system := options.get("system"):
        turns.insert(0, Turn(role="system", content=system))
    task = LlmTask(
        turns=tuple(turns),
        model=options.get("model"),
        tools=tuple(options.get("tools", ())),
        output_schema=read_schema(options.get("schema")),
        max_tokens=options.get("max_tokens"),
        temperature=options.get("temperature"),
    )
    return Draft(task, schema=options.get("schema"))


W = TypeVar("W", bound=Wire)


def _read(kind: type[W], document: Document | None) -> W | None:
    if document is None:
        return None
    try:
        return kind.decode(to_json(read_document(document)))
    except Invalid as error:
        source = f"{document}: " if isinstance(document, str | Path) else ""
        raise UsageError(f"{source}{error}") from None
