"""`askmesh.Executor` on real nodes. Needs bubblewrap, and a package index for cloudpickle."""

import asyncio
import gc
import itertools
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import ContextVar
from operator import add
from pathlib import Path
from types import SimpleNamespace

import pytest

from askmesh import AskmeshError, Executor, UsageError
from askmesh.client.functions import maps
from tests.support.cli import cli
from tests.support.pools import blocking_testnet

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def pool(mesh):
    with Executor(home=mesh.home) as pool:
        yield pool


def jobs(mesh):
    """Those that the pools have bought."""
    with closing(sqlite3.connect(f"{mesh.home}/state.db")) as db:
        rows = db.execute("SELECT label, status FROM purchases WHERE part_of IS NOT NULL")
        return [SimpleNamespace(label=label, status=status) for label, status in rows]


def command(mesh, *words):
    return asyncio.run(cli(mesh.home, *words))


def script(mesh, text):
    start = "import time\nfrom askmesh import Executor\n"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", start + text],
        env={**os.environ, "ASKMESH_HOME": str(mesh.home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def until(is_so):
    while not is_so():
        time.sleep(0.05)


def test_a_modules_globals_are_the_callers_unless_the_initializer_sets_them(mesh, tmp_path):
    (tmp_path / "mine.py").write_text("""
import os
SCALE, MODEL, TABLE = 1, int("0"), []
def start():
    global MODEL
    MODEL = SCALE_AT_START
def f(n): return n * SCALE + MODEL + len(TABLE)
def mode(): return os.environ.get("ZZ_MODE"), os.environ.get("ZZ_OTHER")
""")
    text = f"""
import os, sys; sys.path.insert(0, {str(tmp_path)!r})
import mine
os.environ.update(ZZ_MODE="fast", ZZ_OTHER="private")
mine.SCALE_AT_START, mine.SCALE = 100, 10
with Executor(initializer=mine.start, key="globals") as pool:
    first = pool.map(mine.f, [1, 2])
    mine.SCALE, mine.TABLE = 20, list(range(500_000))
    print(list(first), pool.submit(mine.f, 1).result(), pool.submit(mine.mode).exception().message)
for mode in "fast", "slow":
    with Executor(env={{"ZZ_MODE": mode, "ZZ_OTHER": None}}, key="globals") as pool:
        print(pool.submit(mine.mode).result())
"""
    stdout, stderr = script(mesh, text).communicate()
    assert stdout.startswith("[110, 120] 500120 the code reads the environment variable"), stderr
    assert stdout.splitlines()[1:] == ["('fast', None)", "('slow', None)"]


def test_many_calls_from_many_threads_are_few_jobs(mesh, pool):
    def burst(start):
        futures = [pool.submit(add, n, 1) for n in range(start, start + 1000)]
        return [future.result() for future in futures]

    before = len(jobs(mesh))
    with ThreadPoolExecutor(4) as threads:
        found = list(itertools.chain(*threads.map(burst, range(0, 4000, 1000))))
    assert found == list(range(1, 4001))
    assert len(jobs(mesh)) - before < 400
    assert pool.cost_msat > 0 and pool._max_workers >= 2


def test_a_call_takes_more_small_values_than_a_task_could_hold(pool):
    parts = [pool.submit(bytes.ljust, b"%d" % n, 16_000) for n in range(2200)]
    assert pool.submit(lambda parts: sum(map(int, parts)), parts).result() == sum(range(2200))


def test_an_endless_map_is_read_only_so_far_ahead(mesh):
    inputs, few = itertools.count(), itertools.count()
    with Executor(home=mesh.home) as pool:
        results = pool.map(abs, inputs)
        assert list(itertools.islice(results, 20_000)) == list(range(20_000))
        buffered = pool.map(abs, few, buffersize=3)
        assert next(buffered) == 0
    assert next(inputs) <= 20_001 + maps.WINDOW and next(few) == 4
    with pytest.raises(RuntimeError, match="shut down"):
        list(results)


def test_memory_is_level_over_a_million_calls(mesh):
    text = """
import resource
with Executor(budget_msat=10**9) as pool:
    for n, value in enumerate(pool.map(abs, range(0, -1_000_000, -1)), 1):
        assert value == n - 1
        if n in (200_000, 1_000_000):
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""
    early_mb, last_mb = map(int, script(mesh, text).communicate()[0].split())
    assert last_mb - early_mb < 20


def test_submit_waits_while_the_open_calls_hold_too_much(pool, monkeypatch):
    monkeypatch.setattr("askmesh.client.functions.pool._HELD_BYTES", 1_000_000)
    futures = []
    for _ in range(60):
        futures.append(pool.submit(lambda data: time.sleep(0.05) or len(data), os.urandom(100_000)))
        assert sum(not future.done() for future in futures) < 25
    assert [future.result() for future in futures] == [100_000] * 60


def test_a_map_that_is_not_read_still_runs(mesh, monkeypatch, capsys):
    monkeypatch.setattr(maps, "WINDOW", 8)
    with Executor(home=mesh.home) as pool:
        pool.map(print, range(50))
        kept = pool.map(abs, iter(range(50)))
    assert sorted(map(int, capsys.readouterr().out.split())) == list(range(50))
    assert list(kept) == list(range(50))


def test_prints_are_not_tied_to_the_notebook_cell_that_made_the_pool(mesh, monkeypatch):
    cell, shown = ContextVar("cell", default="latest"), []
    stream = SimpleNamespace(write=lambda text: shown.append((cell.get(), text)))
    stream.flush = stream.isatty = bool
    cell.set("first")
    with Executor(home=mesh.home) as pool, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        pool.submit(print, "hello").result()
    assert shown == [("latest", "hello\n")]


def test_a_node_fetches_a_batch_while_that_waits_for_a_core():
    def cached(node):
        return [one for one in Path(node.home).glob("blobs/*") if len(one.name) == 64]

    def sleeps(net):
        return any(job.label == "sleep" and job.status == "running" for job in jobs(net))

    with blocking_testnet(1) as net:
        first, second = (Executor(home=net.home, cpus=os.cpu_count()) for _ in range(2))
        with first, second:
            second.submit(int).result()
            first.submit(time.sleep, 999)
            until(lambda: sleeps(net))
            waiting = second.submit(max, *map(os.urandom, [1000] * 100))
            try:
                until(lambda: cached(net.nodes[0]))
                assert not waiting.done()
            finally:
                command(net, "cancel", first.id)
            assert len(waiting.result()) == 1000


def test_a_callback_may_submit_and_wait(pool):
    found, done = [], threading.Event()

    def callback(future):
        found.append(pool.submit(len, future.result()).result())
        done.set()

    pool.submit(bytes, 1_000_000).add_done_callback(callback)
    assert done.wait(200) and found == [1_000_000]


async def test_asyncio_gets_values_and_refusals(pool):
    loop = asyncio.get_running_loop()
    assert await loop.run_in_executor(pool, add, 1, 2) == 3
    with pytest.raises(AskmeshError, match="trust"):
        await asyncio.wrap_future(pool.submit(lambda: (os.urandom(1_000_000), len)))


def test_futures_as_arguments_stay_in_the_mesh(mesh):
    def fetched_bytes():
        return sum(path.stat().st_size for path in Path(mesh.home).glob("blobs/*"))

    before = fetched_bytes()
    with Executor(home=mesh.home) as pool:
        parts = [pool.submit(os.urandom, 2_000_000) for _ in range(3)]
        total = pool.submit(lambda named: sum(map(len, named["parts"])), {"parts": parts})
        function = pool.submit(lambda: lambda n: n + 1)
        assert pool.submit(lambda f, n: f(n), function, pool.put(1)).result() == 2
        assert total.result() == 6_000_000 and parts[0].exception() is None
    assert fetched_bytes() < before + 100_000
    assert [len(part.result()) for part in parts] == [2_000_000] * 3
    assert fetched_bytes() >= before + 6_000_000


def test_a_call_fails_with_the_future_that_it_needs(pool):
    with pytest.raises(ZeroDivisionError):
        pool.submit(abs, pool.submit(abs, pool.submit(divmod, 1, 0))).result()
    waiting = pool.submit(str, pool.submit(time.sleep, 2))
    dependent = pool.submit(len, waiting)
    assert waiting.cancel() and wait([waiting], 0).done
    with pytest.raises(CancelledError):
        dependent.result()


def test_a_crash_or_a_timeout_fails_alone(mesh):
    def work(n):
        return os._exit(3) if n == 40 else time.sleep(999) if n == 60 else n

    with Executor(home=mesh.home, timeout_s=5) as pool:
        futures = [pool.submit(work, n) for n in range(100)]
    failed = {n: one.exception().code for n, one in enumerate(futures) if one.exception()}
    assert failed == {40: "crash", 60: "timeout"}


def test_one_budget_bounds_all_calls(mesh):
    def spin():
        while True:
            pass

    with Executor(home=mesh.home, budget_msat=12) as pool:
        for future in [pool.submit(spin) for _ in range(5)]:
            assert "budget_msat" in str(future.exception())
    assert 0 < pool.cost_msat <= 12


def test_a_rerun_with_a_key_pays_only_for_what_is_missing(mesh):
    def run(count, join=lambda parts: b"".join(parts)):
        with Executor(home=mesh.home, key="rerun") as pool:
            parts = [pool.submit(os.urandom, 8) for _ in range(count)]
            joined = pool.submit(join, parts)
        assert len({part.result() for part in parts}) == count
        return joined.result(), pool.cost_msat

    first, cost_msat = run(20)
    assert cost_msat and run(20) == (first, 0)
    assert run(21)[0].startswith(first)
    assert run(20, lambda parts: b"".join(parts)[::-1])[0] == first[::-1]


@pytest.mark.parametrize("count", [1, 6])
def test_a_budget_for_about_two_calls_completes_some(mesh, count):
    def burn():
        until = time.process_time() + 1
        while time.process_time() < until:
            pass

    with Executor(home=mesh.home) as pool:
        pool.submit(burn)
    with Executor(home=mesh.home, budget_msat=pool.cost_msat * 5 // 2) as pool:
        pool.submit(int).result()
        futures = [pool.submit(burn) for _ in range(count)]
    assert any(future.exception() is None for future in futures)


def test_a_rerun_with_a_key_tries_failed_calls_again(mesh):
    def fail():
        raise OSError(os.urandom(8).hex())

    def run(**keywords):
        with Executor(home=mesh.home, key="again", **keywords) as pool:
            return pool.submit(fail), pool.submit(os.urandom, 8)

    (failed, drawn), (failed_again, drawn_again) = run(), run(memory_bytes=2**29)
    assert str(failed.exception()) != str(failed_again.exception())
    assert drawn.result() == drawn_again.result()
    assert "no label moon" in str(run(on="moon")[1].exception())


def test_max_workers_bounds_the_calls_that_run_at_once(mesh):
    def span(_):
        return time.time(), time.sleep(0.2) or time.time()

    with Executor(1, home=mesh.home) as pool:
        spans = sorted(pool.map(span, range(6)))
        assert pool._max_workers == 1
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


def test_an_initializer_runs_once_in_each_worker_and_sets_its_globals(mesh):
    text = """
BASE, STARTS = None, []
def start(base):
    global BASE
    BASE = base
    STARTS.append(base)
def work(n):
    return BASE + n, len(STARTS)
for base in (10, 20):
    with Executor(2, initializer=start, initargs=(base,), key="started") as pool:
        print(list(pool.map(work, range(99))) == [(base + n, 1) for n in range(99)])
with Executor(initializer=divmod, initargs=(1, 0)) as pool:
    print(type(pool.submit(int).exception()).__name__)
"""
    assert script(mesh, text).communicate()[0] == "True\nTrue\nZeroDivisionError\n"


def test_the_caller_is_told_that_files_do_not_travel(pool, tmp_path, capsys):
    (mine := tmp_path / "mine.csv").touch()
    assert "none of your files" in pool.submit(Path.read_text, mine).exception().__notes__[0]
    assert "none of your files" in pool.submit(Path.mkdir, Path("/cache")).exception().__notes__[0]
    assert "wrote" not in capsys.readouterr().err
    for name in ("plot.png", "other.png"):
        pool.submit(Path.touch, Path(name)).result()
    said = capsys.readouterr().err
    assert "a call wrote plot.png on its node" in said and "other.png" not in said


def test_a_rerun_takes_up_what_a_killed_run_left(mesh):
    text = """
with Executor(key="killed") as pool:
    future = pool.submit(lambda: time.sleep(6) or "slept")
    print(future.result(), pool.cost_msat)
"""
    first = script(mesh, text)
    until(lambda: any("lambda" in job.label and job.status == "running" for job in jobs(mesh)))
    first.kill()
    first.communicate()
    assert script(mesh, text).communicate()[0] == "slept 0\n"


def test_calls_are_waited_for_at_exit(mesh):
    text = "Executor().submit(lambda: time.sleep(1) or print('a'))\n"
    text += "pool = Executor()\npool.submit(print, 'a')"
    out, err = script(mesh, text).communicate()
    assert out == "a\na\n" and "Traceback" not in err


@pytest.mark.parametrize("start", ["with Executor() as pool:", "for pool in [Executor()]:"])
@pytest.mark.parametrize("end", ["time.sleep(999)", "pass"])
def test_ctrl_c_leaves_no_job_running(mesh, start, end):
    child = script(mesh, f"{start}\n pool.map(time.sleep, [999] * 20)\n {end}")
    until(lambda: any(job.label == "sleep" and job.status == "running" for job in jobs(mesh)))
    child.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in child.communicate()[1]
    assert not [job for job in jobs(mesh) if job.status == "running"]


def test_a_pool_that_is_dropped_finishes_and_closes(mesh):
    before = set(threading.enumerate())
    future = Executor(home=mesh.home).submit(add, 1, 2)
    gc.collect()
    assert future.result() == 3
    until(lambda: all(one in before or "askmesh" not in one.name for one in threading.enumerate()))


def test_errors_say_what_to_change(mesh):
    with pytest.raises(UsageError, match="cpus"):
        Executor(home=mesh.home, cpus=0)
    with Executor(home=mesh.home, on="moon") as pool:
        for future in [pool.submit(abs, n) for n in range(3)]:
            assert "has no label moon (see `on`)" in str(future.exception())
    with Executor(home=mesh.home, packages=["cloudpickle<0"]) as pool:
        assert "cloudpickle" in str(pool.submit(abs, 1).exception())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_node_that_dies_or_stalls_changes_no_answer(how, capsys):
    def work(n):
        time.sleep(0.03)
        print(n)
        return n

    with blocking_testnet(2) as net, Executor(home=net.home) as pool:
        results = pool.map(work, range(300))
        found = list(itertools.islice(results, 100))
        os.kill(net.nodes[0].pid, how)
        assert found + list(results) == list(range(300))
        net.wait(net.nodes[0].kill())
    assert sorted(map(int, capsys.readouterr().out.split())) == list(range(300))


def test_a_node_that_dies_between_map_and_reduce_changes_no_answer():
    with blocking_testnet(2) as net, Executor(home=net.home) as pool:
        parts = [pool.submit(lambda n: time.sleep(0.1) or bytes([n]) * 10**7, n) for n in range(20)]
        wait(parts)
        sums = [pool.submit(lambda part: time.sleep(0.2) or sum(part), part) for part in parts]
        wait(sums, return_when=FIRST_COMPLETED)
        net.wait(net.nodes[0].kill())
        assert pool.submit(sum, sums).result() == sum(range(20)) * 10**7
        assert sum(path.stat().st_size for path in Path(net.home).glob("blobs/*")) < 1_000_000


def test_a_value_that_the_blob_server_has_lost_is_sent_again(mesh, pool):
    def lose_blobs():
        stored = [one for one in Path(mesh.home, "hub").rglob("*") if len(one.name) == 64]
        assert stored
        for path in stored:
            path.unlink()

    future = pool.submit(os.urandom, 1_000_000)
    wait([future])
    lose_blobs()
    assert list(pool.map(lambda data: time.sleep(1) or len(data), [future] * 4)) == [10**6] * 4
    lose_blobs()
    assert len(future.result()) == 1_000_000


def test_a_pool_is_one_job_with_each_call_and_its_ending(mesh):
    with Executor(home=mesh.home) as pool:
        futures = [pool.submit(divmod, 1, n - 70) for n in range(300)]
    assert isinstance(futures[70].exception(), ZeroDivisionError)
    job = command(mesh, "jobs", "--json").json[0]
    assert (job["id"], job["label"], job["cost_msat"]) == (pool.id, "divmod", pool.cost_msat)
    assert (job["batch"]["total"], job["batch"]["counts"]) == (300, {"completed": 299, "failed": 1})
    calls = list(map(json.loads, command(mesh, "get", pool.id, "--json").stdout.splitlines()))
    assert [n for n, call in enumerate(calls) if call["error"]] == [70]
    assert calls[70]["error"]["message"].startswith("ZeroDivisionError")


def test_another_process_cancels_a_pool(mesh, pool):
    future = pool.submit(time.sleep, 999)
    until(future.running)
    assert command(mesh, "cancel", pool.id, "--json").json["status"] == "cancelled"
    for one in (future, pool.submit(add, 1, 2)):
        with pytest.raises(CancelledError):
            one.result()
