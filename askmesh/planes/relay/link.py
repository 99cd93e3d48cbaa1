"""Keeps one relay connected, subscribed and fed, through every kind of failure."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NoReturn
from urllib.parse import urlsplit

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import CloseCode
from websockets.typing import Origin

from askmesh.errors import Unavailable
from askmesh.planes.relay.backoff import pauses
from askmesh.planes.relay.outbox import Outbox
from askmesh.planes.relay.session import Request, Session
from askmesh.planes.relay.subscription import Subscription
from askmesh.protocol import frames
from askmesh.protocol.events import Event
from askmesh.protocol.keys import Keys

CONNECT_WAIT_S = 10
PING_S = 10  # between pings, and again for the pong
RECONNECT_S = (0.05, 4)
RESUBSCRIBE_S = (0.2, 5)
STEADY_S = 5  # what lasted this long is retried at once
REFUSALS = ("restricted", "blocked")

log = logging.getLogger(__name__)


class Link:
    def __init__(
        self,
        url: str,
        keys: Keys,
        subscriptions: Mapping[str, Subscription],
        on_online: Callable[[], None],
        on_verdict: Callable[[str, str, str | None], None],
    ) -> None:
        """`on_verdict` gets this URL, an event's id, and why it was refused, or None if taken."""
        self.url = url
        self.online = False
        self.refusal: str | None = None
        self.idle = asyncio.Event()  # no event is on its way
        self.idle.set()
        self._keys = keys
        self._subscriptions = subscriptions
        self._on_online = on_online
        self._on_verdict = on_verdict
        self._outbox = Outbox(url)
        self._session: Session | None = None
        self._connected = asyncio.Event()
        self._outage: str | None = None
        self._event_trouble: str | None = None
        self._notice = ""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._unanswered: set[str] = set()  # events wait for these, or replies could be missed
        self._behind: set[str] = set()
        self._closed: dict[str, str] = {}  # subscriptions, with the relay's reasons
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    @property
    def connected(self) -> bool:
        return self._session is not None

    @property
    def unreachable(self) -> bool:
        return self._outage is not None

    @property
    def trouble(self) -> str | None:
        return self._outage or next(iter(self._closed.values()), None) or self._event_trouble

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        waits = pauses(*RECONNECT_S)
        try:
            while True:
                began = loop.time()
                try:
                    await self._connect()
                except (OSError, ValueError, WebSocketException) as error:
                    self._on_outage(error)
                if loop.time() - began > STEADY_S:
                    waits = pauses(*RECONNECT_S)
                await asyncio.sleep(next(waits))
        finally:
            self._outbox.abandon()

    def send(self, event: Event, frame: bytes, *, urgent: bool) -> None:
        self._outbox.add(event, frame, urgent=urgent, now=asyncio.get_running_loop().time())
        self._pump()

    def subscribe(self, name: str, *, is_new: bool) -> None:
        """Start, replace or end the subscription that the pool has under this name."""
        if self._session is None:
            return
        if subscription := self._subscriptions.get(name):
            if is_new:
                self._unanswered.add(name)
                self._behind.add(name)
            request = self._session.open(name, subscription, subscription.filters)
            self._start(f"hold {name}", self._hold(self._session, name, request))
            self._tasks[f"hold {name}"].add_done_callback(_closer(self._session, request))
        elif task := self._tasks.pop(f"hold {name}", None):
            task.cancel()
            self._unanswered.discard(name)
            self._behind.discard(name)
            self._closed.pop(name, None)
        self._review()

    async def query(self, subscription: Subscription) -> None:
        while self._session is None:
            await self._connected.wait()
        try:
            await self._session.query(subscription)
        except Unavailable as error:
            self._note_refusal(error.message)
            raise
        self.refusal = None

    async def _connect(self) -> None:
        parts = urlsplit(self.url)
        # A proxy may rewrite Host, but Origin tells the relay by which name we know it.
        origin = Origin(f"{parts.scheme.replace('ws', 'http')}://{parts.netloc.split('@')[-1]}")
        async with connect(
            self.url,
            origin=origin,
            compression=None,
            proxy=None,
            open_timeout=CONNECT_WAIT_S,
            ping_interval=PING_S,
            ping_timeout=PING_S,
            close_timeout=0.5,
        ) as socket:
            session = Session(self.url, socket, self._keys, self._subscriptions)
            # A challenge that came with the handshake is then answered ahead of any request.
            beginning = asyncio.get_running_loop().call_soon(self._begin, session)
            try:
                await session.read(self._on_ok, self._on_notice)
            finally:
                beginning.cancel()
                self._end()

    def _begin(self, session: Session) -> None:
        if self._outage:
            log.info("connected to %s", self.url)
        self._session, self._outage, self._notice = session, None, ""
        self._connected.set()
        self._unanswered = set(self._subscriptions)
        self._behind = set(self._subscriptions)
        for name in self._subscriptions:
            self.subscribe(name, is_new=True)
        self._review()

    def _end(self) -> None:
        self._session, self.online = None, False
        self._connected.clear()
        for task in self._tasks.values():
            task.cancel()
        self._tasks.clear()
        self._closed.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_outage(self, error: Exception) -> None:
        closing = error.rcvd if isinstance(error, ConnectionClosed) else None
        if closing and closing.code == CloseCode.MESSAGE_TOO_BIG:
            reason = "invalid: the relay hung up on an event that is too large for it"
            if event_id := self._outbox.reject_largest(reason):
                self._event_trouble = reason
                self._on_verdict(self.url, event_id, reason)
        self._outbox.disconnected()
        outage = f"cannot connect: {frames.printable(error) or 'timed out'}"
        if self._outage is None:
            log.warning("%s: %s", self.url, outage)
        self._outage, self.refusal = outage, None

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        if earlier := self._tasks.get(name):
            earlier.cancel()
        self._tasks[name] = asyncio.create_task(work)

    async def _hold(self, session: Session, name: str, request: Request) -> None:
        """Keep a subscription open, for as long as the connection lasts."""
        loop = asyncio.get_running_loop()
        waits = pauses(*RESUBSCRIBE_S)
        may_authenticate = True
        try:
            while True:
                began = loop.time()
                reason = await self._follow(session, name, request)
                session.close(request)
                if may_authenticate:
                    reason = await _authenticate(session, reason)
                may_authenticate = bool(reason)
                if reason:
                    self._on_closed(name, reason)
                    if loop.time() - began > STEADY_S:
                        waits = pauses(*RESUBSCRIBE_S)
                    await asyncio.sleep(next(waits))
                request = session.open(name, request.subscription, request.subscription.filters)
        finally:
            session.close(request)

    async def _follow(self, session: Session, name: str, request: Request) -> str:
        """See one request through, and return why it ended."""
        try:
            await session.answer(request)
            self._unanswered.discard(name)
            self._on_accepted()
            self._pump()
            await session.catch_up(request)
        except Unavailable as error:
            return error.message
        self._behind.discard(name)
        self._closed.pop(name, None)
        self._review()
        await request.closed.wait()
        self._behind.add(name)
        self.online = False
        return request.reason

    def _on_closed(self, name: str, reason: str) -> None:
        trouble = f"closed a subscription: {reason}"
        if self._closed.get(name) != trouble:
            log.warning("%s %s", self.url, trouble)
        self._closed[name] = trouble
        self._unanswered.discard(name)
        self._behind.add(name)
        self._note_refusal(reason)
        self._review()

    def _review(self) -> None:
        was_online, self.online = self.online, self.connected and not self._behind
        self._pump()
        if self.online and not was_online:
            self._on_online()

    def _on_accepted(self) -> None:
        if self.refusal:
            self.refusal = None
            self._outbox.retry_deferred()

    def _note_refusal(self, reason: str) -> None:
        if frames.prefix(reason) in REFUSALS:
            self.refusal = reason

    def _on_ok(self, event_id: str, taken: bool, reason: str) -> None:
        # `mute` says that nobody was listening, which any ephemeral event must expect.
        if taken or frames.prefix(reason) in ("duplicate", "mute"):
            self._outbox.accepted(event_id)
            self.refusal = self._event_trouble = None
            self._on_verdict(self.url, event_id, None)
        else:
            self._on_refused(event_id, reason or "no reason given")
        self._pump()

    def _on_refused(self, event_id: str, reason: str) -> None:
        now = asyncio.get_running_loop().time()
        if self._event_trouble is None and frames.prefix(reason) != "auth-required":
            log.warning("%s refused an event: %s", self.url, reason)
        is_first = self._event_trouble is None
        self._event_trouble = f"refused an event: {reason}"
        self._note_refusal(reason)
        match frames.prefix(reason):
            case "rate-limited":
                self._outbox.throttled(event_id, now)
            case "auth-required":
                self._outbox.deferred(event_id, reason, now)
                if is_first and self._session:
                    self._start("authenticate", self._resend_authenticated(self._session, reason))
            case "error":
                self._outbox.deferred(event_id, reason, now)
            case "restricted" | "blocked":
                self._outbox.deferred(event_id, reason, now)
                self._on_verdict(self.url, event_id, reason)
            case _:
                self._outbox.rejected(event_id, reason)
                self._on_verdict(self.url, event_id, reason)

    async def _resend_authenticated(self, session: Session, reason: str) -> None:
        self._note_refusal(await _authenticate(session, reason))
        self._outbox.retry_deferred()
        self._pump()

    def _on_notice(self, text: str) -> None:
        log.info("notice from %s: %s", self.url, text)
        self._notice = text
        self._outbox.noticed(asyncio.get_running_loop().time())
        self._pump()

    def _pump(self) -> None:
        """Send what may go now, and keep one timer for whatever comes next."""
        if self._session and not self._unanswered:
            loop = asyncio.get_running_loop()
            for frame in self._outbox.take(loop.time()):
                self._session.write(frame)
            wake_at = self._outbox.wake_at
            if wake_at is not None and (self._timer is None or wake_at < self._timer_at):
                if self._timer:
                    self._timer.cancel()
                self._timer, self._timer_at = loop.call_at(wake_at, self._on_timer), wake_at
        if self._outbox.busy:
            self.idle.clear()
        else:
            self.idle.set()

    def _on_timer(self) -> None:
        self._timer = None
        now = asyncio.get_running_loop().time()
        self._outbox.retry_deferred(now)
        if self._outbox.retry_unanswered(now):
            self._event_trouble = f"did not acknowledge an event: {self._notice or 'no answer'}"
        self._pump()


def _closer(session: Session, request: Request) -> Callable[[object], None]:
    """A task that is cancelled before its first step never reaches its own `finally`."""
    return lambda _task: session.close(request)


async def _authenticate(session: Session, reason: str) -> str:
    """What is left of a refusal once we have proved who we are: nothing, if that was all."""
    try:
        await session.authenticate(reason)
    except Unavailable as error:
        return error.message
    return ""
