import random

import pytest

from askmesh.protocol.file_ages import ages_by_path, ages_of


@pytest.mark.parametrize("seed", range(10))
def test_ages_keep_the_order_and_the_ties_of_any_times_and_an_added_file_is_newest(seed):
    rng = random.Random(seed)
    times = {f"{rng.random()}": rng.randrange(-5, 5) * 10**18 for _ in range(20)}
    ages = ages_by_path(["added", *times], ages_of(times))
    times["added"] = 10**20
    assert all((times[a] < times[b]) == (ages[a] > ages[b]) for a in times for b in times)


def test_files_of_unknown_age_do_not_look_alike():
    assert ages_by_path(["b", "a"], ()) == {"b": 0, "a": 1}


def test_files_of_one_time_keep_one_age():
    assert ages_by_path(["b", "a"], ages_of({"a": 5, "b": 5})) == {"a": 0, "b": 0}
