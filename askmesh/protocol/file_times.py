"""When a folder's files were last changed, in microseconds since 1970. `make` and `find` ask."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from askmesh.limits import MAX_FILE_TIME_US

SECOND_US = 10**6
Key = TypeVar("Key")


def listed_times(times: Mapping[str, int]) -> tuple[int, ...]:
    """As a task carries them: in the sorted order of their paths."""
    return tuple(times[path] for path in sorted(times))


def times_by_path(paths: Iterable[str], listed: Sequence[int]) -> dict[str, int]:
    """`listed` are those of a pack's last files. Each before them is newer than all that follow it.

    That is where an agent's batch puts its input. And files of unknown time must not look alike.
    """
    paths = list(paths)
    added = max(0, len(paths) - len(listed))
    times = dict(zip(sorted(paths[added:]), listed, strict=False))
    for index, path in enumerate(paths[:added]):
        times[path] = MAX_FILE_TIME_US + (added - index) * SECOND_US
    return times


def not_after(times: Mapping[Key, int], latest_us: int) -> dict[Key, int]:
    """Moves the later times back, so that what a job writes is newest even if clocks disagree.

    Times keep their order, and up to a second of each gap, for programs that read whole seconds.
    """
    moved: dict[int, int] = {}
    later = None
    for time in sorted(set(times.values()), reverse=True):
        most = latest_us if later is None else moved[later] - min(later - time, SECOND_US)
        moved[time], later = min(time, most), time
    return {path: moved[time] for path, time in times.items()}


def not_before(times: Mapping[str, int], earliest_us: int) -> dict[str, int]:
    mirrored = not_after({path: -time for path, time in times.items()}, -earliest_us)
    return {path: -time for path, time in mirrored.items()}
