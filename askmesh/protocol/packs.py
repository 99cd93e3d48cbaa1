"""Many named byte strings as one body: a job's files, or the items of a batch."""

import struct
from collections.abc import Iterable

from askmesh.errors import Invalid
from askmesh.limits import MAX_FILES, MAX_PATH_BYTES

_HEADER = struct.Struct(">HQ")


def entry_header(name: str, size: int) -> bytes:
    """What precedes an entry's bytes, for those who write a pack as a stream."""
    encoded = name.encode()
    return _HEADER.pack(len(encoded), size) + encoded


def pack_parts(entries: Iterable[tuple[str, bytes | memoryview]]) -> list[bytes | memoryview]:
    """The pieces of a pack, with no content copied."""
    return [part for name, data in entries for part in (entry_header(name, len(data)), data)]


def pack(entries: Iterable[tuple[str, bytes | memoryview]]) -> bytes:
    return b"".join(pack_parts(entries))


def unpack(data: bytes | memoryview) -> list[tuple[str, memoryview]]:
    """The entries in order, as views that copy nothing."""
    view, at = memoryview(data), 0
    entries: list[tuple[str, memoryview]] = []
    while at < len(view):
        if len(entries) == MAX_FILES:
            raise Invalid(f"a pack holds more than {MAX_FILES} entries")
        try:
            name_size, size = _HEADER.unpack_from(view, at)
            start = at + _HEADER.size + name_size
            name = str(view[at + _HEADER.size : start], "utf-8")
        except (struct.error, UnicodeDecodeError):
            raise Invalid("a pack has a broken entry header") from None
        at = start + size
        if at > len(view):
            raise Invalid("a pack is cut short")
        entries.append((name, view[start:at]))
    return entries


def unpack_files(data: bytes | memoryview) -> dict[str, memoryview]:
    """A pack of files. No path leaves its folder, is repeated, or lies under another file."""
    files: dict[str, memoryview] = {}
    for path, content in unpack(data):
        check_path(path)
        if path in files:
            raise Invalid(f"the file {path!r} is given twice")
        files[path] = content
    folders: set[str] = set()
    for path in files:
        while (path := path.rpartition("/")[0]) and path not in folders:
            if path in files:
                raise Invalid(f"{path!r} is both a file and a folder")
            folders.add(path)
        if len(folders) > MAX_FILES:
            raise Invalid(f"the files lie in more than {MAX_FILES} folders")
    return files


def is_utf8(path: str) -> bool:
    """A name from a disk may not be."""
    return path.encode(errors="replace").decode() == path


def check_path(path: str) -> None:
    if len(path.encode()) > MAX_PATH_BYTES:
        raise Invalid(f"a path is longer than {MAX_PATH_BYTES} bytes")
    if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise Invalid(f"{path!r} is not a plain relative path")
