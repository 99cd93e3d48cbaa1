"""`sub_ask`: the child that a call describes, and what the agent is told of its ending."""

import asyncio
import posixpath
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from askmesh.errors import Invalid
from askmesh.executors.agent.folder import path_in_folder
from askmesh.executors.agent.line_ranges import whole_lines
from askmesh.executors.agent.run_state import RunningCall
from askmesh.executors.agent.tool import ToolError, tool
from askmesh.executors.agent.tools.programs import (
    SHOWN_STDERR_BYTES,
    Streams,
    input_body,
    input_of,
    module_body,
)
from askmesh.executors.agent.tools.read_bytes import byte_range, text_in
from askmesh.limits import MAX_FILES, MAX_MSAT, MAX_TEXT_CHARS
from askmesh.ports import Child
from askmesh.protocol.agent import AgentTask, Plan
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import JsonObject, LlmTask, Turn
from askmesh.protocol.features import FILE_TIMES
from askmesh.protocol.folders import CHILDREN
from askmesh.protocol.plan_references import as_text
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Task
from askmesh.protocol.tool_patterns import RUN_COMMAND, matches
from askmesh.protocol.wasm import WasmTask

MAX_FILE_PATTERNS = 16
MAX_LISTED_FILES = 100

_NO_TASK = "give the child a task"
_COMMON = {"executor", "task", "budget_msat", "input", "input_file", "offset", "length"}


class SubAsk(Streams):
    """Hire a child job on the mesh, out of your budget. Calls made together run in parallel. A
    child knows only what you give it here. Its standard input or background text is input, or the
    lines of input_file that start in the byte range offset, length. You get its status, its
    output and the files that it made."""

    task: Annotated[str, Field(description="For an agent or llm: all that it must do.")] = ""
    executor: Annotated[
        Literal["wasm", "agent", "llm"],
        Field(description="An agent has tools, llm is one model call, wasm runs module or code."),
    ] = "agent"
    budget_msat: Annotated[
        int | None, Field(ge=1, le=MAX_MSAT, description="By default, a fair share.")
    ] = None
    files: Annotated[
        tuple[str, ...],
        Field(max_length=MAX_FILES, description="Files, folders or patterns to copy to the child."),
    ] = ()
    into: Annotated[
        str | None,
        Field(description="Your folder for the files that it makes. By default, children/call-N."),
    ] = None
    module: Annotated[str | None, Field(description="A WASI module's file, or WAT text.")] = None
    code: Annotated[str | None, Field(description="A Python script.")] = None
    plan: Annotated[
        Plan | None,
        WithJsonSchema(
            {
                "type": "array",
                "items": {"type": "object"},
                "description": 'Calls for an agent to make, with no model: [{"action", "input"}].',
            }
        ),
    ] = None
    tools: Annotated[
        tuple[str, ...] | None, Field(description="Which of your tools it gets. By default, all.")
    ] = None
    max_steps: int | None = None
    profile: str | None = None
    model: str | None = None
    output_schema: Annotated[
        JsonObject | None,
        WithJsonSchema({"type": "object", "description": "A JSON Schema for its answer."}),
    ] = None


@tool("sub_ask", SubAsk, fuel=250, risk="write", timeout_s=None)
async def sub_ask(asked: SubAsk, call: RunningCall) -> Child:
    given = {name for name in asked.model_fields_set if getattr(asked, name)}
    build, takes = _CHILDREN[asked.executor]
    if stray := sorted(given - _COMMON - takes):
        raise ToolError(f"{stray[0]} does not go with the executor {asked.executor!r}")
    path_in_folder(asked.into or "")  # before the child is paid for
    if asked.input_file is not None:
        data = await call.state.files.read(asked.input_file)
        end = asked.offset + len(byte_range(data, asked.offset, asked.length))
        start, end = whole_lines(data, asked.offset, end)
        asked = asked.model_copy(update={"offset": start, "length": end - start})
    return Child(call.key, await build(asked, call), asked.budget_msat)


async def _agent(asked: SubAsk, call: RunningCall) -> AgentTask:
    if not asked.task and not asked.plan:
        raise ToolError(_NO_TASK)
    granted = [tool.name for tool in call.state.grant.granted()]
    planned_steps = len(asked.plan.steps) + 1 if asked.plan else 0
    tools = tuple(name for name in granted if asked.tools is None or matches(name, asked.tools))
    files, commands = await _chosen(asked, call), None
    if RUN_COMMAND in tools and (setup := call.state.task.commands):
        executable = tuple(sorted(files.keys() & call.state.files.folder.executable))
        private = tuple(sorted(files.keys() & set(setup.private)))
        own = {"executable": executable, "private": private, "empty_folders": ()}
        commands = setup.model_copy(update=own)
    return AgentTask(
        task=asked.task,
        context=await _input_text(asked, call),
        files=await _body_of(files, call),
        file_times=_times(files, call),
        max_steps=asked.max_steps or max(call.state.task.max_steps, planned_steps),
        tools=tools,
        commands=commands,
        packages=call.state.task.packages,
        output_schema=asked.output_schema,
        plan=asked.plan,
        profile=asked.profile,
        model=_model(asked, call),
    )


def _times(paths: Iterable[str], call: RunningCall) -> tuple[int, ...]:
    state = call.state
    return state.files.folder.times(paths) if FILE_TIMES in state.context.readable else ()


