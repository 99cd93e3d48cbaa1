import heapq
from dataclasses import replace

import pytest

from askmesh.market.buyer.directory import Listing
from askmesh.market.buyer.model_choice import choose
from askmesh.market.buyer.orders import PromptFacts
from askmesh.protocol.chat import Usage
from askmesh.protocol.offers import ModelOffer
from askmesh.protocol.tasks import Needs
from tests.support.deals import NOW
from tests.support.market import OTHER, SELLER, make_directory, make_offer, make_order

FAST, SLOW = SELLER.public, OTHER.public
USAGE = Usage(input_tokens=10, output_tokens=200)


def pool(fast, slow):
    directory = make_directory()
    for seller, fields in ((FAST, fast), (SLOW, slow)):
        usual = {"name": "m", "model": "m", "family": "m", "context_tokens": 10**6, "slots": 1}
        offer = make_offer(rates={"llm": 10**9}, models=(ModelOffer(**usual | fields),))
        directory.listings[seller] = Listing(offer, NOW, NOW + 300, NOW)
    return directory


def chat(number=0, holder=None, **facts):
    order = make_order(executor="llm", id=f"{number:032x}")
    prompt = PromptFacts("", **{"tokens": 10} | facts)
    return replace(order, needs=Needs(any_model=True), prompt=prompt, prefer=holder)


def chosen(directory, order, now=0, waited_s=0):
    nodes = directory.shortlist(order, (), NOW)
    node = choose(order, order.prompt, nodes, directory.calls, now, waited_s)
    return node and node.seller


def begin(directory, order, seller, now=0):
    directory.calls.stop_waiting(order.job.id)
    directory.calls.begin(order.job.id, seller, directory.model_for(order, seller), now)


def speed(output, prompt=1000):
    return {"output_tokens_per_s": output, "prompt_tokens_per_s": prompt}


def burst_s(directory, count, call_s):
    running, now = [], 0

    def try_to_place(order):
        if seller := chosen(directory, order, now, now):
            begin(directory, order, seller, now)
            heapq.heappush(running, (now + call_s[seller], order.job.id, seller))
        else:
            directory.calls.wait(order)
        return seller

    waiting = [order for order in map(chat, range(count)) if not try_to_place(order)]
    while running:
        now, job_id, seller = heapq.heappop(running)
        directory.calls.note_timing(seller, "m", USAGE, now - directory.calls.leave(job_id), now)
        while waiting and try_to_place(waiting[0]):
            waiting.pop(0)
    assert not waiting
    return now


@pytest.mark.parametrize("count", [5, 20, 60])
@pytest.mark.parametrize("slots", [(1, 1), (2, 2), (4, 1), (2, 8)])
@pytest.mark.parametrize("slowness", [1, 2, 4, 10])
def test_a_burst_ends_near_its_best_split(count, slots, slowness):
    fast = {"slots": slots[0], **speed(200, 10**6)}
    slow = {"slots": slots[1], **speed(200 // slowness, 10**6)}
    best_s = min(
        max(-(-share // slots[0]), -(-(count - share) // slots[1]) * slowness)
        for share in range(count + 1)
    )
    assert burst_s(pool(fast, slow), count, {FAST: 1, SLOW: slowness}) <= 1.2 * best_s


def test_speeds_that_no_offer_tells_are_learned_within_a_burst():
    assert burst_s(pool({}, {}), 22, {FAST: 1, SLOW: 10}) <= 21


@pytest.mark.parametrize(("held", "expected"), [(50_000, None), (100, FAST)])
def test_a_conversation_waits_for_its_node_unless_reading_afresh_is_quicker(held, expected):
    directory = pool(speed(100), speed(20))
    follow_up = chat(holder=SLOW, tokens=held + 10, held_tokens=held)
    assert chosen(directory, follow_up) == SLOW
    begin(directory, chat(1), SLOW)
    assert chosen(directory, follow_up) == expected
    assert chosen(directory, follow_up, waited_s=60) == FAST


def test_a_slow_node_gets_a_call_only_if_its_batch_has_many_more():
    directory = pool(speed(100), speed(20))
    begin(directory, chat(1), FAST)
    assert [chosen(directory, chat(backlog=backlog)) for backlog in (1, 10)] == [None, SLOW]


def test_other_buyers_calls_count_and_our_own_only_once():
    directory = pool(speed(100) | {"busy": 4, "slots": 2}, speed(50))
    assert chosen(directory, chat()) == SLOW
    for number in range(4):
        begin(directory, chat(number), FAST)
    directory.calls.on_offer(FAST)
    for number in range(4):
        directory.calls.leave(chat(number).job.id)
    assert chosen(directory, chat()) == FAST


def test_a_server_that_hangs_is_passed_over_for_longer_each_time_until_it_answers():
    directory = pool(speed(100), speed(10))
    calls, model = directory.calls, directory.model_for(chat(), FAST)

    def silence(took_s, now):
        calls.note_silence(FAST, model, chat().prompt, took_s, now)

    silence(5, now=0)  # a caller may well give up on a call that takes 2 s
    assert chosen(directory, chat()) == FAST
    for _ in range(3):
        silence(7, now=0)
    assert [chosen(directory, chat(holder=FAST), now) for now in (29, 31)] == [SLOW, FAST]
    silence(7, now=40)
    assert [chosen(directory, chat(), now) for now in (99, 101)] == [SLOW, FAST]
    silence(7, now=110)
    calls.note_timing(FAST, "m", USAGE, 2, now=111)
    silence(7, now=112)  # it has answered another call meanwhile
    assert chosen(directory, chat(), 112) == FAST


def test_a_node_that_was_never_timed_gets_the_usual_time_before_it_counts_as_hung():
    directory = pool({}, {})
    directory.calls.note_silence(FAST, directory.model_for(chat(), FAST), chat().prompt, 5, 0)
    assert not directory.calls.has_failed(FAST, 0)


def test_a_server_that_has_failed_is_passed_over_for_a_moment():
    directory = pool(speed(100), speed(10))
    directory.calls.note_failure(FAST, 0)
    assert [chosen(directory, chat(), now) for now in (1, 10)] == [SLOW, FAST]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"tokens": 5000}, SLOW),
        ({"tokens": 50_000}, SLOW),
        ({"capabilities": ("tools",)}, SLOW),
        ({"capabilities": ("vision",)}, FAST),
    ],
)
def test_window_and_capability_come_before_speed_but_refuse_nothing(facts, expected):
    slow = speed(10) | {"context_tokens": 8000, "capabilities": ("tools",)}
    assert chosen(pool(speed(100) | {"context_tokens": 4000}, slow), chat(**facts)) == expected


def test_an_offer_that_contradicts_itself_on_slots_stops_no_call():
    directory = pool({}, {})
    (model,) = directory.listings[SLOW].offer.models
    offer = make_offer(rates={"llm": 10**9}, models=(model, model.model_copy(update={"slots": 0})))
    directory.listings[SLOW] = Listing(offer, NOW, NOW + 300, NOW)
    assert chosen(directory, chat(holder=FAST)) == FAST


def test_a_node_that_has_stopped_renewing_its_offer_gets_no_call_for_any_model():
    directory = pool(speed(200), speed(20))
    assert chosen(directory, chat(holder=FAST)) == FAST
    directory.listings[FAST] = replace(directory.listings[FAST], renewed_at=NOW - 60)
    assert chosen(directory, chat(holder=FAST)) == SLOW
