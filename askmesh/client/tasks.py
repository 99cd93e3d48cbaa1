"""The options of each kind of task, and the WASM and model tasks that are built from them."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from pydantic import BaseModel

from askmesh.client.folders import Files, Folder, job_folder
from askmesh.client.inputs import (
    Content,
    Document,
    Program,
    Schema,
    local_times,
    put_files,
    put_input,
    read_image,
    read_schema,
)
from askmesh.client.programs import read_program
from askmesh.client.terms import Terms, given
from askmesh.client.uploads import Uploads
from askmesh.errors import UsageError
from askmesh.protocol.chat import Image, LlmTask, ToolSpec, Turn
from askmesh.protocol.features import FILE_TIMES
from askmesh.protocol.folders import Origin
from askmesh.protocol.reports import OnFlag
from askmesh.protocol.tasks import Task
from askmesh.protocol.wasm import WasmTask
from askmesh.structs import Struct

if TYPE_CHECKING:
    from askmesh.trading.buyer.tool_host import Toolset

log = logging.getLogger(__name__)

AnyTask = TypeVar("AnyTask", bound=Task)


class FolderOptions(TypedDict, total=False):
    files: Files
    """They appear in the job's folder, which is /in: by name, or by path in the project."""
    project: Path | str | None
    """A folder whose contents become the job's folder."""


class RunOptions(Terms, FolderOptions, total=False):
    args: Sequence[str]
    env: Mapping[str, str]
    packages: Sequence[str]
    """Pure-Python packages for a script, such as `rich` or `humanize>=4`."""
    seed: int | None
    """What its random numbers follow from. By default, each job draws its own."""
    memory_bytes: int
    time: datetime | str | None
    """Where the sandbox's clock starts. Without a zone, it is UTC."""


class CommandOptions(TypedDict, total=False):
    env: Mapping[str, str]
    packages: Sequence[str]
    """For the job's Python, such as `polars` or `pandas>=2.2`."""
    python: str | None
    """A minor version, such as `3.12`. By default, this process's."""
    cpus: int
    memory_bytes: int
    gpus: int
    on: Sequence[str]
    """The labels that a node must have."""


class ExecOptions(Terms, FolderOptions, CommandOptions, total=False):
    network: bool


class _ModelOptions(TypedDict, total=False):
    model: str | None
    schema: Schema | None


class ToolOptions(TypedDict, total=False):
    tools: Sequence[str | Callable[..., Any]] | None
    """Patterns of tools' names, and typed functions, which run in this process."""
    mcp: Mapping[str, str | Mapping[str, Any]] | None
    """By name: a command to run on this machine, a URL, or the keys of `[agent.mcp.NAME]`."""
    approve: Sequence[str]
    """Patterns of those servers' tools that need not ask first."""


def tools_of(options: ToolOptions) -> tuple[str | Callable[..., Any], ...] | None:
    tools = options.get("tools")
    if isinstance(tools, str) or callable(tools):
        return (tools,)
    return None if tools is None else tuple(tools)


class AgentOptions(Terms, FolderOptions, ToolOptions, CommandOptions, _ModelOptions, total=False):
    context: str
    depth: int | None
    """By default, what its profile needs."""
    max_steps: int
    plan: Document | None
    goal: Document | None
    profile: str | Path | None
    """One of the node's by name, or a `.toml` file to send."""
    system: str | None
    system_file: str | Path | None
    skills: Sequence[str | Path]
    conversation: str | None
    on_flag: OnFlag | None


class LlmOptions(Terms, _ModelOptions, total=False):
    system: str | None
    images: Sequence[Path | str | bytes]
    """Files, or their bytes. They come before the words of the user's last turn."""
    tools: Sequence[ToolSpec]
    max_tokens: int | None
    temperature: float | None


class TaskDraft(Struct):
    """A task, with what the buyer keeps to itself about it."""

    task: Task
    label: str = ""
    depth: int | None = 0
    """None is what its profile needs."""
    schema: Schema | None = None
    conversation: str | None = None
    features: tuple[str, ...] = ()
    """What it needs of a node, besides what the task itself shows."""
    prefer: str | None = None
    avoid: tuple[str, ...] = ()
    """The seller to ask first, and those not to ask."""
    backlog: int = 0
    """How many inputs of its batch are known to wait behind it."""
    shared: Mapping[str, Content] = field(default_factory=dict)
    """The files of its folder, to which a batch adds each input."""
    wants_vision: bool = False
    """Whether an agent's files call for a model that can see."""
    toolset: "Toolset | None" = None
    """The tools that this process serves to it."""
    drawn_seed: int | None = None
    """For a program that was given none. It is kept apart, since a key must not count it."""
    origin: Origin | None = None

    @property
    def seeded_task(self) -> Task:
        seed = self.drawn_seed
        return self.task if seed is None else self.task.model_copy(update={"seed": seed})

    @property
    def value_type(self) -> type[BaseModel] | None:
        return self.schema if isinstance(self.schema, type) else None


