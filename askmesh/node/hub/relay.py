"""The hub's relay: NIP-01, with expiration (NIP-40) and authentication (NIP-42)."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from typing import Any

from aiohttp import WSMsgType, web
from pydantic_core import to_json

from askmesh.errors import Invalid, StorageError
from askmesh.limits import CLOCK_SKEW_S, MAX_EVENT_BYTES, MIB
from askmesh.node.hub.access import Access
from askmesh.node.hub.events import Added, EventStore
from askmesh.node.hub.listeners import Listener, Listeners, index_keys
from askmesh.node.hub.peer import MAX_BACKLOG_BYTES, Peer
from askmesh.protocol.nostr import frames, nip42
from askmesh.protocol.nostr.events import Event
from askmesh.protocol.nostr.filters import EventFilter, is_ephemeral
from askmesh.supervisor import Supervisor

MAX_FRAME_BYTES = 4 * MAX_EVENT_BYTES
MAX_TAGS = 2000
MAX_FUTURE_S = 3 * CLOCK_SKEW_S
MAX_SUBSCRIPTIONS = 32
MAX_SUBSCRIPTION_ID_CHARS = 64
MAX_FILTERS = 16
MAX_KEYS = 8  # that one connection authenticates as
MAX_FAULTS = 100  # malformed or forged frames, before the connection is closed
MAX_CONNECTIONS = 4000
MAX_STRANGER_CONNECTIONS = 256
MAX_STRANGER_FILTER_BYTES = 64 * MIB
COMMIT_S = 0.001
BUSY_COMMIT_S = 0.025  # between commits, after the first few. Only the events' OKs wait for them
QUICK_COMMITS = 4  # enough for a command, which waits for its last OK before it ends
HEARTBEAT_S = 60
# What work counts for in the strangers' rate.
_HEAVIEST_QUERY_REQUESTS = 100
_EVENTS_PER_REQUEST = 20
_BYTES_PER_REQUEST = 8192
_SLOW_DOWN = "rate-limited: the hub is busy with strangers"

log = logging.getLogger(__name__)


class HubRelay:
    def __init__(self, store: EventStore, access: Access, supervisor: Supervisor) -> None:
        self._store = store
        self._access = access
        self._timed_commit = supervisor.guard(self.commit, "the hub's commit")
        self._listeners = Listeners()
        self._peers: set[Peer] = set()
        self._strangers: dict[Peer, None] = {}  # oldest first
        self._unacknowledged: list[tuple[Peer, str, str]] = []
        self._commit_timer: asyncio.TimerHandle | None = None
        self._busy_until = 0.0

    async def serve(self, request: web.Request) -> web.StreamResponse:
        if len(self._peers) >= MAX_CONNECTIONS:
            raise web.HTTPServiceUnavailable(text="The hub has too many connections.")
        socket = web.WebSocketResponse(
            compress=False, max_msg_size=MAX_FRAME_BYTES, heartbeat=HEARTBEAT_S, timeout=1
        )
        try:
            writer = await socket.prepare(request)
        except ConnectionError:  # the client has not waited for the answer
            return web.Response(status=400)
        if request.transport is None:
            return socket
        peer = Peer(socket, writer, request.transport, self._access.hosts(request))
        self._join(peer)
        try:
            with contextlib.suppress(ConnectionError):
                async for message in socket:
                    if message.type is WSMsgType.ERROR or peer.faults >= MAX_FAULTS:
                        break
                    await self._handle(peer, message.data)
        finally:
            self._leave(peer)
        return socket

    def recheck(self) -> None:
        for peer in self._peers:
            self._may_read(peer)

    def close(self) -> None:
        self.commit()
        for peer in self._peers:
            peer.hang_up()

    def commit(self, *, expired_by: int | None = None) -> bool:
        """Save the staged events and answer their authors. See `EventStore.commit`."""
        if self._commit_timer:
            self._commit_timer.cancel()
            self._commit_timer = None
        more, failure = False, None
        try:
            more = self._store.commit(expired_by=expired_by)
        except StorageError as error:
            log.error("the hub cannot store events: %s", error.__cause__)
            failure = "error: the hub cannot write to its disk"
        for peer, event_id, note in self._unacknowledged:
            peer.say("OK", event_id, failure is None, failure or note)
        if self._unacknowledged:
            now = time.monotonic()
            rested_until = now - (QUICK_COMMITS - 1) * BUSY_COMMIT_S
            self._busy_until = min(max(self._busy_until, rested_until), now) + BUSY_COMMIT_S
        self._unacknowledged.clear()
        return more

    def _join(self, peer: Peer) -> None:
        # The oldest goes, not the newcomer, who may be a member about to prove it.
        if len(self._strangers) >= MAX_STRANGER_CONNECTIONS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.drop()
        self._peers.add(peer)
        self._strangers[peer] = None
        peer.say("AUTH", peer.challenge)

    def _leave(self, peer: Peer) -> None:
        peer.hang_up()
        self._peers.discard(peer)
        self._strangers.pop(peer, None)
        for listener in self._listeners.of(peer):
            self._listeners.remove(peer, listener.id)

    async def _handle(self, peer: Peer, data: str | bytes) -> None:
        try:
            match frames.decode(data):
                case ["EVENT", {"id": str(event_id)} as raw]:
                    if refusal := self._on_event(peer, raw):
                        peer.say("OK", event_id[:64], False, refusal)
                case ["REQ", str(name), *filters]:
                    await self._on_request(peer, name, filters, len(data))
                case ["CLOSE", str(name)]:
                    self._listeners.remove(peer, name)
                case ["AUTH", {"id": str(event_id)} as raw]:
                    self._on_auth(peer, event_id[:64], raw)
                case _:
                    raise Invalid("this is not a frame of NIP-01 or NIP-42")
        except Invalid as error:
            peer.say("NOTICE", _fault(peer, error))

    def _on_auth(self, peer: Peer, event_id: str, raw: dict[str, Any]) -> None:
        """Any key may prove itself. Whether it is served is asked at each use, as that changes."""
        try:
            proof = Event.parse(raw)
            nip42.check(proof, peer.challenge, peer.hosts, time.time())
            if len(peer.keys) >= MAX_KEYS:
                raise Invalid(f"a connection authenticates at most {MAX_KEYS} times")
        except Invalid as error:
            peer.say("OK", event_id, False, _fault(peer, error))
            return
        peer.keys.append(proof.pubkey)
        self._may_read(peer)
        peer.say("OK", event_id, True, "")

    def _why_stranger(self, peer: Peer) -> str | None:
        reason = "auth-required: this hub serves the members of its mesh"
        for key in peer.keys:
            if (refusal := self._access.gate(key)) is None:
                self._strangers.pop(peer, None)
                peer.max_backlog_bytes = MAX_BACKLOG_BYTES
                return None
            reason = f"restricted: {refusal}"
        return reason

    def _may_read(self, peer: Peer) -> bool:
        """If not, this closes all its subscriptions."""
        reason = self._why_stranger(peer)
        if reason is None or self._access.open:
            return True
        for listener in self._listeners.of(peer):
            self._listeners.remove(peer, listener.id)
            peer.say("CLOSED", listener.id, reason)
        return False

    def _on_event(self, peer: Peer, raw: dict[str, Any]) -> str | None:
        """Take the event, or return why not."""
        author = str(raw.get("pubkey"))
        refusal = self._access.gate(author)  # before the signature, which costs more
        if refusal and not self._access.open:
            return f"restricted: {refusal}"
        text, now = to_json(raw), int(time.time())
        if refusal and not self._access.allow_stranger(1 + len(text) / _BYTES_PER_REQUEST):
            return _SLOW_DOWN
        try:
            event = Event.parse(raw)
        except Invalid as error:
            return _fault(peer, error)
        if objection := _objection(event, len(text), now) or self._too_early(event, now):
            return f"invalid: {objection}"
        if is_ephemeral(event.kind):
            self._fan_out(event, text)
            peer.say_unhurried("OK", event.id, True, "")
        else:
            self._keep(peer, event, text, stranger=refusal is not None, now=now)
        return None

    def _too_early(self, event: Event, now: int) -> str | None:
        """What was taken while our own clock was fast must still be open to replacement."""
        is_early = event.created_at > now + MAX_FUTURE_S
        if is_early and event.created_at > self._store.replaced_date(event) + CLOCK_SKEW_S:
            return "the event is dated in the future; check your clock"
        return None

    def _keep(self, peer: Peer, event: Event, text: bytes, *, stranger: bool, now: int) -> None:
        """Listeners get the event at once. Its author gets the OK when it is safe on disk."""
        added = self._store.add(event, text, stranger=stranger, now=now)
        if added is Added.NO_ROOM:
            peer.say("OK", event.id, False, "error: the hub's room for strangers' events is full")
            return
        if added is Added.NEW:
            self._fan_out(event, text)
        note = "" if added is Added.NEW else "duplicate: the hub has this event or a newer one"
        self._unacknowledged.append((peer, event.id, note))
        if self._commit_timer is None:
            wait_s = max(COMMIT_S, self._busy_until - time.monotonic())
            self._commit_timer = asyncio.get_running_loop().call_later(wait_s, self._timed_commit)

    def _fan_out(self, event: Event, text: bytes) -> None:
        for listener in self._listeners.wanting(event):
            if self._may_read(listener.peer):
                listener.peer.write(listener.frame(text))

    async def _on_request(self, peer: Peer, name: str, filters: list[Any], size: int) -> None:
        self._listeners.remove(peer, name)
        try:
            listener, stored = self._subscribe(peer, name, filters, size)
        except Invalid as error:
            peer.say("CLOSED", name, error.message)
            return
        for seq in stored:
            if not self._may_read(peer):
                return
            if text := self._store.read(seq):
                await peer.write_and_drain(listener.frame(text))
        peer.say("EOSE", name)
        await asyncio.sleep(0)  # a run of heavy requests must not starve other connections

    def _subscribe(
        self, peer: Peer, name: str, raw: list[Any], size: int
    ) -> tuple[Listener, list[int]]:
        """Raises `Invalid` with the reason to close the subscription."""
        stranger = self._why_stranger(peer)
        if stranger and not self._access.open:
            raise Invalid(stranger)
        if not 0 < len(name) <= MAX_SUBSCRIPTION_ID_CHARS:
            raise Invalid(f"invalid: a subscription's id is 1 to {MAX_SUBSCRIPTION_ID_CHARS} long")
        if len(self._listeners.of(peer)) >= MAX_SUBSCRIPTIONS:
            raise Invalid(f"error: a connection has at most {MAX_SUBSCRIPTIONS} subscriptions")
        if stranger and not self._access.allow_stranger(1 + size / _BYTES_PER_REQUEST):
            raise Invalid(_SLOW_DOWN)
        filters = _parse_filters(peer, raw)
        weight = 16 * size + 400 * len(index_keys(filters)) if stranger else 0
        if weight and self._listeners.stranger_bytes + weight > MAX_STRANGER_FILTER_BYTES:
            raise Invalid(_SLOW_DOWN)
        self.commit()
        search = self._store.search(int(time.time()))
        try:
            stored = search.find(filters)
        except sqlite3.Error as error:
            raise Invalid(f"error: the query failed ({error}); narrow its filters") from None
        finally:
            if stranger:
                self._access.charge_strangers(search.effort * _HEAVIEST_QUERY_REQUESTS)
        if stranger:
            self._access.charge_strangers(len(stored) / _EVENTS_PER_REQUEST)
        listener = Listener(peer, name, filters, weight)
        self._listeners.add(listener)
        return listener, stored


def _parse_filters(peer: Peer, raw: list[Any]) -> list[EventFilter]:
    try:
        if not 0 < len(raw) <= MAX_FILTERS:
            raise Invalid(f"a subscription has from 1 to {MAX_FILTERS} filters")
        return [EventFilter.parse(each) for each in raw]
    except Invalid as error:
        raise Invalid(_fault(peer, error)) from None


def _objection(event: Event, size: int, now: int) -> str | None:
    if size > MAX_EVENT_BYTES or len(event.tags) > MAX_TAGS:
        return f"an event has at most {MAX_EVENT_BYTES} bytes and {MAX_TAGS} tags"
    if event.kind == nip42.KIND:
        return "a proof of identity goes in an AUTH frame"
    if event.is_expired(now):
        return "the event has expired; check your clock"
    return None


def _fault(peer: Peer, error: Invalid) -> str:
    peer.faults += 1
    log.debug("refused a frame: %s", frames.printable(error))
    return f"invalid: {error}"
