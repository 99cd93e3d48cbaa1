"""The order in which a folder's files were last changed, on which `make` and `filecmp` depend."""

from collections.abc import Iterable, Mapping, Sequence


def ages_of(changed_at: Mapping[str, int]) -> tuple[int, ...]:
    """For each path in sorted order, how many of the distinct times are later than its own.

    A node takes these for seconds, so no clocks need agree, and it learns no true time.
    """
    ages = {at: age for age, at in enumerate(sorted(set(changed_at.values()), reverse=True))}
    return (
        tuple(ages[changed_at[path]] for path in sorted(changed_at)) if len(changed_at) > 1 else ()
    )


def ages_by_path(paths: Iterable[str], ages: Sequence[int]) -> dict[str, int]:
    """`ages` are those of a pack's last files. Each before them is newer than all that follow it.

    That is where a batch puts its input. And files of unknown age must not look alike.
    """
    paths = list(paths)
    added = max(0, len(paths) - len(ages))
    known = zip(sorted(paths[added:]), (added + age for age in ages), strict=False)
    return {path: age for age, path in enumerate(paths[:added])} | dict(known)
