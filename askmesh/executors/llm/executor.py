"""The `llm` executor: one metered model call, streamed to the buyer."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from askmesh.dialects.token_estimates import task_tokens
from askmesh.errors import Invalid, JobFailed
from askmesh.executors.base import NodeExecutor, NodeParts
from askmesh.executors.llm.histories import HistoryCache
from askmesh.executors.models.base import Model, ModelRequest, step_fuel
from askmesh.executors.models.registry import Models
from askmesh.executors.models.stream_forwarder import StreamForwarder
from askmesh.limits import STEP_FUEL
from askmesh.ports import JobContext, Meter
from askmesh.protocol.chat import LlmTask, Reply, Turn
from askmesh.protocol.model_fit import best_suited
from askmesh.protocol.output_schema import OutputSchema, check_references
from askmesh.protocol.progress import RunEvent, TextKind, text_events
from askmesh.protocol.reports import INVALID_REQUEST, ServerFailed


class LlmExecutor(NodeExecutor):
    def __init__(self, models: Models) -> None:
        self._models = models
        self._histories = HistoryCache()

    @property
    def costs_only_time(self) -> bool:
        return not self._models.has_paid

    def _suited_model(self, task: LlmTask) -> str | None:
        """For a task that names none. The buyer chose this node by the same rule."""
        if len(offers := self._models.offers) < 2:
            return None
        best = best_suited(offers, task.capabilities, task_tokens(task))[0]
        return None if best is offers[0] else best.name

    async def run(self, task: LlmTask, context: JobContext) -> None:
        task = await self._histories.whole(task, context.buyer, context.blobs)
        schema = _output_schema(task)
        check_references([task.output_schema, *(tool.parameters for tool in task.tools)])
        model = self._models.pick(task.model or self._suited_model(task))
        outcome = context.outcome
        outcome.profile = model.offer.model
        request = ModelRequest(
            task.turns,
            task.tools,
            task.output_schema,
            task.max_tokens,
            task.temperature,
            task.steering,
            verbatim=task.verbatim,
            patient=context.patient,
        )
        streamed: list[str] = []
        unsent = [RunEvent(type="model", text=model.offer.model)] if task.verbatim else []

        def on_text(kind: TextKind, text: str) -> None:
            if unsent:
                context.emit(unsent.pop())
            if kind == "output":
                streamed.append(text)
            for event in text_events(kind, text):
                context.emit(event)

        try:
            with step_fuel(context.meter, STEP_FUEL):
                reply = await model.complete(
                    request, context.meter, None if task.quiet or schema else on_text
                )
            if schema:
                reply = await _repaired(reply, schema, model, request, context.meter)
                if not task.verbatim:
                    outcome.usage = reply.usage
                    await _check_fits(reply, task, schema)
                StreamForwarder(on_text).finish(reply.turn)
        except ServerFailed as failure:
            code = INVALID_REQUEST if failure.server.blames_request else failure.code
            raise ServerFailed(code, failure.message, failure.server) from None
        finally:
            outcome.output = "".join(streamed).encode()
        outcome.usage = reply.usage
        if not (output := reply.turn.content.encode()).startswith(outcome.output):
            outcome.output = b""  # it is not paid for
            raise JobFailed(
                "model", "the model took back a part of its reply after it was streamed"
            )
        outcome.output = output
        if task.verbatim:
            turn = reply.turn.model_copy(update={"content": ""})
            outcome.reply = reply.model_copy(update={"turn": turn})
            return
        _check_whole(reply, task)
        outcome.reply = reply


async def _repaired(
    reply: Reply, schema: OutputSchema, model: Model, request: ModelRequest, meter: Meter
) -> Reply:
    """A whole answer that breaks its schema gets one more turn. If that fails, the first stands."""
    if reply.stop != "end" or not (problem := await _problem(schema, reply)):
        return reply
    advice = f"That breaks the schema: {problem}. Reply with the corrected JSON alone."
    turns = [*request.turns, reply.turn, Turn(role="user", content=advice)]
    with suppress(JobFailed):
        second = await model.complete(replace(request, turns=turns, tools=()), meter)
        return second.model_copy(update={"usage": reply.usage + second.usage})
    return reply


async def _check_fits(reply: Reply, task: LlmTask, schema: OutputSchema) -> None:
    """Before any of it is sent, since whoever reads the output trusts it to meet the schema."""
    _check_whole(reply, task)
    if not reply.turn.calls and (problem := await _problem(schema, reply)):
        raise JobFailed("schema", problem)


async def _problem(schema: OutputSchema, reply: Reply) -> str | None:
    return await asyncio.to_thread(schema.problem, reply.turn.content.encode())


def _output_schema(task: LlmTask) -> OutputSchema | None:
    try:
        return None if task.answer_schema is None else OutputSchema(task.answer_schema)
    except Invalid as error:
        raise JobFailed("schema", error.message) from None


def _check_whole(reply: Reply, task: LlmTask) -> None:
    if reply.stop != "length":
        return
    tokens = reply.usage.output_tokens
    if task.max_tokens is None or tokens < task.max_tokens:
        advice = "its node sets that by max_output_tokens and context_tokens"
        raise JobFailed(
            "limit", f"the model's own limit cut its reply off after {tokens} tokens; {advice}"
        )
    if not reply.turn.content.strip():
        message = f"max_tokens ({task.max_tokens}) ran out before any answer; raise --max-tokens"
        raise JobFailed("limit", message)


def make(parts: NodeParts) -> NodeExecutor:
    return LlmExecutor(parts.models)
