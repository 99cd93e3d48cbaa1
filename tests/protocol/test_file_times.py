import random

import pytest

from askmesh.protocol.file_times import listed_times, not_after, not_before, times_by_path

SECOND_US = 10**6


def some_times(seed):
    rng = random.Random(seed)
    steps_us = (1, SECOND_US // 2, 100 * SECOND_US)
    return {f"{rng.random()}": rng.randrange(-5, 5) * rng.choice(steps_us) for _ in range(20)}


@pytest.mark.parametrize("seed", range(10))
def test_listed_times_find_their_paths_and_an_added_file_is_newest(seed):
    times = some_times(seed)
    found = times_by_path(["added", *times], listed_times(times))
    assert found.pop("added") > max(times.values()) and found == times


@pytest.mark.parametrize("seed", range(20))
def test_moved_times_keep_their_order_their_ties_and_a_second_of_each_gap(seed):
    times = some_times(seed)
    earlier, later = not_after(times, 0), not_before(times, 0)
    assert max(earlier.values()) <= 0 <= min(later.values())
    for moved in (earlier, later):
        for a, b in ((a, b) for a in times for b in times if times[a] >= times[b]):
            gap_us = times[a] - times[b]
            assert min(gap_us, SECOND_US) <= moved[a] - moved[b] <= gap_us


def test_a_file_from_the_future_moves_no_old_one():
    times = {"old": 5, "future": 10**15}
    assert not_after(times, 10**9) == {"old": 5, "future": 10**9}


def test_files_of_unknown_time_do_not_look_alike():
    times = times_by_path(["b", "a"], ())
    assert times["b"] - times["a"] == SECOND_US
