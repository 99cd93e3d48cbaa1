"""The job behind one request, and the HTTP status that each bad ending stands for."""

import asyncio
import time
from functools import partial

from askmesh.client.client import Client
from askmesh.client.handle import Handle
from askmesh.client.shared_budget import SharedBudget
from askmesh.client.terms import Terms
from askmesh.frontends.errors import RequestRefused
from askmesh.protocol.chat import LlmTask, Reply, Turn
from askmesh.protocol.progress import RunEvent
from askmesh.protocol.reports import INVALID_REQUEST, Failure

_STATUSES = {INVALID_REQUEST: 400, "limit": 400, "no_seller": 503, "timeout": 504}
_SELLERS_OWN = (401, 402, 403, 404, 405, 407)
"""These speak of the seller's key, account or settings, which a caller would take for its own."""


class RequestJob:
    """Runs in a task of its own, so that its true cost is counted even if its caller has left."""

    def __init__(
        self, client: Client, task: LlmTask, terms: Terms, budget: SharedBudget, wanted_msat: int
    ) -> None:
        self.events: asyncio.Queue[RunEvent | None] = asyncio.Queue()  # a job's are bounded
        self.created = int(time.time())
        self._submit_task = partial(client.submit, task, **terms)
        self._budget, self._wanted_msat = budget, wanted_msat
        self._budget_msat: int | None = None
        self._handle: Handle | None = None
        self._abandoned = False
        spending = budget.spend(wanted_msat, self._submit, self.events.put_nowait)
        self.running = asyncio.create_task(spending)  # noqa: TID251 (`reply` awaits it)
        self.running.add_done_callback(lambda _: self.events.put_nowait(None))

    @property
    def id(self) -> str:
        return self._handle.id if self._handle else ""

    async def _submit(self, budget_msat: int) -> Handle:
        self._budget_msat = budget_msat
        self._handle = await self._submit_task(budget_msat=budget_msat)
        if self._abandoned:
            self._handle.withdraw()
        return self._handle

    def abandon(self) -> None:
        self._abandoned = True
        if self._budget_msat is None:
            self.running.cancel()
        elif self._handle and not self.running.done():
            self._handle.withdraw()

    async def reply(self) -> Reply:
        result = await asyncio.shield(self.running)
        if result.status == "completed" and result.reply:
            # The output is what the receipt's hash vouches for.
            text, turn = result.output.decode(errors="replace"), result.reply.turn
            if turn.content not in ("", text):
                problem = "the seller's reply differs from its output"
                raise RequestRefused(502, "mismatch", problem, was_paid=True)
            return result.reply.model_copy(
                update={"turn": turn.model_copy(update={"content": text})}
            )
        if result.error and result.error.code == "limit" and result.usage:
            # How a job that is not verbatim ends at its node's own limit
            turn = Turn(role="assistant", content=result.output.decode(errors="replace"))
            return Reply(
                turn=turn, stop="length", usage=result.usage, model=result.profile[:200] or "?"
            )
        failure = result.error or Failure(code=result.status, message=f"the job is {result.status}")
        if failure.code == "out_of_budget" and self._budget_msat != self._wanted_msat:
            need = f"the request may cost up to {self._wanted_msat:,} msat"
            raise RequestRefused(402, "insufficient_quota", f"{need}, and {self._budget.refusal()}")
        raise refusal_of(failure, was_paid=bool(result.cost_msat))


def refusal_of(failure: Failure, *, was_paid: bool = False) -> RequestRefused:
    if failure.server and failure.server.status not in _SELLERS_OWN:
        return RequestRefused.passing_on(failure.server)
    status = _STATUSES.get(failure.code, 502)
    return RequestRefused(status, failure.code, failure.message, was_paid=was_paid or status == 504)
