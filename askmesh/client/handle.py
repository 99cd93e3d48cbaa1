"""A job that has been submitted. It goes on if the handle, or the whole process, goes away."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, ValidationError

from askmesh.errors import StorageError, Unavailable, UsageError
from askmesh.limits import MAX_BUNDLED_BYTES
from askmesh.market.buyer.orders import Ending
from askmesh.protocol.bodies import Body
from askmesh.protocol.progress import Branch, RunEvent
from askmesh.protocol.reports import Failure
from askmesh.protocol.results import Result
from askmesh.protocol.wire import first_problem
from askmesh.trading.buyer.driver import BuyerDriver
from askmesh.trading.buyer.watcher import Watcher

if TYPE_CHECKING:
    from askmesh.client.patches import Patch
    from askmesh.protocol.bundles import Bundle
    from askmesh.protocol.folders import Origin

_CATCH_UP_S = 10.0
_POLL_S = 0.05  # another process may be the one that hears from the seller


class Outline(NamedTuple):
    """What one needs to know of a job to show its progress."""

    executor: str
    has_ended: bool
    can_hire: bool
    streams_output: bool
    is_verified: bool
    """Whether what one seller streams may turn out not to be the result."""


class Handle:
    def __init__(
        self,
        buyer_driver: BuyerDriver,
        job_id: str,
        model: type[BaseModel] | None = None,
        item: int | None = None,
        reused: bool = False,
        origin: "Origin | None" = None,
    ) -> None:
        """With an `item`, the result is that of one input of a batch."""
        self.id = job_id
        self._item = item
        self.reused = reused
        """Whether the job was bought by an earlier call with the same key."""
        self._buyer_driver = buyer_driver
        self._model = model
        self._origin = origin  # a key may have led to a job from another checkout

    async def result(self, on_event: Callable[[RunEvent], None] | None = None) -> Result:
        """Wait for the ending."""
        with self._follow() as watcher:
            purchase, result = await watcher.outcome(on_event)
        if self._item is not None:
            from askmesh.protocol.batches import items_of

            items = items_of(result) if purchase.order.is_batch else []
            if self._item >= len(items):
                raise UsageError(f"job {self.id[:8]} has no item {self._item}")
            return items[self._item]
        return result if purchase.order.binding_schema(result) is None else self._parsed(result)

    async def watch(self) -> AsyncGenerator[RunEvent]:
        """All of the job's events, from the first to `ended`."""
        with self._follow() as watcher:
            while event := await watcher.next_event():
                yield event

    async def accepted(self, on_wait: Callable[[str], None] | None = None) -> bool:
        """Wait until a seller has taken the job. False if it ends without one.

        `on_wait` hears why none has yet.
        """
        with self._follow() as watcher:
            while event := await watcher.next_event():
                if event.type == "started":
                    return True
                if on_wait and event.type == "note":
                    on_wait(event.text)
        return False

    async def cancel(self) -> Result:
        """Stop the job and all its children. If it had already ended, that ending stands."""
        self.withdraw()
        return await self.result()

    def withdraw(self) -> None:
        """Cancel, without waiting for the ending."""
        self._buyer_driver.cancel(self.id)

    def outline(self) -> Outline | None:
        """None if the job is no longer stored."""
        if (purchase := self._buyer_driver.find(self.id)) is None:
            return None
        job = purchase.order.job
        streams = job.task_type.streams_output and purchase.order.schema is None
        has_ended, can_hire = bool(purchase.ending), job.task_type.can_hire
        return Outline(job.executor, has_ended, can_hire, streams, purchase.is_checking)

    def buyer_tools(self) -> tuple[str, ...]:
        """The tools on this side that the job may still call."""
        purchase = self._buyer_driver.find(self.id)
        return purchase.order.buyer_tools if purchase and not purchase.ending else ()

    async def catch_up(self) -> bool:
        """Fetch the events that came while nobody followed. False if the seller is silent."""
        driver = self._buyer_driver
        driver.adopt(self.id)
        runs = [run.order.job.id for run in driver.purchases.parts_of(self.id)]
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_S):
                while any(map(self._is_behind, (self.id, *runs))):
                    await asyncio.sleep(_POLL_S)
                await driver.services.store.saved(self.id)
                return True
        return False

    def _is_behind(self, job_id: str) -> bool:
        purchase = self._buyer_driver.find(job_id)
        if purchase is None or purchase.ending or purchase.award is None:
            return False
        return purchase.delivery is not None or not purchase.award.is_caught_up

    def events(self) -> list[RunEvent]:
        """Those that have been saved so far."""
        return self._buyer_driver.purchases.events(self.id)

    def running_tree(self) -> list[Branch]:
        """The job and what is known of those below it. Empty once it has ended."""
        purchase = self._buyer_driver.find(self.id)
        if purchase is None or purchase.ending:
            return []
        seller = purchase.award.seller if purchase.award else None
        executor = purchase.order.job.executor
        below: dict[str, Branch] = {}
        for event in self.events():
            if event.child and event.child.id != self.id:
                below[event.child.id] = event.child
        root = Branch(
            id=self.id, parent=self.id, executor=executor, status="running", seller=seller
        )
        return [root, *below.values()]

    async def bundle(self, *, room_bytes: int = MAX_BUNDLED_BYTES) -> "Bundle":
        """The receipts of the job's whole tree, once it has ended, and the inputs that fit."""
        from askmesh.protocol.bundles import make_bundle

        result = await self.result()
        ending = self._ending(self.id)
        if ending.proof is None:
            why = result.error.message if result.error else result.status
            raise UsageError(f"job {self.id[:8]} ended with no receipt: {why}")
        runs = [self._ending(run).proof for run in ending.runs]
        checks = [proof for proof in runs if proof and proof != ending.proof]
        load = self._buyer_driver.purchases.loader(self.id, *ending.runs)
        return await make_bundle(ending.proof, checks, load, self._find, room_bytes)

    async def patch(self) -> "Patch":
        """What an agent changed in its folder, once it has ended."""
        from askmesh.client.patches import make_patch

        result, purchase = await self.result(), self._buyer_driver.find(self.id)
        if purchase is None or not purchase.order.job.task_type.keeps_folder:
            raise UsageError(f"job {self.id[:8]} is no agent's, so it has no patch", "Use --out.")
        if (origin := self._origin or purchase.order.origin) is None:
            raise UsageError(f"job {self.id[:8]} has no folder on this machine", "Use --out.")
        blobs = self._buyer_driver.services.blobs
        return await make_patch(blobs, purchase.order.job.task, result, origin)

    @contextmanager
    def _follow(self) -> Iterator[Watcher]:
        """A job goes on when this machine can no longer save its steps, so the error names it."""
        try:
            with Watcher(self._buyer_driver, self.id, patient=False) as watcher:
                yield watcher
        except StorageError as error:
            if self._buyer_driver.purchases.owner(self.id) is None:
                raise
            raise StorageError(
                f"job {self.id[:8]} is still open: {error.message}",
                f"{error.advice} Then `askmesh get {self.id[:8]}` gives its ending.".lstrip(),
            ) from error

    def _ending(self, job_id: str) -> Ending:
        purchase = self._buyer_driver.purchases.load(job_id)
        return purchase.ending if purchase and purchase.ending else Ending("unserved")

    async def _find(self, body: Body) -> bytes | None:
        try:
            return await self._buyer_driver.services.blobs.read(body)
        except Unavailable:
            return None  # only a replay needs it

    def _parsed(self, result: Result) -> Result:
        if self._model is None:
            return replace(result, value=json.loads(result.output))
        try:
            return replace(result, value=self._model.model_validate_json(result.output))
        except ValidationError as error:  # from a validator that JSON Schema cannot express
            failure = Failure(code="schema", message=first_problem(error))
            return replace(result, status="failed", error=failure)
