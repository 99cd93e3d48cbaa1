"""What is said of an agent's folder: how a job changed it, and how a conversation carries it."""

from typing import Annotated

from annotated_types import MaxLen

from askmesh.limits import MAX_FILES, MAX_PATH_BYTES
from askmesh.protocol.bodies import Body
from askmesh.protocol.wire import FileTimes, Hex32, Wire

CHILDREN = "children/"
"""Where a child's files land, under the name of the call that hired it, unless told otherwise."""

FilePath = Annotated[str, MaxLen(MAX_PATH_BYTES)]


class FolderChanges(Wire):
    """How the folder differs from what the buyer gave. /out is no part of it."""

    written: Annotated[dict[FilePath, Hex32], MaxLen(MAX_FILES)] = {}
    """The hash of each file's content, which is among the result's files unless it was given."""
    deleted: Annotated[tuple[FilePath, ...], MaxLen(MAX_FILES)] = ()
    executable: Annotated[dict[FilePath, bool], MaxLen(MAX_FILES)] = {}
    """For each written file whose mode was set."""


class KeptFolder(Wire):
    """Two packs. A small one is held whole, and the buyer keeps a large one beside it."""

    given: bytes | Body = b""
    changes: bytes | Body = b""
    file_times: FileTimes = ()
    """Of the files that the two packs make together."""


class Origin(Wire):
    """Where a folder's files lie on the buyer's machine. It is never sent. Paths are absolute."""

    top: bytes
    """Of the repository."""
    project: bytes
    """Without `has_project`, the folder in which the command was given."""
    has_project: bool = False
    named: dict[str, bytes] = {}
    """The files and folders that were given from elsewhere, by their paths in the job."""


class WithFolder(Wire):
    """The part of a conversation that its buyer reads too."""

    folder: KeptFolder | None = None

    @property
    def bodies(self) -> list[Body]:
        packs = (self.folder.given, self.folder.changes) if self.folder else ()
        return [pack for pack in packs if isinstance(pack, Body)]
