"""A detached batch travels in legs: parent jobs that each carry some of its inputs.

A leg has its own receipt, which waits on the relays. So what is done outlives the carrier.
"""

import re
from typing import Annotated, Literal, NamedTuple, Self

from annotated_types import MaxLen

from askmesh.errors import Invalid
from askmesh.limits import MAX_CHILDREN
from askmesh.protocol.bodies import Body
from askmesh.protocol.packs import pack, unpack
from askmesh.protocol.reports import Failure, Status
from askmesh.protocol.tasks import Task
from askmesh.protocol.wire import Count, JobId, Msat, Name, Wire

MAX_LEG_INPUTS = MAX_CHILDREN // 2
"""Each input may need a child of its own, after one in which it held others up."""


class LegTask(Task):
    is_for_members = can_hire = only_hires = True

    executor: Literal["batch"] = "batch"
    batch: JobId
    """Legs of one batch take turns."""
    recipe: Body
    """The task that each input is added to, and the terms of its job."""
    inputs: Body
    acts: bool = False
    """Whether an input's job has effects."""

    @property
    def has_effects(self) -> bool:
        return self.acts

    @property
    def is_batch(self) -> bool:
        return True


class LegRecipe(Wire):
    executor: str
    task: bytes


class LegInput(NamedTuple):
    data: bytes | Body
    repeat: int
    """How many equal inputs came before it."""
    alone: bool
    wants_vision: bool
    modified_us: int

    def encode(self) -> bytes:
        """As an entry of a pack."""
        data = self.data.encode() if isinstance(self.data, Body) else self.data
        flags = f"{self.alone:d} {self.wants_vision:d} {isinstance(self.data, Body):d}"
        return pack([(f"{self.repeat} {self.modified_us} {flags}", data)])

    @classmethod
    def unpack(cls, packed: bytes) -> list[Self]:
        inputs = []
        for name, data in unpack(packed):
            if not re.fullmatch(r"[0-9]{1,18} [0-9]{1,16}( [01]){3}", name):
                raise Invalid("an input of the batch has a broken header")
            repeat, modified_us, alone, wants_vision, is_body = map(int, name.split())
            content = Body.decode(bytes(data)) if is_body else bytes(data)
            inputs.append(cls(content, repeat, bool(alone), bool(wants_vision), modified_us))
        return inputs


class LegItem(Wire):
    """How one input ended, and which child has it."""

    status: Status = "completed"
    error: Failure | None = None
    child: JobId | None = None
    position: Count | None = None
    extra_msat: Msat = 0
    """What earlier tries burnt on it."""


class LegOutput(Wire):
    executor: Name
    items: Annotated[tuple[LegItem | None, ...], MaxLen(MAX_LEG_INPUTS)]
    """In input order. None for one that had not ended when the leg was stopped."""
