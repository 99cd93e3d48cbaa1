"""joblib and scikit-learn on real nodes. Needs bubblewrap and a package index."""

import os
import sqlite3
import sys
import time
from contextlib import closing

import pytest
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

import askmesh.joblib  # noqa: F401
from askmesh import AskmeshError
from askmesh.home import Home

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
