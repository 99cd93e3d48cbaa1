"""What a WASM job asks for, and the form in which a batch answers."""

from typing import Annotated, Literal, Self

from annotated_types import Ge, Le, MaxLen, MinLen
from pydantic import Field

from askmesh.limits import DEFAULT_MEMORY_BYTES, MAX_MEMORY_BYTES, MAX_PATH_BYTES
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import FILE_TIMES, PACKAGES, TIME
from askmesh.protocol.packs import pack
from askmesh.protocol.reports import Failure
from askmesh.protocol.tasks import Needs, Task
from askmesh.protocol.wire import Count, FileTimes, Fuel, Name, UnixTime, Wire, sha256

MAX_ITEM_STDERR_BYTES = 4096

Argument = Annotated[str, Field(max_length=131_072, pattern=r"^[^\x00]*$")]
Variable = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00=]+$")]


class WasmTask(Task):
    ample_fuel = 10**12
    default_rate = 10
    is_isolated = uses_sandbox = can_be_replayed = True

    executor: Literal["wasm"] = "wasm"
    program: Body
    """A module, binary or text; or a script, when `runtime` names what interprets it."""
    runtime: Name | None = None
    input: Body | None = None
    files: Body | None = None
    """A pack of files, which appear under /in."""
    args: Annotated[tuple[Argument, ...], MaxLen(4096)] = ()
    env: Annotated[dict[Variable, Argument], MaxLen(1024)] = {}
    seed: Count = 0
    memory_bytes: Annotated[int, Ge(65_536), Le(MAX_MEMORY_BYTES)] = DEFAULT_MEMORY_BYTES
    item_fuel: Fuel | None = None
    """Makes the job a batch: `input` is a pack, and the program runs once for each entry, on at
    most this much fuel. The output is a pack of the runs' outputs, each named by its `Item`.
    Their files come back under `INDEX/`, counted from 0. An entry whose name is a number runs with
    that as its `seed`."""
    time: UnixTime | None = None
    """Where the sandbox's clock starts."""
    script_path: Annotated[str, MinLen(1), MaxLen(MAX_PATH_BYTES)] | None = None
    """Where the script lies in the job's folder. Without one, it is /main.py."""
    packages: Body | None = None
    """A pack of files, which are the `site-packages` of the script's Python."""
    file_times: FileTimes = ()

    @property
    def needs(self) -> Needs:
        uses = {TIME: self.time is not None, PACKAGES: self.packages or self.script_path}
        uses[FILE_TIMES] = bool(self.file_times)
        features = tuple(feature for feature in uses if uses[feature])
        return Needs(runtime=self.runtime, memory_bytes=self.memory_bytes, features=features)

    @property
    def label(self) -> str:
        return self.program.sha256[:12]

    def gist(self, most_chars: int) -> str:
        given = (self.input.data or b"") if self.input else b""
        words = [*self.args, given[:most_chars].decode(errors="replace")]
        return " ".join(words).strip()[:most_chars]

    @property
    def is_batch(self) -> bool:
        return self.item_fuel is not None

    def key_forms(self) -> list[Self]:
        """Keys of version 0.1.0 hash the variables in the order given."""
        if list(self.env) == sorted(self.env):
            return [self]
        return [self.model_copy(update={"env": dict(sorted(self.env.items()))}), self]

    def seed_for(self, repeat: int) -> int:
        """Each repeat of an input draws its own random numbers, in a batch or alone."""
        return int(sha256(f"{self.seed}:{repeat}".encode())[:16], 16) >> 1 if repeat else self.seed

    def batch_entry(self, data: bytes, repeat: int) -> bytes:
        return pack([(str(self.seed_for(repeat)) if repeat else "", data)])

    def dated(self, made_at: int | None) -> Self:
        """Unless it pins a time, its clock starts when its job was made."""
        return self if self.time is not None else self.model_copy(update={"time": made_at})


class Item(Wire):
    """How one run of a batch ended. A batch that runs out of fuel leaves its last items out."""

    fuel_used: Fuel
    error: Failure | None = None
    exit_code: int | None = None
    stderr: Annotated[bytes, MaxLen(MAX_ITEM_STDERR_BYTES)] = b""
