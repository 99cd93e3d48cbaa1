import asyncio
import json
import logging
import random
import subprocess
import sys
import time

import pytest
from websockets.frames import CloseCode

from askmesh.errors import Unavailable, UsageError
from askmesh.planes.relay import client, connection, outbox, pool
from askmesh.planes.relay.pool import RelayPool
from tests.support import json_values
from tests.support.hubs import ALICE, BOB, EPHEMERAL, STRANGER, hub_in, note, reserved_port, until
from tests.support.relays import ScriptedRelay

ALL = [{"kinds": [1, EPHEMERAL]}]


def listen(relays, filters=ALL, name="all"):
    contents = []
    relays.subscribe(name, filters, lambda event: contents.append(event.content))
    return contents


def refusing(reason, times=10**9):
    class Refusing(ScriptedRelay):
        async def on_event(self, event):
            if self.heard.count("EVENT") <= times:
                await self.say("OK", event.id, False, reason)
            else:
                await super().on_event(event)

    return Refusing()


async def test_it_outlasts_an_outage_and_subscribes_again(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "RECONNECT_S", (0.01, 0.05))
    address = f"127.0.0.1:{reserved_port()}"
    async with RelayPool([f"ws://{address}"], ALICE) as relays:
        got, onlines = listen(relays), []
        relays.on_online(lambda: onlines.append(relays.online))
        for text in ("first", "second"):
            await until(lambda: "connect" in (relays.trouble or "") and not relays.online)
            relays.send(note(text, kind=EPHEMERAL))
            await asyncio.sleep(0.2)
            async with hub_in(tmp_path, listen=address):
                await until(lambda text=text: text in got and relays.online)
                assert relays.trouble is None
    assert onlines == [True, True]


async def test_a_half_open_socket_is_replaced_and_its_events_are_sent_again(monkeypatch):
    monkeypatch.setattr(connection, "PING_S", 0.1)

    class GoesSilent(ScriptedRelay):
        async def on_event(self, event):
            if self.connections > 1:
                await super().on_event(event)
            else:
                self.socket.transport.pause_reading()

    async with GoesSilent() as relay, RelayPool([relay.url], ALICE) as relays:
        await relays.publish(note("through"))
        assert relay.connections > 1


