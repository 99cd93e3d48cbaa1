from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from askmesh.errors import JobFailed
from askmesh.market.seller.fuel_meter import FuelMeter
from askmesh.protocol.jobs import cost_msat

AMOUNTS = st.integers(0, 30_000)
MOVES = st.lists(AMOUNTS | st.lists(st.none() | AMOUNTS, min_size=1, max_size=5), max_size=12)


@given(st.integers(0, 100_000), st.sampled_from([0, 10, 10**9, 3 * 10**9 + 1]), MOVES)
def test_fuel_and_children_together_never_pass_the_budget(total, rate, moves):
    budget, children = FuelMeter(total, 50_000, rate), 0
    for turn, move in enumerate(moves):
        if isinstance(move, int):
            with suppress(JobFailed):
                budget.charge(move)
        else:
            for n, share in enumerate(budget.shares(move, total)):
                assert move[n] is None or share <= move[n]
                budget.commit(f"{turn}.{n}", share)
                children += share
        assert cost_msat(budget.used, rate) + children <= total
        assert budget.used <= 50_000


def test_a_parent_can_finish_after_the_greediest_child():
    budget = FuelMeter(10_000, 10**6, 10**9, used=750)
    budget.commit("child", *budget.shares([10**9], 10**9))
    assert budget.remaining >= 1000


@pytest.mark.parametrize(("total", "code"), [(10, "out_of_budget"), (1000, "out_of_fuel")])
def test_the_tighter_limit_is_the_one_named(total, code):
    with pytest.raises(JobFailed) as failure:
        FuelMeter(total, 100, 10**9).charge(101)
    assert failure.value.code == code


@pytest.mark.parametrize(
    ("budget", "words"),
    [
        (FuelMeter(5, 10**17, 10**9), "--budget raises"),
        (FuelMeter(5, 10**17, 10**9, is_cut=True), "daily_cap_msat"),
        (FuelMeter(50, 5, 10**9), "--fuel raises"),
    ],
)
def test_what_runs_out_names_what_raises_it(budget, words):
    with pytest.raises(JobFailed, match=words):
        budget.charge(6)


def test_a_budget_that_covers_no_step_says_what_one_needs():
    meter = FuelMeter(2000, 10**6, 10**9)
    with pytest.raises(JobFailed, match="start takes 5,500 msat or more"), meter.reserve(500):
        meter.require(5000)
