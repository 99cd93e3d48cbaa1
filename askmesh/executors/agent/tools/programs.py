"""`run_python` and `run_wasm`: programs in this node's sandbox, on the agent's own fuel."""

import asyncio
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from askmesh.errors import JobFailed
from askmesh.executors.agent.run_state import RunningCall
from askmesh.executors.agent.tool import Arguments, Tool, ToolError, tool
from askmesh.executors.agent.tools.read_bytes import Offset, byte_range
from askmesh.executors.wasm.runtimes import PYTHON, installed
from askmesh.limits import MAX_FUEL, MAX_TEXT_CHARS
from askmesh.ports import Data, NodeSandbox, Outcome
from askmesh.protocol.bodies import Body
from askmesh.protocol.folder_changes import DELETED, read_changes
from askmesh.protocol.reports import SELLER_FAULTS, Failure
from askmesh.protocol.wasm import WasmTask

WASM_FUEL_PER_FUEL = 10**8
MAX_RUN_FUEL = WasmTask.ample_fuel // WASM_FUEL_PER_FUEL
SHOWN_STDERR_BYTES = 2000
SHOWN_FILES = 20


class Streams(Arguments):
    """What a program is given."""

    input: str | None = None
    input_file: str | None = None
    offset: Offset = 0
    length: Offset | None = None
    args: tuple[str, ...] = ()


class RunPython(Arguments):
    """Run a Python script in the job's folder, and get what it prints. Each call is a new
    process: variables are gone, but files in the folder and /out are kept. There is no network,
    no subprocess and no pip."""

    code: str
    input: str | None = None


class RunWasm(Streams):
    """Run a WASI module, a file or WAT text, and get what it prints. Its standard input is
    input, or a byte range of input_file. It starts in the job's folder, and files that it
    writes there or in /out are kept."""

    module: str


async def module_body(call: RunningCall, module: str) -> Body:
    files = call.state.files
    is_text = module.lstrip().startswith(("(", ";;")) and module not in files.folder.files
    data = module.encode() if is_text else await files.copy(await files.read(module))
    return await call.state.context.blobs.put(data)


async def input_of(call: RunningCall, streams: Streams) -> bytes | None:
    if streams.input_file is None:
        if streams.offset or streams.length is not None:
            raise ToolError("offset and length go with input_file")
        return None if streams.input is None else streams.input.encode()
    if streams.input is not None:
        raise ToolError("give either input or input_file")
    data = await call.state.files.read(streams.input_file)
    return await call.state.files.copy(byte_range(data, streams.offset, streams.length))


async def input_body(call: RunningCall, streams: Streams) -> Body | None:
    data = await input_of(call, streams)
    return None if data is None else await call.state.context.blobs.put(data)


def program_tools(sandbox: NodeSandbox, runtimes: Collection[str]) -> list[Tool]:
    @tool("run_python", RunPython, fuel=100, timeout_s=None)
    async def run_python(arguments: RunPython, call: RunningCall) -> str:
        program = await call.state.context.blobs.put(arguments.code.encode())
        stdin = await input_body(call, Streams(input=arguments.input))
        packages = call.state.task.packages
        task = WasmTask(program=program, runtime="python", input=stdin, packages=packages)
        return await _run(sandbox, task, call)

    @tool("run_wasm", RunWasm, fuel=100, timeout_s=None)
    async def run_wasm(arguments: RunWasm, call: RunningCall) -> str:
        program = await module_body(call, arguments.module)
        stdin = await input_body(call, arguments)
        task = WasmTask(program=program, input=stdin, args=arguments.args)
        return await _run(sandbox, task, call)

    return [run_python, run_wasm] if PYTHON in runtimes else [run_wasm]


def installed_packages() -> str:
    """For the description of `run_python`. It reads the names of thousands of files."""
    if (runtime := installed().get(PYTHON)) is None:
        return ""
    with zipfile.ZipFile(runtime.library) as library:
        tops = {name.partition("/")[0] for name in library.namelist()}
    names = sorted(top.partition("-")[0] for top in tops if top.endswith(".dist-info"))
    return f"Installed: {', '.join(names)}."


@dataclass(slots=True)
class FuelShare:
    """What one program may burn of its job's fuel. `price` turns its own fuel into the job's."""

    most: int
    price: Callable[[int], int]
    burnt: int = 0

    def reach(self, burnt: int) -> None:
        self.burnt = burnt

    def charge(self, fuel: int) -> None:
        self.burnt += fuel
        if self.price(self.burnt) > self.most:
            raise JobFailed("out_of_fuel", "it burnt its share of the job's budget")

    @property
    def cost(self) -> int:
        return min(self.most, self.price(self.burnt))


@contextmanager
def fuel_share(
    call: RunningCall, price: Callable[[int], int], most: int = MAX_FUEL
) -> Iterator[FuelShare]:
    """The call pays for what is burnt. If the job ends first, the job does."""
    meter = call.state.context.meter
    share = FuelShare(max(1, min(most, meter.remaining // call.side_by_side)), price)
    try:
        with meter.reserve(share.most):
            yield share
    except asyncio.CancelledError:
        meter.charge(min(share.cost, meter.remaining))
        raise
    call.spend(share.cost)


async def _run(sandbox: NodeSandbox, task: WasmTask, call: RunningCall) -> str:
    context, folder = call.state.context, call.state.files.folder
    times = folder.times(folder.files)
    given = {"files": folder.given_body, "file_times": times, "seed": call.seed}
    task = task.model_copy(update=given)
    task, changes = task.dated(context.made_at), await folder.for_program()
    with fuel_share(call, lambda fuel: -(-fuel // WASM_FUEL_PER_FUEL), MAX_RUN_FUEL) as share:
        await context.reserve(task.needs)
        fuel = share.most * WASM_FUEL_PER_FUEL
        run = await sandbox.run(
            task, context.blobs, fuel, context.off_the_clock, share.reach, changes=changes
        )
        share.reach(run.fuel_used)
    return await program_ending(call, run.outcome, run.error)


async def program_ending(call: RunningCall, outcome: Outcome, error: Failure | None) -> str:
    """Keeps what a program wrote, however it ended, and gives what it printed."""
    if error and error.code in SELLER_FAULTS:
        raise JobFailed(error.code, error.message)
    hints = []
    if isinstance(outcome.files, bytes):
        call.changes = await call.state.files.folder.change(outcome.files)
        hints.append(_changed(outcome.files))
    printed = _printed(outcome.output)
    stderr = outcome.stderr[-SHOWN_STDERR_BYTES:].decode(errors="replace").strip()
    if error:
        parts = (f"{error.code}: {error.message}", stderr, printed.decode(errors="replace"))
        raise ToolError("\n".join(part for part in parts if part))
    call.hint = "\n".join([f"standard error: {stderr}", *hints] if stderr else hints)
    return call.text(printed, "what the program printed")


def _changed(changes: bytes) -> str:
    names = [
        f"{path} (deleted)" if mark == DELETED else path for mark, path, _ in read_changes(changes)
    ]
    more = f", and {len(names) - SHOWN_FILES:,} more" * (len(names) > SHOWN_FILES)
    return f"files changed: {', '.join(names[:SHOWN_FILES])}{more}"


def _printed(output: Data) -> bytes:
    size = len(output) if isinstance(output, bytes) else output.stat().st_size
    if size > MAX_TEXT_CHARS:
        raise ToolError(f"the program printed {size:,} bytes, over the {MAX_TEXT_CHARS:,} allowed")
    return output if isinstance(output, bytes) else output.read_bytes()
