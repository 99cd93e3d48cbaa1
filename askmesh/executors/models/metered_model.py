"""A model behind a server: metered by the token, retried, and adapted to what the server takes."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from askmesh.backoff import Backoff
from askmesh.dialects.completions.request_writer import Completions
from askmesh.dialects.encoding_cache import EncodingCache
from askmesh.dialects.error_bodies import OVERFLOW_CODE
from askmesh.dialects.errors import ModelError, NoConnection, UnusableReply
from askmesh.dialects.json_shapes import Members, without_nulls
from askmesh.dialects.messages.request_writer import Messages
from askmesh.dialects.request_writer import ModelRequest, RequestWriter
from askmesh.dialects.responses.request_writer import Responses
from askmesh.dialects.token_estimates import cache_surcharge
from askmesh.errors import JobFailed
from askmesh.executors.models.base import OnText
from askmesh.executors.models.health import Health
from askmesh.executors.models.http import ModelHttp
from askmesh.executors.models.model_call import Counted, ModelCall
from askmesh.executors.models.ollama_window import OllamaWindow
from askmesh.executors.models.prompts import unfence
from askmesh.executors.models.provider_payment import CANNOT_PAY, ProviderWallet
from askmesh.executors.models.refused_fields import (
    SCHEMA_FIELDS,
    KnownRefusals,
    RefusedFields,
    refuses_echo,
)
from askmesh.executors.models.stream_forwarder import StreamForwarder
from askmesh.model_speed import Speed
from askmesh.ports import Meter
from askmesh.protocol.chat import JsonObject, Reply, Turn, Usage
from askmesh.protocol.offers import ModelOffer
from askmesh.protocol.reports import ServerFailed
from askmesh.settings.models import ModelSettings

RETRY_WAITS_S = (0.25, 0.75, 2.0)
OUTAGE_WAITS_S = (0.5, 1.0, 2.0)
MAX_RETRY_AFTER_S = 60
MIN_OUTPUT_TOKENS = 16
DEFAULT_CONTEXT_TOKENS = 32_768
SMALLEST_WINDOW_TOKENS = 1024
WORST_CASE_S = 3600
"""After a prompt has outrun its job's meter, for how long its payer must cover the worst case."""

_DIALECTS: dict[str, Callable[[str], RequestWriter]] = {
    "openai": Completions,
    "responses": Responses,
    "anthropic": Messages,
}
_MERGED = ("chat_template_kwargs", "reasoning", "text", "output_config")
"""The operator's options of which a call replaces only the members that it sets."""


