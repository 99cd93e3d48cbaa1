"""The agent executor: a node's tools, profiles and MCP servers, and what each run may use."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from askmesh.errors import Invalid, JobFailed, Unavailable
from askmesh.executors.agent.files import Files
from askmesh.executors.agent.folder import AgentFolder
from askmesh.executors.agent.grants import Accepted, Grant, ToolTerms, tools_for
from askmesh.executors.agent.history import Conversation, TurnHistory
from askmesh.executors.agent.journal import Journal
from askmesh.executors.agent.kept_folder import open_folder
from askmesh.executors.agent.permissions import holds, how_to_grant
from askmesh.executors.agent.profiles import Profile, load_profiles
from askmesh.executors.agent.prompt import task_turn
from askmesh.executors.agent.run_state import RunState
from askmesh.executors.agent.tool import Tool
from askmesh.executors.agent.tools.calc import calc
from askmesh.executors.agent.tools.edit_files import delete_file, edit_file, list_files, write_file
from askmesh.executors.agent.tools.finish import finish
from askmesh.executors.agent.tools.installed import installed_tools
from askmesh.executors.agent.tools.notes import notes_read, notes_write
from askmesh.executors.agent.tools.outside import buyers_tool, server_tools
from askmesh.executors.agent.tools.programs import installed_packages, program_tools
from askmesh.executors.agent.tools.read_bytes import fetch_blob, hash_bytes, regex_search
from askmesh.executors.agent.tools.read_skill import read_skill
from askmesh.executors.agent.tools.sub_ask import sub_ask
from askmesh.executors.agent.tools.web import web_search_tool
from askmesh.executors.base import NodeExecutor, NodeParts
from askmesh.executors.models.base import Model
from askmesh.executors.wasm.runtimes import PYTHON
from askmesh.local_tools.mcp_servers import McpServers, check_server
from askmesh.ports import JobContext, Requester
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.features import FOLDER
from askmesh.protocol.model_fit import is_about_images, sees_and_calls
from askmesh.protocol.native import CommandSetup
from askmesh.protocol.output_schema import OutputSchema, check_references
from askmesh.protocol.progress import RunEvent
from askmesh.protocol.tool_patterns import RUN_COMMAND, matches
from askmesh.settings.file import Settings
from askmesh.threaded_import import import_in_thread

if TYPE_CHECKING:
    from askmesh.executors.native.executor import NativeExecutor


class AgentExecutor(NodeExecutor):
    def __init__(self, parts: NodeParts) -> None:
        self._home = parts.home
        self._parts = parts
        self._models = parts.models
        self._servers = McpServers(parts.home)
        self._tools = [
            calc,
            hash_bytes,
            regex_search,
            fetch_blob,
            list_files,
            write_file,
            edit_file,
            delete_file,
            *program_tools(parts.sandbox, parts.runtimes),
            notes_write,
            notes_read,
            sub_ask,
            web_search_tool(lambda: self._settings.web_search_url),
            finish,
        ]
        self._tools += installed_tools(
            [RUN_COMMAND, *(tool.name for tool in (*self._tools, read_skill))]
        )
        self.apply(parts.settings)

    async def __aexit__(self, *_: object) -> None:
        await self._servers.close()

    def offered(self) -> dict[str, Any]:
        depths = {name: one.settings.depth for name, one in self._profiles.items()}
        return {
            "profiles": tuple(self._profiles),
            "profile_depths": {name: depth for name, depth in depths.items() if depth},
        }

    def tools_for(self, requester: Requester) -> list[str]:
        return tools_for(requester, self._tools, self._settings)

    def apply(self, settings: Settings) -> None:
        """Running jobs lose at once what the new settings withhold, and gain nothing."""
        for name, server in settings.agent.mcp.items():
            check_server(f"[agent.mcp.{name}]", server, self._home)
        self._profiles = load_profiles(settings.agent, self._home)
        self._settings, self._oversight = settings.agent, settings.oversight
        self._servers.configure(settings.agent.mcp)

    async def run(self, task: AgentTask, context: JobContext) -> None:
        check_references([task.output_schema, *(tool.spec.parameters for tool in task.buyer_tools)])
        earlier = await Conversation.fetch(context.blobs, task.conversation)
        folder = await open_folder(task, earlier.folder, context.blobs)
        try:
            await self._run(task, context, earlier, folder)
        finally:
            if not folder.is_as_given:
                context.outcome.files, changes = await asyncio.to_thread(folder.result)
                context.outcome.changes = changes if FOLDER in context.readable else None

    async def _run(
        self, task: AgentTask, context: JobContext, earlier: Conversation, folder: AgentFolder
    ) -> None:
        await import_in_thread("askmesh.executors.agent.run")  # many nodes never run an agent
        from askmesh.executors.agent.run import run_agent

        profile = self._profile(task, context).with_definition(task)
        named = task.model or profile.settings.model
        state = RunState(
            task=task,
            context=context,
            journal=Journal(context),
            files=Files(context.blobs, folder),
            grant=Grant(task, context, lambda: self._terms(task)),
            schema=None if task.output_schema is None else OutputSchema(task.output_schema),
            model=None if task.plan else self._model(named, task, folder),
            skills=profile.skills,
            notes=dict(earlier.notes),
        )
        context.outcome.profile = state.model.offer.model if state.model else "plan"
        if state.model:
            await import_in_thread("askmesh.executors.agent.oversight.detectors")
        history = await TurnHistory.begin(earlier, await task_turn(state))
        with ExitStack() as leases:
            await self._fix_grant(state, profile, leases)
            await run_agent(state, profile, earlier, history, self._models, lambda: self._oversight)

    def _model(self, named: str | None, task: AgentTask, folder: AgentFolder) -> Model:
        if named:
            return self._models.pick(named)
        can_see = any(map(sees_and_calls, self._models.offers))
        must_see = can_see and is_about_images(task.task, folder.files)
        return self._models.pick(needs=["tools", "vision"] if must_see else ["tools"])

    def _profile(self, task: AgentTask, context: JobContext) -> Profile:
        profile = self._profiles.get(task.profile or "default")
        if profile is None:
            names = ", ".join(self._profiles)
            raise JobFailed("node", f"this node has no profile {task.profile!r}; it has {names}")
        if holds(context.requester, profile.permission, self._settings):
            return profile
        if task.profile and (profile.skills or profile.workspace):
            advice = how_to_grant(context.requester, profile.permission)
            text = f"the profile's skills and workspace are left out; {advice}"
            context.emit(RunEvent(type="note", text=text))
        return replace(profile, skills={}, workspace={})

    def _terms(self, task: AgentTask) -> ToolTerms:
        profile = self._profiles.get(task.profile or "default")
        return ToolTerms(self._settings, profile.settings if profile else None)

    async def _command_tool(self, setup: CommandSetup, context: JobContext) -> Tool:
        await import_in_thread("askmesh.executors.agent.tools.run_command")
        from askmesh.executors.agent.tools.run_command import command_tool, why_not_allowed

        if refusal := why_not_allowed(context):
            raise Invalid(refusal)
        # A job is admitted only where the offer has a native rate, so the executor is running.
        host = cast("NativeExecutor", self._parts.executors["native"]).host
        rates = self._parts.settings.node.rates_offered
        return command_tool(host, setup, rates["native"], rates["agent"])

    @cached_property
    def _sandbox_packages(self) -> asyncio.Future[str]:
        """Read once, however many first jobs come together."""
        return asyncio.get_running_loop().run_in_executor(None, installed_packages)

    async def _fix_grant(self, state: RunState, profile: Profile, leases: ExitStack) -> None:
        tools: list[Tool] = [*self._tools]
        if state.can_see:
            seeing = fetch_blob.described("An image is shown to you as a picture.")
            tools[tools.index(fetch_blob)] = seeing
        if state.model and PYTHON in self._parts.runtimes:
            packages = await asyncio.shield(self._sandbox_packages)
            tools = [one.described(packages) if one.name == "run_python" else one for one in tools]
        if state.task.commands:
            tools.append(await self._command_tool(state.task.commands, state.context))
        if profile.skills:
            is_operators = any(skill.folder for skill in profile.skills.values())
            needed = (profile.permission,) if is_operators else ()
            tools.append(replace(read_skill, permissions=needed))
        for server in filter(state.grant.may_use_server, self._settings.mcp):
            leases.enter_context(self._servers.lease(server))
            try:
                tools += await server_tools(self._servers, server)
            except Unavailable as error:
                raise JobFailed("node", error.message) from None
        if state.task.buyer_tools:
            tools += await asyncio.to_thread(list, map(buyers_tool, state.task.buyer_tools))
        before_restart = state.journal.restore("grant", Accepted)
        accepted = state.grant.accept(tools, before_restart)
        if before_restart is None:
            state.journal.note("grant", accepted)
        typed = () if state.context.job.parent else state.task.tools or ()
        for pattern in typed:
            if not any(matches(name, [pattern]) for name in accepted.names):
                text = f"no tool that this job may use here matches {pattern!r}"
                state.context.emit(RunEvent(type="note", text=text + state.grant.advice(pattern)))


make = AgentExecutor
