"""A model as jobs get it: each call waits for one of its server's slots, and is timed."""

import time

from askmesh.executors.models.base import Model, ModelRequest, OnText
from askmesh.executors.models.call_queue import CallQueue
from askmesh.executors.models.discovery.listing import Listed, guess_capabilities
from askmesh.executors.models.health import Health
from askmesh.executors.models.metered_model import MeteredModel
from askmesh.executors.models.notations import JsonNotation, TextNotation
from askmesh.executors.models.prompted_tools import PromptedModel
from askmesh.ports import Meter
from askmesh.protocol.chat import Reply
from askmesh.protocol.offers import ModelOffer
from askmesh.protocol.progress import TextKind
from askmesh.settings.models import EMBEDDINGS


class QueuedModel:
    def __init__(self, metered: MeteredModel, queue: CallQueue, *, is_named: bool) -> None:
        self.metered, self.queue = metered, queue
        self.speed = metered.speed
        self.listed = Listed(metered.settings.model)
        self._is_named = is_named
        self._model: Model = metered
        if (actions := metered.settings.actions) != "native":
            notation = JsonNotation() if actions == "schema" else TextNotation()
            self._model = PromptedModel(metered, notation)
        self.learn(Health())

    @property
    def offer(self) -> ModelOffer:
        return self.metered.offer

    def offer_with_load(self) -> ModelOffer:
        load = {
            "slots": self.queue.slots,
            "busy": self.queue.busy,
            "prompt_tokens_per_s": self.speed.prompt_tokens_per_s,
            "output_tokens_per_s": self.speed.output_tokens_per_s,
        }
        return self.metered.offer.model_copy(update=load)

    @property
    def embeds(self) -> bool:
        return EMBEDDINGS in self.metered.offer.capabilities

    def learn(self, health: Health) -> None:
        self.metered.learn(health)
        self.listed = health.listed or self.listed
        capabilities = self._capabilities()
        found = {
            "capabilities": capabilities,
            "server": self.queue.number,
            "max_output_tokens": self.metered.settings.max_output_tokens,
            "digest": self.listed.digest if EMBEDDINGS in capabilities else "",
        }
        self.metered.offer = self.metered.offer.model_copy(update=found)

    def _capabilities(self) -> tuple[str, ...]:
        settings, found = self.metered.settings, self.listed.capabilities
        if "capabilities" in settings.model_fields_set:
            return settings.capabilities
        if found is None:
            return guess_capabilities(settings.model)
        # Whoever names a model, or says how it calls tools, means it for agents too.
        is_for_agents = self._is_named or settings.actions != "native"
        lacks_tools = EMBEDDINGS not in found and "tools" not in found
        return ("tools", *found) if is_for_agents and lacks_tools else found

    async def complete(
        self, request: ModelRequest, meter: Meter, on_text: OnText | None = None
    ) -> Reply:
        first_words_at = None

        def forward(kind: TextKind, text: str) -> None:
            nonlocal first_words_at
            first_words_at = first_words_at or time.monotonic()
            if on_text:
                on_text(kind, text)

        async with self.queue.slot():
            began_at = time.monotonic()
            reply = await self._model.complete(request, meter, on_text and forward)
        now, usage = time.monotonic(), reply.usage
        streamed_s = now - (first_words_at or now)
        read_tokens = max(usage.input_tokens - usage.cached_tokens, 0)
        self.speed.record(read_tokens, usage.output_tokens, now - began_at, streamed_s)
        return reply
