"""A node's models: which of them are offered, and which one a job gets."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Self

from askmesh.backoff import wait_at_most
from askmesh.errors import JobFailed, UsageError
from askmesh.executors.models.base import Model
from askmesh.executors.models.call_queue import CallQueue
from askmesh.executors.models.provider_payment import ProviderWallet
from askmesh.protocol.offers import MAX_MODELS, ModelOffer
from askmesh.settings.models import ALL_MODELS, ModelSettings

if TYPE_CHECKING:
    from askmesh.executors.models.queued_model import QueuedModel
    from askmesh.executors.models.source import ModelSource

logger = logging.getLogger(__name__)

PROBE_WORKING_S = 10
PROBE_BROKEN_S = 2
HOSTED_PROBE_FACTOR = 6  # a provider's list is long, and its requests are counted
LOAD_REPORT_S = 15

_TOO_MANY = f"an offer holds {MAX_MODELS} models"


class Models:
    def __init__(
        self, settings: Mapping[str, ModelSettings], wallet: ProviderWallet | None = None
    ) -> None:
        if len(settings) > MAX_MODELS or not all(0 < len(name) <= 200 for name in settings):
            raise UsageError(f"a node has up to {MAX_MODELS} models, named in 1 to 200 characters")
        self.sources: dict[str, ModelSource] = {}
        self._told: dict[str, str] = {}
        queues: dict[str, CallQueue] = {}
        for name in sorted(settings, key=lambda it: (it != "default", _lists_all(settings[it]))):
            from askmesh.executors.models import source

            table = settings[name]
            if table.server not in queues:
                slots = [one.slots for one in settings.values() if one.server == table.server]
                queues[table.server] = CallQueue(
                    len(queues), min(filter(None, slots), default=None)
                )
            self.sources[name] = source.ModelSource(name, table, queues[table.server], wallet)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(source.server.close() for source in self.sources.values()))

    @property
    def offers(self) -> tuple[ModelOffer, ...]:
        return tuple(model.offer_with_load() for model in self._working(embeds=False)[:MAX_MODELS])

    @property
    def embedding_offers(self) -> tuple[ModelOffer, ...]:
        return tuple(model.offer_with_load() for model in self._working(embeds=True)[:MAX_MODELS])

    @property
    def has_paid(self) -> bool:
        """Whether a call of any model may cost the operator money."""
        return any(one.metered.is_paid for each in self.sources.values() for one in each.models)

    @property
    def down_names(self) -> tuple[str, ...]:
        down = [one.offer for one in self._all(embeds=False) if one.metered.trouble][:MAX_MODELS]
        return tuple(dict.fromkeys(name for one in down for name in (one.name, one.model)))

    @property
    def left_out(self) -> dict[str, str]:
        """Why each model that a server lists is not offered."""
        reasons = {name: why for one in self.sources.values() for name, why in one.left_out.items()}
        named = [one.models[0] for one in self.sources.values() if not _lists_all(one.settings)]
        for model in named:
            reasons.pop(model.listed.id, None)
        for embeds in (False, True):
            reasons |= {one.listed.id: _TOO_MANY for one in self._working(embeds)[MAX_MODELS:]}
        return reasons

    def _all(self, embeds: bool) -> list["QueuedModel"]:
        """A table that names a model decides for it, and is never crowded out by a list."""
        named, listed = list["QueuedModel"](), list["QueuedModel"]()
        for source in self.sources.values():
            (listed if _lists_all(source.settings) else named).extend(source.models)
        taken = {(model.queue, model.listed.id) for model in named}
        for model in listed:
            if (key := (model.queue, model.listed.id)) not in taken:
                taken.add(key)
                named.append(model)
        return [model for model in named if model.embeds == embeds]

    def _working(self, embeds: bool) -> list["QueuedModel"]:
        return [model for model in self._all(embeds) if model.metered.trouble is None]

    async def probe(self) -> dict[str, str | None]:
        """Check every table without a paid call, and return the trouble with each."""
        await asyncio.gather(*(source.probe(self._is_taken) for source in self.sources.values()))
        return {name: source.trouble for name, source in self.sources.items()}

    def _is_taken(self, name: str) -> bool:
        models = (model for source in self.sources.values() for model in source.models)
        return any(model.metered.offer.name == name for model in models)

    async def watch(self, on_change: Callable[[], object]) -> None:
        """Keep the offers true and collect change until cancelled. Calls back when they change."""
        async with asyncio.TaskGroup() as group:
            for name, source in self.sources.items():
                group.create_task(self._watch(name, on_change))
                if source.server.payment:
                    group.create_task(source.server.payment.collect())
            await (self._report_load(on_change) if self.sources else asyncio.Future())

    async def _report_load(self, on_change: Callable[[], object]) -> None:
        """Load and speed change with every call, so they are told only now and then."""
        while True:
            await asyncio.sleep(LOAD_REPORT_S)
            on_change()

    async def _watch(self, name: str, on_change: Callable[[], object]) -> None:
        source = self.sources[name]
        factor = HOSTED_PROBE_FACTOR if source.settings.url.startswith("https:") else 1
        if source.trouble is None:
            _log_state(name, source)
        while True:
            self._log_left_out()
            wait_s = PROBE_BROKEN_S if source.trouble else PROBE_WORKING_S
            await wait_at_most(source.needs_probe, wait_s * factor)
            source.needs_probe.clear()
            before = _state(source)
            await source.probe(self._is_taken)
            if _state(source) != before:
                _log_state(name, source)
                on_change()

    def _log_left_out(self) -> None:
        told, self._told = self._told, self.left_out
        news = {name: why for name, why in self._told.items() if told.get(name) != why}
        for line in left_out_in_words(news):
            logger.warning("%s", line)

    def pick(
        self,
        wanted: str | None = None,
        *,
        needs: Collection[str] = (),
        avoid_family: str | None = None,
    ) -> Model:
        """The chat model that is named, or else the first that is capable.

        A named model is never replaced by another. `avoid_family` is only a preference.
        """
        found = chats = self._all(embeds=False)
        if not found:
            raise JobFailed("model", "this node has no model")
        if wanted:
            found = [
                one for one in found if wanted in (one.metered.offer.name, one.metered.offer.model)
            ]
        if not found:
            names = ", ".join(model.offer.name for model in chats)[:1000]
            raise JobFailed("model", f"this node has no model {wanted}; it has {names}")
        found = [one for one in found if set(needs) <= set(one.metered.offer.capabilities)]
        if not found:
            subject = f"model {wanted} lacks" if wanted else "every model of this node lacks"
            raise JobFailed("model", f"{subject} one of the capabilities {', '.join(needs)}")
        best = min(
            found,
            key=lambda it: (bool(it.metered.trouble), it.metered.offer.family == avoid_family),
        )
        # A second server with the same model, on the same terms, shares its calls.
        return _least_busy([one for one in found if one is best or _terms(one) == _terms(best)])

    def pick_embedder(self, identity: str) -> "QueuedModel":
        found = [model for model in self._all(embeds=True) if model.offer.identity == identity]
        if not found:
            raise JobFailed("model", f"this node has no embedding model {identity}")
        return _least_busy(found)


def left_out_in_words(reasons: Mapping[str, str]) -> list[str]:
    lines = []
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name, why in reasons.items() if why == reason]
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        lines.append(
            f"not offered, since {reason}: {', '.join(names[:5])}{more}. "
            "A model that is named in a [models.NAME] is always offered"
        )
    return lines


def _lists_all(settings: ModelSettings) -> bool:
    return settings.model == ALL_MODELS


def _terms(model: "QueuedModel") -> dict[str, object]:
    return model.metered.settings.model_dump(exclude={"url", "slots"})


def _least_busy(models: list["QueuedModel"]) -> "QueuedModel":
    best = min(models, key=lambda it: (bool(it.metered.trouble), it.queue.busy // it.queue.slots))
    if best.metered.trouble:
        raise JobFailed("model", f"model {best.offer.name}: {best.metered.trouble}")
    return best


def _state(source: "ModelSource") -> object:
    """All that a probe can change."""
    return source.trouble is None, [(one.metered.offer, one.queue.slots) for one in source.models]


def _log_state(name: str, source: "ModelSource") -> None:
    if source.trouble:
        logger.warning("model %s: %s", name, source.trouble)
    else:
        names = ", ".join(model.offer.model for model in source.models)
        logger.info("model %s: offering %s", name, names[:1000])
