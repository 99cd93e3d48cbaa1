"""A process that runs jobs, one at a time, for as long as its node lives."""

import gc
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import BinaryIO, cast

import wasmtime

from askmesh.errors import Invalid, JobFailed
from askmesh.executors.mapped_files import view_of
from askmesh.executors.wasm import cache, runtimes
from askmesh.executors.wasm.image_choice import PLAIN, choose_image
from askmesh.executors.wasm.live_reports import LiveReports
from askmesh.executors.wasm.messages import (
    NO_IMAGE,
    NOT_COMPILED,
    RunReport,
    RunRequest,
    receive,
    send,
)
from askmesh.executors.wasm.packages import PackageSets
from askmesh.executors.wasm.process_limits import confine
from askmesh.executors.wasm.runner import Program, ProgramRunner, RunEnding
from askmesh.executors.wasm.runtimes import Runtime
from askmesh.executors.wasm.wasi.filesystem import JOB_FOLDER, Tree, tree_of
from askmesh.executors.wasm.wasi.guest import Setup
from askmesh.protocol.file_times import not_after, times_by_path
from askmesh.protocol.folder_changes import apply_changes
from askmesh.protocol.packs import check_path, pack_parts, unpack_files

MAX_LOADED_PROGRAMS = 16
_PROGRAM_NAME = "program"
_ENVIRONMENT = {"PWD": f"/{JOB_FOLDER}"}  # Go takes its working directory from this


