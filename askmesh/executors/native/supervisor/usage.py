"""Measures what a job's processes use, from the sandbox's own /proc and folders."""

import os
import resource
import stat
from collections.abc import Container
from contextlib import suppress

from askmesh.executors.native.supervisor.messages import ON_DISK, SHARED_MEMORY, TMP
from askmesh.executors.native.supervisor.trees import walk
from askmesh.limits import KIB

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_ANONYMOUS = b" /dev/zero (deleted)"
_BLOCK_BYTES = 4 * KIB  # the least that a name is counted as, so that their number is bounded too


def process_ids() -> list[str]:
    """Without the supervisor, which is process 1."""
    return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def reaped_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class CpuMeter:
    """The CPU time of the processes that start after it is made."""

    def __init__(self) -> None:
        self._start_s = reaped_cpu_s()
        self._live: dict[tuple[str, bytes], int] = {}
        self._gone_ticks = 0
        self._seconds = 0.0

    def read(self) -> float:
        tree_s = reaped_cpu_s() - self._start_s
        live = {}
        for pid in process_ids():
            if fields := _read(f"/proc/{pid}/stat").rpartition(b")")[2].split():
                live[pid, fields[19]] = int(fields[11]) + int(fields[12])
                tree_s += sum(map(int, fields[11:15])) / _TICKS_PER_S
        # The kernel credits nobody with a process whose parent ignores SIGCHLD.
        self._gone_ticks += sum(ticks for key, ticks in self._live.items() if key not in live)
        self._live = live
        seen_s = (self._gone_ticks + sum(live.values())) / _TICKS_PER_S
        self._seconds = max(self._seconds, tree_s, seen_s)
        return self._seconds


def exceeds_memory(pids: list[str], limit_bytes: int, mapped_bytes: int) -> bool:
    """Counts what the kernel cannot drop: neither address space nor cached files.

    `mapped_bytes` is a recent result of `shared_mapping_bytes`, which is slow.
    """
    shared = os.statvfs(SHARED_MEMORY)
    room = limit_bytes - (shared.f_blocks - shared.f_bfree) * shared.f_frsize
    room -= (shared.f_files - shared.f_ffree) * KIB
    names = (b"RssAnon:", b"RssShmem:", b"VmSwap:", b"VmPTE:")
    rough = {path: _sum_fields(_read(f"{path}/status"), names) for path in map(_live_thread, pids)}
    if sum(rough.values()) + mapped_bytes <= room:
        return False
    private = sum(_private_bytes(folder, size) for folder, size in rough.items())
    return private + shared_mapping_bytes(pids) > room


def shared_mapping_bytes(pids: list[str]) -> int:
    """Anonymous ones, at their full size: their pages may show in no process."""
    sizes: dict[bytes, int] = {}
    for pid in pids:
        maps = _read(f"{_live_thread(pid)}/maps")
        for line in maps.split(b"\n") if _ANONYMOUS in maps else ():
            if line.endswith(_ANONYMOUS):
                addresses, _, offset, _, inode = line.split()[:5]
                start, end = (int(address, 16) for address in addresses.split(b"-"))
                sizes[inode] = max(sizes.get(inode, 0), int(offset, 16) + end - start)
    return sum(sizes.values())


def address_layout(pids: list[str]) -> dict[str, int]:
    """The pages that each has mapped besides its private data. A new shared mapping adds some."""
    sizes = {pid: _read(f"{_live_thread(pid)}/statm").split() for pid in pids}
    return {pid: int(pages[0]) - int(pages[5]) for pid, pages in sizes.items() if pages}


def _private_bytes(folder: str, rough_bytes: int) -> int:
    """Slower to find, but counts once the pages that forked processes share."""
    status = _read(f"{folder}/status")
    if b"VmPTE:" not in status:
        return 0  # it has ended
    if rollup := _read(f"{folder}/smaps_rollup"):
        return _sum_fields(rollup + status, (b"Pss_Anon:", b"SwapPss:", b"VmPTE:"))
    return rough_bytes


def _live_thread(pid: str) -> str:
    """A process whose first thread has ended shows its memory only under the others."""
    return f"/proc/{pid}/task/{(_names(f'/proc/{pid}/task') or [pid])[-1]}"


def thread_count(pids: list[str]) -> int:
    return sum(len(_names(f"/proc/{pid}/task")) for pid in pids)


def disk_bytes(mounts: Container[str]) -> int:
    """What the job's folders hold, and the deleted files that it keeps open."""
    sizes, names = {}, 0
    for root in ON_DISK:
        with suppress(OSError):  # the job has just changed a folder's mode
            for entry in walk(root, mounts):
                sizes[entry.status.st_ino] = entry.status.st_blocks * 512
                names += 1
    device = os.stat(TMP).st_dev
    for pid in process_ids():
        for fd in _names(f"/proc/{pid}/fd"):
            with suppress(OSError):
                status = os.stat(f"/proc/{pid}/fd/{fd}")
                if stat.S_ISREG(status.st_mode) and (status.st_dev, status.st_nlink) == (device, 0):
                    sizes[status.st_ino] = status.st_blocks * 512
    return max(sum(sizes.values()), names * _BLOCK_BYTES)


def given_disk_bytes(files: dict[str, memoryview]) -> int:
    return sum(
        len(content) + _BLOCK_BYTES * (path.count("/") + 1) for path, content in files.items()
    )


def free_disk_bytes() -> int:
    status = os.statvfs(TMP)
    return status.f_bavail * status.f_frsize


def _sum_fields(text: bytes, names: tuple[bytes, ...]) -> int:
    return KIB * sum(int(line.split()[1]) for line in text.split(b"\n") if line.startswith(names))


def _read(path: str) -> bytes:
    """Empty if the process has ended."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
