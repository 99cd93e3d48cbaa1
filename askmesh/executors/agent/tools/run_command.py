"""`run_command`: a native program in the job's folder, inside the native executor's walls."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from askmesh.errors import JobFailed
from askmesh.executors.agent.run_state import RunningCall
from askmesh.executors.agent.tool import Arguments, Tool, ToolError, tool
from askmesh.executors.agent.tools.programs import fuel_share, program_ending
from askmesh.executors.native import outcomes
from askmesh.executors.native.host import NativeHost
from askmesh.executors.native.jobs import Command, NativeJob
from askmesh.executors.native.metering import TimeMeter
from askmesh.limits import MAX_TIMEOUT_S
from askmesh.ports import JobContext, Outcome
from askmesh.protocol.native import Argv, CommandSetup
from askmesh.protocol.reports import Failure
from askmesh.protocol.tasks import Needs
from askmesh.protocol.tool_patterns import RUN_COMMAND

MAX_SHOWN_PACKAGES = 40


class RunCommand(Arguments):
    """Run a Linux program in the job's folder, and get what it prints. argv is the program and its
    arguments, with no shell unless you name one. A status other than 0 is an error. There is no
    network, so nothing can be installed. Files in the folder and /out are kept; links, empty
    folders, /tmp and processes are not."""

    argv: Argv
    input: str = ""
    timeout_s: Annotated[float, Field(gt=0, le=MAX_TIMEOUT_S)] = 120


def why_not_allowed(context: JobContext) -> str | None:
    """As for a native job. Below an open job, a stranger may be behind a member's hiring."""
    if context.requester.is_member and not (context.job.parent and context.job.open):
        return None
    return f"{RUN_COMMAND} is only for the members of the node's mesh"


def command_tool(host: NativeHost, setup: CommandSetup, native_rate: int, own_rate: int) -> Tool:
    """A command costs what it would as a native job, in the agent's own fuel."""

    def price(native_fuel: int) -> int:
        return -(-native_fuel * native_rate // own_rate) if own_rate else 0

    @tool(RUN_COMMAND, RunCommand, fuel=100, risk="write", timeout_s=None)
    async def run_command(asked: RunCommand, call: RunningCall) -> str:
        context = call.state.context
        if refusal := why_not_allowed(context):
            raise ToolError(refusal)
        if not asked.argv[0]:
            raise ToolError("argv must start with a program")
        await context.reserve(setup.needs)
        outcome, error = await _run(host, setup, asked, call, price)
        await context.reserve(Needs())  # so that its cores are free while the model thinks
        return await program_ending(call, outcome, Failure.of(error) if error else None)

    return run_command.described(_python_of(setup))


async def _run(
    host: NativeHost,
    setup: CommandSetup,
    asked: RunCommand,
    call: RunningCall,
    price: Callable[[int], int],
) -> tuple[Outcome, JobFailed | None]:
    context, folder = call.state.context, call.state.files.folder
    given = await context.blobs.get(folder.given_body) if folder.given_body else b""
    changes, stop = await folder.for_program(), asyncio.Event()
    async with AsyncExitStack() as stack:
        limits = replace(stack.enter_context(host.reserve(setup)), timeout_s=asked.timeout_s)
        command = Command(asked.argv, asked.input.encode())
        job = NativeJob([command], limits, given, folder.executable, setup.env)
        job = replace(job, changes=changes, file_times=folder.times(folder.files))
        job = replace(job, private=setup.private, empty_folders=setup.empty_folders)
        if setup.environment:
            built = await stack.enter_async_context(host.environment(setup.environment, context))
            job = replace(job, env=built.variables_with(setup.env), mounts=built.mounts)
            context.outcome.pins = built.pins
        with fuel_share(call, price) as share:
            meter = TimeMeter(share, setup.gpus, stop)
            (ending,) = await host.runner.run(job, on_cpu=meter.on_cpu, stop=stop)
    outcome = Outcome()
    error = await asyncio.to_thread(outcomes.keep_single, job, ending, outcome)
    if ending.limit == "time":
        error = JobFailed("timeout", f"it ran for over {asked.timeout_s:g} s; raise timeout_s")
    elif not ending.started and " " in asked.argv[0]:
        error = JobFailed("exit_code", 'give each word of argv apart, as in ["ls", "-l"]')
    return outcome, meter.exhausted or error


def _python_of(setup: CommandSetup) -> str:
    if setup.environment is None:
        return ""
    wanted = setup.environment.requirements
    more = ", and more" * (len(wanted) > MAX_SHOWN_PACKAGES)
    packages = ", ".join(wanted[:MAX_SHOWN_PACKAGES]) or "only its standard library"
    return f"`python` is {setup.environment.python}, with {packages}{more}."
