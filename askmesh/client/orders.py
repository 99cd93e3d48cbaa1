"""Places a caller's order, once only if it has a key."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import cast

from askmesh.client.handle import Handle
from askmesh.client.prompts import prepare_call
from askmesh.client.tasks import TaskDraft
from askmesh.client.terms import Terms, budget_of, callers_fault, fuel_of, new_job
from askmesh.client.uploads import Uploads, wait_for_offers
from askmesh.errors import StorageError, UsageError
from askmesh.limits import MAX_DEPTH, MAX_DOCUMENT_BYTES, MIB
from askmesh.market.buyer.orders import Ending, Order, order_for
from askmesh.market.buyer.state import Purchase
from askmesh.protocol.chat import LlmTask
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Task
from askmesh.trading.store.tool_calls import ToolCalls
from askmesh.trading.store.writer import Write
from askmesh.trading.trader import Trader

Start = Callable[[Order, Write | None], None]
"""Hands an order to the buyer's driver, with what its maker adds to it."""

# Endings that say nothing of the job itself, so that asking again with the same key tries again.
_WORTH_RETRYING = frozenset(
    {"no_seller", "cancelled", "timeout", "node", "model", "invalid_request", "mismatch"}
)


async def submit(
    trader: Trader,
    draft: TaskDraft,
    terms: Terms,
    job_id: str | None = None,
    claim: Write | None = None,
    start: Start | None = None,
) -> Handle:
    """`claim` is saved with the job. If it raises `Conflict`, nothing is bought."""
    buyer_driver, earlier = trader.buyer_driver, None
    order = await make_order(trader, draft, terms)
    if (key := terms.get("key")) is not None:
        job_id, earlier = _keyed(trader, key, draft, order, terms)
    if job_id:
        order = replace(order, job=order.job.model_copy(update={"id": job_id}))
    reused = earlier is not None
    handle = Handle(buyer_driver, order.job.id, draft.value_type, None, reused, draft.origin)
    if not handle.reused:
        (start or buyer_driver.start)(order, claim)
        await _wait_until_saved(trader, handle)
    if draft.toolset:
        trader.serve_tools(handle.id, draft.toolset)
    return handle


async def _wait_until_saved(trader: Trader, handle: Handle) -> None:
    try:
        await trader.services.store.saved(handle.id)
    except StorageError:
        # If it is stored, another process was first with the key.
        if trader.buyer_driver.purchases.load(handle.id) is None:
            raise
        handle.reused = True
    except asyncio.CancelledError:
        handle.withdraw()
        raise


async def result_or_cancel(handle: Handle) -> Result:
    try:
        return await handle.result()
    except asyncio.CancelledError:
        handle.withdraw()
        raise


async def make_order(trader: Trader, draft: TaskDraft, terms: Terms) -> Order:
    to = await _seller(trader, who) if (who := terms.get("to")) else None
    if to and to not in trader.services.members.roster.members and not terms.get("open"):
        raise UsageError(f"{who} is not a member of this mesh", "--open allows strangers.")
    if terms.get("open"):
        await trader.meet_strangers()
    with callers_fault():
        is_call = draft.task.is_chat_call
        call = await prepare_call(trader, cast(LlmTask, draft.task), to) if is_call else None
        text = (call.task if call else draft.seeded_task).encode()
    if len(text) > MAX_DOCUMENT_BYTES:
        raise UsageError(f"the task is over {MAX_DOCUMENT_BYTES // MIB} MiB", "Give it as a file.")
    body = await Uploads(trader).put(text)
    depth = await _profile_depth(trader, draft.task, to) if draft.depth is None else draft.depth
    with callers_fault():
        job = new_job(draft.task, body, terms, to, depth)
    order = order_for(job, draft.task, draft.label.encode(errors="replace").decode())
    if call:
        order = call.applied_to(order, draft.backlog)
    if draft.prefer or draft.avoid:
        order = replace(order, prefer=draft.prefer, avoid=draft.avoid)
    if draft.wants_vision:
        order = replace(order, needs=replace(order.needs, wants_vision=True))
    if draft.features:
        needs = replace(order.needs, features=order.needs.features + draft.features)
        order = replace(order, needs=needs)
    if draft.origin:
        order = replace(order, origin=draft.origin)
    return replace(order, conversation=draft.conversation) if draft.conversation else order


async def _seller(trader: Trader, who: str) -> str:
    """The saved roster may be older than the name."""
    members = trader.services.members
    with suppress(UsageError):
        if (key := members.resolve(who)) in members.roster.members:
            return key
    await wait_for_offers(trader)
    return members.resolve(who)


async def _profile_depth(trader: Trader, task: Task, to: str | None) -> int:
    """The most that the task's profile needs on any node that may get it."""
    if (profile := task.needs.profile) is None:
        return 0
    await wait_for_offers(trader)
    offers = trader.directory.member_offers(trader.services.clock.stamp(), to)
    depths = (min(one.profile_depths.get(profile, 0), one.max_depth, MAX_DEPTH) for one in offers)
    return max(depths, default=0)


def _keyed(
    trader: Trader, key: str, draft: TaskDraft, order: Order, terms: Terms
) -> tuple[str, Purchase | None]:
    """The id for a key and a job, and the purchase that already answers them, if there is one."""
    from askmesh.client.job_keys import identities  # which loads the agent's types

    def id_of(identity: bytes, attempt: int) -> str:
        return trader.services.keys.derive("key", f"{identity.hex()}:{attempt}")[:16].hex()

    new, *older = identities(key, draft.task, order.job, draft.conversation)
    identity = next((one for one in older if trader.buyer_driver.find(id_of(one, 0))), new)
    for attempt in itertools.count():
        earlier = trader.buyer_driver.find(job_id := id_of(identity, attempt))
        if earlier is None or not earlier.ending:
            break
        is_worth_it = is_worth_retrying(earlier.order, earlier.ending, terms)
        if not is_worth_it or tools_have_acted(trader, earlier.order):
            break
    return job_id, earlier


def tools_have_acted(trader: Trader, earlier: Order) -> bool:
    """If so, a key never runs the job again, since that could repeat what they did."""
    calls = ToolCalls(trader.services.store.db)
    return bool(earlier.buyer_tools) and calls.have_acted(earlier.job.id)


def is_worth_retrying(earlier: Order, ending: Ending | Result, terms: Terms) -> bool:
    """Whether a rerun on these terms may end better than the earlier job, or its item, did."""
    job, code = earlier.job, ending.error and ending.error.code
    if code == "out_of_budget":
        return budget_of(terms) > job.budget_msat
    if code == "out_of_fuel":
        had_fuel = ending.fuel_used if earlier.is_batch else job.fuel_max
        return fuel_of(terms) > had_fuel
    if code == "schema":  # a model may answer better, and one call of it repeats no tool's work
        return job.task_type.needs_model
    return code in _WORTH_RETRYING
