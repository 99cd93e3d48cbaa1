"""Opens a job's folder, on top of its conversation's, and keeps it for the next job."""

import asyncio
from collections.abc import Mapping

from askmesh.executors.agent.folder import LARGE_BYTES, AgentFolder, parents
from askmesh.executors.folder_changes import DELETED, entries_of, read_changes
from askmesh.executors.mapped_files import view_of
from askmesh.limits import MAX_FILES
from askmesh.ports import Blobs
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.bodies import Body
from askmesh.protocol.folders import KeptFolder
from askmesh.protocol.native import ages_by_path
from askmesh.protocol.packs import pack, unpack_files

Files = Mapping[str, memoryview]


async def open_folder(task: AgentTask, kept: KeptFolder | None, blobs: Blobs) -> AgentFolder:
    body = task.files
    given = await asyncio.to_thread(unpack_files, view_of(await blobs.get(body))) if body else {}
    executable = task.commands.executable if task.commands else ()
    ages = ages_by_path(given, task.commands.ages) if task.commands else {}
    if kept is None:
        return AgentFolder(blobs, body, given, executable, ages)
    old_given, old_changes = await _load(kept.given, blobs), await _load(kept.changes, blobs)
    merged, altered, changes = await asyncio.to_thread(_carry_over, old_given, old_changes, given)
    if len(merged) > len(given):
        body = await blobs.put(await asyncio.to_thread(pack, merged.items()))
    # A file that is not given again counts as the oldest.
    folder = AgentFolder(blobs, body, merged, executable, dict.fromkeys(merged, MAX_FILES) | ages)
    if changes:
        await folder.change(changes)
    folder.touch(sorted(altered, key=lambda path: -ages.get(path, 0)))
    return folder


async def keep_folder(folder: AgentFolder, blobs: Blobs) -> KeptFolder | None:
    given = folder.given_body
    if given is None and folder.is_as_given:
        return None
    changes = await asyncio.to_thread(folder.all_changes)
    return KeptFolder(
        given=await blobs.read(given) if given and given.size < LARGE_BYTES else given or b"",
        changes=changes if len(changes) < LARGE_BYTES else await blobs.put(changes),
    )


async def _load(held: bytes | Body, blobs: Blobs) -> memoryview:
    return view_of(held if isinstance(held, bytes) else await blobs.get(held))


def _carry_over(
    given_pack: memoryview, changes: memoryview, new: Files
) -> tuple[Files, set[str], bytes]:
    """A file that is given again as it was keeps the agent's changes. An altered one replaces them.

    A deleted file that is not among the new ones is taken to be gone on both sides.
    """
    old = unpack_files(given_pack)
    altered = {path for path in new if old.get(path) != new[path]}
    folders = {parent for path in altered for parent in parents(path)}

    def is_replaced(path: str) -> bool:
        return path in folders or not altered.isdisjoint((path, *parents(path)))

    carried = [change for change in read_changes(changes) if not is_replaced(change[1])]
    gone = {path for mark, path, _ in carried if new and mark == DELETED and path not in new}
    merged = {path: old[path] for path in old if path not in gone and not is_replaced(path)}
    return (
        {**merged, **new},
        altered,
        pack(entries_of(one for one in carried if one[1] not in gone)),
    )
