"""Compares runs of one WASM job. Only a difference that no honest node could show is a lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from askmesh.protocol.results import Result


@dataclass(frozen=True, slots=True)
class Finding:
    stands: Result | None
    """The run whose result is confirmed, if one is."""
    liars: tuple[Result, ...] = ()


def judge(runs: Sequence[Result], local: Result | None, *, is_batch: bool) -> Finding:
    """A run stands if the buyer's own run agrees with it, or else another seller's does."""
    telling = [run for run in runs if run.is_repeatable]
    if local and local.is_repeatable:
        witnesses = [local, *(run for run in telling if run.agrees(local, is_batch=is_batch))]
        confirmed = witnesses[1:]
    else:
        pairs = (pair for pair in combinations(telling, 2) if pair[0].seller != pair[1].seller)
        agreeing = (pair for pair in pairs if pair[0].agrees(pair[1], is_batch=is_batch))
        witnesses = confirmed = list(next(agreeing, ()))
    if not witnesses:
        return Finding(None)
    truth = witnesses[0]
    liars = tuple(
        run
        for run in telling
        if run.profile == truth.profile and not run.agrees(truth, is_batch=is_batch)
    )
    return Finding(min(confirmed, key=lambda run: len(run.output), default=None), liars)
