"""The result of a batch, as a result for each of its items."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from askmesh.errors import Invalid
from askmesh.protocol.batch_legs import LegOutput
from askmesh.protocol.jobs import task_type
from askmesh.protocol.packs import unpack
from askmesh.protocol.reports import Failure
from askmesh.protocol.results import Result
from askmesh.protocol.wasm import Item

_NO_RESULT = Failure(code="node", message="the node's answer has no result in it")


class JobItems:
    """The results of the inputs that one job had."""

    def __init__(self, job: Result) -> None:
        self._job = job

    @cached_property
    def _finished(self) -> list[Result]:
        return finished_items(self._job)

    def finished(self, position: int | None) -> Result | None:
        """No `position` is for an input that was the whole job."""
        if position is None:
            return self._job
        return self._finished[position] if position < len(self._finished) else None

    def at(self, position: int | None) -> Result:
        job = self._job
        if found := self.finished(position):
            return found
        return _unfinished(job, position) if _is_leg(job) else stopped_item(job)


def items_of(batch: Result) -> list[Result]:
    """The batch's whole cost is shared out by fuel, to the millisatoshi."""
    if _is_leg(batch):
        return _carried_items(batch)
    entries = [(Item.decode(name), output) for name, output in unpack(batch.output)]
    files: dict[str, dict[str, bytes]] = {}
    for path, content in batch.files.items():
        folder, _, inner = path.partition("/")
        files.setdefault(folder, {})[inner] = content
    folders: dict[str, list[str]] = {}
    for folder, _, inner in (path.partition("/") for path in batch.empty_folders):
        folders.setdefault(folder, []).append(inner)
    total_weight = sum(item.fuel_used + 1 for item, _ in entries)
    results, weight, shared, shared_paid = [], 0, 0, 0
    for index, (item, output) in enumerate(entries):
        weight += item.fuel_used + 1
        cost = batch.cost_msat * weight // total_weight - shared
        paid = (batch.paid_msat or 0) * weight // total_weight - shared_paid
        shared, shared_paid = shared + cost, shared_paid + paid
        own = files.get(str(index), {})
        results.append(
            Result(
                id=f"{batch.id}-{index}",
                executor=batch.executor,
                status="failed" if item.error else "completed",
                seller=batch.seller,
                error=item.error,
                output=bytes(output),
                fuel_used=item.fuel_used,
                cost_msat=cost,
                paid_msat=None if batch.paid_msat is None else paid,
                stderr=item.stderr,
                exit_code=item.exit_code,
                files=own,
                stats={one: stat for one in own if (stat := batch.stats.get(f"{index}/{one}"))},
                empty_folders=tuple(folders.get(str(index), ())),
                profile=batch.profile,
                warning=batch.warning,
                pins=batch.pins,
            )
        )
    return results


def finished_items(batch: Result) -> list[Result]:
    """A batch that was stopped has its finished items, but no second run confirms them."""
    was_stopped = batch.error is not None and batch.error.code in ("timeout", "cancelled")
    with suppress(Invalid):
        if batch.status == "completed" or _is_leg(batch):
            return items_of(batch)
        if was_stopped and not batch.checks:
            return list(takewhile(_has_finished, items_of(batch)))
        # Only an input that ran alone is in the result of a batch that ran out.
        if batch.error and batch.error.code in ("out_of_fuel", "out_of_budget") and items_of(batch):
            return [stopped_item(batch)]
    return []


def _is_leg(job: Result) -> bool:
    return task_type(job.executor).only_hires


def _carried_items(leg: Result) -> list[Result]:
    """An input's output is what a child's own seller signed, and is given to no other input."""
    output, results = LegOutput.decode(leg.output), []
    children = {child.id: JobItems(child) for child in leg.children}
    given = set[tuple[str, int | None]]()
    for position, item in enumerate(output.items):
        if item and item.child in children and (item.child, item.position) not in given:
            given.add((item.child, item.position))
            result = children[item.child].at(item.position)
        else:
            result = replace(_unfinished(leg, position), executor=output.executor)
        if item and item.error and item.status != "completed":
            result = replace(result, status=item.status, error=item.error)
        result = replace(result, id=f"{leg.id}-{position}")
        results.append(with_extra(result, item.extra_msat if item else 0))
    return results


def _unfinished(leg: Result, position: int | None) -> Result:
    status = leg.status if leg.error else "failed"
    return Result(f"{leg.id}-{position}", leg.executor, status, error=leg.error or _NO_RESULT)


def _has_finished(item: Result) -> bool:
    return item.error is None or item.error.code != "timeout"


def stopped_item(batch: Result) -> Result:
    """The one input of a batch that did not complete, with what it had written by then."""
    with suppress(Invalid):
        for item in items_of(batch):
            return replace(item, status=batch.status, error=batch.error, fuel_used=batch.fuel_used)
    error = batch.error or _NO_RESULT
    status = batch.status if batch.error else "failed"
    batch = replace(batch, output=b"", files={}, stats={}, empty_folders=())
    return replace(batch, status=status, error=error)


def with_extra(result: Result, msat: int) -> Result:
    if not msat:
        return result
    paid_msat = None if result.paid_msat is None else result.paid_msat + msat
    return replace(result, cost_msat=result.cost_msat + msat, paid_msat=paid_msat)