async def _llm(asked: SubAsk, call: RunningCall) -> LlmTask:
    if not asked.task:
        raise ToolError(_NO_TASK)
    prompt = "\n\n".join(filter(None, (asked.task, await _input_text(asked, call))))
    turns = (Turn(role="user", content=prompt),)
    return LlmTask(turns=turns, model=_model(asked, call), output_schema=asked.output_schema)


async def _wasm(asked: SubAsk, call: RunningCall) -> WasmTask:
    if asked.module and not asked.code:
        program = await module_body(call, asked.module)
    elif asked.code and not asked.module:
        program = await call.state.context.blobs.put(asked.code.encode())
    else:
        raise ToolError("give a wasm child either a module or Python code")
    files = await _chosen(asked, call)
    return WasmTask(
        program=program,
        runtime="python" if asked.code else None,
        packages=call.state.task.packages if asked.code else None,
        input=await input_body(call, asked),
        files=await _body_of(files, call),
        file_times=_times(files, call),
        args=asked.args,
        seed=call.seed,
    )


_CHILDREN: dict[str, tuple[Callable[[SubAsk, RunningCall], Awaitable[Task]], set[str]]] = {
    "agent": (
        _agent,
        {"files", "into", "plan", "tools", "max_steps", "profile", "model", "output_schema"},
    ),
    "llm": (_llm, {"model", "output_schema"}),
    "wasm": (_wasm, {"files", "into", "module", "code", "args"}),
}
"""What builds each executor's task, and the arguments that it takes besides the common ones."""


def _model(asked: SubAsk, call: RunningCall) -> str | None:
    # The provider's name for it, since each node has its own idea of `default`.
    own = call.state.model
    return asked.model or (own.offer.model if own else call.state.task.model)


async def _input_text(asked: SubAsk, call: RunningCall) -> str:
    given = await input_of(call, asked) or b""
    if asked.input_file is None:
        return given.decode()
    whole = await call.state.files.read(asked.input_file)
    return text_in(call, whole, asked.offset, len(given), asked.input_file)


async def _chosen(asked: SubAsk, call: RunningCall) -> dict[str, memoryview]:
    """The files that are named, or under a named folder, or that a pattern matches."""
    files = call.state.files
    chosen: dict[str, memoryview] = {}
    searches = 0
    for name in asked.files:
        found = [path_in_folder(name)]
        if found[0] not in files.folder.files:
            found = await asyncio.to_thread(files.folder.find, name)
            searches += bool(found)
        if searches > MAX_FILE_PATTERNS:
            raise ToolError(f"files takes at most {MAX_FILE_PATTERNS} patterns and folders")
        for path in found or [name]:
            chosen[path.removeprefix("/")] = await files.read(path)
    return chosen


async def _body_of(chosen: dict[str, memoryview], call: RunningCall) -> Body | None:
    files = call.state.files
    if not chosen:
        return None
    if files.folder.is_as_given and chosen.keys() == files.folder.files.keys():
        return files.folder.given_body
    return await call.state.context.blobs.put(await files.pack(chosen))


async def child_output(
    result: Result, asked: SubAsk, call: RunningCall, of_siblings: dict[str, bytes]
) -> str | ToolError:
    """The child's ending as JSON, which is an error unless the child completed.

    `of_siblings` gathers the files that the children of one step bring back.
    """
    told: JsonObject = {"status": result.status}
    if result.error:
        told["error"] = result.error.model_dump()
    told["output_sha256"] = result.output_sha256
    told["cost_msat"] = result.cost_msat
    if result.stderr:
        told["stderr"] = result.stderr[-SHOWN_STDERR_BYTES:].decode(errors="replace")
    if result.files:
        told |= await _take_files(result, asked, call, of_siblings)
    told |= _output(result.output)
    return as_text(told) if result.status == "completed" else ToolError(as_text(told))


async def _take_files(
    result: Result, asked: SubAsk, call: RunningCall, of_siblings: dict[str, bytes]
) -> JsonObject:
    folder = call.state.files.folder
    own = folder.unused_name(CHILDREN + call.key)  # each job of a conversation counts from 1
    into = own if asked.into is None else path_in_folder(asked.into)
    files: dict[str, bytes] = {}
    clashes = 0
    for name, data in sorted(result.files.items()):
        path = posixpath.join(into, name)
        if of_siblings.get(path, data) != data:
            path, clashes = posixpath.join(own, name), clashes + 1
        files[path] = data
    try:
        call.changes = await folder.write(files)
    except (ToolError, Invalid) as error:
        return {"files_withheld": error.message}
    of_siblings.update(files)
    told: JsonObject = {"files": [*islice(files, MAX_LISTED_FILES)]}
    if clashes:
        told["conflict"] = f"{clashes} file(s) went to {own}: another child wrote the same paths"
    if len(files) > MAX_LISTED_FILES:
        told["more_files"] = len(files) - MAX_LISTED_FILES
    return told


def _output(output: bytes) -> JsonObject:
    """Exact or absent: a plan that uses `output` must never get an altered one."""
    if len(output) > MAX_TEXT_CHARS:
        return {"output_withheld": f"its {len(output):,} bytes are too many to read"}
    try:
        return {"output": output.decode()}
    except UnicodeDecodeError:
        return {"output_withheld": f"its {len(output):,} bytes are not UTF-8"}
