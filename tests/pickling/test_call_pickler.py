"""Functions and arguments reach a worker as they were at the call, and large ones travel once."""

import os
import random
import threading
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from askmesh.errors import UsageError
from askmesh.pickling.calls import CallPickler, SingleUse
from askmesh.pickling.loader import load
from tests.support.pickled_calls import Captured


def rebuilt(call, *values):
    stored = {one.sha256: one.data for one in (*call.shared, *values)}

    def resolve(name):
        return load(stored[name], resolve)

    return load(call.bind([one.sha256 for one in values]), resolve)


def with_futures():
    return CallPickler(lambda one: one if isinstance(one, Future) else None, keyed=True)


def test_a_scripts_code_travels_with_its_globals_as_they_are_at_each_call(tmp_path):
    script = """
        import dataclasses, enum, functools
        K, TABLE = 1, {"a": 1}
        def scaled(n): return n * K
        def indirect(n): return scaled(n)
        def looked_up(): return TABLE["a"]
        class Color(enum.Enum):
            RED = 1
        @dataclasses.dataclass
        class Point:
            x: int
            def far(self): return self.x * K
            @functools.cached_property
            def twice(self): return 2 * self.x
        def made(): return Point(5).far()
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def adder(n): return lambda m: n + m
        old = pickler.share(Point(7))
        submit(lambda: isinstance(old, Point))
        for K in 1, 2, 1:
            TABLE["a"] = K
            submit(indirect, 10), submit(looked_up), submit(made)
        K = 3
        submit(lambda point: [point.far(), Point(1).far()], old)
        submit(adder(1), m=2), submit(functools.partial(scaled, 2)), submit(Point(3).far)
        submit(fib, 50), submit(lambda p, c: [p.twice, c is Color.RED], Point(4), Color.RED)
    """
    assert Captured(tmp_path, script).answers() == [
        *(True, 10, 1, 5, 20, 2, 10, 10, 1, 5),
        *([21, 3], 3, 6, 9, 12586269025, [8, True]),
    ]


LARGE = {
    "bytes": lambda: bytearray(50_000),
    "array": lambda: np.arange(20_000),
    "frame": lambda: pd.DataFrame({0: range(20_000), 1: "text"}),
    "numbers": lambda: list(range(20_000)),
    "records": lambda: [{"n": n} for n in range(5000)],
}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_a_large_nested_argument_travels_once_until_it_changes(make):
    pickler, value = CallPickler(), make()
    first, second = (pickler.dump(partial(print, [(n, {"x": value})]), ()) for n in (1, 2))
    value[0] = 7
    third = pickler.dump(partial(print, [(3, {"x": value})]), ())
    assert len(first.data) < 500
    assert first.shared == second.shared != third.shared
    assert np.all(rebuilt(third)[0].args[0][0][1]["x"][0] == 7)
    assert not np.all(rebuilt(first)[0].args[0][0][1]["x"][0] == 7)


def test_a_large_argument_of_any_type_is_shared():
    model = SimpleNamespace(rows=[[str(n) * 999] * 2 for n in range(40)])
    call = CallPickler().dump(print, (model, 1))
    assert len(call.data) < 500
    assert rebuilt(call)[1] == (model, 1)


@pytest.mark.parametrize("seed", range(20))
def test_splitting_keeps_which_objects_are_the_same(seed):
    rng = random.Random(seed)
    lists = [[0.5] * rng.choice([0, 100, 3000]) for _ in range(5)]
    targets = [*lists, np.zeros(3000), np.zeros(3000)]
    for _ in range(rng.randrange(6)):
        rng.choice(lists).append(rng.choice(targets))

    def shape(value, seen):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
        return len(value), [shape(one, seen) for one in value if not isinstance(one, float)]

    args = tuple(rng.choices(targets, k=4))
    assert shape(rebuilt(CallPickler().dump(print, args))[1], {}) == shape(args, {})


