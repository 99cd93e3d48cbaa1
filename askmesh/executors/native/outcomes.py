"""Turns how a job's commands ended into its outcome and its error."""

import signal
from collections.abc import Sequence

from askmesh.errors import JobFailed, fixed_limit
from askmesh.executors.native.jobs import Limits, NativeJob
from askmesh.executors.native.supervisor.messages import CommandEnding, Limit
from askmesh.limits import MAX_OUTPUT_BYTES, MAX_PATH_BYTES, MIB
from askmesh.ports import Outcome
from askmesh.protocol.native import fuel_for
from askmesh.protocol.packs import pack, unpack
from askmesh.protocol.reports import Failure
from askmesh.protocol.wasm import MAX_ITEM_STDERR_BYTES, Item

_NOT_FOUND = 127
_TOO_MUCH_OUTPUT = (
    f"it wrote over {MAX_OUTPUT_BYTES // MIB} MiB of standard output, which is the most for any "
    "job; split the work, or compress the output"
)


def require_command(endings: Sequence[CommandEnding]) -> None:
    """A command that this node lacks is the node's failure, so that another gets the job."""
    if all(not one.started and one.exit_code == _NOT_FOUND for one in endings):
        raise JobFailed("node", endings[0].stderr.decode(errors="replace").strip())


def keep_single(job: NativeJob, ending: CommandEnding, outcome: Outcome) -> JobFailed | None:
    outcome.output, outcome.files = bytes(ending.stdout), bytes(ending.files) or None
    outcome.stderr, outcome.exit_code = ending.stderr, ending.exit_code
    outcome.stats = ending.stats
    return _error(job, ending)


def keep_batch(
    job: NativeJob, endings: Sequence[CommandEnding], outcome: Outcome
) -> JobFailed | None:
    """An item that was stopped or has no room is left out. With no item left, the job fails.

    An item that is alone will not be run again, so it fails the job and keeps what it wrote.
    """
    entries: list[tuple[str, memoryview]] = []
    files: list[tuple[str, memoryview]] = []
    stats: list[tuple[int, int]] = []
    size, error = 0, None
    for index, ending in enumerate(endings):
        error = _error(job, ending)
        named = [(f"{index}/{path}", content) for path, content in unpack(ending.files)]
        fitting = [file for file in named if len(file[0].encode()) <= MAX_PATH_BYTES]
        if len(fitting) < len(named):
            error = fixed_limit("a path is too long for a batch")
        item = Item(
            fuel_used=fuel_for(ending.cpu_s),
            error=Failure.of(error) if error else None,
            exit_code=ending.exit_code,
            stderr=ending.stderr[-MAX_ITEM_STDERR_BYTES:],
        )
        name = item.encode().decode()
        size += len(pack([(name, b"")])) + len(ending.stdout)
        if size > MAX_OUTPUT_BYTES:
            error = JobFailed("limit", _TOO_MUCH_OUTPUT)
            break
        if ending.limit == "stopped" and len(job.commands) > 1:
            break
        entries.append((name, ending.stdout))
        files += fitting
        own = dict(zip((path for path, _ in named), ending.stats, strict=True))
        stats += [own[path] for path, _ in fitting]
    outcome.output, outcome.files = pack(entries), pack(files) or None
    outcome.stats = tuple(stats)
    is_stopped = endings[0].limit == "stopped"
    return error if is_stopped or not entries else None


def passed_limit(limit: Limit | None, limits: Limits, memory_option: str) -> str | None:
    """The words for a limit on what a sandbox holds, with what raises it."""
    match limit:
        case "memory":
            used = f"{limits.memory_bytes // MIB:,} MiB of memory"
            return f"it used over {used}; raise {memory_option}"
        case "processes":
            ran = f"{limits.processes:,} processes and threads"
            return f"it ran over {ran}; raise `native.processes` on the node"
        case "disk":
            wrote = f"{limits.disk_bytes // MIB:,} MiB, or filled the node's disk"
            return f"it wrote over {wrote}; raise `native.disk_mib` on the node"
    return None


def _error(job: NativeJob, ending: CommandEnding) -> JobFailed | None:
    if passed := passed_limit(ending.limit, job.limits, "--memory"):
        return JobFailed("limit", passed)
    match ending.limit:
        case "output":
            return JobFailed("limit", _TOO_MUCH_OUTPUT)
        case "time" | "stopped":
            return JobFailed("timeout", "it ran out of time; raise --timeout")
    if ending.signal:
        cause = signal.strsignal(ending.signal)
        return JobFailed("exit_code", f"the command was ended by signal {ending.signal} ({cause})")
    if not ending.started:
        return JobFailed("exit_code", f"it cannot start: {ending.stderr.decode().strip()}")
    if ending.exit_code:
        return JobFailed("exit_code", f"the command exited with status {ending.exit_code}")
    return JobFailed("limit", ending.left_out) if ending.left_out else None
