"""The executor of native jobs: a command or a batch of them, confined, on reserved hardware."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self

from askmesh.errors import Invalid, JobFailed
from askmesh.executors.base import NodeExecutor, NodeParts
from askmesh.executors.native import outcomes
from askmesh.executors.native.host import NativeHost
from askmesh.executors.native.jobs import Command, NativeJob
from askmesh.executors.native.metering import TimeMeter
from askmesh.executors.native.probe import probe
from askmesh.limits import MAX_SETUP_S
from askmesh.ports import Blobs, Data, JobContext
from askmesh.protocol.bodies import Body
from askmesh.protocol.native import NativeTask, unpack_commands
from askmesh.settings.file import Settings
from askmesh.supervisor import Supervisor, child_tasks

__all__ = ["make", "probe"]


class NativeExecutor(NodeExecutor):
    def __init__(self, parts: NodeParts) -> None:
        self.host = NativeHost(parts)
        self._background = Supervisor()

    async def __aenter__(self) -> Self:
        await self.host.runner.start()
        self._background.spawn(self.host.prune(), "the pruning of environments")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._background.close()

    def offered(self) -> dict[str, Any]:
        return {"network": self.host.settings.network}

    def apply(self, settings: Settings) -> None:
        self.host.settings = settings.native

    async def run(self, task: NativeTask, context: JobContext) -> None:
        host = self.host
        if context.journal:
            raise JobFailed("node", "the node restarted, and a job with the network runs only once")
        if task.network and not host.settings.network:
            raise JobFailed("node", "the node allows no --network (see `native.network`)")
        context.meter.require(1)
        context.outcome.profile = host.profile
        commands = await _commands(task, context.blobs)
        files = await _fetch(task.files, context.blobs)
        async with AsyncExitStack() as stack:
            timeout_s = context.job.timeout_s + MAX_SETUP_S  # the job's own clock ends it first
            limits = stack.enter_context(host.reserve(task))
            limits = replace(limits, timeout_s=timeout_s, network=task.network)
            job = NativeJob(commands, limits, files, task.executable, task.env, task.file_times)
            job = replace(job, private=task.private, empty_folders=task.empty_folders)
            if task.environment:
                building = host.environment(task.environment, context)
                built = await stack.enter_async_context(building)
                job = replace(job, env=built.variables_with(task.env), mounts=built.mounts)
                context.outcome.pins = built.pins
            if task.has_effects:
                context.meter.charge(1)  # a buyer takes a run that burnt nothing for one to repeat
                await context.record(b"started")
            await self._run_until_stopped(job, task, context)

    async def _run_until_stopped(
        self, job: NativeJob, task: NativeTask, context: JobContext
    ) -> None:
        """A timeout or a cancel stops the commands, and waits for their output and files."""
        stop = asyncio.Event()
        async with child_tasks() as tasks:
            running = tasks.start(self._run_metered(job, task, context, stop))
            try:
                await asyncio.wait([running])
            finally:
                stop.set()
                await asyncio.wait([running])
        if error := running.result():
            raise error

    async def _run_metered(
        self, job: NativeJob, task: NativeTask, context: JobContext, stop: asyncio.Event
    ) -> JobFailed | None:
        def stream(_: int, name: str, data: bytes) -> None:
            context.stream("stdout" if name == "stdout" else "stderr", data)

        meter = TimeMeter(context.meter, task.gpus, stop)
        endings = await self.host.runner.run(
            job, on_output=None if task.is_batch else stream, on_cpu=meter.on_cpu, stop=stop
        )
        outcomes.require_command(endings)
        if task.is_batch:
            error = await asyncio.to_thread(outcomes.keep_batch, job, endings, context.outcome)
            return error and (meter.exhausted or error)
        error = await asyncio.to_thread(outcomes.keep_single, job, endings[0], context.outcome)
        return meter.exhausted or error


async def _commands(task: NativeTask, blobs: Blobs) -> list[Command]:
    if task.items is None:
        return [Command(task.argv, await _fetch(task.input, blobs))]
    items = await asyncio.to_thread(unpack_commands, await blobs.read(task.items))
    if not items:
        raise Invalid("the batch has no command")
    times = dict(enumerate(task.item_times))
    return [Command(*item, times.get(index, 0)) for index, item in enumerate(items)]


async def _fetch(body: Body | None, blobs: Blobs) -> Data:
    return await blobs.get(body) if body else b""


def make(parts: NodeParts) -> NodeExecutor:
    return NativeExecutor(parts)
