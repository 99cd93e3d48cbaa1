"""A batch of Python function calls as a task, and the packed forms of its calls and outcomes."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

from annotated_types import MaxLen

from askmesh.errors import Invalid
from askmesh.limits import (
    DAY_S,
    KIB,
    MAX_BATCH_ITEMS,
    MAX_FILES,
    MAX_INLINE_BYTES,
    MAX_TIMEOUT_S,
    MIB,
)
from askmesh.protocol.bodies import Body
from askmesh.protocol.call_records import RECORD
from askmesh.protocol.call_records import CallEnding as CallEnding
from askmesh.protocol.environments import Environment
from askmesh.protocol.native import HardwareTask, Variables
from askmesh.protocol.packs import pack, unpack
from askmesh.protocol.wire import Hex32, JobId, Name, Seconds

MISSING_VALUE = "missing_value"
"""The error code of a job that ran no call, since the blob servers lack some of its `shared`
values or its `modules`. Its output is their SHA-256s, one on each line."""

SEVERAL_SELLERS = "0" * 64
"""In place of a seller's key, for values that more than one may have shaped."""

MAX_DEFLATED_BYTES = 64 * KIB
"""Calls up to this size may fit in their task once deflated, which spares a blob's round trips."""

_MAX_EARLY_BYTES = 4 * MIB  # since every job in a node's queue may fetch this much
_PLAIN, _DEFLATED = b"p", b"z"


class FunctionTask(HardwareTask):
    """Its output is `pack_outcomes` of the first so many calls. The rest were never started.

    A job that fails as `out_of_budget` or `out_of_fuel`, or is cancelled, has that output too.
    """

    is_isolated = True

    executor: Literal["function"] = "function"
    pool: JobId
    """Random. A buyer's jobs share warm workers only within one pool."""
    name: Name = "function"
    """What is called, for lists of jobs."""
    environment: Environment
    env: Variables = {}
    modules: Body | None = None
    """A pack of files, which come first on the worker's `sys.path`."""
    shared: Annotated[tuple[Body, ...], MaxLen(MAX_FILES)] = ()
    """The pickles that the calls refer to by SHA-256, and those that these refer to.

    Small ones may be in `calls` instead, since a task's own size is bounded.
    """
    calls: Body
    """See `pack_calls`."""
    initializer: Hex32 | None = None
    """A shared value that a worker calls once, before its first call."""
    values_from: Hex32 | None = None
    """The seller of the earlier results among the shared values.

    Loading one runs its seller's code, so any other node keeps this job out of its usual workers.
    """
    call_timeout_s: Seconds = DAY_S
    start_within_s: Seconds = MAX_TIMEOUT_S
    """No call starts later than this after the first."""

    @property
    def label(self) -> str:
        return self.name

    @property
    def bodies(self) -> list[Body]:
        return [*super().bodies, *self.shared]

    @property
    def early_body(self) -> Body | None:
        return self.calls if self.calls.blob and self.calls.size <= _MAX_EARLY_BYTES else None


class CallOutcome(NamedTuple):
    ending: CallEnding
    payload: bytes | Body
    """A value's or an exception's pickle, which is a `Body` if it is too large to be inline.

    For the other endings it is the cause, in UTF-8.
    """
    seconds: float = 0.0
    stdout: bytes = b""
    stderr: bytes = b""


def pack_calls(calls: Iterable[bytes], values: Mapping[str, bytes] | None = None) -> bytes:
    """Each is a pickle of `(function, args, kwargs)`. A batch holds up to `MAX_BATCH_ITEMS`.

    `values` are shared values, by their SHA-256.
    """
    data = pack([*(("", call) for call in calls), *(values or {}).items()])
    if MAX_INLINE_BYTES // 2 < len(data) <= MAX_DEFLATED_BYTES:
        return _DEFLATED + zlib.compress(data, 1)
    return _PLAIN + data


def unpack_calls(data: bytes | memoryview) -> tuple[list[bytes], dict[str, bytes]]:
    """The calls, and the shared values that came with them."""
    form, packed = data[:1], memoryview(data)[1:]
    entries = unpack(packed if form == _PLAIN else _inflate(packed))
    calls = [bytes(call) for name, call in entries if not name]
    if not 0 < len(calls) <= MAX_BATCH_ITEMS:
        raise Invalid(f"a batch holds from 1 to {MAX_BATCH_ITEMS:,} calls")
    return calls, {name: bytes(value) for name, value in entries if name}


def _inflate(data: memoryview) -> bytes:
    inflater = zlib.decompressobj()
    with suppress(zlib.error):
        packed = inflater.decompress(data, MAX_DEFLATED_BYTES + 1)
        if inflater.eof:
            return packed
    raise Invalid("a batch's calls are malformed, or inflate to more than they may")


def pack_outcomes(outcomes: Iterable[CallOutcome]) -> bytes:
    parts: list[bytes] = []
    for ending, payload, seconds, stdout, stderr in outcomes:
        data = payload if isinstance(payload, bytes) else payload.encode()
        is_body, sizes = data is not payload, (len(data), len(stdout), len(stderr))
        parts += (RECORD.pack(ending, is_body, seconds, *sizes), data, stdout, stderr)
    return b"".join(parts)


def unpack_outcomes(data: bytes, *, may_be_cut: bool = False) -> list[CallOutcome]:
    """In the order of the calls. Raises `Invalid` if they are malformed."""
    outcomes: list[CallOutcome] = []
    endings, at = tuple(CallEnding), 0
    while at < len(data):
        if len(data) - at < RECORD.size:
            break
        ending, is_body, seconds, size, out_size, err_size = RECORD.unpack_from(data, at)
        start = at + RECORD.size
        out_start = start + size
        err_start = out_start + out_size
        if (at := err_start + err_size) > len(data):
            break
        if ending >= len(endings) or not 0 <= seconds <= MAX_TIMEOUT_S:
            raise Invalid("a call's outcome has an unknown ending or an impossible duration")
        if is_body and ending > CallEnding.EXCEPTION:
            raise Invalid("the cause of a call's failure is not inline")
        if len(outcomes) == MAX_BATCH_ITEMS:
            raise Invalid(f"a batch has more than {MAX_BATCH_ITEMS:,} outcomes")
        payload = Body.decode(data[start:out_start]) if is_body else data[start:out_start]
        stdout, stderr = data[out_start:err_start], data[err_start:at]
        outcomes.append(CallOutcome(endings[ending], payload, seconds, stdout, stderr))
    if at != len(data) and not may_be_cut:
        raise Invalid("a call's outcome is cut short")
    return outcomes
