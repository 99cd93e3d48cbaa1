"""Which calls go to which node, and how many at once, by how long they have taken."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from askmesh.client.functions.calls import PendingCall, PlannedBatch
from askmesh.limits import MAX_BATCH_ITEMS, MIB

_NEAR_BATCH_S, FAR_BATCH_S = 0.15, 0.3
_LAST_START_S = 0.45
"""All are under the time for which a node lets a job queue, so that a second batch can wait."""
_LEAST_BATCH_S = 0.008  # a job costs about this much, so splitting such a batch gains nothing
_BATCH_BYTES = 4 * MIB
_GROWTH = 32  # a batch holds at most this many times the calls that have been measured
_SHORT_CALL_S = 0.4
_LONE_SHORT_CALL_S = 2.0  # the only node that fits lets a job queue for as long as it takes
_LATE = 1.25
_SLACK_S = 0.05
_KEPT_KINDS = 4096


@dataclass(slots=True)
class _Kind:
    measured: int = 0
    longest_s: float = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """For one call, by seller."""

    def seconds_on(self, seller: str) -> float:
        """A node that is yet to be measured is taken to be as fast as the best."""
        return self.seconds.get(seller) or min(self.seconds.values())


def start_within_s(batch: PlannedBatch) -> float:
    """If its calls are longer than expected, those not started by then go in another batch."""
    return min(2 * max(_NEAR_BATCH_S, batch.expected_s or 0), _LAST_START_S)


class BatchPlanner:
    def __init__(self) -> None:
        self._kinds: dict[str, _Kind] = {}
        self._trips_s: dict[str, float] = {}

    def learn(self, kind: str, seller: str, seconds: Sequence[float]) -> None:
        if kind not in self._kinds and len(self._kinds) >= _KEPT_KINDS:
            del self._kinds[next(iter(self._kinds))]
        known = self._kinds.setdefault(kind, _Kind())
        mean_s = max(sum(seconds) / len(seconds), 1e-6)
        known.seconds[seller] = max(mean_s, known.seconds.get(seller, 0) / 8)
        known.measured += len(seconds)
        if known.seconds[seller] <= 2 * min(known.seconds.values()):
            known.longest_s = max(known.longest_s / 2, *seconds)

    def learn_trip(self, seller: str, overhead_s: float) -> None:
        """Only the least counts, since the others include a wait in the node's queue."""
        self._trips_s[seller] = min(overhead_s, self._trips_s.get(seller, overhead_s))

    def knows(self, kind: str) -> bool:
        return kind in self._kinds

    def learn_of_loss(self, batch: PlannedBatch, now: float) -> None:
        """Another node has finished all of its calls, so it takes at least this long."""
        if batch.seller and (known := self._kinds.get(batch.calls[0].kind)):
            least_s = (now - batch.sent_at) / len(batch.calls)
            known.seconds[batch.seller] = max(known.seconds_on(batch.seller), least_s)

    def next_batch(
        self,
        queue: deque[PendingCall],
        slots: Mapping[str, int],
        running: Collection[PlannedBatch],
        now: float,
    ) -> PlannedBatch | None:
        """Takes calls from the queue, if a node has room. `slots` are each node's."""
        busy, first = Counter(batch.seller for batch in running), queue[0]
        known = self._kinds.get(first.kind)
        short_s = _SHORT_CALL_S if len(slots) > 1 else _LONE_SHORT_CALL_S

        def seconds_on(seller: str) -> float:
            return known.seconds_on(seller) if known else 0

        def has_room(seller: str) -> bool:
            is_short = known is not None and seconds_on(seller) < short_s
            return busy[seller] < slots[seller] * (2 if is_short else 1)

        def rank(seller: str) -> tuple[bool, float, float]:
            return busy[seller] >= slots[seller], seconds_on(seller), busy[seller] / slots[seller]

        if (seller := min(filter(has_room, slots), key=rank, default=None)) is None:
            return None
        if known is None or first.least_msat:
            return PlannedBatch([queue.popleft()], first.setup, seller, now)
        if len(queue) <= sum(slots.values()):  # in case these are longer than those before
            return self._fill(queue, seller, 1, now)
        speed = sum(count / seconds_on(one) for one, count in slots.items())
        share = len(queue) / speed / seconds_on(seller)
        if len(queue) > 2 * sum(slots.values()):
            # Nor does a split gain anything while a batch that is out will take longer still.
            out_s = [one.sent_at + (one.expected_s or 0) - now for one in running if one.handle]
            share = max(share, max([_LEAST_BATCH_S, *(s / 2 for s in out_s)]) / seconds_on(seller))
        most = min(max(1, round(share)), _GROWTH * known.measured, MAX_BATCH_ITEMS)
        return self._fill(queue, seller, most, now)

    def copies(
        self, slots: Mapping[str, int], running: Collection[PlannedBatch], now: float
    ) -> Iterator[PlannedBatch]:
        """Batches for idle cores, of the calls that another node is late with."""
        busy = Counter(batch.seller for batch in running)
        idle = [seller for seller, count in slots.items() for _ in range(count - busy[seller])]
        originals = [batch for batch in running if not (batch.copy_of or batch.is_withdrawn)]
        for late in reversed(originals):  # the newest may not even have started
            while others := [seller for seller in idle if seller != late.seller]:
                if (copy := self._copy(late, others, now)) is None or copy.seller is None:
                    break
                idle.remove(copy.seller)
                yield copy

    def _fill(self, queue: deque[PendingCall], seller: str, most: int, now: float) -> PlannedBatch:
        first, calls = queue[0], list[PendingCall]()
        total_s, size, kind, each_s = 0.0, 0, "", 0.0
        # It should last until the next is there, which takes a second trip if that is a blob.
        batch_s = min(max(_NEAR_BATCH_S, 2 * self._trips_s.get(seller, 0)), FAR_BATCH_S)
        while queue and len(calls) < most:
            call = queue[0]
            if call.kind != kind:
                if (known := self._kinds.get(call.kind)) is None:
                    break
                kind, each_s = call.kind, known.seconds_on(seller)
            size += call.wire_bytes if call.inputs else len(call.call.data)
            is_full = total_s + each_s > batch_s or size > _BATCH_BYTES
            # A call with no inputs stays out of the workers that load other nodes' values.
            is_alike = call.setup is first.setup and bool(call.inputs) == bool(first.inputs)
            if calls and (is_full or not is_alike or call.least_msat):
                break
            total_s += each_s
            calls.append(queue.popleft())
        return PlannedBatch(calls, first.setup, seller, now, total_s)

    def _copy(self, late: PlannedBatch, idle: Sequence[str], now: float) -> PlannedBatch | None:
        known = self._kinds.get(late.calls[0].kind) if late.calls else None
        if known is None or late.seller is None or late.sent_at > now:
            return None
        seller = min(idle, key=known.seconds_on)
        here_s, there_s = (len(late.calls) * known.seconds_on(one) for one in (seller, late.seller))
        age_s = now - late.sent_at
        is_overdue = age_s > _LATE * max(there_s, known.longest_s) + _SLACK_S
        if not (is_overdue or there_s - age_s > 2 * max(here_s, known.longest_s) + _SLACK_S):
            return None
        if not (calls := [one for one in late.calls if not (one.was_copied or one.future.done())]):
            return None
        # From the end, since it may be the first that is long, and the rest that wait behind it.
        calls = calls[-max(1, min(len(calls) - 1, -(-len(calls) // len(idle)))) :]
        for call in calls:
            call.was_copied = True
        return PlannedBatch(
            calls, late.setup, seller, now, len(calls) * known.seconds_on(seller), late
        )
