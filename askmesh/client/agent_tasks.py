"""An agent's task, built from a caller's arguments."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic_core import to_json

from askmesh.client.folders import Folder
from askmesh.client.inputs import Document, put_files, read_document, read_schema
from askmesh.client.native_tasks import command_setup
from askmesh.client.origins import origin_of, placed_as_before
from askmesh.client.tasks import (
    AgentOptions,
    CommandOptions,
    TaskDraft,
    folder_of,
    names_of,
    project_of,
    tools_of,
    with_file_times,
)
from askmesh.client.terms import given
from askmesh.client.uploads import Uploads
from askmesh.errors import Invalid, Missing, Outage, StorageError, Unavailable, UsageError
from askmesh.protocol.agent import AgentTask, Goal, Plan
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import FOLDER, PROVENANCE
from askmesh.protocol.folders import WithFolder
from askmesh.protocol.model_fit import is_about_images
from askmesh.protocol.tool_patterns import FOLDER_TOOLS, REPEATABLE_TOOLS, RUN_COMMAND
from askmesh.protocol.wire import Wire
from askmesh.trading.buyer.driver import BuyerDriver

if TYPE_CHECKING:
    from askmesh.client.own_tools import OwnTools

log = logging.getLogger(__name__)

W = TypeVar("W", bound=Wire)


async def agent_draft(
    uploads: Uploads,
    buyer_driver: BuyerDriver,
    own_tools: "Callable[[], OwnTools]",
    text: str,
    options: AgentOptions,
) -> TaskDraft:
    name = options.get("conversation")
    if not text.strip() and options.get("plan") is None:
        raise UsageError("the task is empty")
    options, definition = await _definition(options)
    has_own = options.get("mcp") or not all(isinstance(one, str) for one in tools_of(options) or ())
    toolset = await own_tools().toolset(options) if has_own else None
    tools = _patterns(options)
    _check_prefixes(options, toolset.tools if toolset else ())
    runs_commands = RUN_COMMAND in (tools or ())
    _check_commands(options, runs_commands=runs_commands)
    history = buyer_driver.purchases.conversations.get(name) if name else b""
    earlier = await asyncio.to_thread(WithFolder.decode, history) if history else WithFolder()
    before = buyer_driver.purchases.conversations.origin(name) if name and earlier.folder else None
    project, folder = project_of(options), await folder_of(options) or Folder()
    if project is None:
        folder = placed_as_before(folder, before)
    files = folder.files
    commands = packages = None
    if runs_commands:  # a project lists its test runner in its dev group
        commands = await command_setup(folder, options, is_python=True, with_dev_group=True)
    elif options.get("packages") or project:
        packages = await _put_packages(uploads, options)
    for body in earlier.bodies:
        await _put_pack_again(buyer_driver, name or "", body)
    task = AgentTask(
        task=text,
        tools=None if tools == (RUN_COMMAND,) else tools,  # alone, it adds to the default ones
        commands=commands,
        packages=packages,
        buyer_tools=tuple(tool.described for tool in toolset.tools.values()) if toolset else (),
        **definition,
        output_schema=read_schema(options.get("schema")),
        plan=_read(Plan, options.get("plan")),
        goal=_read(Goal, options.get("goal")),
        conversational=bool(name),
        conversation=await uploads.put(history) if history else None,
        files=await put_files(uploads, files) if files or project else None,
        sends_project=bool(project and earlier.folder),
        **given(options, "context", "max_steps", "profile", "model", "on_flag"),
    )
    needs_folder = project or not FOLDER_TOOLS.isdisjoint(tools or ()) or earlier.folder
    # Quotes inside a text are escaped, so only a key can look like this.
    uses = {FOLDER: needs_folder, PROVENANCE: b'"provenance":' in history}
    features = tuple(feature for feature in uses if uses[feature])
    task = await with_file_times(task, folder, uploads, options, needs_newer=bool(features))
    depth, schema = options.get("depth"), options.get("schema")
    origin = None
    with suppress(OSError):  # the current folder may be gone
        origin = origin_of(project, folder, before)
    draft = TaskDraft(task, "", depth, schema, name, features, toolset=toolset, origin=origin)
    return replace(draft, wants_vision=not task.plan and is_about_images(text, files))


async def _put_pack_again(buyer_driver: BuyerDriver, name: str, body: Body) -> None:
    """The blob servers may have dropped it since the last turn."""
    blobs, data = buyer_driver.services.blobs, buyer_driver.purchases.conversations.pack(name, body)
    try:
        await blobs.put_again(body, await blobs.get(body) if data is None else data)
    except Missing as error:
        if isinstance(error, Outage):
            raise
        raise StorageError(
            f"the stored files of conversation {name} are damaged, and no copy is in reach",
            "Start a conversation under another name.",
        ) from None


async def _definition(options: AgentOptions) -> tuple[AgentOptions, dict[str, Any]]:
    if not any(map(options.get, ("system", "system_file", "skills", "profile"))):
        return options, {}
    from askmesh.client.definitions import read_definition

    return await asyncio.to_thread(read_definition, options)


def _patterns(options: AgentOptions) -> tuple[str, ...] | None:
    """Those for the node's tools. The caller's functions alone add to the default ones."""
    tools, servers = tools_of(options), tuple(f"{name}__" for name in options.get("mcp") or ())
    patterns = [one for one in tools or () if isinstance(one, str)]
    if tools is None or (tools and not patterns):
        return None
    return tuple(one for one in patterns if not one.startswith(servers))


def _check_prefixes(options: AgentOptions, own: Iterable[str]) -> None:
    """A bare name would be looked for among the nodes' tools."""
    typed = {one for one in tools_of(options) or () if isinstance(one, str)}
    for name in own:
        bare = name.partition("__")[2]
        if bare in typed - REPEATABLE_TOOLS and name not in typed:
            raise UsageError(f"your tool {bare} is named {name}", f"Write --tools {name}.")


async def _put_packages(uploads: Uploads, options: AgentOptions) -> Body | None:
    """An agent can work on a project that `run_python` cannot run."""
    from askmesh.client.sandbox_packages import put_packages

    wanted = names_of(options.get("packages", ()))
    if project := project_of(options):
        try:
            return (await put_packages(uploads, wanted, None, project))[0]
        except (UsageError, Unavailable) as error:
            log.info("run_python goes without the project's dependencies: %s", error.message)
    return (await put_packages(uploads, wanted, None, None))[0]


def _check_commands(options: AgentOptions, *, runs_commands: bool) -> None:
    if runs_commands and options.get("open"):
        raise UsageError(f"{RUN_COMMAND} runs only on a member's node", "Leave out --open.")
    stray = options.keys() & CommandOptions.__annotations__.keys() - {"packages"}
    if stray and not runs_commands:
        raise UsageError(
            f"the option {min(stray)!r} is for an agent's commands", f"Add --tools {RUN_COMMAND}."
        )


def _read(kind: type[W], document: Document | None) -> W | None:
    if document is None:
        return None
    try:
        return kind.decode_whole(to_json(read_document(document)))
    except Invalid as error:
        source = f"{document}: " if isinstance(document, str | Path) else ""
        raise UsageError(f"{source}{error}") from None
