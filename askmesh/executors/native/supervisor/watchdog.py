"""Ends the running item when it passes a limit. Its threads are free to use any core."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from askmesh.executors.native.supervisor import usage
from askmesh.executors.native.supervisor.messages import Instructions, Limit
from askmesh.limits import MIB

_OFTEN_S, _SELDOM_S, _RAREST_S = 0.03, 0.2, 2.0
_MIN_FREE_DISK_BYTES = 512 * MIB


def _kill_job() -> None:
    """Every process in the sandbox but the supervisor."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)


class Watch:
    """One item under its limits."""

    def __init__(self, instructions: Instructions, deadline: float, given_bytes: int) -> None:
        self.limit: Limit | None = None
        self._instructions = instructions
        self._deadline = min(deadline, time.monotonic() + instructions.item_timeout_s)
        self._disk_bytes = instructions.disk_bytes + given_bytes
        # The node keeps room for itself, even if a job holds space where no walk can find it.
        self._floor_bytes = min(_MIN_FREE_DISK_BYTES, usage.free_disk_bytes() // 2)
        self._mapped_bytes, self._mapped_at = 0, 0.0
        self._layout: dict[str, int] = {}
        self._lock = threading.Lock()
        self._running = True

    def end(self, limit: Limit | None) -> None:
        """Only the first call counts, so that a late measurement cannot end the next item."""
        with self._lock:
            if self._running:
                self._running, self.limit = False, limit
                _kill_job()

    def end_with(self, status: int) -> None:
        """The command has ended, perhaps over a limit that the kernel enforces."""
        if status > 0:
            self.check_processes()  # a refused fork may be why it failed
        self.end("disk" if status == -signal.SIGXFSZ else None)

    def check_processes(self) -> None:
        pids = usage.process_ids()
        if time.monotonic() > self._deadline:
            self.end("time")
        elif usage.thread_count(pids) > self._instructions.processes:
            self.end("processes")
        elif usage.exceeds_memory(pids, self._instructions.memory_bytes, self._mapped_bytes):
            self.end("memory")

    def check_storage(self) -> None:
        self._measure_mappings()
        used = usage.disk_bytes(self._instructions.mounts)
        if used > self._disk_bytes or usage.free_disk_bytes() < self._floor_bytes:
            self.end("disk")

    def _measure_mappings(self) -> None:
        """A process with numpy has hundreds, and listing them costs more than all other checks."""
        pids, now = usage.process_ids(), time.monotonic()
        layout = usage.address_layout(pids)
        if layout != self._layout or now - self._mapped_at > _RAREST_S - _SELDOM_S:
            self._layout, self._mapped_at = layout, now
            self._mapped_bytes = usage.shared_mapping_bytes(pids)


class Watchdog:
    def __init__(self) -> None:
        self.watch: Watch | None = None
        for check in (
            (Watch.check_processes, _OFTEN_S, 0.1),
            (Watch.check_storage, _SELDOM_S, _RAREST_S),
        ):
            threading.Thread(target=self._repeat, args=check, daemon=True).start()

    def _repeat(self, check: Callable[[Watch], None], least_s: float, most_s: float) -> None:
        """A costly check runs less often. If one fails, the job must not go on unwatched."""
        try:
            while True:
                start_s = time.thread_time()
                if watch := self.watch:
                    check(watch)
                time.sleep(min(max(least_s, 50 * (time.thread_time() - start_s)), most_s))
        finally:
            os._exit(1)
