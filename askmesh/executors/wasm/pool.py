"""The sandbox as a node sees it: worker processes, started on demand and kept warm."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Self

from askmesh.errors import JobFailed, UsageError
from askmesh.executors.wasm import runtimes
from askmesh.executors.wasm.builder import Builder
from askmesh.executors.wasm.child_process import ChildProcess, Died
from askmesh.executors.wasm.messages import NO_IMAGE, NOT_COMPILED, RunReport, RunRequest, Source
from askmesh.executors.wasm.profile import (
    EPOCH_NS,
    MAX_DISK_BYTES,
    PYTHON_NATIVE_STACK_BYTES,
    profile,
)
from askmesh.executors.wasm.runtimes import Runtime
from askmesh.limits import MAX_OUTPUT_BYTES, MIB
from askmesh.ports import Bodies, Data, Outcome, Reason, Run, RunListener
from askmesh.protocol.bodies import Body
from askmesh.protocol.reports import Failure
from askmesh.protocol.wasm import WasmTask
from askmesh.settings.wasm import WasmSettings

log = logging.getLogger(__name__)

# What a worker may need besides its guest's memory: files, a run's and a batch's output, and its
# own code and tables. At a lower cap, `memory.grow` would fail here and not on other nodes.
HOST_BYTES = 2 * MAX_DISK_BYTES + 4 * MAX_OUTPUT_BYTES + PYTHON_NATIVE_STACK_BYTES + 1024 * MIB
STOP_S = 5.0
"""How long a worker has to hand in a stopped job: half the buyer's grace after a cancel."""

Answer = tuple[RunReport, bytes, bytes]