async def wasm_draft(uploads: Uploads, program: Program, options: RunOptions) -> TaskDraft:
    """Without its input."""
    if isinstance(options.get("args"), str):
        raise UsageError("args is a list of strings")
    time, seed = _unix_time(options.get("time")), options.get("seed")
    project = project_of(options)
    read, folder = read_program(program, project), await folder_of(options)
    env, packages = dict(options.get("env", {})), None
    if read.script:
        read.check_imports(folder.files if folder else {}, project)
    if options.get("packages") or read.may_need_packages(project):
        from askmesh.client.sandbox_packages import put_packages

        if not read.script:
            raise UsageError("--with is for a Python script")
        wanted = names_of(options.get("packages", ()))
        packages, folders = await put_packages(uploads, wanted, read.script, project)
        add_python_path(env, [folder for folder in folders if folder != "."])
    task = WasmTask(
        program=await put_input(uploads, read.content),
        runtime="python" if read.script else None,
        script_path=read.path_in_project,
        packages=packages,
        files=await put_files(uploads, folder.files) if folder else None,
        args=tuple(options.get("args", ())),
        env=env,
        time=time,
        seed=0 if seed is None else seed,
        **given(options, "memory_bytes"),
    )
    if folder:
        task = await with_file_times(task, folder, uploads, options)
    return TaskDraft(task, read.name, drawn_seed=secrets.randbits(63) if seed is None else None)


async def with_file_times(
    task: AnyTask, folder: Folder, uploads: Uploads, terms: Terms, *, needs_newer: bool = False
) -> AnyTask:
    task = task.model_copy(update={"file_times": local_times(folder.files)})
    if needs_newer or (plain := task.for_older_nodes()) is task:
        return task
    is_open = bool(terms.get("open"))
    return task if await uploads.all_nodes_have(FILE_TIMES, strangers_too=is_open) else plain


def project_of(options: FolderOptions) -> Path | None:
    return None if (top := options.get("project")) is None else Path(top)


def names_of(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(sorted(set(names)))


def add_python_path(env: dict[str, str], folders: Sequence[str]) -> None:
    """They are relative to the job's folder."""
    if paths := [str(PurePosixPath("/in", folder)) for folder in folders]:
        env["PYTHONPATH"] = ":".join(filter(None, (env.get("PYTHONPATH"), *paths)))


def _unix_time(time: datetime | str | None) -> int | None:
    if time is None:
        return None
    try:
        moment = time if isinstance(time, datetime) else datetime.fromisoformat(time.strip())
    except (ValueError, AttributeError):
        advice = "Write it as 2025-01-31, or as 2025-01-31T09:30:00Z."
        raise UsageError(f"the time {time!r} is not an ISO 8601 date or time", advice) from None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 <= seconds < datetime(2242, 1, 1, tzinfo=UTC).timestamp():
        raise UsageError(f"the time {time} is not in the years 1970 to 2241")
    return int(seconds)


async def folder_of(options: FolderOptions) -> Folder | None:
    files, project = options.get("files", ()), options.get("project")
    if not files and project is None:
        return None
    folder = await asyncio.to_thread(job_folder, files, project)
    if folder.note and folder is not files:
        log.log(logging.WARNING if folder.lacks_visible else logging.INFO, "%s", folder.note)
    return folder


def _images(options: LlmOptions) -> list[Image]:
    if isinstance(images := options.get("images") or (), str | bytes | Path):
        raise UsageError("images is a list of files, or of their bytes")
    return [
        read_image(one, f"image {number}") if isinstance(one, bytes) else read_image(Path(one), one)
        for number, one in enumerate(images, 1)
    ]


async def llm_draft(prompt: str | Sequence[Turn], options: LlmOptions) -> TaskDraft:
    if isinstance(prompt, str) and not prompt.strip():
        raise UsageError("the prompt is empty")
    turns = [Turn(role="user", content=prompt)] if isinstance(prompt, str) else list(prompt)
    if images := _images(options):
        if not turns or turns[-1].role != "user":
            raise UsageError("images go with the last turn, which must be the user's")
        turns[-1] = turns[-1].model_copy(update={"images": (*images, *turns[-1].images)})
    if system := options.get("system"):
        turns.insert(0, Turn(role="system", content=system))
    task = LlmTask(
        turns=tuple(turns),
        tools=tuple(options.get("tools", ())),
        output_schema=read_schema(options.get("schema")),
        **given(options, "model", "max_tokens", "temperature"),
    )
    return TaskDraft(task, schema=options.get("schema"))
