"""This process's model calls: which run where, which wait, and how long they have taken."""

from collections import Counter
from dataclasses import field
from typing import NamedTuple

from askmesh.market.buyer.orders import Order, PromptFacts
from askmesh.model_speed import Speed
from askmesh.protocol.chat import Usage
from askmesh.protocol.offers import ModelOffer
from askmesh.structs import Struct

_TIMING_LIFE_S = 60.0  # then the offer's figures count again, so a slow spell is forgiven
_FAILURE_LIFE_S = 5.0
_LEAST_HANG_S = 1.0
_HANG_FACTOR = 3  # of the time that a call was likely to take
_HANG_LIFE_S = 30.0  # it doubles at each hang in a row, since each costs a caller its request
_LONGEST_HANG_LIFE_S = 600.0
_USUAL_PROMPT_TOKENS_PER_S = 2000
_USUAL_OUTPUT_TOKENS_PER_S = 100
_SMALLEST_WINDOW_TOKENS = 2047
_USUAL_OUTPUT_TOKENS = 200
_KEPT = 0.8

Server = tuple[str, int]
"""A seller, and its number for one of its model servers."""


class WaitingLine(NamedTuple):
    """What waiting calls have in common if the same nodes would do for them."""

    model: str | None
    holder: str | None
    to: str | None
    capabilities: tuple[str, ...]
    size: int
    """The power of two that their tokens reach, as windows do."""


class _Call(NamedTuple):
    server: Server
    began_at: float | None
    """None if it has to queue at the node, so that its time says nothing of the model."""


class Pace(NamedTuple):
    prompt_tokens_per_s: int
    output_tokens_per_s: int


class _Hang(NamedTuple):
    ends_at: float
    life_s: float


class ModelCalls(Struct, frozen=False):
    running: Counter[Server] = field(default_factory=Counter)
    waiting: dict[str, WaitingLine] = field(default_factory=dict)
    """The jobs that wait for a free slot, oldest first."""
    _lines: Counter[WaitingLine] = field(default_factory=Counter)
    _calls: dict[str, _Call] = field(default_factory=dict)
    _most_running: Counter[Server] = field(default_factory=Counter)
    """Since the seller's last offer."""
    _in_offer: Counter[Server] = field(default_factory=Counter)
    _timings: dict[tuple[str, str], tuple[Speed, float]] = field(default_factory=dict)
    _began_at: dict[str, float] = field(default_factory=dict)
    _failed_at: dict[str, float] = field(default_factory=dict)
    _hangs: dict[str, _Hang] = field(default_factory=dict)
    _output_tokens: float = 0

    def wait(self, order: Order) -> None:
        if order.job.id not in self.waiting:
            self.waiting[order.job.id] = line = _line(order)
            self._lines[line] += 1

    def stop_waiting(self, job_id: str) -> None:
        if line := self.waiting.pop(job_id, None):
            self._lines -= Counter([line])

    def line_length(self, order: Order) -> int:
        """How many calls want what this one does, itself included."""
        return self._lines[_line(order)] + (order.job.id not in self.waiting)

    def begin(self, job_id: str, seller: str, model: ModelOffer | None, now: float) -> None:
        server = seller, model.server if model else 0
        self.running[server] += 1
        self._began_at[seller] = now
        self._most_running[server] = max(self._most_running[server], self.running[server])
        has_slot = model and self.running[server] <= model.slots
        self._calls[job_id] = _Call(server, now if has_slot else None)

    def leave(self, job_id: str) -> float | None:
        """Gives the time at which the call began, if it did not queue."""
        call = self._calls.pop(job_id)
        self.running -= Counter([call.server])
        return call.began_at

    def stalled_s(self, seller: str, now: float) -> float:
        """How long it is since the seller last took a call of ours."""
        return now - self._began_at.get(seller, now)

    def on_offer(self, seller: str) -> None:
        """An offer's load was read a moment ago, so it may count any call that has run since."""
        for server in [one for one in self._most_running if one[0] == seller]:
            self._in_offer[server] = self._most_running[server]
            self._most_running[server] = self.running[server]

    def of_others(self, seller: str, model: ModelOffer) -> int:
        """The calls that other processes had on a model's server, when its offer was made."""
        return max(0, model.busy - self._in_offer[seller, model.server])

    def note_timing(self, seller: str, model: str, usage: Usage, took_s: float, now: float) -> None:
        speed = self._timed(seller, model, now) or Speed()
        speed.record(max(usage.input_tokens - usage.cached_tokens, 0), usage.output_tokens, took_s)
        self._timings[seller, model] = speed, now
        self._hangs.pop(seller, None)
        usual = self._output_tokens or usage.output_tokens
        self._output_tokens = usual * _KEPT + usage.output_tokens * (1 - _KEPT)

    def pace(self, seller: str, model: ModelOffer, now: float) -> Pace | None:
        """Our own timings count the network too, and are fresher than an offer's."""
        known = self._timed(seller, model.model, now) or model
        if not known.output_tokens_per_s:
            return None
        reading = known.prompt_tokens_per_s or _USUAL_PROMPT_TOKENS_PER_S
        return Pace(reading, known.output_tokens_per_s)

    def likely_output_tokens(self, prompt: PromptFacts) -> float:
        usual = self._output_tokens or _USUAL_OUTPUT_TOKENS
        return min(usual, prompt.max_tokens or usual)

    def note_failure(self, seller: str, now: float) -> None:
        self._failed_at[seller] = now

    def note_silence(
        self, seller: str, model: ModelOffer, prompt: PromptFacts, took_s: float, now: float
    ) -> None:
        """A call has ended with no word and no error of its server's, as when that hangs."""
        reading, writing = best_pace([self.pace(seller, model, now)])
        likely_s = prompt.tokens / reading + self.likely_output_tokens(prompt) / writing
        timing = self._timings.get((seller, model.model))
        has_answered_since = timing is not None and timing[1] > now - took_s
        is_late = took_s > max(_LEAST_HANG_S, _HANG_FACTOR * likely_s)
        if is_late and not (has_answered_since or self._hangs_at(seller, now)):
            last = self._hangs.get(seller)
            life_s = min(2 * last.life_s, _LONGEST_HANG_LIFE_S) if last else _HANG_LIFE_S
            self._hangs[seller] = _Hang(now + life_s, life_s)

    def has_failed(self, seller: str, now: float) -> bool:
        erred = seller in self._failed_at and now < self._failed_at[seller] + _FAILURE_LIFE_S
        return erred or self._hangs_at(seller, now)

    def _hangs_at(self, seller: str, now: float) -> bool:
        return seller in self._hangs and now < self._hangs[seller].ends_at

    def _timed(self, seller: str, model: str, now: float) -> Speed | None:
        speed, at = self._timings.get((seller, model), (None, 0))
        return speed if now < at + _TIMING_LIFE_S else None


def best_pace(paces: list[Pace | None]) -> Pace:
    """What to expect of a node that has not been timed, so that it gets its chance."""
    usual = Pace(_USUAL_PROMPT_TOKENS_PER_S, _USUAL_OUTPUT_TOKENS_PER_S)
    return max(filter(None, paces), key=lambda pace: pace.output_tokens_per_s, default=usual)


def _line(order: Order) -> WaitingLine:
    needs, prompt = order.needs, order.prompt or PromptFacts("", 0)
    size = max(prompt.tokens, _SMALLEST_WINDOW_TOKENS).bit_length()
    model = needs.embedding_model or needs.model
    return WaitingLine(model, order.prefer, order.job.to, prompt.capabilities, size)
