"""What a node and its child processes say to each other. It is plain data, never a pickle."""

import marshal
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

Source = bytes | str
"""The bytes themselves, or the path of a file that holds them."""
Chunks = Sequence[bytes | bytearray | memoryview]

FRAME = struct.Struct("<QQQ")
"""The sizes of a message, and of the output and the files that follow it."""


class RunRequest(NamedTuple):
    """Asks a worker to run a job. The answer ends with a `RunReport`.

    Before that come fuel readings, and names of streams, each with the next of its output.
    The node stops a job by closing its own side for writing.
    """

    compiled: str
    runtime: str | None
    script: Source
    input: Source
    files: Source
    args: tuple[str, ...]
    env: dict[str, str]
    fingerprint: bytes
    seed: int
    start_ns: int
    memory_bytes: int
    fuel: int
    item_fuel: int | None
    streams: bool = False
    changes: tuple[Source, ...] | None = None
    script_path: str | None = None
    packages: Source = b""
    file_times: tuple[int, ...] = ()


class RunReport(NamedTuple):
    fuel_used: int = 0
    error: tuple[str, str] | None = None
    exit_code: int | None = None
    stderr: bytes = b""


NOT_COMPILED = "not_compiled"
"""The error with which a worker asks for the module to be compiled first."""
NO_IMAGE = "no_image"
"""The error with which a worker asks for the image that its message names."""
GAVE_WAY = "gave_way"
"""The error of a compiler in the background that has left its work to one that a job waits for."""
STOPPED = "stopped"
"""The error of a run that its node has stopped."""

Message = tuple[Any, ...] | int | str


class CompileRequest(NamedTuple):
    """Asks a compiler for a module, or for an image. The answer is a `RunReport`."""

    source: Source
    sha256: str
    compiled: str
    cpu_s: int
    cache_bytes: int
    cache_age_s: int
    image: str | None = None
    in_background: bool = False


def frame(message: Message, output_bytes: int = 0, files_bytes: int = 0) -> bytes:
    data = marshal.dumps(tuple(message) if isinstance(message, tuple) else message)
    return FRAME.pack(len(data), output_bytes, files_bytes) + data


def send(stream: BinaryIO, message: Message, output: Chunks = (), files: Chunks = ()) -> None:
    stream.write(frame(message, sum(map(len, output)), sum(map(len, files))))
    stream.writelines(output)
    stream.writelines(files)
    stream.flush()


def receive(stream: BinaryIO) -> Any:
    """The node's next message, or None once it has gone."""
    header = stream.read(FRAME.size)
    return marshal.loads(stream.read(FRAME.unpack(header)[0])) if header else None