@pytest.mark.parametrize("filters", [[{"kinds": [1]}], [{"kinds": [7]}, {"kinds": [1]}]])
async def test_it_pages_back_until_it_has_caught_up(filters):
    stored = [note(str(n), age_s=n // 7) for n in range(600)]
    async with ScriptedRelay(stored) as relay, RelayPool([relay.url], ALICE) as relays:
        got = listen(relays, filters)
        await until(lambda: relays.online)
        assert sorted(got, key=int) == [str(n) for n in range(600)]
        assert len(await relays.query(filters)) == 600
        assert len(await relays.query([{"limit": 30}])) == 30
        await until(lambda: len(relay.subscriptions) == 1)


async def test_paging_gets_past_a_second_that_fills_a_page():
    stored = [note(str(n), at=10**9 + 1) for n in range(40)] + [note("older", at=10**9)]
    async with ScriptedRelay(stored) as relay, RelayPool([relay.url], ALICE) as relays:
        relay.page = 30
        assert (await relays.query(ALL))[-1].content == "older"


async def test_nothing_is_lost_when_the_hub_holds_a_flood_from_one_second(tmp_path):
    events = [note(str(n), at=10**9 + bool(n)) for n in range(620)]
    async with hub_in(tmp_path) as hub, RelayPool([hub.relay_url], ALICE) as relays:
        await asyncio.gather(*map(relays.publish, events))
        assert len(await relays.query(ALL)) == 620


async def test_a_relay_that_caches_answers_by_filter_hides_no_new_event():
    class Caching(ScriptedRelay):
        async def on_request(self, name, filters):
            if filters in asked:
                return await self.say("EOSE", name)
            asked.append(filters)
            return await super().on_request(name, filters)

    asked = []
    async with Caching() as relay, RelayPool([relay.url], ALICE) as relays:
        assert await relays.query(ALL) == []
        relay.stored.append(note())
        assert await relays.query(ALL) == relay.stored


async def test_a_query_is_answered_by_a_relay_that_closes_it_straight_after():
    class Curt(ScriptedRelay):
        async def on_request(self, name, filters):
            await super().on_request(name, filters)
            await self.say("CLOSED", name, "")

    async with Curt([note()]) as relay, RelayPool([relay.url], ALICE) as relays:
        assert await relays.query(ALL) == relay.stored


async def test_a_subscription_closed_by_the_relay_is_reported_and_opened_again():
    async with ScriptedRelay() as relay, RelayPool([relay.url], ALICE) as relays:
        got, troubles = listen(relays), []
        await until(lambda: relays.online)
        original = relay.on_request

        async def watch(name, filters):
            troubles.append((relays.trouble, relays.online))
            await original(name, filters)

        relay.on_request = watch
        await relay.say("CLOSED", relay.subscriptions.popitem()[0], "error: idle \x1b[2J")
        await until(lambda: troubles and relays.online)
        await relays.publish(note("after"))
        await until(lambda: got == ["after"])
        assert troubles == [(f"{relay.url}: it closed a subscription: error: idle  [2J", False)]


@pytest.mark.parametrize("skew_s", [-300, -90, 300])
async def test_a_peer_with_a_wrong_clock_is_heard(tmp_path, skew_s):
    async with hub_in(tmp_path) as hub, RelayPool([hub.relay_url], BOB) as relays:
        got = listen(relays)
        await relays.publish(note("late", kind=EPHEMERAL, age_s=skew_s))
        await until(lambda: got == ["late"])


async def test_events_wait_until_a_slow_relay_has_the_subscription():
    class Slow(ScriptedRelay):
        async def on_request(self, name, filters):
            async def later():
                await asyncio.sleep(0.1)
                await ScriptedRelay.on_request(self, name, filters)

            self.task = asyncio.create_task(later())

    async with Slow() as relay, RelayPool([relay.url], ALICE) as relays:
        relays.send(note("reply", kind=EPHEMERAL))
        got = listen(relays)
        await until(lambda: got == ["reply"])


class Guarded(ScriptedRelay):
    """Challenges only when it first refuses, and may never acknowledge the answer."""

    known, acknowledges = False, True

    async def on_auth(self, event):
        self.known = event.tag("challenge") == "who?" and event.tag("relay") == self.url
        if self.acknowledges:
            await super().on_auth(event)

    async def on_request(self, name, filters):
        if self.known:
            return await super().on_request(name, filters)
        await self.say("AUTH", "who?")
        return await self.say("CLOSED", name, "auth-required: who are you")

    async def on_event(self, event):
        if self.known:
            return await super().on_event(event)
        await self.say("AUTH", "who?")
        return await self.say("OK", event.id, False, "auth-required: who are you")


@pytest.mark.parametrize("acknowledges", [True, False])
@pytest.mark.parametrize("first", ["subscribe", "publish", "query"])
async def test_it_authenticates_and_repeats_what_was_refused(monkeypatch, acknowledges, first):
    monkeypatch.setattr(connection, "AUTH_WAIT_S", 0.1)
    async with Guarded([note("old")]) as relay, RelayPool([relay.url], ALICE) as relays:
        relay.acknowledges = acknowledges
        if first == "query":
            assert len(await relays.query(ALL)) == 1
        if first == "subscribe":
            got = listen(relays)
            relays.send(note("new"))
            await until(lambda: got == ["old", "new"])
        await relays.publish(note("last"))
        assert relay.taken[-1].content == "last"


async def test_a_rate_limited_event_is_sent_again_and_results_go_ahead_of_progress():
    async with refusing("rate-limited: slow", 2) as relay, RelayPool([relay.url], ALICE) as relays:
        relays.send(note("progress"), urgent=False)
        await until(lambda: "rate-limited: slow" in (relays.trouble or "") and relays.paced)
        relays.send(note("result"))
        await until(lambda: len(relay.taken) == 2 and relays.trouble is None)
        assert [event.content for event in relay.taken] == ["result", "progress"]
        assert not relays.paced


async def test_an_event_answered_by_a_notice_alone_is_sent_again(monkeypatch):
    monkeypatch.setattr(outbox, "NOTICE_WAIT_S", 0.05)
    monkeypatch.setattr(outbox, "ACK_WAIT_S", 1000)

    class Notices(ScriptedRelay):
        async def on_event(self, event):
            if self.heard.count("EVENT") == 1:
                await self.say("NOTICE", "too fast")
            else:
                await super().on_event(event)

    async with Notices() as relay, RelayPool([relay.url], ALICE) as relays:
        await relays.publish(note())
        assert relay.heard == ["EVENT", "EVENT"]


@pytest.mark.parametrize("reason", ["invalid: too large", "pow: 30", "blocked: no", "whatever"])
async def test_publish_names_the_relays_reason(reason):
    async with refusing(reason) as relay, RelayPool([relay.url], ALICE) as relays:
        with pytest.raises(Unavailable, match=f"{relay.url}: {reason}"):
            await relays.publish(note())
        assert (relays.refusal is not None) == reason.startswith("blocked")


@pytest.mark.parametrize("reason", ["mute: nobody listens", "duplicate: have it"])
async def test_a_harmless_refusal_is_no_trouble(reason):
    async with refusing(reason) as relay, RelayPool([relay.url], ALICE) as relays:
        await relays.publish(note(kind=EPHEMERAL))
        assert relays.trouble is None


async def test_an_event_that_makes_the_relay_hang_up_does_not_block_the_rest():
    class Small(ScriptedRelay):
        max_size = 2000

    async with Small() as relay, RelayPool([relay.url], ALICE) as relays:
        large = asyncio.create_task(relays.publish(note("x" * 5000)))
        await asyncio.sleep(0)
        await relays.publish(note("small"))
        with pytest.raises(Unavailable, match="too large"):
            await large


async def test_an_event_over_the_limit_of_relays_is_never_sent(caplog):
    async with ScriptedRelay() as relay, RelayPool([relay.url], ALICE) as relays:
        relays.send(note("x" * 65_500))
        await relays.publish(note("small"))
        assert len(relay.taken) == 1
        assert "more than relays take" in caplog.text


async def test_only_verified_unexpired_matching_events_come_and_each_once(caplog):
    caplog.set_level(logging.INFO)
    good = note("good")
    async with ScriptedRelay() as relay, RelayPool([relay.url], ALICE) as relays:
        got = listen(relays)
        await until(lambda: relays.online)
        forged = {**good.model_dump(), "content": "forged"}
        expired = note("expired", expiration=int(time.time()) - 1)
        for event in (forged, good, good, expired, note("other", kind=7), note("end")):
            await relay.say("EVENT", *relay.subscriptions, event)
        await until(lambda: "end" in got)
    assert got == ["good", "end"]
    for reason in ("not the hash", "has expired", "not asked for"):
        assert reason in caplog.text


async def test_two_relays_deliver_once_and_a_dead_one_holds_nothing_up():
    async with ScriptedRelay() as one, ScriptedRelay([note("stored")]) as two:
        urls = [f"ws://127.0.0.1:{reserved_port()}", one.url, two.url]
        async with RelayPool(urls, ALICE) as relays:
            got = listen(relays)
            await relays.publish(note("both"))
            await until(lambda: one.taken and two.taken)
            assert [event.content for event in await relays.query(ALL)] == ["stored"]
            assert sorted(got) == ["both", "stored"]
            assert relays.trouble is None


async def test_with_every_relay_down_a_call_says_so(monkeypatch):
    monkeypatch.setattr(pool, "OUTAGE_WAIT_S", 0.05)
    async with RelayPool([f"ws://127.0.0.1:{reserved_port()}"], ALICE) as relays:
        for call in (relays.publish(note()), relays.query(ALL)):
            with pytest.raises(Unavailable, match="cannot connect"):
                await call


async def test_a_refused_identity_is_told_why_and_served_once_admitted(tmp_path):
    members = set()
    async with hub_in(tmp_path, members) as hub, RelayPool([hub.relay_url], STRANGER) as relays:
        got = listen(relays)
        relays.send(note("hello", by=STRANGER))
        await until(lambda: relays.refusal)
        assert "restricted: not a member" in relays.refusal
        with pytest.raises(Unavailable, match="not a member"):
            await relays.query(ALL)
        members.add(STRANGER.public)
        await until(lambda: got == ["hello"] and relays.online and relays.refusal is None)


async def test_replacing_a_subscription_loses_nothing_and_leaks_nothing():
    async with ScriptedRelay() as relay, RelayPool([relay.url], ALICE) as relays:
        got = []
        relays.subscribe("all", ALL, got.append)
        await until(lambda: relays.online)
        for n in range(20):
            relays.send(note(str(n), kind=EPHEMERAL))
            relays.subscribe("all", ALL, got.append)
        await until(lambda: len({event.id for event in got}) == 20)
        await until(lambda: len(relay.subscriptions) == 1)
        relays.subscribe("all", [], got.append)
        await until(lambda: not relay.subscriptions)


async def test_leaving_flushes_what_is_queued(monkeypatch):
    monkeypatch.setattr(pool, "FLUSH_WAIT_S", 20)
    async with ScriptedRelay() as relay:
        async with RelayPool([relay.url], ALICE) as relays:
            relays.send(note())
        assert len(relay.taken) == 1


async def test_no_frame_and_no_failing_handler_breaks_the_connection():
    rng, good, got = random.Random(1), note("good"), []

    def fails_once(event):
        got.append(event.content)
        assert len(got) > 1

    async with ScriptedRelay() as relay, RelayPool([relay.url], ALICE) as relays:
        relays.subscribe("all", ALL, fails_once)
        await until(lambda: relays.online)
        for junk in ("", "[", "{}", "[" * 100_000, b"\xff", '["EVENT", NaN]'):
            await relay.socket.send(junk)
        for _ in range(400):
            await relay.socket.send(json.dumps([json_values.value(rng) for _ in range(3)]))
            await relay.say("EVENT", *relay.subscriptions, json_values.damaged(rng, dict(good)))
        await relays.publish(note("next"))
        await relays.publish(note("end"))
        await until(lambda: "end" in got)
        assert relay.connections == 1


@pytest.mark.parametrize("url", ["http://127.0.0.1", "127.0.0.1:1", "ws://", "ws://a:b", "ws://[x"])
def test_a_wrong_address_is_a_usage_error(url):
    with pytest.raises(UsageError, match="not a relay's address"):
        RelayPool([url], ALICE)


def test_neither_client_loads_aiohttp_before_it_is_needed():
    code = "import sys, askmesh.planes.relay.pool, askmesh.planes.blobs.store"
    check = "sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", f"{code}; {check}"]).returncode == 0


async def test_it_leaves_with_its_last_event_taken_and_a_close_frame_sent():
    async with ScriptedRelay() as relay:
        async with RelayPool([relay.url], ALICE) as relays:
            await until(lambda: relay.connections)
            socket = relay.socket
            relays.send(last := note("last"))
        await socket.wait_closed()
        assert relay.taken == [last]
        assert socket.close_code != CloseCode.ABNORMAL_CLOSURE