def test_futures_at_any_depth_are_bound_later():
    pickler, one, two = with_futures(), Future(), Future()
    rows = [*range(9000), two]
    call = pickler.dump(lambda: one, (rows,), {"deep": {"in": [one]}})
    rows.clear()
    assert call.slots == (one, two)
    function, (got,), named = rebuilt(call, pickler.share("one"), pickler.share("two"))
    assert (function(), got[-2:], named) == ("one", [8999, "two"], {"deep": {"in": ["one"]}})
    digests = {pickler.dump(print, (one, two, last)).digest for last in (one, two)}
    assert len(digests) == 2
    with pytest.raises(UsageError, match="cannot hold a future"):
        pickler.share([one])


def test_what_cannot_be_pickled_is_named():
    scope = {"guard": threading.Lock()}
    exec("def work(): return guard", scope)
    with pytest.raises(UsageError, match=r"`guard`, a _thread\.lock that `work` uses"):
        CallPickler().dump(scope["work"], ())
    with pytest.raises(UsageError, match="a generator cannot be sent"):
        CallPickler().dump(print, ([(n for n in "ab")],))


def test_arguments_that_differ_have_different_hashes():
    deep = []
    for _ in range(350):
        deep = [deep]
    twice = [1]
    values = [
        *(1, 1.0, True, "1", b"1", (1,), [1], {1}, frozenset({1}), {1: 1}, 0.0, -0.0, None, deep),
        *([twice, twice], [[1], [1]], {1: 1, 2: 2}, {2: 2, 1: 1}, bytearray(b"1"), len, max),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, int), np.zeros(8)[::2] + 1, np.sin, np.cos),
        *(lambda: 1, lambda: 2, lambda n=1: n, lambda n=2: n, pd.Series([1]), pd.Series([1], [1])),
    ]
    pickler = CallPickler(keyed=True)
    assert len({pickler.dump(print, (one,)).digest for one in values}) == len(values)


def test_the_callers_variables_stay_at_home(monkeypatch):
    monkeypatch.setenv("ZZ_TOKEN", "the user's secret")
    text, raw = os.environ, os.environb
    call = with_futures().dump(lambda: (text, raw), ())
    assert not any(b"secret" in one.data for one in (call, *call.shared))
    function, _, _ = rebuilt(call)
    assert function()[0] is os.environ and function()[1] is os.environb


@pytest.mark.parametrize(("count", "parts"), [(20, 0), (100, 1)])
def test_a_callable_object_is_split_off_only_if_it_is_very_large(count, parts):
    model = SimpleNamespace(**{f"layer{n}": os.urandom(1000) for n in range(count)})
    call = CallPickler().dump(partial(vars, model), ())
    assert len(call.shared) == parts and rebuilt(call)[0]() == vars(model)


def test_a_callable_for_one_call_stays_in_it_but_its_large_values_travel_once():
    model = SimpleNamespace(
        **{f"layer{n}": os.urandom(2000) for n in range(50)}, rows=b"x" * 99_999
    )
    call = CallPickler().dump(SingleUse(partial(vars, model)), ())
    assert len(call.data) > 100_000 and rebuilt(call)[0]() == vars(model)
    assert [len(one.data) // 1000 for one in call.shared] == [100]


@pytest.mark.parametrize("size", [4, 40_000])
@pytest.mark.parametrize("step", [1, 2])
def test_a_writable_memmap_arrives_read_only_since_writes_would_be_lost(tmp_path, size, step):
    mapped = np.memmap(tmp_path / "mapped", dtype=float, shape=size, mode="w+")
    mapped[:] = range(size)
    call = CallPickler(keyed=True).dump(len, (mapped[::step],))
    _, (copy,), _ = rebuilt(call)
    assert copy.tolist() == list(range(0, size, step))
    with pytest.raises(ValueError, match="read-only"):
        copy[0] = 1
    mapped[0] = 1
    assert CallPickler(keyed=True).dump(len, (mapped[::step],)).digest != call.digest


@pytest.mark.parametrize("method", [str.upper, str.__len__, ",".join, "ab".__contains__])
def test_a_method_of_a_built_in_type_needs_only_its_owner(method):
    call = CallPickler(lambda _: None).dump(method, ("a",))
    function, args, _ = rebuilt(call)
    assert (function(*args), call.imports <= {"builtins"}) == (method("a"), True)
