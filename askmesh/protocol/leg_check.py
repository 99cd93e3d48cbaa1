"""Checks that each result in a leg is that of a child which ran the very input it is given to."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from askmesh.errors import Invalid
from askmesh.limits import MAX_DOCUMENT_BYTES
from askmesh.protocol.batch_legs import LegInput, LegOutput, LegRecipe, LegTask
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import MAX_HISTORY_PARTS, HistoryPart, LlmTask, Turn
from askmesh.protocol.jobs import task_type
from askmesh.protocol.native import NativeTask
from askmesh.protocol.packs import unpack
from askmesh.protocol.proofs import Load, ParsedProof
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Task
from askmesh.protocol.wasm import WasmTask
from askmesh.protocol.wire import sha256

_Given = dict[int | None, LegInput]
"""The inputs that one child is said to have had, by their positions in it."""


async def check_leg(leg: Result, proofs: Mapping[str, ParsedProof], load: Load) -> None:
    """Raises `Invalid`. The `proofs` are those of the leg's tree."""
    try:
        items = LegOutput.decode(leg.output).items
    except Invalid:
        return  # then no input gets a result

    async def read(body: Body) -> bytes:
        if body.size > MAX_DOCUMENT_BYTES:
            raise Invalid(f"a child's task or inputs are over {MAX_DOCUMENT_BYTES} bytes")
        return await load(body)

    asked = LegTask.decode(await load(proofs[leg.id].job.task))
    recipe = LegRecipe.decode(await load(asked.recipe))
    inputs = LegInput.unpack(await load(asked.inputs))
    if len(items) > len(inputs):
        raise Invalid("the leg has more results than inputs")
    children, given = {child.id for child in leg.children}, defaultdict[str, _Given](dict)
    for item, one in zip(items, inputs, strict=False):
        if item and item.child and item.child in children:
            given[item.child].setdefault(item.position, one)  # a second claim gets no result
    kind = task_type(recipe.executor)
    template = kind.decode(recipe.task)
    for child_id, its_inputs in given.items():
        job = proofs[child_id].job
        task = kind.decode_whole(await read(job.task))
        if job.executor != recipe.executor or not await _ran(task, template, its_inputs, read):
            raise Invalid(f"job {child_id[:8]} did not run the input that is given its result")


async def _ran(task: Task, template: Task, given: _Given, read: Load) -> bool:
    alone = given.get(None)
    if (alone is None) != task.is_batch or (alone and len(given) > 1):
        return False
    if isinstance(task, WasmTask) and isinstance(template, WasmTask):
        if alone:
            seeded = template.model_copy(update={"seed": template.seed_for(alone.repeat)})
            return _is(task.input, alone.data) and _is_same(task, seeded, "input")
        return _is_same(task, template, "input", "item_fuel") and await _holds(
            task.input, given, template.batch_entry, read
        )
    if isinstance(task, NativeTask):
        times: dict[int | None, int] = dict(enumerate(task.item_times))
        is_dated = all(times.get(at) == one.modified_us for at, one in given.items())
        if not (is_dated and _is_same(task, template, "items", "item_times")):
            return False
        if len(given) == 1 and 0 in given and isinstance(given[0].data, Body):
            return _is(task.items, given[0].data)
        return await _holds(task.items, given, lambda data, _: data, read)
    if alone is None:
        return False
    if isinstance(task, LlmTask) and isinstance(template, LlmTask):
        return isinstance(alone.data, bytes) and await _asked(task, template, alone.data, read)
    return _is_same(task, template, "files") and _is(getattr(task, "files", None), alone.data)


async def _holds(
    packed: Body | None, given: _Given, entries_of: Callable[[bytes, int], bytes], read: Load
) -> bool:
    """The pack is fetched only if some of its inputs have their results from other children."""
    wanted = {
        position: entries_of(one.data, one.repeat)
        for position, one in given.items()
        if position is not None and isinstance(one.data, bytes)
    }
    if packed is None or len(wanted) < len(given):
        return False
    in_order = [wanted[position] for position in range(len(wanted)) if position in wanted]
    if len(in_order) == len(wanted) and _is(packed, b"".join(in_order)):
        return True
    found = unpack(await read(packed))
    for position, data in wanted.items():
        entries = unpack(data)
        if found[position * len(entries) : (position + 1) * len(entries)] != entries:
            return False
    return True


async def _asked(task: LlmTask, template: LlmTask, last_turn: bytes, read: Load) -> bool:
    """A carrier sends a long prompt in parts, and may name a model where the buyer named none."""
    turns, tools, earlier = task.turns, task.tools, task.earlier
    for _ in range(MAX_HISTORY_PARTS):
        if earlier is None:
            break
        part = HistoryPart.decode_whole(await read(earlier))
        turns, tools, earlier = part.turns + turns, part.tools + tools, part.earlier
    whole = {"turns": turns, "tools": tools, "earlier": earlier}
    wanted = {"turns": (*template.turns[:-1], Turn.decode(last_turn))}
    free = () if template.model else ("model",)
    return _is_same(task.model_copy(update=whole), template.model_copy(update=wanted), *free)


def _is(body: Body | None, data: bytes | Body) -> bool:
    wanted = data.sha256 if isinstance(data, Body) else sha256(data)
    return body is not None and body.sha256 == wanted


def _is_same(task: Task, template: Task, *but_for: str) -> bool:
    return task.model_dump(exclude=set(but_for)) == template.model_dump(exclude=set(but_for))
