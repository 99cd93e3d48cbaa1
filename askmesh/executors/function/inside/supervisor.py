"""The first process of a worker's sandbox. It meters each batch, and freezes the worker between."""

import math
import os
import select
import signal
import time
from contextlib import suppress

from askmesh.executors.function.inside.messages import DONE, START, WorkerFiles
from askmesh.executors.mapped_files import map_file
from askmesh.executors.native.supervisor import usage
from askmesh.executors.native.supervisor.folder import JobFolder
from askmesh.executors.native.supervisor.main import enter_sandbox
from askmesh.executors.native.supervisor.messages import (
    CPU,
    CPU_INTERVAL_S,
    ENDED,
    Instructions,
    framed,
)
from askmesh.executors.native.supervisor.process import pidfd_open, reap, spawn
from askmesh.executors.native.supervisor.watchdog import Watch, Watchdog
from askmesh.protocol.packs import unpack_files

_RUNNING_CHECK_MS, _IDLE_CHECK_MS = 1000 * CPU_INTERVAL_S, 250
_IDLE_CPU_S = 0.05  # a thread may be finishing a system call when it is told to stop


def main() -> None:
    WorkerSupervisor(*enter_sandbox()).run()
    os._exit(0)


class WorkerSupervisor:
    def __init__(self, instructions: Instructions, watchdog: Watchdog) -> None:
        self._instructions = instructions
        self._watchdog = watchdog
        self._files = WorkerFiles(*instructions.passed_fds)
        self._channel = instructions.channel_fd
        self._watch = Watch(instructions, math.inf, _lay_out_modules(instructions))
        self._meter = usage.CpuMeter()
        self._billed_s = 0.0
        self._status: int | None = None
        self._poll = select.poll()
        self._poll.register(self._channel, select.POLLIN)

    def run(self) -> None:
        if start := os.read(self._channel, START.size):
            self._spawn()
        while start and self._run_batch(*START.unpack(start)):
            start = self._idle()

    def _spawn(self) -> None:
        (their_go, self._go), (self._done, their_done) = os.pipe(), os.pipe()
        for fd in (their_go, their_done):
            os.set_inheritable(fd, True)
        argv = [*self._instructions.items[0][0], *map(str, (their_go, their_done, *self._files))]
        standard = (os.open(os.devnull, os.O_RDONLY), self._files.stdout, self._files.stderr)
        self._pid = spawn(argv, self._instructions.env, standard)
        # The worker's ends stay open here, so that only its exit says that it has gone.
        self._poll.register(self._done, select.POLLIN)
        self._poll.register(pidfd_open(self._pid), select.POLLIN)

    def _run_batch(self, call_timeout_s: float) -> bool:
        """Whether the worker is still alive."""
        self._watchdog.watch = self._watch
        size = os.fstat(self._files.outcomes).st_size
        os.write(self._go, b".")
        _signal_all(signal.SIGCONT)
        call_began_at = reported_at = time.monotonic()
        while self._status is None:
            ready = dict(self._poll.poll(_RUNNING_CHECK_MS))
            if self._done in ready and self._watch.limit is None:
                _signal_all(signal.SIGSTOP)
                self._watchdog.watch = None
                os.read(self._done, 1)
                self._reap(os.WNOHANG)
                if self._status is None:
                    self._billed_s += self._report(DONE)
                    return True
            now = time.monotonic()
            if size != (size := os.fstat(self._files.outcomes).st_size):
                call_began_at = now
            if self._channel in ready:
                self._watch.end("stopped")
            elif size and now - call_began_at > call_timeout_s:
                self._watch.end("time")
            if now - reported_at >= CPU_INTERVAL_S:
                self._report(CPU)
                reported_at = now
            self._reap(os.WNOHANG)
        self._watch.end_with(self._status)
        self._reap(0)
        self._report(ENDED, self._status, self._watch.limit)
        return False

    def _idle(self) -> bytes:
        """Gives nothing if the worker has ended, or has had a timer thaw it."""
        while not (ready := dict(self._poll.poll(_IDLE_CHECK_MS))):
            if self._meter.read() - self._billed_s > _IDLE_CPU_S:
                return b""
        return os.read(self._channel, START.size) if self._channel in ready else b""

    def _report(self, kind: str, *values: object) -> float:
        cpu_s = self._meter.read() - self._billed_s
        os.write(self._channel, framed(kind, cpu_s, *values))
        return cpu_s

    def _reap(self, options: int) -> None:
        if (status := reap(self._pid, options)) is not None and self._status is None:
            self._status = status


def _lay_out_modules(instructions: Instructions) -> int:
    """Gives the room that they take."""
    fd, start, end = instructions.files
    files = unpack_files(map_file(fd)[start:end])
    JobFolder(instructions, files).prepare(0, {})
    return usage.given_disk_bytes(files)


def _signal_all(number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, number)
