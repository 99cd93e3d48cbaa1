"""Notes where an agent's files came from, so that a patch leads back to them."""

import os
from dataclasses import replace
from pathlib import Path

from askmesh.client.folders import Folder, add_files, path_in_job
from askmesh.client.inputs import Content
from askmesh.protocol.folder_changes import parents
from askmesh.protocol.folders import Origin


def origin_of(project: Path | None, folder: Folder, earlier: Origin | None) -> Origin:
    """What a conversation's `earlier` turns gave keeps its place, unless it is given again."""
    named = {name: bytes(path.resolve()) for name, path in folder.places.items()}
    if earlier:
        again = {*folder.files, *(parent for path in folder.files for parent in parents(path))}
        named = {name: path for name, path in earlier.named.items() if name not in again} | named
        if project is None:
            return earlier.model_copy(update={"named": named})
    root = (project or Path()).resolve()
    top = next((one for one in (root, *root.parents) if (one / ".git").exists()), root)
    has_project = project is not None
    return Origin(top=bytes(top), project=bytes(root), has_project=has_project, named=named)


def placed_as_before(folder: Folder, earlier: Origin | None) -> Folder:
    """For a turn that names no project: a file in that of an `earlier` one keeps its path there."""
    if earlier is None or not earlier.has_project:
        return folder
    project = os.fsdecode(earlier.project)
    moves = {name: path_in_job(path, project) for name, path in folder.places.items()}

    def moved(name: str) -> str:
        top, _, rest = name.partition("/")
        return (moves[top] / rest).as_posix() if top in moves else name

    files: dict[str, Content] = {}
    add_files(files, ((moved(name), content) for name, content in folder.files.items()))
    return replace(
        folder,
        files=files,
        places={moved(name): path for name, path in folder.places.items()},
        empty_folders=[moved(name) for name in folder.empty_folders if moved(name) != "."],
    )
