"""Counts what this process has at each seller, and wakes the jobs that wait for room."""

import asyncio

from askmesh.market.buyer import state
from askmesh.market.buyer.model_calls import WaitingLine
from askmesh.market.buyer.orders import Order
from askmesh.market.buyer.state import Effect, Input, Purchase
from askmesh.market.effects import Tick
from askmesh.protocol.results import Result
from askmesh.trading.buyer.conversations import Answerer, Conversations
from askmesh.trading.buyer.reputation import Reputation
from askmesh.trading.driver import Driver, tally


class SellerLoad:
    def __init__(
        self,
        driver: Driver[Purchase, Input, Effect],
        reputation: Reputation,
        conversations: Conversations,
    ) -> None:
        self._driver, self._services = driver, driver.services
        self._reputation, self._directory = reputation, reputation.directory
        self._conversations = conversations
        self._left_calls: dict[str, tuple[str, float]] = {}
        """The seller and the seconds of each call that is over, until its outcome is known."""
        self._awaiting_room: dict[str, None] = {}

    def moved(self, key: str, old: Purchase | None, new: Purchase | None) -> None:
        left, joined = old.seller_at_work if old else None, new.seller_at_work if new else None
        freed, locked = old and old.ecash_award, new and new.ecash_award
        if joined or new is None or new.auction or new.ending:
            self._awaiting_room.pop(key, None)
            self._directory.calls.stop_waiting(key)
        if (purchase := new or old) is None:
            return
        if (is_call := purchase.order.job.task_type.needs_model) and left != joined:
            self._move_call(purchase, left, joined)
        if new is None:
            self._left_calls.pop(key, None)
        elif new.ending and new.ending.status != "completed":
            self._learn_from_silence(new)
        if left == joined and freed is locked:
            return
        for seller, award, sign in ((left, freed, -1), (joined, locked, 1)):
            if seller and not (is_call or purchase.order.job.task_type.only_hires):
                tally(self._directory.awarded, seller, sign)
            if award:
                tally(self._directory.locked_msat, award.seller, sign * award.hold_msat)
        if left and left != joined:
            self._directory.declined_at.pop(left, None)
        has_waiters = self._awaiting_room or self._directory.calls.waiting
        if has_waiters and ((left and left != joined) or (freed and not locked)):
            use_room = self._services.supervisor.guard(self.use_room, "waking a job that waits")
            asyncio.get_running_loop().call_soon(use_room)

    def _move_call(self, purchase: Purchase, left: str | None, joined: str | None) -> None:
        order, calls, now = purchase.order, self._directory.calls, self._services.clock.now()
        if left and (began_at := calls.leave(order.job.id)) is not None:
            self._left_calls[order.job.id] = left, now - began_at
        if joined:
            self._learn_from_silence(purchase)
            self._left_calls.pop(order.job.id, None)
            calls.begin(order.job.id, joined, self._directory.model_for(order, joined), now)

    def _learn_from_silence(self, purchase: Purchase) -> None:
        order, ending = purchase.order, purchase.ending or purchase.fallback
        has_answer = purchase.has_words or (ending and ending.error and ending.error.server)
        if order.prompt and not has_answer and (call := self._left_calls.get(order.job.id)):
            (seller, took_s), now = call, self._services.clock.now()
            if model := self._directory.model_for(order, seller):
                self._directory.calls.note_silence(seller, model, order.prompt, took_s, now)

    def learn_from_call(self, order: Order, result: Result) -> None:
        if order.prompt and result.seller and result.usage:
            self._conversations.note(order.prompt, Answerer(result.seller, result.profile))
            model = self._directory.model_for(order, result.seller)
            if model and (call := self._left_calls.get(order.job.id)):
                (_, took_s), calls, now = call, self._directory.calls, self._services.clock.now()
                calls.note_timing(result.seller, model.model, result.usage, took_s, now)

    def use_room(self) -> None:
        self._use_model_slots()
        while self._awaiting_room:
            del self._awaiting_room[job_id := next(iter(self._awaiting_room))]
            if job_id in self._driver.states:
                self._driver.feed(job_id, Tick())
                return

    def _use_model_slots(self) -> None:
        """If the oldest call of a line goes on waiting, so would those behind it."""
        waiting, passed = self._directory.calls.waiting, set[WaitingLine]()
        for job_id, line in list(waiting.items()):
            if line not in passed:
                self._driver.feed(job_id, Tick())
                if job_id in waiting and not self._driver.states[job_id].refusals:
                    passed.add(line)

    def note(self, purchase: Purchase, effect: Effect) -> None:
        order, directory = purchase.order, self._directory
        match effect:
            case state.MarkCrowded() if directory.is_working_for_us(effect.seller):
                directory.declined_at[effect.seller] = self._services.clock.now()
            case state.MarkFailed():
                directory.calls.note_failure(effect.seller, self._services.clock.now())
            case state.MarkSilent():
                self._reputation.mark_silent(effect.seller)
            case state.AwaitRoom() if purchase.ending is None and order.job.task_type.needs_model:
                directory.calls.wait(order)
            case state.AwaitRoom() if purchase.ending is None:
                self._awaiting_room[order.job.id] = None