class Worker:
    _live: LiveReports

    def __init__(self, requests: BinaryIO, reports: BinaryIO) -> None:
        self._requests = requests
        self._reports = reports
        self._module_runner = ProgramRunner(self._on_fuel)
        self._runtimes = runtimes.installed()
        self._loaded_program = lru_cache(MAX_LOADED_PROGRAMS)(self._load_program)
        self._runtime_files = lru_cache(len(self._runtimes))(self._load_runtime)
        self._sound_images: dict[str, cache.Stamp] = {}
        self._earlier_fuel = 0
        self._packages = PackageSets()

    @cached_property
    def _image_runner(self) -> ProgramRunner:
        return ProgramRunner(self._on_fuel, for_images=True)

    def _runner(self, runtime: str | None) -> ProgramRunner:
        return self._image_runner if runtime else self._module_runner

    def serve(self, request: RunRequest) -> None:
        self._earlier_fuel, self._live = 0, LiveReports(self._requests, self._reports)
        opened = ExitStack()
        try:
            program = self._program(Path(request.compiled), request.runtime)
            run = partial(
                self._run, self._runner(request.runtime), program, self._setup(request, opened)
            )
            if request.item_fuel is None:
                ending = run(view_of(request.input), request.fuel, str(request.seed))
                self._live.close()
                report = RunReport(
                    ending.fuel_used, _plain(ending.error), ending.exit_code, bytes(ending.stderr)
                )
                send(self._reports, report, [ending.stdout], pack_parts(ending.files))
            else:
                from askmesh.executors.wasm.batch import Batch

                batch = Batch()
                batch.run(
                    run, view_of(request.input), request.fuel, request.item_fuel, str(request.seed)
                )
                report = RunReport(batch.fuel_used, _plain(batch.error))
                send(self._reports, report, [batch.output], [batch.files])
        except JobFailed as failure:
            send(self._reports, RunReport(error=_plain(failure)))
        except Invalid as problem:
            send(self._reports, RunReport(error=("invalid_job", problem.message[:1000])))
        except Exception as error:
            # The message may hold a job's content or a path of this machine.
            message = f"the node's sandbox failed ({type(error).__name__})"
            send(self._reports, RunReport(error=("node", message)))
        finally:
            opened.close()

    def _run(
        self,
        runner: ProgramRunner,
        program: Program,
        setup: Setup,
        stdin: memoryview,
        fuel: int,
        seed: str,
    ) -> RunEnding:
        ending = runner.run(program, setup, stdin, fuel, seed)
        self._earlier_fuel += ending.fuel_used
        return ending

    def _on_fuel(self, fuel_used: int) -> None:
        self._live.checkpoint(self._earlier_fuel + fuel_used)

    def _program(self, compiled: Path, runtime: str | None) -> Program:
        """Loaded code is a mapping of its file, so it is checked again when the file changes."""
        try:
            return self._loaded_program(compiled, cache.use(compiled), runtime)
        except FileNotFoundError:
            raise JobFailed(NOT_COMPILED, "") from None

    def _load_program(self, compiled: Path, stamp: cache.Stamp, runtime: str | None) -> Program:
        runner, module = self._runner(runtime), None
        if cache.is_intact(compiled):
            with suppress(wasmtime.WasmtimeError):  # it was made for another processor
                module = wasmtime.Module.deserialize_file(runner.engine, str(compiled))
        if module is None:
            cache.discard(compiled, stamp)
            raise JobFailed(NOT_COMPILED, "")
        return (
            runner.link(module, *self._runtimes[runtime].entry) if runtime else runner.link(module)
        )

    def _load_runtime(
        self, name: str, _stamp: cache.Stamp
    ) -> tuple[dict[str, Tree], frozenset[str]]:
        runtime = self._runtimes[name]
        return runtime.trees(), runtime.bundled()

    def _open_image(self, compiled: str, runtime: Runtime, name: str) -> BinaryIO:
        path = cache.image_path(Path(compiled), runtime.hash, name)
        with suppress(FileNotFoundError):
            stamp = cache.use(path)
            if self._sound_images.get(name) == stamp or cache.is_intact(path):
                self._sound_images[name] = stamp
                return path.open("rb")
            cache.discard(path, stamp)
        raise JobFailed(NO_IMAGE, name)

    def _setup(self, request: RunRequest, opened: ExitStack) -> Setup:
        files = unpack_files(view_of(request.files))
        apply_changes(files, map(view_of, request.changes or ()))
        times_us = not_after(times_by_path(files, request.file_times), request.start_ns // 1000)
        if request.script_path:  # it is there even if its name is hidden or ignored
            check_path(request.script_path)
            files[request.script_path] = view_of(request.script)
        folder = tree_of(files)
        top = folder.pop("", {})  # where the paths that start with a slash lead
        root: Tree = {JOB_FOLDER: folder, "out": {}, "tmp": {}}
        root |= top if isinstance(top, dict) else {}
        mounts, image_fd = {"/": root}, None
        args, env = [_PROGRAM_NAME, *request.args], _ENVIRONMENT | request.env
        if request.runtime:
            runtime = self._runtimes[request.runtime]
            provided, bundled = self._runtime_files(request.runtime, cache.stamp(runtime.library))
            script = view_of(request.script)
            packages = self._packages.read(request.packages)
            image = choose_image(
                script, files, request.env, request.memory_bytes, bundled, packages.imports
            )
            image_fd = opened.enter_context(
                self._open_image(request.compiled, runtime, image)
            ).fileno()
            mounts = provided | {"/": provided["/"] | root | {runtimes.SCRIPT: script}}
            if packages.tree:
                mounts["/"]["usr"] = cast(Tree, provided["/"]["usr"]) | {
                    runtimes.PACKAGES: packages.tree
                }
                plain = opened.enter_context(self._open_image(request.compiled, runtime, PLAIN))
                self._packages.compiler.use(runtime, request.compiled, provided, plain.fileno())
            args, env = [*runtime.command(request.script_path), *request.args], runtime.env | env
        return Setup(
            args=[argument.encode() for argument in args],
            env=[f"{name}={value}".encode() for name, value in sorted(env.items())],
            mounts=mounts,
            fingerprint=request.fingerprint,
            memory_bytes=request.memory_bytes,
            start_ns=request.start_ns,
            files=files,
            modified_ns={id(files[path]): max(0, at) * 1000 for path, at in times_us.items()},
            on_write=self._live.write if request.streams else None,
            image_fd=image_fd,
            reports_changes=request.changes is not None,
        )


def _plain(error: JobFailed | None) -> tuple[str, str] | None:
    return (error.code, error.message[:1000]) if error else None


def main() -> None:
    requests, reports = confine()
    worker = Worker(requests, reports)
    gc.freeze()
    while message := receive(requests):
        worker.serve(RunRequest(*message))


if __name__ == "__main__":
    main()
