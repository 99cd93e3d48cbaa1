"""What the node and a job's supervisor tell each other."""

import marshal
import struct
from typing import Literal, NamedTuple

FOLDER, OUT, TMP, HOME, SHARED_MEMORY = "/in", "/out", "/tmp", "/home/job", "/dev/shm"
ON_DISK = (FOLDER, OUT, TMP, HOME)

# The supervisor sends a size, then a marshalled tuple: one of these kinds, and its values.
# The node sends nothing, and shuts its side of the channel to stop the job.
SIZE = struct.Struct(">I")
STDOUT, STDERR, CPU, ENDED = "stdout", "stderr", "cpu", "ended"
CPU_INTERVAL_S = 0.1

Limit = Literal["memory", "processes", "disk", "time", "output", "stopped"]
Span = tuple[int, int, int]  # a descriptor, and where the bytes start and end in it
Item = tuple[list[str], Span, Span, int, int]  # the fields of a `Command`


def framed(*message: object) -> bytes:
    data = marshal.dumps(message)  # type: ignore[arg-type]
    return SIZE.pack(len(data)) + data


class Instructions(NamedTuple):
    items: list[Item]
    files: Span
    changes: list[Span] | None
    executable: frozenset[str]
    private: frozenset[str]
    empty_folders: list[str]
    file_times: tuple[int, ...]
    env: dict[str, str]
    mounts: list[str]
    user: int
    seccomp: bytes
    cores: list[int]
    memory_bytes: int
    disk_bytes: int
    processes: int
    timeout_s: float
    item_timeout_s: float
    stream: bool
    channel_fd: int
    stdout_fd: int
    files_fd: int
    passed_fds: list[int]


class CommandEnding(NamedTuple):
    """The node adds `stdout` and `files`, which map deleted files and so take no memory."""

    exit_code: int | None
    signal: int | None
    started: bool  # if not, the exit code is 127 for a missing command and otherwise 126
    limit: Limit | None
    cpu_s: float
    stderr: bytes  # its end
    left_out: str | None  # why a file did not come back
    stats: tuple[tuple[int, int], ...]  # as in a `Report`
    stdout: memoryview
    files: memoryview  # a pack
