"""Runs a job's items one after another, and reports on them. When it ends, the sandbox does."""

import marshal
import os
import select
import time
from contextlib import suppress
from functools import cache

from askmesh.executors.mapped_files import map_file
from askmesh.executors.native.supervisor import usage
from askmesh.executors.native.supervisor.folder import Files, JobFolder
from askmesh.executors.native.supervisor.links import lost_links_note
from askmesh.executors.native.supervisor.messages import (
    CPU,
    CPU_INTERVAL_S,
    ENDED,
    FOLDER,
    STDERR,
    STDOUT,
    Instructions,
    Limit,
    Span,
    framed,
)
from askmesh.executors.native.supervisor.privileges import drop_privileges, restrict_thread
from askmesh.executors.native.supervisor.process import CommandProcess, what_is_missing
from askmesh.executors.native.supervisor.watchdog import Watch, Watchdog
from askmesh.limits import MAX_FILES, MAX_OUTPUT_BYTES, MAX_STDERR_BYTES
from askmesh.protocol.folder_changes import apply_changes
from askmesh.protocol.packs import pack_parts, unpack_files


def main() -> None:
    JobSupervisor(*enter_sandbox()).run()
    os._exit(0)


def enter_sandbox() -> tuple[Instructions, Watchdog]:
    """Reads the node's instructions, and puts this process under their limits."""
    with open(0, "rb", closefd=False) as file:
        instructions = Instructions(*marshal.loads(file.read()))
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # the listing's own descriptor
            os.set_inheritable(int(fd), int(fd) in instructions.passed_fds)
    drop_privileges(instructions)
    watchdog = Watchdog()
    restrict_thread(instructions)
    os.chdir(FOLDER)
    os.environ["PATH"] = instructions.env["PATH"]  # where posix_spawnp looks
    return instructions, watchdog


class JobSupervisor:
    def __init__(self, instructions: Instructions, watchdog: Watchdog) -> None:
        self._instructions = instructions
        self._watchdog = watchdog
        self._deadline = time.monotonic() + instructions.timeout_s
        self._mapped = cache(map_file)
        self._stop = select.poll()
        self._stop.register(instructions.channel_fd, select.POLLIN)
        self._channel = os.fdopen(instructions.channel_fd, "wb")
        self._stdout = os.fdopen(instructions.stdout_fd, "wb")
        self._files = os.fdopen(instructions.files_fd, "wb")
        self._stdout_bytes = self._files_bytes = self._file_count = 0
        self._stderr = b""
        self._cpu_s = 0.0

    def run(self) -> None:
        """An item that the result has no room for is left out, with those after it."""
        shared = unpack_files(self._input(self._instructions.files))
        changes = self._instructions.changes
        apply_changes(shared, map(self._input, changes or ()))
        folder = JobFolder(self._instructions, shared)
        shared_bytes = usage.given_disk_bytes(shared)
        for index, (argv, stdin, pack, *_) in enumerate(self._instructions.items):
            if index and (self._stop.poll(0) or time.monotonic() > self._deadline):
                return
            own = unpack_files(self._input(pack))
            self._stderr = b""
            given_bytes = shared_bytes + usage.given_disk_bytes(own)
            try:
                folder.prepare(index, own)
                process = CommandProcess(argv, self._instructions.env, self._input(stdin))
            except OSError as error:
                self._report_unstarted(argv[0], error)
                continue
            limit, cpu_s = self._follow(index, process, given_bytes)
            returned = folder.results() if changes is None else folder.changes()
            if returned.lost_links:
                self._output(index, STDERR, lost_links_note(returned.lost_links))
            fits = self._store(returned.files) and limit != "output"
            if index and not fits:
                self._send(CPU, self._cpu_s)
                return
            assert process.status is not None
            self._report(process.status, True, limit, cpu_s, returned.left_out, returned.stats)
            if not fits:
                return

    def _follow(
        self, index: int, process: CommandProcess, given_bytes: int
    ) -> tuple[Limit | None, float]:
        meter, due = usage.CpuMeter(), time.monotonic() + CPU_INTERVAL_S
        watch = self._watchdog.watch = Watch(self._instructions, self._deadline, given_bytes)
        while process.status is None:
            for stream, chunk in process.wait():
                self._output(index, stream, chunk)
            if self._stdout_bytes > MAX_OUTPUT_BYTES:
                watch.end("output")
            elif self._stop.poll(0):
                watch.end("stopped")
            if time.monotonic() > due:
                self._send(CPU, self._cpu_s + meter.read())
                due = time.monotonic() + CPU_INTERVAL_S
        watch.end_with(process.status)
        self._watchdog.watch = None
        for stream, chunk in process.finish():
            self._output(index, stream, chunk)
        cpu_s = meter.read()
        self._cpu_s += cpu_s
        return "output" if self._stdout_bytes > MAX_OUTPUT_BYTES else watch.limit, cpu_s

    def _output(self, index: int, stream: str, chunk: bytes) -> None:
        if stream == STDOUT:
            room = max(MAX_OUTPUT_BYTES - self._stdout_bytes, 0)
            self._stdout_bytes += len(chunk)
            self._stdout.write(chunk := chunk[:room])
        else:
            self._stderr = (self._stderr + chunk)[-MAX_STDERR_BYTES:]
        if self._instructions.stream and chunk:
            self._send(stream, index, chunk)

    def _store(self, files: Files) -> bool:
        parts = pack_parts(files.items())
        size = self._files_bytes + sum(map(len, parts))
        self._file_count += len(files)
        if size > MAX_OUTPUT_BYTES or self._file_count > MAX_FILES:
            return False
        self._files.writelines(parts)
        self._files_bytes = size
        return True

    def _report_unstarted(self, program: str, error: OSError) -> None:
        """With the exit codes that a shell gives. It is not streamed: another node may run it."""
        is_missing = isinstance(error, FileNotFoundError)
        cause = what_is_missing(program) if is_missing else error
        self._stderr = f"{cause}\n".encode(errors="replace")
        self._report(127 if is_missing else 126, False, None, 0.0, None, ())

    def _report(
        self,
        status: int,
        started: bool,
        limit: Limit | None,
        cpu_s: float,
        left_out: str | None,
        stats: tuple[tuple[int, int], ...],
    ) -> None:
        """Sends where the item's output and files end, and the start of its `CommandEnding`."""
        self._stdout.flush()
        self._files.flush()
        ends = min(self._stdout_bytes, MAX_OUTPUT_BYTES), self._files_bytes
        exit_code, signal = (status, None) if status >= 0 else (None, -status)
        fields = exit_code, signal, started, limit, cpu_s, self._stderr, left_out, stats
        self._send(ENDED, self._cpu_s, *ends, *fields)

    def _send(self, *message: object) -> None:
        self._channel.write(framed(*message))
        self._channel.flush()

    def _input(self, span: Span) -> memoryview:
        fd, start, end = span
        return self._mapped(fd)[start:end]
