"""A native job's limits and its meter. Each flood stops by itself, a little past its limit."""

import asyncio
import os
import secrets

import pytest

from askmesh.executors.native.jobs import Command
from askmesh.limits import MAX_OUTPUT_BYTES, MAX_STDERR_BYTES, MIB
from tests.support.native import files, processes_with, python, text, until

HOLD = "; import time; time.sleep(100)"
BURN = "import time\nwhile time.process_time() < 0.3: pass\n"
FLOODS = {
    "heap": ("memory", python(f"a = b'x' * (100 << 20){HOLD}")),
    "heaps together": (
        "memory",
        python(f"import os; os.fork(); os.fork(); a = b'x' * (25 << 20){HOLD}"),
    ),
    "shared mapping": (
        "memory",
        python(
            f"import mmap; m = mmap.mmap(-1, 100 << 20); "
            f"[m.write(bytes(1 << 20)) for _ in range(100)]{HOLD}"
        ),
    ),
    "shared pages that no process holds": (
        "memory",
        python("""
        import mmap, time
        m = mmap.mmap(-1, 100 << 20)
        for _ in range(100):
            m.write(bytes(1 << 20))
            m.madvise(mmap.MADV_DONTNEED)
        time.sleep(100)"""),
    ),
    "a shared mapping in the place of a private one": (
        "memory",
        python("""
        import mmap, time
        m = mmap.mmap(-1, 100 << 20, mmap.MAP_PRIVATE, mmap.PROT_READ)
        time.sleep(0.5)
        m.close()
        m = mmap.mmap(-1, 100 << 20)
        time.sleep(100)"""),
    ),
    "tmpfs": ("memory", "head -c 100M /dev/zero > /dev/shm/a; sleep 100"),
    "processes": ("processes", "for i in $(seq 80); do sleep 100 & done; wait"),
    "threads": (
        "processes",
        python(
            "import threading, time; "
            "[threading.Thread(target=time.sleep, args=[100]).start() for _ in range(80)]"
        ),
    ),
    "files": ("disk", "for d in /in /out /tmp ~; do head -c 3M /dev/zero > $d/a; done; sleep 100"),
    "closed folder": (
        "disk",
        "mkdir /tmp/a; exec 3>/tmp/a/b; chmod 0 /tmp/a; head -c 12M /dev/zero >&3; sleep 100",
    ),
    "deleted file": ("disk", "exec 3>a; rm a; head -c 12M /dev/zero >&3; sleep 100"),
    "empty files": ("disk", "cd /tmp; seq 3000 | xargs touch; sleep 100"),
}
SMALL = {"memory_bytes": 64 * MIB, "processes": 32, "disk_bytes": 8 * MIB}


@pytest.mark.parametrize("kind", FLOODS)
async def test_a_flood_ends_only_its_own_item(runner, job, kind):
    limit, flood = FLOODS[kind]
    stop, started = asyncio.Event(), asyncio.Event()
    bystander = asyncio.create_task(
        runner.run(
            job("echo up; sleep 140", **SMALL), stop=stop, on_output=lambda *_: started.set()
        )
    )
    await started.wait()
    flooded, following = await runner.run(job(flood, "sleep 0.1; echo fine", **SMALL))
    stop.set()
    assert (await bystander)[0].limit == "stopped"
    assert flooded.limit == limit
    assert text(following) == "fine\n"


@pytest.mark.parametrize(
    "code",
    [
        "m = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE); "
        "n = mmap.mmap(-1, 1 << 37, mmap.MAP_PRIVATE, 0)",
        "a = b'x' * (30 << 20); os.fork(); os.fork()",
        "f = open('/dev/shm/a', 'w+b'); f.truncate(36 << 20); m = mmap.mmap(f.fileno(), 0)\n"
        "for _ in range(36): m.write(bytes(1 << 20))",
    ],
)
async def test_address_space_is_free_and_shared_pages_count_once(run, code):
    assert text(await run(python(f"import mmap, os, time\n{code}\ntime.sleep(0.5)"), **SMALL)) == ""


async def test_a_job_keeps_to_its_cores_and_counts_only_them(run):
    everywhere = os.sched_getaffinity(0)
    code = f"""
        import os
        os.sched_setaffinity(0, {everywhere})
        print(*os.sched_getaffinity(0), os.cpu_count())"""
    assert text(await run(python(code))) == f"{max(everywhere)} 1\n"


async def test_a_timeout_leaves_out_the_items_that_had_not_begun(runner, job):
    (ending,) = await runner.run(job("sleep 100", "true", timeout_s=0.3))
    assert (ending.limit, ending.signal, ending.exit_code) == ("time", 9, None)


async def test_an_item_has_a_timeout_of_its_own(runner, job):
    endings = await runner.run(job("sleep 100", "sleep 100", item_timeout_s=0.1))
    assert [ending.limit for ending in endings] == ["time", "time"]


async def test_a_stopped_job_gives_its_output_and_files_so_far(runner, job):
    stop = asyncio.Event()
    script = "echo half > /out/a; echo so far; sleep 100"
    (ending,) = await runner.run(job(script, "true"), stop=stop, on_output=lambda *_: stop.set())
    assert (ending.limit, ending.stdout, files(ending)) == (
        "stopped",
        b"so far\n",
        {"a": b"half\n"},
    )


async def test_a_cancelled_job_leaves_no_process(runner, job):
    marker = f"100.{secrets.randbelow(10**9)}"
    task = asyncio.create_task(runner.run(job(f"setsid sleep {marker} & wait")))
    await until(lambda: processes_with(marker))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not processes_with(marker)


async def test_output_is_bounded(run):
    ending = await run(Command(["head", "-c", str(MAX_OUTPUT_BYTES + 1), "/dev/zero"]))
    assert (ending.limit, len(ending.stdout)) == ("output", MAX_OUTPUT_BYTES)
    written = b"".join(b"%d\n" % number for number in range(1, 100_001))
    assert (await run("seq 100000 >&2")).stderr == written[-MAX_STDERR_BYTES:]


async def test_cpu_time_counts_orphans_and_killed_processes(run):
    script = '("$0" -Sc "$1" & "$0" -Sc "$2" &) | head -n 2'
    done = f"{BURN}print(flush=True); import os; os.close(1)"
    argv = ["sh", "-c", script, python("").argv[0], done, done + HOLD]
    assert (await run(Command(argv))).cpu_s >= 0.59


async def test_cpu_time_is_reported_as_it_grows(runner, job):
    stop, readings = asyncio.Event(), []

    def meter(seconds):
        readings.append(seconds)
        if seconds > 0.3:
            stop.set()

    (ending,) = await runner.run(job("(while :; do :; done) & wait"), on_cpu=meter, stop=stop)
    assert ending.limit == "stopped"
    assert readings == sorted(readings)
    assert readings[-1] == ending.cpu_s > 0.3
