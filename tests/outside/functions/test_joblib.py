"""joblib and scikit-learn on real nodes. Needs bubblewrap and a package index."""

import gc
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

import askmesh.joblib  # noqa: F401
from askmesh import AskmeshError
from askmesh.home import Home
from askmesh.settings.file import update_toml
from tests.support.package_index import wheel_of
from tests.support.pools import blocking_testnet

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def backend(mesh):
    with parallel_config(backend="askmesh", home=mesh.home) as config:
        yield config["backend"]
    config["backend"].executor.shutdown()


@pytest.mark.parametrize("return_as", ["list", "generator"])
def test_a_loop_gives_the_answer_at_home(backend, return_as):
    def square(n):
        return None if "askmesh.client" in sys.modules else n**2  # only a worker lacks it

    found = Parallel(return_as=return_as)(delayed(square)(n) for n in range(200))
    assert list(found) == [n**2 for n in range(200)]


def test_a_nested_loop_is_sequential_and_a_worker_has_no_client(backend):
    def inside():
        total = sum(Parallel(n_jobs=-1)(delayed(abs)(-n) for n in range(4)))
        return total, effective_n_jobs(-1), "askmesh.client" in sys.modules

    assert Parallel()([delayed(inside)()]) == [(6, 1, False)]


def test_an_error_cancels_the_rest(backend):
    with pytest.raises(ZeroDivisionError):
        Parallel()([delayed(divmod)(1, 0), *[delayed(time.sleep)(9999)] * 9])
    assert Parallel()([delayed(abs)(-1)]) == [1]
    backend.executor.shutdown()  # which would wait for a sleeper


def failing_inputs():
    yield from (delayed(abs)(n) for n in range(100, 140))
    raise ZeroDivisionError


@pytest.mark.parametrize("n_jobs", [2, -1])
@pytest.mark.parametrize("cause", ["task", "inputs", "break"])
@pytest.mark.filterwarnings("ignore:.*tasks:UserWarning")
def test_a_parallel_that_has_failed_gives_only_its_next_loops_values(backend, n_jobs, cause):
    with Parallel(n_jobs, return_as="generator") as parallel:
        for zero in range(15):
            if cause == "break":
                values = parallel(delayed(abs)(n) for n in range(100, 900))
                list(islice(values, zero + 1))
                values.close()
            else:
                tasks = (delayed(divmod)(1, n - zero) for n in range(90))
                with pytest.raises(ZeroDivisionError):
                    list(parallel(tasks if cause == "task" else failing_inputs()))
            assert list(parallel(delayed(abs)(-n) for n in range(5))) == list(range(5))


def test_a_failure_while_the_first_tasks_are_read_leaves_none_for_the_next_loop(backend):
    def tasks():
        for n in range(10**6):
            time.sleep(0.002)
            yield delayed(divmod)(1, n)

    with Parallel(4, pre_dispatch="all", batch_size=1) as parallel:
        for _ in range(40):
            with pytest.raises(ZeroDivisionError):
                parallel(tasks())
            assert parallel([delayed(abs)(-1)]) == [1]


def test_one_loop_may_feed_another(backend):
    first = Parallel(2, return_as="generator")(delayed(abs)(-n) for n in range(300))
    assert Parallel(2)(delayed(pow)(n, 2) for n in first) == [n**2 for n in range(300)]


def test_a_loop_leaves_no_thread_and_no_argument_behind(backend):
    def loop():
        argument = {1}
        assert Parallel()([delayed(bool)(argument)] * 9) == [True] * 9
        return weakref.ref(argument)

    loop()
    before = set(threading.enumerate())
    arguments = [loop() for _ in range(20)]
    for thread in set(threading.enumerate()) - before:
        if thread.name == "askmesh-callbacks":
            while thread.is_alive():
                gc.collect()
                thread.join(0.01)
    assert not any(argument() for argument in arguments)


def test_ctrl_c_ends_a_loop_whose_inputs_block(backend):
    go_on = threading.Event()

    def tasks():
        yield from (delayed(abs)(n) for n in range(100, 104))
        os.kill(os.getpid(), signal.SIGINT)
        go_on.wait()
        yield from (delayed(abs)(n) for n in range(104, 200))

    parallel = Parallel(2)
    with pytest.raises(KeyboardInterrupt):
        parallel(tasks())
    go_on.set()
    assert parallel(delayed(abs)(-n) for n in range(5)) == list(range(5))


