import logging

from askmesh.planes.relay import outbox
from askmesh.planes.relay.outbox import Outbox
from tests.support.hubs import EPHEMERAL, note


def add(box, text, *, kind=1, urgent=True, now=0):
    event = note(text, kind=kind)
    box.add(event, text.encode(), urgent=urgent, now=now)
    return event.id


def test_what_was_unanswered_goes_again_in_order_unless_it_is_stale(caplog):
    caplog.set_level(logging.INFO)
    box = Outbox("ws://relay")
    answered = add(box, "answered")
    add(box, "first"), add(box, "message", kind=EPHEMERAL), add(box, "second")
    assert len(list(box.take(0))) == 4
    box.accepted(answered)
    box.disconnected()
    add(box, "third")
    assert list(box.take(outbox.STALE_S + 1)) == [b"first", b"second", b"third"]
    assert "it is stale" in caplog.text


def test_a_full_queue_sheds_progress_then_messages_and_keeps_receipts(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED", 5)
    box = Outbox("ws://relay")
    for text in ("r1", "r2"):
        add(box, text)
    for text in ("m1", "m2", "m3"):
        add(box, text, kind=EPHEMERAL)
    add(box, "progress", kind=EPHEMERAL, urgent=False)
    assert list(box.take(0)) == [b"r1", b"r2", b"m2", b"m3"]


def test_the_pace_settles_near_a_relays_limit_and_everything_arrives():
    box, ids = Outbox("ws://relay"), {}
    for n in range(100):
        ids[str(n).encode()] = add(box, str(n))
    now, allowed_at, attempts = 0.0, 0.0, 0
    while box.busy:
        for frame in list(box.take(now)):
            attempts += 1
            if now >= allowed_at:  # one event a second
                box.accepted(ids.pop(frame))
                allowed_at = now + 1
            else:
                box.throttled(ids[frame], now)
        now = box.wake_at or now
    assert not ids
    assert now < 250
    assert attempts < 300


def test_an_event_that_is_never_answered_is_given_up():
    box, now, attempts = Outbox("ws://relay"), 0.0, 0
    add(box, "ignored")
    while box.busy:
        attempts += len(list(box.take(now)))
        now = box.wake_at
        box.retry_unanswered(now)
    assert attempts == outbox.MAX_FAILURES
