"""How the inputs of a `map` become jobs: small ones in batches, and others one by one."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from askmesh.client.folders import is_same
from askmesh.client.inputs import Content, put_files, put_input, read_content, read_image, readable
from askmesh.client.job_keys import canonical, identities
from askmesh.client.tasks import TaskDraft
from askmesh.client.terms import callers_fault
from askmesh.client.uploads import Uploads
from askmesh.errors import UsageError
from askmesh.limits import KIB, MAX_IMAGE_BYTES, MIB
from askmesh.market.buyer.orders import Order
from askmesh.ports import Blobs
from askmesh.protocol.batch_legs import LegInput
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import Image, LlmTask, Turn, image_type
from askmesh.protocol.features import ITEM_SEEDS
from askmesh.protocol.model_fit import is_about_images
from askmesh.protocol.packs import unpack
from askmesh.protocol.reports import Failure
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Task
from askmesh.protocol.wasm import WasmTask
from askmesh.protocol.wire import sha256
from askmesh.text import MAX_TEXT_BYTES, decode_text

BATCH_ITEMS = 1000
BATCH_BYTES = 4 * MIB
BATCH_FUEL = 4 * 10**9
"""About a second's work. An item that needs more stops its batch, and is run alone."""
_BATCH_S = 1.0
_ITEM_BYTES = 256 * KIB  # a larger input is a job of its own


@dataclass(slots=True)
class BatchInput:
    index: int
    data: bytes | Body
    alone: bool = False
    wants_vision: bool = False
    repeat: int = 0
    """How many equal inputs came before it."""
    modified_us: int = 0
    """When its file was last changed, for a command that reads it by name."""
    key: bytes | None = None
    earlier: str | None = None
    """Another run's job that has this input under the same key, and is yet to be read."""
    claimed_by: str | None = None
    """The job that its key last led to, which may be one that is not worth reading."""
    position: int | None = None
    """Its place in its batch."""
    extra_msat: int = 0
    """What earlier tries burnt on it."""
    given_msat: int = 0
    least_msat: int = 0
    """The share of the budget that it last had, and the least that it is to get next."""
    problem: Failure | None = None
    """Why it could not be read."""

    def encode(self) -> bytes:
        """As an entry of a pack, from which another process can run it."""
        return LegInput(
            self.data, self.repeat, self.alone, self.wants_vision, self.modified_us
        ).encode()

    @property
    def sha256(self) -> str:
        return self.data.sha256 if isinstance(self.data, Body) else sha256(self.data)


def decode_inputs(packed: bytes) -> list[BatchInput]:
    return [
        BatchInput(index, one.data, one.alone, one.wants_vision, one.repeat, one.modified_us)
        for index, one in enumerate(LegInput.unpack(packed))
    ]


