"""Opens a job's folder, on top of its conversation's, and keeps it for the next job."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from askmesh.executors.agent.folder import LARGE_BYTES, AgentFolder
from askmesh.executors.mapped_files import view_of
from askmesh.ports import Blobs
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.bodies import Body
from askmesh.protocol.file_times import not_after, not_before, times_by_path
from askmesh.protocol.folder_changes import apply_changes, carry_over, entries_of
from askmesh.protocol.folders import KeptFolder
from askmesh.protocol.packs import pack, unpack_files

Files = Mapping[str, memoryview]


async def open_folder(task: AgentTask, kept: KeptFolder | None, blobs: Blobs) -> AgentFolder:
    body = task.files
    given = await asyncio.to_thread(unpack_files, view_of(await blobs.get(body))) if body else {}
    executable = task.commands.executable if task.commands else ()
    now_us = time.time_ns() // 1000
    times = not_after(times_by_path(given, task.file_times), now_us)
    if kept is None:
        folder = AgentFolder(blobs, body, given, executable)
    else:
        old_given, old_changes = await _load(kept.given, blobs), await _load(kept.changes, blobs)
        old = await asyncio.to_thread(unpack_files, old_given)
        carry = partial(carry_over, old, old_changes, given, is_whole=task.sends_project)
        merged, changes, altered, _ = await asyncio.to_thread(carry)
        if len(merged) > len(given):
            body = await blobs.put(await asyncio.to_thread(pack, merged.items()))
        folder = AgentFolder(blobs, body, merged, executable)
        if changes:
            await folder.change(await asyncio.to_thread(pack, entries_of(changes)))
        newer = {path: times[path] for path in altered}
        times = await asyncio.to_thread(_times, old, old_changes, kept, newer, now_us)
    folder.set_times(times)
    return folder


async def keep_folder(folder: AgentFolder, blobs: Blobs) -> KeptFolder | None:
    given = folder.given_body
    if given is None and folder.is_as_given:
        return None
    changes = await asyncio.to_thread(folder.all_changes)
    return KeptFolder(
        given=await blobs.read(given) if given and given.size < LARGE_BYTES else given or b"",
        changes=changes if len(changes) < LARGE_BYTES else await blobs.put(changes),
        file_times=folder.times(folder.files),
    )


async def _load(held: bytes | Body, blobs: Blobs) -> memoryview:
    return view_of(held if isinstance(held, bytes) else await blobs.get(held))


def _times(
    given: Files, changes: memoryview, kept: KeptFolder, altered: dict[str, int], now_us: int
) -> dict[str, int]:
    """What the buyer has replaced is newer than all that was kept, whatever its clock says."""
    old = dict(given)
    apply_changes(old, [changes])
    times = times_by_path(old, kept.file_times)
    replacing = {path: at for path, at in altered.items() if path in times}
    newer = not_before(replacing, max(times.values(), default=0) + 1)
    return not_after(times | altered | newer, now_us)
