"""Notes where an agent's files came from, so that a patch leads back to them."""

import os
from pathlib import Path

from askmesh.client.folders import Folder
from askmesh.protocol.folder_changes import parents
from askmesh.protocol.folders import Origin


def origin_of(project: Path | None, folder: Folder, earlier: Origin | None) -> Origin:
    """What a conversation's `earlier` turns gave keeps its place, unless it is given again."""
    named = {name: os.fsencode(path) for name, path in folder.places.items()}
    if earlier:
        again = {*folder.files, *(parent for path in folder.files for parent in parents(path))}
        named = {name: path for name, path in earlier.named.items() if name not in again} | named
        if project is None:
            return Origin(top=earlier.top, project=earlier.project, named=named)
    root = (project or Path()).resolve()
    top = next((one for one in (root, *root.parents) if (one / ".git").exists()), root)
    return Origin(top=os.fsencode(top), project=os.fsencode(root), named=named)
