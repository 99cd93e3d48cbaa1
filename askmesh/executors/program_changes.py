"""Which of a program's changes to an agent's folder are kept: see `folder_changes`."""

from collections.abc import Iterable, Mapping

from askmesh.errors import JobFailed, fixed_limit
from askmesh.executors.result_files import TOOL_CACHES
from askmesh.limits import MAX_FILES, MAX_OUTPUT_BYTES, MAX_PATH_BYTES, MIB
from askmesh.protocol.folder_changes import DELETED, NOTHING, OUT, WRITTEN, Change
from askmesh.protocol.packs import entry_header

TOO_MUCH = (
    f"a job may make or change {MAX_OUTPUT_BYTES // MIB} MiB in {MAX_FILES:,} files, "
    "in /out and its folder; scratch files belong in /tmp"
)


def is_cache(path: str) -> bool:
    return not path.startswith(OUT) and not TOOL_CACHES.isdisjoint(path.split("/"))


def changes_made(
    touched: Iterable[Change], deleted: Iterable[str], before: Mapping[str, memoryview]
) -> tuple[dict[str, memoryview], JobFailed | None]:
    """The entries of a program's pack. With an error there are none: half a move loses a file."""
    entries = {DELETED + path: NOTHING for path in deleted}
    size = sum(len(entry_header(name, 0)) for name in entries)
    for mark, path, content in touched:
        if is_cache(path) or (mark == WRITTEN and before.get(path) == content):
            continue
        if len(path.encode()) > MAX_PATH_BYTES:
            return {}, _none_kept(f"a path is longer than {MAX_PATH_BYTES} bytes")
        entries[mark + path] = content
        size += len(entry_header(mark + path, 0)) + len(content)
        if size > MAX_OUTPUT_BYTES or len(entries) > MAX_FILES:
            return {}, _none_kept(TOO_MUCH)
    return entries, None


def _none_kept(reason: str) -> JobFailed:
    return fixed_limit(f"none of its changes to files is kept: {reason}")
