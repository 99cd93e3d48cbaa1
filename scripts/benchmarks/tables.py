"""Figures as rows of Markdown."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(figures, unit):
    middle = f"{number(median(figures))} {unit}"
    if min(figures) == max(figures):
        return middle
    return f"{middle} ({number(min(figures))} to {number(max(figures))})"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}; load {os.getloadavg()[0]:.1f} at the start."
    )


@dataclass
class Target:
    """Our figures against a peer's or a floor's, with a bound on the ratio of their medians."""

    HEAD = ("Work", "Ours", "Peer or floor", "Ratio", "Target", "Met")

    work: str
    unit: str
    ours: list[float]
    peer: str
    theirs: list[float]
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    def cells(self):
        ratio = median(self.ours) / median(self.theirs)
        if self.at_most is None:
            target, met = f"at least {self.at_least}x", ratio >= self.at_least
        else:
            target, met = f"at most {self.at_most}x", ratio <= self.at_most
        ours = "; ".join(filter(None, (spread(self.ours, self.unit), self.note)))
        theirs = f"{self.peer}: {spread(self.theirs, self.unit)}"
        return self.work, ours, theirs, f"{number(ratio)}x", target, "yes" if met else "**no**"


@dataclass
class Growth:
    """The seconds that one piece of work takes at two sizes."""

    HEAD = ("Work", "Sizes", "Small", "Large", "Each, small", "Each, large", "Growth")
    LIMIT = 1.2

    work: str
    unit: str
    sizes: tuple[int, int]
    small_s: list[float]
    large_s: list[float]
    per_unit: bool = True
    """False where the size should not matter at all, as that of the store."""

    def each_ms(self):
        units = self.sizes if self.per_unit else (1, 1)
        return [
            [1000 * figure / count for figure in figures]
            for figures, count in zip((self.small_s, self.large_s), units, strict=True)
        ]

    def cells(self):
        small, large = map(median, self.each_ms())
        growth = f"{number(large / small)}x"
        return (
            self.work,
            f"{self.sizes[0]:,} and {self.sizes[1]:,} {self.unit}",
            *(spread([1000 * s for s in each], "ms") for each in (self.small_s, self.large_s)),
            *(f"{number(each)} ms" if self.per_unit else "" for each in (small, large)),
            growth if large / small <= self.LIMIT else f"**{growth}**",
        )

    def as_target(self):
        small, large = self.each_ms()
        work, peer = (f"{size:,} {self.unit}" for size in reversed(self.sizes))
        unit = "ms each" if self.per_unit else "ms"
        return Target(f"{self.work}, {work}", unit, large, peer, small, at_most=self.LIMIT)