class NameTaken(UsageError):
    """No change to the input's file can mend this."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the input {name} has the name of a shared file")


@dataclass(slots=True)
class PackSize:
    """How many inputs the next job takes."""

    inputs: int = 1


class Batcher(ABC):
    """Small inputs share a job, as many as the earlier ones show to fit."""

    def __init__(self, uploads: Uploads, template: TaskDraft, order: Order) -> None:
        """`order` is the template's, and shows which sellers can take the work."""
        self.order = order
        self.executor = order.job.executor
        self.value_type = template.value_type
        self.toolset = template.toolset
        self.wants_vision = template.wants_vision
        self.drawn_seed = template.drawn_seed
        self._uploads = uploads
        self._template = template
        self._task: Any = template.seeded_task
        self._pays_per_job = order.job.payment.has_fees
        self.pack_size = PackSize(BATCH_ITEMS if self._pays_per_job else 1)
        self._largest = 1

    @property
    def task(self) -> Task:
        """What every input's job starts from."""
        return self._template.task

    @staticmethod
    def shares_folder(task: Any) -> bool:
        """Whether its jobs know their input's name, and so name their files apart."""
        return False

    async def restore(self, folder: Path, blobs: Blobs) -> None:  # noqa: B027
        """Get ready to read files again, in another process. It was begun in this `folder`."""

    @abstractmethod
    async def entry(self, index: int, content: Content) -> BatchInput: ...

    @abstractmethod
    async def _task_fields(self, batch: Sequence[BatchInput]) -> dict[str, object]: ...

    async def draft(self, batch: Sequence[BatchInput]) -> tuple[TaskDraft, int]:
        """The batch's job, and its fuel cap."""
        task = self._task.model_copy(update=await self._task_fields(batch))
        count = f", {len(batch)} items" if len(batch) > 1 else ""
        label = f"{self.order.label[:80]} [{batch[0].index + 1}{count}]"
        features = (ITEM_SEEDS,) if len(batch) > 1 and any(entry.repeat for entry in batch) else ()
        draft = replace(self._template, task=task, label=label, features=features, drawn_seed=None)
        if batch[0].wants_vision:
            draft = replace(draft, wants_vision=True)
        return draft, self.fuel(len(batch))

    def setup(self) -> TaskDraft | None:
        """A job that must end before any input is sent."""
        return None

    def learn_setup(self, result: Result) -> None:  # noqa: B027
        """Hear how that job went, and raise if the inputs cannot be run."""

    def is_packed(self, count: int) -> bool:
        """Whether a job of so many inputs gives its result item by item."""
        return count > 1

    def fuel(self, count: int) -> int:
        return self.order.job.fuel_max if count == 1 else BATCH_FUEL

    def identities(self, key: str) -> list[bytes]:
        return identities(key, self._template.task, self.order.job, None)

    def is_enough(self, queue: deque[BatchInput]) -> bool:
        """Whether more inputs would not make the next batch any larger."""
        if not queue:
            return False
        if queue[0].earlier:
            return queue[-1].earlier != queue[0].earlier
        return len(queue) >= self.pack_size.inputs or queue[-1].alone

    def take(self, queue: deque[BatchInput]) -> list[BatchInput]:
        batch = [queue.popleft()]
        earlier, size = batch[0].earlier, 0
        while queue and queue[0].earlier == earlier:
            size += len(queue[0].data) if isinstance(queue[0].data, bytes) else 0
            is_full = len(batch) >= self.pack_size.inputs or size > BATCH_BYTES
            if not earlier and (is_full or batch[0].alone or queue[0].alone):
                break
            batch.append(queue.popleft())
        return batch

    def _is_small(self, content: Content) -> bool:
        if isinstance(content, Path):
            with readable():
                size = content.stat().st_size if content.is_file() else _ITEM_BYTES + 1
        else:
            size = len(read_content(content))
        if size <= _ITEM_BYTES:
            self._largest = max(self._largest, size)
        return size <= _ITEM_BYTES

    def learn(self, results: Sequence[Result], took_s: float) -> None:
        """Size the next batch to be done in about a second, on half its fuel."""
        count = len(results)
        by_fuel = count * BATCH_FUEL // (2 * sum(result.fuel_used for result in results) + 1)
        by_time = BATCH_ITEMS if self._pays_per_job else int(count * _BATCH_S / max(took_s, 0.001))
        by_bytes = count * BATCH_BYTES // (sum(len(result.output) for result in results) + 1)
        by_input = BATCH_BYTES // self._largest
        size = self.pack_size.inputs
        most = min(8 * size, BATCH_ITEMS, by_fuel, by_time, by_bytes, by_input)
        self.pack_size.inputs = max(1, most if count else size // 2)


class WasmBatcher(Batcher):
    _task: WasmTask

    async def entry(self, index: int, content: Content) -> BatchInput:
        if self._is_small(content):
            return BatchInput(index, read_content(content))
        return BatchInput(index, await put_input(self._uploads, content), alone=True)

    async def _task_fields(self, batch: Sequence[BatchInput]) -> dict[str, object]:
        if len(batch) > 1:
            inputs = b"".join(
                self._task.batch_entry(entry.data, entry.repeat)
                for entry in batch
                if isinstance(entry.data, bytes)
            )
            return {"input": await put_input(self._uploads, inputs), "item_fuel": self.fuel(1)}
        data = batch[0].data
        body = data if isinstance(data, Body) else await put_input(self._uploads, data)
        return {"input": body, "seed": self._task.seed_for(batch[0].repeat)}


class AgentBatcher(Batcher):
    """Each input is a file of its job, beside those that all share."""

    _restored: Mapping[str, bytes] = {}

    async def restore(self, folder: Path, blobs: Blobs) -> None:
        if self._task.files:
            shared = unpack(await blobs.read(self._task.files))
            self._restored = {name: bytes(data) for name, data in shared}

    async def entry(self, index: int, content: Content) -> BatchInput:
        name = content.name if isinstance(content, Path) else "input.txt"
        if not is_same(self._template.shared.get(name, content), content):
            raise NameTaken(name)
        folder = {name: content, **self._restored, **self._template.shared}  # see `times_by_path`
        folder[name] = content
        with callers_fault():
            files = await put_files(self._uploads, folder)
        return BatchInput(index, files, alone=True, wants_vision=is_about_images("", [name]))

    async def _task_fields(self, batch: Sequence[BatchInput]) -> dict[str, object]:
        return {"files": batch[0].data}


class LlmBatcher(Batcher):
    """Each input is text or an image that follows the prompt."""

    _task: LlmTask

    async def entry(self, index: int, content: Content) -> BatchInput:
        with readable():
            if isinstance(content, Path) and content.stat().st_size > MAX_IMAGE_BYTES:
                raise UsageError(f"{content} is too long for a prompt")
            data = content.read_bytes() if isinstance(content, Path) else content
        name = content if isinstance(content, Path) else f"input {index}"
        with callers_fault():
            if isinstance(data, bytes) and image_type(data):
                turn = self._last_turn(image=read_image(data, name))
            elif len(data) > MAX_TEXT_BYTES:
                raise UsageError(f"{name} is too long for a prompt")
            else:
                turn = self._last_turn(data if isinstance(data, str) else decode_text(data, name))
        return BatchInput(index, canonical(turn), alone=True)

    async def _task_fields(self, batch: Sequence[BatchInput]) -> dict[str, object]:
        last = [Turn.decode(entry.data) for entry in batch if isinstance(entry.data, bytes)]
        return {"turns": (*self._task.turns[:-1], *last)}

    def _last_turn(self, text: str = "", image: Image | None = None) -> Turn:
        prompt = self._task.turns[-1]
        after = [image.model_copy(update={"at": len(prompt.content)})] if image else []
        content = prompt.content if image else f"{prompt.content}\n\n{text}"
        return Turn(role="user", content=content, images=(*prompt.images, *after))
