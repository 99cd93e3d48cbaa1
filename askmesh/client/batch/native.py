"""How the inputs of `exec --each` become jobs."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from askmesh.client.batch.batching import BATCH_FUEL, Batcher, BatchInput, NameTaken
from askmesh.client.batch.placeholders import fill, input_path, names_input, refuse_unsupported
from askmesh.client.folders import is_same
from askmesh.client.inputs import (
    Content,
    check_name,
    local_mode,
    modified_us,
    put_input,
    read_content,
    readable,
)
from askmesh.client.tasks import TaskDraft
from askmesh.client.terms import callers_fault
from askmesh.client.uploads import Uploads
from askmesh.errors import Unavailable, UsageError
from askmesh.limits import MAX_FILE_TIME_US
from askmesh.market.buyer.orders import Order
from askmesh.ports import Blobs
from askmesh.protocol.bodies import Body
from askmesh.protocol.native import ItemCommand, NativeTask, pack_commands
from askmesh.protocol.packs import pack
from askmesh.protocol.results import Result

_ABOUT_FILES = ("executable", "private", "empty_folders", "file_times")


class NativeBatcher(Batcher):
    """Even one input goes as a batch, so that the files that all share are uploaded once."""

    _task: NativeTask

    def __init__(self, uploads: Uploads, template: TaskDraft, order: Order) -> None:
        super().__init__(uploads, template, order)
        refuse_unsupported(self._task.argv)
        if names_input(self._task.argv[:1]):
            raise UsageError(
                "an input cannot be the program",
                "Name what runs it, as in `sh {}`. No shell reads the command, so do not quote it "
                """as one word. For a pipe or a redirect, write: sh -c 'sort "$1" | uniq' sh {}""",
            )
        self._names_input = names_input(self._task.argv)
        self._environment = self._task.environment
        self._folder: Path | None = None

    @property
    def task(self) -> NativeTask:
        return self._task.model_copy(update={"environment": self._environment})

    def setup(self) -> TaskDraft | None:
        """It only resolves the packages. Its key then gives a rerun the same versions."""
        if not (self._environment and self._environment.requirements):
            return None
        no_folder = {"files": None} | dict.fromkeys(_ABOUT_FILES, ())
        task = self._task.model_copy(update={"argv": ("python", "-c", ""), "env": {}, **no_folder})
        return TaskDraft(task, f"packages for {self.order.label[:80]}")

    def learn_setup(self, result: Result) -> None:
        if result.error:
            kind = UsageError if result.error.code == "environment" else Unavailable
            raise kind(f"no input was run: {result.error.code}: {result.error.message}")
        self._environment = self._environment and self._environment.pinned(result.pins)

    def is_packed(self, count: int) -> bool:
        return True

    def fuel(self, count: int) -> int:
        most = self.order.job.fuel_max
        return most if count == 1 else min(most, BATCH_FUEL)

    @staticmethod
    def shares_folder(task: NativeTask) -> bool:
        return names_input(task.argv)

    async def restore(self, folder: Path, blobs: Blobs) -> None:
        self._folder = folder

    async def entry(self, index: int, content: Content) -> BatchInput:
        with callers_fault():
            at_us = modified_us(content, MAX_FILE_TIME_US) if self._names_input else 0
            if self._is_small(content):
                # A batch that stops runs its last item again, which must not repeat an effect.
                command = self._command(index, content)
                return BatchInput(index, command, alone=self._task.has_effects, modified_us=at_us)
            command = await asyncio.to_thread(self._command, index, content)
        body = await put_input(self._uploads, command)
        return BatchInput(index, body, alone=True, modified_us=at_us)

    def _command(self, index: int, content: Content) -> bytes:
        data = read_content(content)
        if not self._names_input:
            return pack_commands([ItemCommand(fill(self._task.argv, "", index + 1), stdin=data)])
        path = input_path(content, self._folder) if isinstance(content, Path) else "input"
        check_name(path)
        if not is_same(self._template.shared.get(path, content), content):
            raise NameTaken(path)
        argv = fill(self._task.argv, path, index + 1)
        with readable():
            mode = local_mode(content)
        return pack_commands([ItemCommand(argv, files=pack([(path, data)]), mode=mode)])

    async def _task_fields(self, batch: Sequence[BatchInput]) -> dict[str, object]:
        items = batch[0].data
        if not isinstance(items, Body):
            commands = b"".join(entry.data for entry in batch if isinstance(entry.data, bytes))
            items = await put_input(self._uploads, commands)
        times = tuple(entry.modified_us for entry in batch)
        return {"items": items, "item_times": times, "environment": self._environment}