@pytest.mark.parametrize("pause_s", [0, 1])
def test_a_program_that_leaves_a_generator_open_exits_quietly(mesh, pause_s, tmp_path):
    (tmp_path / "inputs.py").write_text(
        "import time, joblib\ndef tasks():\n    for n in range(10**6):\n"
        f"        time.sleep({pause_s} * (n > 3))\n        yield joblib.delayed(time.sleep)(0.01)"
    )
    text = f"""
import askmesh.joblib, inputs, joblib
options = dict(backend="askmesh", home={str(mesh.home)!r}, return_as="generator", batch_size=1)
values = joblib.Parallel(2, **options)(inputs.tasks())
print(next(values))
"""
    ended = subprocess.run(
        [sys.executable, "-c", text], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert (ended.returncode, ended.stdout) == (0, "None\n") and "Traceback" not in ended.stderr


def test_a_budget_is_for_all_the_loops_of_a_block(mesh):
    def spin():
        while True:
            pass

    with parallel_config(backend="askmesh", home=mesh.home, budget_msat=12) as config:
        for _ in range(3):
            with pytest.raises(AskmeshError, match="budget_msat"):
                Parallel()([delayed(spin)()])
    assert 0 < config["backend"].executor.cost_msat <= 12


def test_workers_stay_warm_from_one_backend_to_the_next(mesh):
    def count():
        os.calls = getattr(os, "calls", 0) + 1
        return os.calls

    loops = (Parallel(backend="askmesh", home=mesh.home) for _ in range(2 * os.cpu_count() + 1))
    assert any(loop([delayed(count)()]) != [1] for loop in loops)


def test_the_next_backend_does_not_buy_the_environment_again(mesh):
    def resolutions_after_a_loop():
        assert Parallel(backend="askmesh", home=mesh.home)([delayed(abs)(-1)]) == [1]
        with closing(sqlite3.connect(Home(mesh.home).database)) as db:
            query = "SELECT count(*) FROM purchases WHERE label = 'the environment'"
            return db.execute(query).fetchone()[0]

    assert resolutions_after_a_loop() == resolutions_after_a_loop() > 0


def test_a_block_on_other_nodes_gets_the_versions_that_those_have(tmp_path, monkeypatch):
    def version():
        import zz_demo

        return zz_demo.VERSION

    with blocking_testnet(2) as net:
        for node, number in zip(net.nodes, "21", strict=True):
            folder = tmp_path / number
            folder.mkdir()
            (folder / f"zz_demo-{number}-py3-none-any.whl").write_bytes(wheel_of("zz_demo", number))
            net.wait(node.stop())
            native = {"environments_dir": str(folder / "environments")}
            update_toml(
                Home(node.home).config, {"node": {"labels": [f"v{number}"]}, "native": native}
            )
            monkeypatch.setenv("UV_FIND_LINKS", str(folder))
            net.wait(node.start())
        for number in "212":
            with parallel_config("askmesh", home=net.home, on=f"v{number}", packages=["zz_demo"]):
                assert Parallel()([delayed(version)()]) == [number]


@pytest.mark.parametrize("as_method", [False, True])
def test_an_object_that_every_task_has_travels_once(mesh, backend, as_method):
    class Model:
        def predict(self, n):
            time.sleep(0.2)  # so that the tasks make many batches
            return len(vars(self)) + n

    def uploaded_bytes():
        return sum(path.stat().st_size for path in Path(mesh.home).glob("hub/blobs/*"))

    model, before = Model(), uploaded_bytes()
    vars(model).update({f"layer{n}": SimpleNamespace(weights=os.urandom(9000)) for n in range(50)})
    tasks = (
        delayed(model.predict)(n) if as_method else delayed(Model.predict)(model, n)
        for n in range(20)
    )
    assert Parallel()(tasks) == list(range(50, 70))
    assert 450_000 < uploaded_bytes() - before < 4 * 450_000  # with this file's modules


def test_a_rerun_with_a_key_pays_only_for_new_tasks(mesh):
    def draws(count):
        with parallel_config(backend="askmesh", home=mesh.home, key="draws"):
            return Parallel()(delayed(os.urandom)(8 + n) for n in range(count))

    assert draws(5) == draws(8)[:5]


def test_a_grid_search_gives_the_answer_at_home(backend):
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import GridSearchCV

    def search(n_jobs):
        forest = RandomForestClassifier(5, random_state=0)
        found = GridSearchCV(forest, {"max_depth": [1, 4]}, cv=3, n_jobs=n_jobs)
        found.fit(*make_classification(random_state=0))
        return found.best_params_, list(found.cv_results_["mean_test_score"])

    with parallel_config(backend="sequential"):
        at_home = search(1)
    assert search(-1) == at_home and backend.executor.cost_msat > 0
