"""Buys vectors: chooses one model, and cuts the texts into jobs."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from askmesh.client.batch.record import BatchRecord
from askmesh.client.handle import Handle
from askmesh.client.orders import Start, submit
from askmesh.client.shared_budget import BudgetSpent, SharedBudget
from askmesh.client.tasks import TaskDraft
from askmesh.client.terms import Terms, budget_of, callers_fault
from askmesh.errors import AskmeshError, Invalid, UsageError
from askmesh.limits import KIB, MAX_MSAT, STEP_FUEL
from askmesh.market.buyer.directory import Listing
from askmesh.protocol.embeddings import EmbedTask, split_vectors, unpack_vector
from askmesh.protocol.jobs import cost_msat
from askmesh.protocol.offers import ModelOffer
from askmesh.protocol.reports import Failure, cancellation
from askmesh.protocol.results import Result
from askmesh.supervisor import run_together
from askmesh.trading.trader import Trader

BATCH_TEXTS = 64
_BATCH_CHARS = 128 * KIB
_MAX_OPEN_JOBS = 64


class UnknownModel(UsageError):
    """No node offers the embedding model that was asked for."""


class EmbeddingFailed(AskmeshError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Embeddings(list[list[float]]):
    """One vector for each text, in order."""

    model = ""
    """Give it as `model=` to get more vectors that compare with these."""
    id = ""
    """That of the batch which made them."""
    tokens = 0
    cost_msat = 0


@dataclass(frozen=True, slots=True)
class Embedder:
    """One embedding model, as the mesh offers it."""

    trader: Trader
    offers: list[tuple[ModelOffer, int]]
    """With each one's node's rate."""

    @classmethod
    def find(cls, trader: Trader, nodes: Mapping[str, Listing], name: str | None) -> "Embedder":
        """Vectors of two models do not compare, so a name that fits two is refused."""
        offers = [
            (model, node.offer.rates["embed"])
            for node in nodes.values()
            for model in node.offer.embedding_models
            if "embed" in node.offer.rates
        ]
        fitting = [one for one, _ in offers if name in (None, one.name, one.model, one.identity)]
        identities = {one.identity for one in fitting}
        if name in identities:
            identities = {name}
        if len(identities) > 1:
            subject = f"{name} stands for" if name else "the mesh has"
            choices = ", ".join(sorted(identities)[:20])
            raise UsageError(f"{subject} different embedding models, so name one of {choices}")
        if not identities:
            if any(name in (m.name, m.model) for one in nodes.values() for m in one.offer.models):
                raise UnknownModel(f"{name} is a chat model, and gives no embeddings")
            known = ", ".join(sorted({one.name for one, _ in offers})[:20]) or "none"
            wanted = f"the embedding model {name[:200]}" if name else "an embedding model"
            raise UnknownModel(f"no node offers {wanted}; the mesh has {known}")
        return cls(trader, [(one, rate) for one, rate in offers if one.identity in identities])

    @property
    def identity(self) -> str:
        return self.offers[0][0].identity

    async def buy(
        self, task: EmbedTask, budget: SharedBudget, terms: Terms, start: Start | None = None
    ) -> Result:
        """Gives a completed job."""
        tokens = task.tokens(bytes_per_token=1)
        prices = (
            cost_msat(tokens * one.fuel_per_token + STEP_FUEL, rate) for one, rate in self.offers
        )
        wanted_msat = min(max(prices), MAX_MSAT)
        result = await budget.spend(
            wanted_msat, partial(self._submit, TaskDraft(task), terms, start)
        )
        if not result.error:
            return result
        if result.error.code == "out_of_budget" and budget.left_msat < wanted_msat:
            raise BudgetSpent(budget.refusal())
        raise EmbeddingFailed(result.error)

    async def _submit(
        self, draft: TaskDraft, terms: Terms, start: Start | None, budget_msat: int
    ) -> Handle:
        return await submit(self.trader, draft, terms | Terms(budget_msat=budget_msat), start=start)

    async def embed(self, texts: Iterable[str], dimensions: int | None, terms: Terms) -> Embeddings:
        with callers_fault():
            tasks = [
                EmbedTask(model=self.identity, inputs=batch, dimensions=dimensions)
                for batch in _batches(texts)
            ]
        budget, waiting = SharedBudget(budget_of(terms)), enumerate(tasks)
        done: dict[int, list[list[float]]] = {}
        vectors, errors = Embeddings(), list[AskmeshError]()
        firsts = [0, *accumulate(len(task.inputs) for task in tasks)]

        def on_cancel() -> None:
            errors.append(EmbeddingFailed(cancellation()))

        record = BatchRecord(self.trader, secrets.token_hex(16), on_cancel)

        async def work() -> None:
            while not errors and (turn := next(waiting, None)):
                number, task = turn
                numbers = range(firsts[number], firsts[number + 1])
                try:
                    result = await self.buy(task, budget, terms, record.start)
                except AskmeshError as error:  # the open jobs finish, so that a key finds them
                    errors.append(_naming_texts(error, numbers))
                    for at in numbers:
                        record.add(at, None, None, status="failed", error=_failure(error))
                    return
                for at in numbers:
                    record.add(at, result.id, None)
                packed = split_vectors(result.output, len(task.inputs))
                done[number] = [unpack_vector(one) for one in packed]
                vectors.tokens += result.usage.input_tokens if result.usage else 0

        # Twice the slots, so that a server has its next batch while the last one travels.
        width = min(2 * sum(one.slots or 1 for one, _ in self.offers), _MAX_OPEN_JOBS)
        if tasks:
            record.set_total(firsts[-1])
            record.open("embed", self.identity)
            vectors.id = record.id
        is_whole = False
        try:
            await run_together([work() for _ in range(width)])
            is_whole = not record.is_cancelled
        finally:
            await record.close(is_whole=is_whole)
        if errors:
            raise errors[0]
        vectors.extend(vector for number in range(len(tasks)) for vector in done[number])
        if len({len(vector) for vector in vectors}) > 1:
            raise Invalid(f"the nodes that offer {self.identity} give vectors of different lengths")
        vectors.model, vectors.cost_msat = self.identity, budget.spent_msat
        return vectors


def _naming_texts(error: AskmeshError, numbers: range) -> AskmeshError:
    """A server that refuses one text does not say which."""
    failure = _failure(error)
    if not (failure.server and failure.server.blames_request):
        return error
    message = f"among texts {numbers.start + 1:,} to {numbers.stop:,}: {error.message}"
    return EmbeddingFailed(failure.model_copy(update={"message": message[:2000]}))


def _failure(error: AskmeshError) -> Failure:
    if isinstance(error, EmbeddingFailed):
        return error.failure
    code = "out_of_budget" if isinstance(error, BudgetSpent) else "unavailable"
    return Failure(code=code, message=error.message[:2000])


def _batches(texts: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """They depend on the texts alone, so that a rerun with a key finds the earlier jobs."""
    if isinstance(texts, str | bytes):
        raise UsageError("the texts are a list, or another iterable, of strings")
    batch: list[str] = []
    chars = 0
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise UsageError(f"text {number} is {type(text).__name__}, not a string")
        text.encode()  # which refuses half of a surrogate pair, before anything is bought
        if len(batch) == BATCH_TEXTS or (batch and chars + len(text) > _BATCH_CHARS):
            yield tuple(batch)
            batch, chars = [], 0
        batch.append(text)
        chars += len(text)
    if batch:
        yield tuple(batch)
