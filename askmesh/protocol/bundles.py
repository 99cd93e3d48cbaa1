"""A receipt bundle: a job's tree in one JSON file, which anyone can check offline."""

import base64
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from annotated_types import MaxLen
from pydantic import JsonValue

from askmesh.errors import Invalid, Unsupported
from askmesh.limits import MAX_DOCUMENT_BYTES
from askmesh.protocol.bodies import Body
from askmesh.protocol.proofs import Load, ParsedProof, TreeChecker, parse_proof
from askmesh.protocol.receipts import Proof
from askmesh.protocol.results import Result
from askmesh.protocol.wasm import WasmTask
from askmesh.protocol.wire import Hex32, Wire

Find = Callable[[Body], Awaitable[bytes | None]]


class Bundle(Wire):
    format: Literal["askmesh-bundle/1"]
    result: JsonValue
    """For people to read. It must be just what the proofs show."""
    proof: Proof
    checks: Annotated[tuple[Proof, ...], MaxLen(2)]
    """The other runs of a verified job."""
    bodies: dict[Hex32, str]
    """In base64: each result too large to be inline, and what WASM jobs need to run again."""

    @classmethod
    def decode(cls, data: str | bytes) -> Self:
        """Nothing in a bundle may go unchecked."""
        return cls.decode_whole(data)


@dataclass(frozen=True, slots=True)
class Contents:
    result: Result
    proofs: dict[str, ParsedProof]
    tasks: dict[str, WasmTask]
    """By job id, for the WASM jobs whose task is there, and holds nothing unknown."""
    bodies: dict[str, bytes]

    @property
    def incomplete_jobs(self) -> list[str]:
        """The WASM jobs that cannot be replayed, for want of their task, program or input."""

        def is_whole(task: WasmTask | None) -> bool:
            return task is not None and all(
                body.data is not None or body.sha256 in self.bodies for body in task.bodies
            )

        return [
            job_id
            for job_id, parsed in self.proofs.items()
            if parsed.job.task_type.can_be_replayed and not is_whole(self.tasks.get(job_id))
        ]


async def make_bundle(
    proof: Proof, checks: Sequence[Proof], load: Load, find: Find, room_bytes: int
) -> Bundle:
    """The large programs and inputs share `room_bytes`, and one that does not fit is left out."""

    async def fitting(body: Body) -> bytes | None:
        nonlocal room_bytes
        if body.size > MAX_DOCUMENT_BYTES:
            if body.size > room_bytes:
                return None
            room_bytes -= body.size
        return await find(body)

    contents = await _gather(proof, checks, load, fitting)
    return Bundle(
        format="askmesh-bundle/1",
        result=contents.result.to_json(for_bundle=True),
        proof=proof,
        checks=tuple(checks),
        bodies={name: base64.b64encode(data).decode() for name, data in contents.bodies.items()},
    )


async def check_bundle(bundle: Bundle) -> Contents:
    """Raises `Invalid` for the first thing that is wrong."""

    async def find(body: Body) -> bytes | None:
        text = bundle.bodies.get(body.sha256)
        return None if text is None else _decode(text, body)

    async def load(body: Body) -> bytes:
        if (data := await find(body)) is None:
            raise Invalid(f"the body {body.sha256[:12]} is missing")
        return data

    contents = await _gather(bundle.proof, bundle.checks, load, find)
    if extra := bundle.bodies.keys() - contents.bodies.keys():
        raise Invalid(f"the body {min(extra)[:12]} belongs to no job")
    if place := _difference(bundle.result, contents.result.to_json(for_bundle=True), "result"):
        raise Invalid(f"{place} is not what the receipts show")
    return contents


async def _gather(proof: Proof, checks: Sequence[Proof], load: Load, find: Find) -> Contents:
    bodies: dict[str, bytes] = {}

    async def needed(body: Body) -> bytes:
        bodies[body.sha256] = await load(body)
        return bodies[body.sha256]

    async def wanted(body: Body | None) -> bytes | None:
        if body is None or body.data is not None:
            return body.data if body else None
        if body.sha256 not in bodies and (data := await find(body)) is not None:
            bodies[body.sha256] = data
        return bodies.get(body.sha256)

    checker = TreeChecker(needed)
    root = parse_proof(proof)
    result = await checker.result(root)
    others = [parse_proof(check) for check in checks]
    if any(_work_of(other) != _work_of(root) for other in others):
        raise Invalid("a check is a run of another job")
    result = replace(result, checks=tuple([await checker.result(other) for other in others]))
    tasks = {}
    for job_id, parsed in checker.proofs.items():
        is_wanted = (
            parsed.job.task_type.can_be_replayed and parsed.job.task.size <= MAX_DOCUMENT_BYTES
        )
        if is_wanted and (text := await wanted(parsed.job.task)):
            task = WasmTask.decode(text)
            with suppress(Unsupported):
                tasks[job_id] = WasmTask.decode_whole(text).dated(parsed.ask.made_at)
            for part in task.bodies:
                await wanted(part)
    return Contents(result, checker.proofs, tasks, bodies)


def _work_of(parsed: ParsedProof) -> tuple[object, ...]:
    return parsed.job.task, parsed.ask.made_at, parsed.buyer


def _decode(text: str, body: Body) -> bytes:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        data = b""
    if not body.matches(data) or base64.b64encode(data).decode() != text:
        raise Invalid(f"the body {body.sha256[:12]} does not match its hash")
    return data


def _difference(shown: JsonValue, proven: JsonValue, place: str) -> str | None:
    """Where two JSON values first differ.

    A field that is empty says nothing, and may be one that only one version of askmesh has.
    """
    if isinstance(shown, dict) and isinstance(proven, dict):
        if any(shown.get(key) or proven.get(key) for key in shown.keys() ^ proven.keys()):
            return place
        pairs = [(f"{place}.{key}", shown[key], proven[key]) for key in proven if key in shown]
    elif isinstance(shown, list) and isinstance(proven, list) and len(shown) == len(proven):
        pairs = [(f"{place}[{n}]", shown[n], proven[n]) for n in range(len(proven))]
    else:
        return None if json.dumps(shown) == json.dumps(proven) else place
    return next(filter(None, (_difference(a, b, at) for at, a, b in pairs)), None)