class WasmPool:
    def __init__(self, settings: WasmSettings, *, workers: int) -> None:
        self._settings = settings
        self._runtimes = runtimes.installed()
        self._builder = Builder(settings, workers)
        self._slots = asyncio.Semaphore(workers)
        self._idle: list[ChildProcess] = []
        self._workers: set[ChildProcess] = set()

    @property
    def runtimes(self) -> dict[str, str]:
        """The name and hash of each runtime that is installed."""
        return {name: runtime.hash for name, runtime in self._runtimes.items()}

    @property
    def uncompiled(self) -> tuple[str, ...]:
        """The runtimes that a job would have to wait for."""
        is_compiled = self._builder.is_compiled
        return tuple(name for name, runtime in self._runtimes.items() if not is_compiled(runtime))

    async def precompile(self) -> None:
        """The wait spares a node that lives only for a moment, as in a test or a demo."""
        for name in self.uncompiled:
            await asyncio.sleep(self._settings.compile_after_s)
            log.info("compiling the %s runtime in the background, once", name)
            try:
                await self._builder.precompile(self._runtimes[name])
            except (JobFailed, UsageError) as problem:
                log.warning(
                    "the %s runtime is left for its first job to compile: %s", name, problem
                )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._idle.clear()
        await asyncio.gather(self._builder.close(), *map(self._retire, list(self._workers)))

    async def run(
        self,
        task: WasmTask,
        blobs: Bodies,
        fuel: int,
        off_the_clock: Callable[[Reason], AbstractContextManager[object]] = nullcontext,
        on_fuel: Callable[[int], None] | None = None,
        listener: RunListener | None = None,
        changes: Sequence[Data] | None = None,
    ) -> Run:
        try:
            runtime = self._admit(task)
            program = await _source(blobs, task.program)
            request = await self._request(task, runtime, program, blobs, fuel, listener)
            if changes is not None:
                request = request._replace(changes=tuple(map(_as_source, changes)))
            answer = await self._ask(request, on_fuel, listener)
            built = set()
            while (error := answer[0].error) and error[0] in (NOT_COMPILED, NO_IMAGE):
                lack, image = error
                if error in built:
                    raise JobFailed("node", "the node cannot load code from its cache")
                built.add(error)
                if runtime is None:
                    await self._builder.build(task.program, program)
                elif lack == NO_IMAGE:
                    with off_the_clock(f"loading Python's libraries into the {image} image, once"):
                        await self._builder.build_runtime(runtime, image)
                else:
                    with off_the_clock(partial(self._builder.progress, runtime)):
                        await self._builder.build_runtime(runtime)
                answer = await self._ask(request, on_fuel, listener)
        except JobFailed as failure:
            return Run(Outcome(profile=profile()), 0, Failure.of(failure))
        return self._run_of(request, answer)

    def _run_of(self, request: RunRequest, answer: Answer) -> Run:
        report, output, files = answer
        runtime = self._runtimes.get(request.runtime or "")
        outcome = Outcome(
            output=output,
            stderr=report.stderr,
            exit_code=report.exit_code,
            files=files or None,
            profile=profile(runtime.hash) if runtime else profile(),
        )
        error = Failure.of(JobFailed(*report.error)) if report.error else None
        return Run(outcome, report.fuel_used, error)

    def _admit(self, task: WasmTask) -> Runtime | None:
        if task.memory_bytes > self._settings.max_memory_bytes:
            limit = f"{self._settings.max_memory_mib} MiB"
            raise JobFailed("node", f"this node gives a job at most {limit} of memory")
        if task.runtime and task.runtime not in self._runtimes:
            advice = "Python comes with askmesh's `python` extra"
            raise JobFailed("node", f"this node has no {task.runtime!r} runtime; {advice}")
        return self._runtimes[task.runtime] if task.runtime else None

    async def _request(
        self,
        task: WasmTask,
        runtime: Runtime | None,
        program: Source,
        blobs: Bodies,
        fuel: int,
        listener: RunListener | None,
    ) -> RunRequest:
        return RunRequest(
            compiled=self._builder.path(runtime.module_sha256 if runtime else task.program.sha256),
            runtime=task.runtime,
            script=program if runtime else b"",
            input=await _source(blobs, task.input),
            files=await _source(blobs, task.files),
            args=task.args,
            env=task.env,
            fingerprint=_fingerprint(task),
            seed=task.seed,
            start_ns=EPOCH_NS if task.time is None else task.time * 10**9,
            memory_bytes=task.memory_bytes,
            fuel=fuel,
            item_fuel=task.item_fuel,
            streams=listener is not None and not task.is_batch,
            script_path=task.script_path,
            packages=await _source(blobs, task.packages),
            file_times=task.file_times,
        )

    async def _ask(
        self,
        request: RunRequest,
        on_fuel: Callable[[int], None] | None,
        listener: RunListener | None,
    ) -> Answer:
        async with self._slots:
            worker = await self._take_worker(request)
            try:
                worker.send(request)
                answer = await (
                    self._listen(worker, request, on_fuel, listener)
                    if listener
                    else worker.answer(on_fuel)
                )
            except Died as death:
                status = await self._retire(worker)
                log.warning("a sandbox worker died with status %d: %r", status, str(death))
                raise JobFailed("node", "the node's sandbox worker died") from None
            except BaseException:
                await self._retire(worker)
                raise
            self._idle.append(worker)
            return answer

    async def _listen(
        self,
        worker: ChildProcess,
        request: RunRequest,
        on_fuel: Callable[[int], None] | None,
        listener: RunListener,
    ) -> Answer:
        # In a task of its own, since a cancel in the middle of a message would lose the rest.
        asking = asyncio.create_task(worker.answer(on_fuel, listener.on_output))  # noqa: TID251 (awaited here)
        try:
            return await asyncio.shield(asking)
        except asyncio.CancelledError:
            worker.stop()
            with suppress(TimeoutError, Died, JobFailed):
                async with asyncio.timeout(STOP_S):
                    listener.on_stop(self._run_of(request, await asking))
            raise
        finally:
            asking.cancel()

    async def _take_worker(self, request: RunRequest) -> ChildProcess:
        sources = [request.script, request.input, request.files, request.packages]
        sources += request.changes or ()
        while self._idle:
            worker = self._idle.pop()
            if worker.alive and worker.sees([request.compiled, *sources]):
                return worker
            await self._retire(worker)
        # A guest's exceptions live in a second heap, which may grow as large as its memory.
        memory_bytes = 2 * self._settings.max_memory_bytes + HOST_BYTES
        worker = await ChildProcess.start("worker", memory_bytes, request.compiled, sources)
        self._workers.add(worker)
        return worker

    async def _retire(self, worker: ChildProcess) -> int:
        self._workers.discard(worker)
        return await worker.kill()


async def _source(blobs: Bodies, body: Body | None) -> Source:
    """A program is fetched even if it is compiled already: its hash alone must not run it."""
    if body is None:
        return b""
    return _as_source(await blobs.get(body))


def _as_source(data: Data) -> Source:
    return data if isinstance(data, bytes) else str(data.absolute())


def _fingerprint(task: WasmTask) -> bytes:
    """What random bytes follow from, with each run's input and seed. The time is no part of it."""
    files = task.files.sha256 if task.files else None
    content = (task.program.sha256, files, task.args, sorted(task.env.items()))
    return hashlib.sha256(ascii(content).encode()).digest()
