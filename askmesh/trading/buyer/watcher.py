"""Follows a purchase to its end, whichever process of the home drives it."""

import asyncio
from collections import deque
from collections.abc import Callable

from askmesh.errors import AskmeshError, Outage, StorageError, Unavailable
from askmesh.market.buyer.state import Purchase
from askmesh.protocol.progress import KEPT_STREAM_EVENTS, RunEvent
from askmesh.protocol.results import Result
from askmesh.trading.buyer.driver import BuyerDriver, News
from askmesh.trading.store.writer import Conflict

_OTHER_PROCESS_S = 0.05  # SQLite has no way to tell one process of another's writes
_OFFLINE_CHECK_S = 10.0


class Watcher:
    """Use it as a context manager, entered before the loop next turns if the job is new."""

    def __init__(self, buyer_driver: BuyerDriver, job_id: str, *, patient: bool = True) -> None:
        """One who is not `patient` is told if the relays refuse us, or are away at the deadline."""
        self._buyer_driver = buyer_driver
        self._id = job_id
        self._advice = f"The job stays open. Later, `askmesh get {job_id[:8]}` gives its ending."
        self._patient = patient
        self._seen = 0
        self._events: deque[RunEvent] = deque()
        self._news: News | AskmeshError | None = None
        self._failure: AskmeshError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._is_over = False

    def __enter__(self) -> "Watcher":
        self._buyer_driver.followers.setdefault(self._id, []).append(self._on_news)
        purchase = self._buyer_driver.states.get(self._id)
        if purchase is None or purchase.events:
            self._add(self._buyer_driver.purchases.events(self._id, self._seen))
        return self

    def __exit__(self, *_: object) -> None:
        followers = self._buyer_driver.followers[self._id]
        followers.remove(self._on_news)
        if not followers:
            del self._buyer_driver.followers[self._id]

    async def next_event(self) -> RunEvent | None:
        """The job's events in order, and None after `ended`."""
        while not self._events and not self._is_over:
            await self._wait()
        return self._events.popleft() if self._events else None

    async def outcome(
        self, on_event: Callable[[RunEvent], None] | None = None
    ) -> tuple[Purchase, Result]:
        while event := await self.next_event():
            if on_event:
                on_event(event)
        if isinstance(self._news, News) and self._news.result:
            return self._news.purchase, self._news.result
        purchase = self._buyer_driver.purchases.load(self._id)
        if purchase is None or purchase.ending is None:
            self._buyer_driver.purchases.require_readable(self._id)
            raise StorageError(f"job {self._id[:8]} is not stored")
        return purchase, await self._buyer_driver.purchases.result(purchase, purchase.ending)

    async def _wait(self) -> None:
        buyer_driver = self._buyer_driver
        if failure := buyer_driver.services.supervisor.failure:
            raise failure
        if self._failure:
            raise self._failure
        if isinstance(self._news, Outage) and not self._patient:
            raise Outage(self._news.message, self._advice)
        is_here = self._id in buyer_driver.states
        if not is_here:
            is_open = buyer_driver.purchases.owner(self._id) is not None
            is_here = buyer_driver.adopt(self._id)
            self._add(buyer_driver.purchases.events(self._id, self._seen))
            self._is_over |= not is_open
            if self._events or self._is_over:
                return
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(_OFFLINE_CHECK_S if is_here else _OTHER_PROCESS_S, self._wake)
        try:
            await self._waiter
        finally:
            timer.cancel()
        if not self._events and not self._patient:
            self._check_reachable()

    def _check_reachable(self) -> None:
        """The job stays open, since its result may be waiting. But nobody should wait for ever."""
        services, purchase = self._buyer_driver.services, self._buyer_driver.states.get(self._id)
        if purchase is None or (relay := services.relay).online:
            return
        if relay.refusal or services.clock.now() > purchase.deadline:
            trouble = relay.refusal or relay.trouble
            raise Unavailable(f"no relay can be reached: {trouble}", self._advice)

    def _on_news(self, news: News | AskmeshError) -> None:
        self._news = news
        if isinstance(news, News):
            self._add(news.events)
        elif not isinstance(news, Conflict | Outage):  # after a conflict, another process has it
            self._failure = news
        self._wake()

    def _add(self, events: list[RunEvent]) -> None:
        for event in events:
            if event.number > self._seen:
                self._seen = event.number
                if not event.is_stream or len(self._events) < 2 * KEPT_STREAM_EVENTS:
                    self._events.append(event)  # a reader that has stalled misses some output
                self._is_over |= event.type == "ended"

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
