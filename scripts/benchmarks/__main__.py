"""Runs the benchmarks that are named, or all of one table, and prints Markdown."""

import argparse
import asyncio
import multiprocessing
import sys
import time
import traceback

import uvloop

from scripts.benchmarks import agents, small_jobs
from scripts.benchmarks.isolation import require_loopback_only
from scripts.benchmarks.tables import Target, machine, print_head, print_row

BENCHMARK_S = 600
TARGETS = {
    "echo": small_jobs.echo,
    "rate": small_jobs.rate,
    "map": small_jobs.spread,
    "agent": agents.step,
    "idle": small_jobs.idle,
    "cli": small_jobs.command,
}


async def print_rows(benchmark):
    async with asyncio.timeout(BENCHMARK_S):
        async for row in benchmark():
            print_row(*row.cells())


def run(name, benchmark):
    try:
        uvloop.run(print_rows(benchmark))
    except Exception as error:
        traceback.print_exc()
        print_row(name, f"**failed**: {' '.join(repr(error).split())}")
        sys.exit(1)


def print_table(head, benchmarks, names):
    """Each benchmark has a new process, so that none inherits another's memory."""
    if unknown := set(names) - set(benchmarks):
        sys.exit(f"error: no benchmark {min(unknown)!r}. There are: {', '.join(benchmarks)}.")
    print("Medians, with the least and the most of the rounds. A MB is 2^20 bytes.")
    print_head(*head)
    failed = False
    for name in names or benchmarks:
        process = multiprocessing.Process(target=run, args=(name, benchmarks[name]))
        process.start()
        process.join()
        failed |= process.exitcode != 0
    return not failed


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TARGETS))
    arguments = parser.parse_args()
    require_loopback_only()
    print(machine())
    began = time.monotonic()
    passed = print_table(Target.HEAD, TARGETS, arguments.names)
    print(f"\nThis took {time.monotonic() - began:.0f} s.")
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
