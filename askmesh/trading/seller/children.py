"""Buys a job's children, within what `child_limits` allows, and waits for them."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from askmesh.errors import Unavailable
from askmesh.limits import MAX_CHILDREN
from askmesh.market.buyer.orders import Order, order_for
from askmesh.market.buyer.state import Purchase
from askmesh.market.seller import child_limits
from askmesh.market.seller.fuel_meter import FuelMeter
from askmesh.market.seller.machine import Sale
from askmesh.ports import Blobs, Child
from askmesh.protocol.features import FILE_TIMES, RUN_STATE
from askmesh.protocol.progress import Branch, RunEvent, branch_of
from askmesh.protocol.reports import Failure
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Task
from askmesh.settings.file import Settings
from askmesh.trading.buyer.driver import BuyerDriver
from askmesh.trading.buyer.watcher import Watcher
from askmesh.trading.store.writer import Write


@dataclass
class Children:
    buyer_driver: BuyerDriver
    blobs: Blobs
    settings: Settings
    sale: Sale
    meter: FuelMeter
    emit: Callable[[RunEvent], None]
    on_setup: Callable[[float], None]

    def __post_init__(self) -> None:
        self._bought: dict[str, Purchase] = {}
        for child in (
            self.buyer_driver.purchases.parts_of(self.sale.key) if self.sale.runs > 1 else ()
        ):
            self._note(child)

    @property
    def paid_msat(self) -> int:
        self._note_ended()
        return sum(child.paid_msat for child in self._bought.values())

    @property
    def running_msat(self) -> int:
        """What the children that still run have spent, by their sellers' word."""
        live = map(self.buyer_driver.states.get, self._running())
        return sum(child.spent_msat for child in live if child)

    async def ask(self, parent: Task, calls: Sequence[Child], time_left_s: float) -> list[Result]:
        services = self.buyer_driver.services
        keys = services.keys
        ids = [keys.derive("child", f"{self.sale.key}:{call.key}")[:16].hex() for call in calls]
        asked = dict(zip(ids, calls, strict=True))
        tasks = {job_id: asked[job_id].task.as_child_of(parent) for job_id in self._new(asked)}
        if not self.buyer_driver.directory.all_have(FILE_TIMES, services.clock.stamp()):
            tasks = {job_id: task.for_older_nodes() for job_id, task in tasks.items()}
        bodies = {job_id: await self.blobs.put(task.encode()) for job_id, task in tasks.items()}
        # Nothing is awaited from here until every child's budget is reserved.
        new, refused = self._new(asked), {}
        budgets = self._budgets([asked[job_id].budget_msat for job_id in new])
        for job_id, budget in zip(new, budgets, strict=True):
            task, depth = tasks[job_id], self.sale.job.depth + 1
            if isinstance(budget, Failure):
                refused[job_id] = Result(
                    job_id, task.executor, "unserved", depth=depth, error=budget
                )
            else:
                job = child_limits.child_job(
                    self.sale, keys, job_id, task.executor, bodies[job_id], budget, time_left_s
                )
                self._start(order_for(job, task, part_of=self.sale.key))
        ended = iter(await asyncio.gather(*(self._end(one) for one in ids if one not in refused)))
        return [refused[job_id] if job_id in refused else next(ended) for job_id in ids]

    def hire(self, order: Order, claim: Write | None, time_left_s: float) -> None:
        """The order keeps its id, task, fuel and depth, and gets no more time than it asks for."""
        self._note_ended()
        asked, keys = order.job, self.buyer_driver.services.keys
        (budget,) = self._budgets([asked.budget_msat])
        if isinstance(budget, Failure):
            raise Unavailable(budget.message)
        job = child_limits.child_job(
            self.sale, keys, asked.id, asked.executor, asked.task, budget, time_left_s
        )
        own = {"fuel_max": asked.fuel_max, "timeout_s": min(asked.timeout_s, job.timeout_s)}
        self._start(replace(order, job=job.model_copy(update=own), part_of=self.sale.key), claim)

    async def finish(self) -> None:
        """Wait for the children that still run."""
        for job_id in self._running():
            await self._end(job_id)

    async def close(self) -> list[Purchase]:
        """Cancel the children that still run, and give them all once they have ended."""
        self._note_ended()
        for job_id in self._running():
            self.buyer_driver.cancel(job_id)
        await self.finish()
        return list(self._bought.values())

    def _running(self) -> list[str]:
        return [job_id for job_id, child in self._bought.items() if child.ending is None]

    def _note_ended(self) -> None:
        """Those from `hire`, which nothing here follows."""
        for job_id in self._running() if self.sale.job.task_type.only_hires else ():
            if (child := self.buyer_driver.find(job_id)) and child.ending:
                self._note(child)

    def _new(self, job_ids: Iterable[str]) -> list[str]:
        return [job_id for job_id in job_ids if job_id not in self._bought]

    def _budgets(self, asked_msat: list[int | None]) -> list[int | Failure]:
        job, settings, driver = self.sale.job, self.settings, self.buyer_driver
        locked_msat = driver.services.settlement(job.pay).outstanding_msat()
        credit_msat = child_limits.credit_msat(
            job, driver.states.values(), locked_msat, settings.payments.outstanding_msat
        )
        hired = len(self._bought)
        most = MAX_CHILDREN if job.task_type.only_hires else settings.node.max_children
        return child_limits.budgets(job, self.meter, asked_msat, hired, most, credit_msat)

    def _start(self, order: Order, claim: Write | None = None) -> None:
        made_at = self.buyer_driver.services.clock.stamp()
        self.buyer_driver.start(replace(order, made_at=made_at, readable=self.sale.readable), claim)
        self._note(self.buyer_driver.states[order.job.id])

    def _note(self, child: Purchase) -> None:
        job = child.order.job
        self._bought[job.id] = child
        gone_msat = child.paid_msat + child.at_risk_msat
        self.meter.commit(job.id, gone_msat if child.ending else job.budget_msat)

    async def _end(self, job_id: str) -> Result:
        order = self._bought[job_id].order
        job = order.job
        branch = Branch(id=job_id, parent=self.sale.job.id, executor=job.executor, status="running")

        def on_event(event: RunEvent) -> None:
            is_wait = event.approval or event.tool_wait
            if event.type == "started":
                self._tell(branch.model_copy(update={"seller": event.seller}), order.label)
            elif event.type == "child" or (is_wait and RUN_STATE in self.sale.readable):
                self.emit(event)
            if (child := self.buyer_driver.states.get(job_id)) and child.setup_s:
                self.on_setup(child.setup_s)

        with Watcher(self.buyer_driver, job_id) as watcher:
            child, result = await watcher.outcome(on_event)
        self._note(child)
        self._tell(branch_of(result, branch.parent), result.error.message if result.error else "")
        return result

    def _tell(self, child: Branch, text: str) -> None:
        """`text` is the task of a child that starts, and the error of one that has ended."""
        is_sealed = self.sale.job.payment.seals_result
        self.emit(RunEvent(type="child", child=child, text="" if is_sealed else text))
