"""What a native job asks for: a command, its folder, its Python, and its share of a machine."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from annotated_types import Ge, Le, Lt, MaxLen, MinLen

from askmesh.errors import Invalid
from askmesh.limits import DAY_S, DEFAULT_MEMORY_BYTES, MAX_FILES, MIB
from askmesh.protocol.bodies import Body
from askmesh.protocol.environments import Environment
from askmesh.protocol.packs import pack, unpack
from askmesh.protocol.tasks import Needs, Task
from askmesh.protocol.wasm import Argument, Variable
from askmesh.protocol.wire import Count, FileTimes, Name, Wire

CPU_FUEL_PER_S = 10**9
GPU_FUEL_PER_S = 2 * 10**9  # for each GPU that a job reserves, used or not

Argv = Annotated[tuple[Argument, ...], MinLen(1), MaxLen(4096)]
Variables = Annotated[dict[Variable, Argument], MaxLen(1024)]


class HardwareTask(Task):
    """A task that runs confined on reserved hardware, and pays for its time."""

    ample_fuel = 1000 * CPU_FUEL_PER_S
    default_rate = 10
    default_timeout_s = DAY_S
    is_for_members = True
    reserves_cores = True

    cpus: Annotated[int, Ge(1), Le(4096)] = 1
    memory_bytes: Annotated[int, Ge(16 * MIB), Lt(2**50)] = DEFAULT_MEMORY_BYTES
    gpus: Annotated[Count, Le(64)] = 0
    labels: Annotated[tuple[Name, ...], MaxLen(16)] = ()

    @property
    def needs(self) -> Needs:
        return Needs(
            memory_bytes=self.memory_bytes, cpus=self.cpus, gpus=self.gpus, labels=self.labels
        )


class CommandSetup(HardwareTask):
    """What commands run with: those of a native job, or of an agent."""

    executor: Literal["native"] = "native"
    executable: Annotated[tuple[Argument, ...], MaxLen(MAX_FILES)] = ()
    """The paths in the folder that may be run."""
    private: Annotated[tuple[Argument, ...], MaxLen(MAX_FILES)] = ()
    """Those that only their owner may read."""
    empty_folders: Annotated[tuple[Argument, ...], MaxLen(MAX_FILES)] = ()
    env: Variables = {}
    environment: Environment | None = None
    """Its `python` and its packages' commands come first on the PATH."""


class NativeTask(CommandSetup):
    argv: Argv
    input: Body | None = None
    files: Body | None = None
    """A pack of files, which are the job's folder."""
    file_times: FileTimes = ()
    architecture: Name | None = None
    """Set when the program is a compiled file that travels with the job."""
    network: bool = False
    items: Body | None = None
    """Makes the job a batch of these commands, in place of `argv`: see `pack_commands`.

    Its result has the form of a WASM batch's.
    """
    item_times: FileTimes = ()
    """For each of the `items`, when its own files were last changed."""

    @property
    def needs(self) -> Needs:
        return replace(super().needs, architecture=self.architecture, network=self.network)

    @property
    def label(self) -> str:
        return shlex.join(self.argv)

    @property
    def has_effects(self) -> bool:
        return self.network

    @property
    def is_batch(self) -> bool:
        return self.items is not None


def fuel_for(cpu_s: float, gpu_s: float = 0) -> int:
    return int(cpu_s * CPU_FUEL_PER_S + gpu_s * GPU_FUEL_PER_S)


class ItemCommand(NamedTuple):
    argv: tuple[str, ...]
    stdin: bytes | memoryview = b""
    files: bytes | memoryview = b""
    """A pack, laid over the job's files."""
    mode: int = 0o644
    """Of those files."""


class _ItemHeader(Wire):
    argv: Argv
    mode: Count = 0o644


def pack_commands(commands: Iterable[ItemCommand]) -> bytes:
    """Three entries for each: its arguments and mode as JSON, its standard input, and its files."""
    return pack(
        ("", part)
        for one in commands
        for part in (_ItemHeader(argv=one.argv, mode=one.mode).encode(), one.stdin, one.files)
    )


def unpack_commands(data: bytes | memoryview) -> list[ItemCommand]:
    parts = [part for _, part in unpack(data)]
    if len(parts) % 3:
        raise Invalid("the batch's last command is cut short")
    headers = (_ItemHeader.decode_whole(bytes(part)) for part in parts[::3])
    return [
        ItemCommand(header.argv, stdin, files, header.mode)
        for header, stdin, files in zip(headers, parts[1::3], parts[2::3], strict=True)
    ]
