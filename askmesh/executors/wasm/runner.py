"""Runs one compiled program once: joins a fresh instance to a fresh WASI host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from posixpath import join

import wasmtime

from askmesh.errors import JobFailed, fixed_limit
from askmesh.executors.program_changes import changes_made
from askmesh.executors.result_files import result_files
from askmesh.executors.wasm import c_api, profile
from askmesh.executors.wasm.messages import STOPPED
from askmesh.executors.wasm.modules import START_EXPORT, last_cause
from askmesh.executors.wasm.wasi.abi import Exit, WasiError
from askmesh.executors.wasm.wasi.calls import calls
from askmesh.executors.wasm.wasi.filesystem import JOB_FOLDER
from askmesh.executors.wasm.wasi.guest import Guest, Setup
from askmesh.executors.wasm.wasi.links import LinkFollower
from askmesh.limits import MIB
from askmesh.protocol.folder_changes import OUT, WRITTEN

_NO_SUCH_SERVICE = -1
_NAMED_LINKS = 10
_MORE_MEMORY = "--memory raises it"


@dataclass(frozen=True, slots=True)
class Program:
    module: wasmtime.InstancePre
    entries: tuple[tuple[bytes, bool, tuple[int, ...]], ...]
    """The exports to call, in order: whether each returns an exit code, and its arguments."""


@dataclass(slots=True)
class RunEnding:
    fuel_used: int
    error: JobFailed | None
    exit_code: int | None
    stdout: bytearray
    stderr: bytearray
    files: list[tuple[str, memoryview]]

    @property
    def is_stopped(self) -> bool:
        return self.error is not None and self.error.code == STOPPED


class ProgramRunner:
    """Runs one guest at a time. `on_fuel` hears, as it goes, how much the guest has burnt.

    It may raise `JobFailed` to end the guest, whose output and files so far are kept.
    """

    _guest: Guest
    _instance: c_api.Instance
    _stop: BaseException | None

    def __init__(self, on_fuel: Callable[[int], None], for_images: bool = False) -> None:
        self.engine = c_api.new_engine(for_images)
        self._on_fuel = on_fuel
        self._linker = c_api.Linker(self.engine)
        for name, (function, formats, returns) in calls().items():
            serve = partial(self._serve, function)
            self._linker.define_call(
                b"wasi_snapshot_preview1", name.encode(), formats, returns, serve
            )
        # The Python runtime imports this call to reach its embedder's tools. We have none.
        refuse = partial(self._serve, lambda *_: _NO_SUCH_SERVICE)
        self._linker.define_call(b"host", b"call", "IIII", True, refuse)

    def link(
        self, module: wasmtime.Module, entry: str = "_start", arguments: tuple[int, ...] = ()
    ) -> Program:
        try:
            linked = self._linker.instantiate_pre(module)
        except wasmtime.WasmtimeError as error:
            cause = str(error).splitlines()[0]
            raise JobFailed("invalid_module", f"{cause}; only WASI preview 1 is here") from None
        exports = {export.name: export.type for export in module.exports}
        main = exports.get(entry)
        if not isinstance(main, wasmtime.FuncType):
            advice = "build it as a command for wasm32-wasip1"
            raise JobFailed("invalid_module", f"the module exports no `{entry}` function; {advice}")
        if len(main.params) != len(arguments) or main.results not in ([], [wasmtime.ValType.i32()]):
            raise JobFailed("invalid_module", f"`{entry}` must take nothing and return nothing")
        has_start = isinstance(exports.get(START_EXPORT), wasmtime.FuncType)
        start = [(START_EXPORT.encode(), False, ())] if has_start else []
        return Program(linked, (*start, (entry.encode(), bool(main.results), arguments)))

    def run(
        self, program: Program, setup: Setup, stdin: memoryview, fuel: int, seed: str = "0"
    ) -> RunEnding:
        guest = Guest(setup, stdin, fuel, seed)
        ending = RunEnding(0, None, None, guest.stdout.tail, guest.stderr.tail, [])
        try:
            self._on_fuel(0)  # a batch of brief items may reach no other checkpoint
            with self.started(program, guest):
                ending.exit_code = self._execute(program)
            if ending.exit_code:
                message = f"the program exited with code {ending.exit_code}"
                ending.error = JobFailed("exit_code", message)
        except JobFailed as failure:
            ending.error = failure.with_traceback(None)
        files, overflow = _files_left(guest)
        ending.files = list(files.items())
        if overflow and not ending.is_stopped:
            ending.error = overflow
        ending.fuel_used = guest.fuel_counter.used
        return ending

    @contextmanager
    def started(self, program: Program, guest: Guest) -> Iterator[c_api.Instance]:
        self._guest, self._stop = guest, None
        self._instance = c_api.Instance(self.engine, guest.setup.memory_bytes)
        try:
            self._instantiate(program, guest.setup.image_fd)
            self._instance.set_fuel(guest.fuel_counter.left)
            yield self._instance
        finally:
            self._instance.close()
            del self._guest, self._instance, self._stop

    def _instantiate(self, program: Program, image_fd: int | None) -> None:
        try:
            self._instance.instantiate(program.module)
            if image_fd is not None:
                self._instance.map_image(image_fd)
        except wasmtime.Trap as trap:
            cause = last_cause(trap)
            raise JobFailed("invalid_module", f"the module cannot start: {cause}") from None
        except wasmtime.WasmtimeError as error:
            cause = last_cause(error)
            if "limit" not in cause and "grow" not in cause:
                raise
            message = f"the module cannot start: {cause}"
            if "memory" not in cause:
                raise fixed_limit(message) from None
            raise JobFailed("limit", f"{message}; {_MORE_MEMORY}") from None

    def _execute(self, program: Program) -> int:
        instance, fuel_counter = self._instance, self._guest.fuel_counter
        code, trap = 0, None
        try:
            for name, returns, arguments in program.entries:
                code = instance.call(name, returns, self._checkpoint, arguments)
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            trap = self._explain(error) if self._stop is None else None
        if isinstance(self._stop, Exit):
            return self._stop.code
        if self._stop is not None:
            raise self._stop
        fuel_counter.left = instance.fuel()
        fuel_counter.burn(0)  # code without loops or calls can overrun its fuel and still return
        if trap is not None:
            raise trap
        return code

    def _explain(self, error: Exception) -> JobFailed:
        if getattr(error, "trap_code", None) is wasmtime.TrapCode.STACK_OVERFLOW:
            return JobFailed("stack_overflow", "the program's calls nest too deeply for its stack")
        cause = last_cause(error).removeprefix("wasm trap: ")
        if "GC heap" in cause:
            return JobFailed(
                "limit", f"the program's exceptions take more than its memory; {_MORE_MEMORY}"
            )
        # A refused `memory.grow` is no trap, but a program that meets one mostly ends in one.
        size, limit = len(self._instance.memory()), self._guest.setup.memory_bytes
        if size > MIB and size > limit - limit // 8:
            message = f"the program filled its {limit // MIB} MiB of memory, then trapped: {cause}"
            return JobFailed("limit", f"{message}; {_MORE_MEMORY}")
        return JobFailed("trap", f"the program trapped: {cause}")

    def _checkpoint(self) -> None:
        fuel_counter = self._guest.fuel_counter
        fuel_counter.left = self._instance.fuel()
        self._on_fuel(fuel_counter.used)

    def _serve(self, function: Callable[..., int | None], values: tuple[int, ...]) -> int | None:
        guest, instance = self._guest, self._instance
        try:
            self._checkpoint()
            guest.burn(profile.CALL_FUEL)
            guest.memory = instance.memory()
            result = function(guest, *values) or 0
        except WasiError as refusal:
            result = refusal.errno
        except BaseException as stop:  # no exception can cross the guest's frames
            self._stop = stop
            return None
        instance.set_fuel(guest.fuel_counter.left)
        return result


def _files_left(guest: Guest) -> tuple[dict[str, memoryview], JobFailed | None]:
    disk, given, links = guest.disk, guest.setup.files, LinkFollower(guest.disk)
    out, folder = (disk.touched_files(root, links.files) for root in ("out", JOB_FOLDER))
    if guest.setup.reports_changes:
        touched = {OUT + path: content for path, content in out} | dict(folder)
        deleted = (
            *(OUT + path for path in disk.deleted_files("out")),
            *disk.deleted_files(JOB_FOLDER),
        )
        in_order = sorted(touched, key=lambda path: disk.modified_at(join(f"/{JOB_FOLDER}", path)))
        files, error = changes_made(
            ((WRITTEN, path, touched[path]) for path in in_order),
            (path for path in deleted if path not in touched),
            given,
        )
    else:
        files, error = result_files(out, folder, given)
    for path in links.dead_ends[:_NAMED_LINKS]:
        reason = "it leads to no file of the job's, or to a folder that holds it"
        line = f"askmesh: the link {path[:200]!r} is left out: {reason}\n"
        with suppress(JobFailed):  # the stream is full
            guest.stderr.write(memoryview(line.encode()))
    return files, error or links.error
