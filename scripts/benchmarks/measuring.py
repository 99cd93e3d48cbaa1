"""Clocks and gauges. A measure is an async function that does checked work and gives a figure."""

import asyncio
import re
import statistics
import time
from pathlib import Path

MB = 2**20
ROUNDS = 5


class WrongOutput(Exception):
    pass


def expect(got, wanted):
    if got != wanted:
        raise WrongOutput(f"got {got!r:.300}, not {wanted!r:.300}")


async def seconds(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def p50_ms(job, count):
    return 1000 * statistics.median([await seconds(job()) for _ in range(count)])


async def in_flight(job, count, width):
    numbers = iter(range(count))

    async def lane():
        for _ in numbers:
            await job()

    await asyncio.gather(*(lane() for _ in range(width)))


async def per_second(job, count, width):
    return count / await seconds(in_flight(job, count, width))


async def in_turns(*measures, rounds=ROUNDS):
    """Each measure's figures. They take turns, so that a slow spell falls on all of them."""
    figures = [[await measure() for measure in measures] for _ in range(rounds)]
    return [list(column) for column in zip(*figures, strict=True)]


async def at_sizes(job, sizes, rounds=3):
    """The seconds that `job(size)` takes at each size, after one run to warm up."""
    await job(sizes[0])
    return await in_turns(*(lambda size=size: seconds(job(size)) for size in sizes), rounds=rounds)


def cpu_seconds(pid):
    # Linux's id for another process's CPU clock. /proc counts only in hundredths of a second.
    return time.clock_gettime(~pid << 3 | 2)


def memory_mb(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / MB


async def peaks_mb(work, *pids):
    """The most memory that each process holds while the work runs."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
    await work
    return [memory_mb(pid, "VmHWM") for pid in pids]
