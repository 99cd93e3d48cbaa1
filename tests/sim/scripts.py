"""Jobs that do what a script says, and the executor that runs them."""

import asyncio
from typing import Literal

from askmesh.errors import JobFailed
from askmesh.limits import MAX_INLINE_BYTES
from askmesh.ports import Child, Outcome, Run
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.approvals import Question
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import LlmTask, Turn, Usage
from askmesh.protocol.progress import RunEvent
from askmesh.protocol.reports import INVALID_REQUEST, Failure
from askmesh.protocol.wasm import WasmTask
from askmesh.protocol.wire import Wire, sha256
from tests.sim.network import on_grid

_WASM_FUEL_PER_MSAT = 10**8
_QUESTION = Question(key="call", step=1, thought="", action="go on", input=None, flags=())


class Script(Wire):
    number: int = 0
    """Tells apart the outputs of scripts that are otherwise the same."""
    seconds: float = 0
    """For a leaf's work, or for each of an agent's steps."""
    msat: int = 5
    """The fuel that is burnt in that time, by its price."""
    fault: Literal["trap", "node"] | None = None
    is_large: bool = False
    has_input: bool = False
    """Whether it reads a blob that its buyer has uploaded."""
    asks: bool = False
    """Whether each step waits for a person."""
    steps: tuple[tuple["Script", ...], ...] = ()
    """Makes the job an agent. Each step asks for its children side by side."""

    is_call: bool = False
    """Makes the job a model call."""
    is_quiet: bool = False

    def task(self, files=None):
        if self.is_call:
            return LlmTask(
                turns=(Turn(role="user", content=self.encode().decode()),), quiet=self.is_quiet
            )
        if self.steps:
            return AgentTask(task=self.encode().decode(), files=files)
        return WasmTask(program=Body.inline(self.encode()), files=files)

    @property
    def input(self):
        return b"%8d" % self.number * MAX_INLINE_BYTES

    @property
    def output(self):
        return sha256(self.encode()).encode() * (MAX_INLINE_BYTES // 32 if self.is_large else 1)


def script_of(task):
    if isinstance(task, LlmTask):
        return Script.decode(task.turns[0].content)
    return Script.decode(task.task if isinstance(task, AgentTask) else task.program.data)


class Scripted:
    def __init__(self, process, costs_only_time=False):
        self._process = process
        self.costs_only_time = costs_only_time

    async def run(self, task, context):
        script = script_of(task)
        self._process.began(context.job)
        if script.is_call:
            await self._answer(script, context)
            return
        if task.files:
            assert await context.blobs.read(task.files) == script.input
        if not script.steps:
            await self._burn(script, context, fuel_per_msat=_WASM_FUEL_PER_MSAT)
        for number in range(len(context.journal), len(script.steps)):
            await self._burn(script, context, fuel_per_msat=1)
            if script.asks:
                await context.ask(_QUESTION)
            context.emit(RunEvent(type="note", text=f"step {number}"))
            below = enumerate(script.steps[number])
            await context.sub_ask([await _child(f"{number}.{n}", one, context) for n, one in below])
            await context.record(b"%d" % number)
        if script.fault:
            raise JobFailed(script.fault, "as the script says")
        context.outcome.output = script.output

    async def _answer(self, script, context):
        """The home's model server may be down before the first word, or after it."""
        home = self._process.home
        for word in ("first", "last"):
            if home.is_server_down:
                raise JobFailed("model", "the server is down")
            if script.fault:
                raise JobFailed(INVALID_REQUEST, "as the script says")
            context.emit(RunEvent(type="output", text=word))
            if word == "first":
                await self._burn(script, context, fuel_per_msat=1)
        context.outcome.output = script.output
        context.outcome.usage = Usage(input_tokens=1, output_tokens=script.msat)

    async def _burn(self, script, context, fuel_per_msat):
        if script.seconds:
            now = asyncio.get_running_loop().time()
            await asyncio.sleep(on_grid(now + script.seconds) - now)
        context.meter.charge(script.msat * fuel_per_msat)


async def _child(key, script, context):
    files = await context.blobs.put(script.input) if script.has_input else None
    return Child(key, script.task(files))


class Referee:
    """The buyer's own sandbox."""

    async def run(self, task, blobs, fuel):
        script = script_of(task)
        error = script.fault and Failure(code=script.fault, message="as the script says")
        outcome = Outcome(b"" if error else script.output)
        return Run(outcome, script.msat * _WASM_FUEL_PER_MSAT, error)
