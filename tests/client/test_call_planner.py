"""How a pool's calls are batched and placed, on a simulated mesh."""

import heapq
import itertools
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from askmesh.client.functions.calls import PendingCall
from askmesh.client.functions.planner import BatchPlanner, start_within_s
from tests.support.deals import NOW
from tests.support.market import OTHER, SELLER, make_directory, make_order

TRIP_S = 0.005


def calls(count):
    return deque(
        PendingCall(Future(), SimpleNamespace(data=b"call"), None, "f", 0) for _ in range(count)
    )


def simulate(count, seconds, trip_s=TRIP_S):
    """Each node has one core. Gives the time that all calls took, and the batches."""
    planner, queue, slots = BatchPlanner(), calls(count), dict.fromkeys(seconds, 1)
    futures, free_at = [call.future for call in queue], dict.fromkeys(seconds, 0.0)
    now, running, sent, endings, order = 0.0, [], [], [], itertools.count()

    def send(batch):
        each_s = seconds[batch.seller]
        started = min(len(batch.calls), 1 + int(start_within_s(batch) / each_s))
        free_at[batch.seller] = max(free_at[batch.seller], now + trip_s) + started * each_s
        heapq.heappush(endings, (free_at[batch.seller], next(order), batch, started))
        running.append(batch)
        sent.append(batch)

    while not (futures[-1].done() and all(future.done() for future in futures)):
        while queue and (batch := planner.next_batch(queue, slots, running, now)):
            send(batch)
        for copy in [] if queue else list(planner.copies(slots, running, now)):
            send(copy)
        now = min(endings[0][0], now + 0.02)
        if now == endings[0][0]:
            _, _, batch, started = heapq.heappop(endings)
            running.remove(batch)
            planner.learn("f", batch.seller, [seconds[batch.seller]] * started)
            planner.learn_trip(batch.seller, now - batch.sent_at - started * seconds[batch.seller])
            for call in batch.calls[:started]:
                if not call.future.done():
                    call.future.set_result(None)
            queue.extendleft(one for one in batch.calls[started:] if not one.future.done())
    return now, sent


def test_tiny_calls_go_in_few_batches_after_one_alone():
    _, sent = simulate(10_000, {"a": 1e-5, "b": 1e-5})
    assert len(sent[0].calls) == 1 and len(sent) < 30


def test_long_calls_go_singly_and_only_once():
    took_s, sent = simulate(9, {"a": 5, "b": 5, "c": 5})
    assert [len(batch.calls) for batch in sent] == [1] * 9 and took_s < 15.1


def test_no_core_waits_for_a_round_trip():
    took_s, _ = simulate(2000, {"a": 0.01, "b": 0.01})
    assert took_s < 10 + 4 * TRIP_S + 0.02


def test_batches_grow_so_that_a_distant_node_is_kept_busy():
    took_s, _ = simulate(2000, {"a": 0.01, "b": 0.01}, trip_s=0.25)
    assert took_s < 10 + 4 * 0.25


@pytest.mark.parametrize(("each_s", "trips"), [(1, 2), (60, 20)])
def test_a_lone_node_holds_its_next_call_unless_calls_are_long(each_s, trips):
    took_s, _ = simulate(20, {"a": each_s})
    assert took_s == pytest.approx(20 * each_s + trips * TRIP_S)


@pytest.mark.parametrize(("count", "each_s"), [(3000, 1e-4), (400, 0.005), (50, 0.1), (6, 2)])
def test_a_node_ten_times_slower_makes_nothing_slower(count, each_s):
    alone_s, _ = simulate(count, {"fast": each_s})
    joined_s, _ = simulate(count, {"slow": 10 * each_s, "fast": each_s})
    assert joined_s <= alone_s + 2 * TRIP_S


def test_an_order_asks_the_seller_that_it_prefers_first():
    directory = make_directory(SELLER, OTHER)
    for busy, seller in enumerate((SELLER.public, OTHER.public), 1):
        directory.awarded[seller] = busy
        order = replace(make_order(), prefer=seller)
        assert directory.shortlist(order, (), NOW)[0].seller == seller