class MeteredModel:
    def __init__(self, name: str, settings: ModelSettings, wallet: ProviderWallet | None) -> None:
        self.settings = settings
        self.trouble: str | None = None
        self.offer = ModelOffer(
            name=name,
            model=settings.model,
            family=settings.family or _family(settings.model),
            context_tokens=settings.context_tokens or DEFAULT_CONTEXT_TOKENS,
            capabilities=settings.capabilities,
            fuel_per_token=settings.fuel_per_token,
        )
        self._dialect = _DIALECTS[settings.api](settings.model)
        self._schema_dialect = self._dialect
        self.is_paid = bool(settings.key_env or settings.ecash_mint)
        """Whether its calls may cost the operator money."""
        self.ollama: OllamaWindow | None = None
        self.server = ModelHttp(name, settings, self._dialect, wallet)
        self.needs_probe = asyncio.Event()
        self._words = EncodingCache[Turn, int](_words_to_read)
        self._refusals = KnownRefusals()
        self.speed = Speed()
        self._worst_case_until: dict[str, float] = {}
        self._counted = WeakKeyDictionary[Meter, Counted]()

    def learn(self, found: Health) -> None:
        self.trouble = CANNOT_PAY if self._is_unpayable() else found.trouble
        if found.software == "llama.cpp" and not isinstance(self._schema_dialect, Completions):
            # It enforces a schema in chat completions alone, and elsewhere ignores it silently.
            self._schema_dialect = Completions(self.settings.model)
            if isinstance(self._dialect, Responses):
                # There it hides a length stop, and gives many chat templates an empty prompt.
                self._dialect = self._schema_dialect
        if (listed := found.listed) is None:
            return
        window = listed.context_tokens
        if window and not self.settings.context_tokens:
            self.offer = self.offer.model_copy(update={"context_tokens": window})
        is_ollama = found.software == "Ollama"  # whose cloud models need no key
        has_account = self.settings.key_env or self.settings.ecash_mint or is_ollama
        self.is_paid = bool(has_account) and not listed.runs_here
        if not (is_ollama and window):
            self.ollama = None
        elif self.ollama is None or self.ollama.tokens != window:
            self.ollama = OllamaWindow(self.server, listed.id, window)

    async def complete(
        self, request: ModelRequest, meter: Meter, on_text: OnText | None = None
    ) -> Reply:
        dialect = self._dialect if request.enforced_schema is None else self._schema_dialect
        call = ModelCall(dialect, request, self._counted.get(meter))
        forwarder = StreamForwarder(on_text)
        wanted_tokens = self._output_limit(request, call.input_tokens)
        try:
            reply = await self._persist(call, wanted_tokens, meter, forwarder)
        except asyncio.CancelledError:
            if call.sent_at:  # what it has read or written is not free for being cancelled
                unseen_fuel = call.unseen_tokens(self.speed) * self.offer.fuel_per_token
                meter.charge(min(self._fuel(call.usage()) + unseen_fuel, meter.remaining))
            raise
        self._charge(call, meter)
        if self.is_paid:
            self._counted[meter] = call.counted()
        if request.verbatim:  # its buyer takes the rest from the result, also a cut one
            return reply
        if reply.stop == "length" and reply.usage.output_tokens >= call.max_tokens < wanted_tokens:
            meter.require(meter.remaining + 1)  # the meter knows if fuel or budget ran out
        forwarder.finish(reply.turn)
        return reply

    def _is_quick(self, call: ModelCall) -> bool:
        """Whether a whole reply, which is cheaper to read, is sure to come before any timeout.

        A proxy in front of a provider has a timeout that we do not know.
        """
        is_near = self.settings.url.startswith("http:")
        written = self.speed.written_within(self.settings.timeout_s / 4, call.input_tokens)
        return is_near and call.max_tokens < written

    def _is_unpayable(self) -> bool:
        return bool(self.server.payment and self.server.payment.trouble())

    def _fuel(self, usage: Usage) -> int:
        tokens = (
            usage.input_tokens + usage.output_tokens + cache_surcharge(usage.cache_write_tokens)
        )
        return tokens * self.offer.fuel_per_token

    def _output_limit(self, request: ModelRequest, input_tokens: int) -> int:
        # Servers refuse a limit that overruns the window. The estimate is high, so a prompt that
        # seems to fill the window still gets its chance.
        window = self.offer.context_tokens
        room = max(window - input_tokens, window // 8, 1)
        return min(request.max_tokens or room, room, self.settings.max_output_tokens)

    def _fit(self, call: ModelCall, wanted_tokens: int, meter: Meter) -> int:
        """Shrink the output limit to what the meter has left. Gives the fuel to reserve."""
        price = self.offer.fuel_per_token
        is_cached = self.is_paid or self.settings.api == "anthropic"
        held_tokens = call.held_tokens(at_worst=True, is_cached=is_cached)
        is_ample = (held_tokens + wanted_tokens) * price <= meter.remaining
        is_trusted = time.monotonic() >= self._worst_case_until.get(meter.payer, 0)
        if not (is_ample or self.is_paid) and is_trusted:
            held_tokens = call.held_tokens(at_worst=False, is_cached=is_cached)
        meter.require((held_tokens + min(wanted_tokens, MIN_OUTPUT_TOKENS)) * price)
        call.max_tokens = min(wanted_tokens, meter.remaining // price - held_tokens)
        return (held_tokens + call.max_tokens) * price

    def _charge(self, call: ModelCall, meter: Meter) -> None:
        usage = call.usage()
        fuel = self._fuel(usage)
        if fuel > meter.remaining and usage.input_tokens > call.held_tokens(at_worst=False):
            self._worst_case_until[meter.payer] = time.monotonic() + WORST_CASE_S
        meter.charge(fuel)

    async def _persist(
        self, call: ModelCall, wanted_tokens: int, meter: Meter, forwarder: StreamForwarder
    ) -> Reply:
        # A hurried call is repeated only for a connection that had gone stale.
        is_hurried = call.request.verbatim or not call.request.patient
        backoff = Backoff((0,) if is_hurried else RETRY_WAITS_S, jitter=True)
        outage: Backoff | None = None
        refused = RefusedFields(self._refusals.of(call.request))
        while True:
            fuel, pieces_before = self._fit(call, wanted_tokens, meter), forwarder.pieces
            stream = forwarder.is_followed or not self._is_quick(call)
            controls = self._controls(call, refused.names, stream)
            try:
                with meter.reserve(fuel):
                    reply = await self._attempt(call, controls, forwarder)
            except UnusableReply as error:
                self._charge(call, meter)
                raise self.failure(error) from None
            except ModelError as error:
                # Or a prompt could have its answer, or run up a provider's bill, for nothing.
                if call.reply.stop and (self.is_paid or forwarder.pieces > pieces_before):
                    self._charge(call, meter)
                call.reset()
                if field := refused.learn(error, controls, call.request.steering):
                    if field in SCHEMA_FIELDS:
                        call.explain_schema()
                    continue
                if refuses_echo(error) and call.drop_echoes():
                    continue
                is_final = not error.retryable or error.wait_s > MAX_RETRY_AFTER_S
                is_callers = is_hurried and (error.status or forwarder.pieces)
                waits = backoff
                if call.request.outage_s and self._is_outage(error):
                    waits = outage = outage or Backoff(OUTAGE_WAITS_S, for_s=call.request.outage_s)
                if is_final or is_callers or not await waits.wait(error.wait_s):
                    raise self.failure(error) from None
            else:
                if self.trouble:
                    self.needs_probe.set()
                self._refusals.note(call.request, refused.proven)
                return reply

    def _is_outage(self, error: ModelError) -> bool:
        """A provider that takes ecash may keep that of every attempt."""
        is_down = isinstance(error, NoConnection) or error.status in (502, 503)
        return is_down and not self.settings.ecash_mint

    def failure(self, error: ModelError) -> JobFailed:
        message = f"model {self.offer.name}: {self.server.redact(str(error))}"
        given = error.as_given(self.server.redact)
        if not (given and given.blames_request):
            self.needs_probe.set()
        return ServerFailed("model", message, given) if given else JobFailed("model", message)

    def _controls(self, call: ModelCall, refused: frozenset[str], stream: bool) -> Members:
        controls: Members = dict(self.settings.options)
        own = call.dialect.controls(call.request, call.max_tokens, refused, stream=stream)
        for name, value in without_nulls(own).items():
            both = name in _MERGED and isinstance(controls.get(name), dict)
            controls[name] = controls[name] | value if both else value
        controls.update(model=self.settings.model, stream=stream)
        return {name: value for name, value in controls.items() if name not in refused}

    async def _attempt(
        self, call: ModelCall, controls: Members, forwarder: StreamForwarder
    ) -> Reply:
        request, arriving = call.request, call.reply
        if self.settings.starts_thinking:
            arriving.start_in_thinking()
        # An answer under a schema may lose a code fence, so it is forwarded only when whole.
        live = request.verbatim or request.output_schema is None
        on_progress = partial(forwarder.schedule, arriving) if live else lambda: None
        body = b"%b,%b}" % (to_json(controls)[:-1], call.prompt.members)
        if self.ollama and await self.ollama.drops_turns(request, call.held_tokens(at_worst=True)):
            raise _overflow("Ollama would drop the start of the prompt")
        call.sent_at = time.monotonic()
        try:
            await self.server.exchange(call.dialect.route, body, arriving, on_progress)
        finally:
            forwarder.pause()
            if self._is_unpayable():
                self.needs_probe.set()
        reply = arriving.finished(call.usage())
        self._check_prompt_was_read(call)
        used_tokens = arriving.input_tokens + arriving.output_tokens
        if self.ollama and await self.ollama.has_shifted(used_tokens):
            raise _overflow("Ollama dropped the start of the prompt to make room for the reply")
        if request.verbatim or reply.stop != "end":
            return reply
        if request.tools and reply.turn.content.lstrip().startswith("<tool_call>"):
            raise ModelError('the server left a tool call as text; try actions = "schema"')
        if live:
            return reply
        turn = reply.turn.model_copy(update={"content": unfence(reply.turn.content)})
        return reply.model_copy(update={"turn": turn})

    def _check_prompt_was_read(self, call: ModelCall) -> None:
        """For a server that drops what overflows its window, and cannot be asked beforehand."""
        read_tokens, window_tokens = call.reply.input_tokens, self.offer.context_tokens
        if read_tokens < SMALLEST_WINDOW_TOKENS:
            return
        fills_window = window_tokens - 1 <= read_tokens <= window_tokens
        words = sum(self._words.each(call.request.turns))  # each takes a token or more
        if fills_window or read_tokens < words * 0.9:
            raise _overflow(f"the server read only {read_tokens} tokens of the prompt")


def _overflow(cause: str) -> ModelError:
    message = f"{cause}: its window is too small"
    said: JsonObject = {"message": message, "code": OVERFLOW_CODE}
    return ModelError(message, retryable=False, status=400, said=said)


def _words_to_read(turn: Turn) -> int:
    """A chat template may drop the thinking from an earlier reply."""
    return 0 if turn.role == "assistant" else len(turn.content.split())


def _family(model: str) -> str:
    letters = re.match(r"[a-z]+", model.lower().rpartition("/")[2])
    return letters[0] if letters else model
