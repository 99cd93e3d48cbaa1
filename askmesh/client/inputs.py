"""What a caller hands in, made ready to travel: programs, files and JSON documents."""

import asyncio
import errno
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from pydantic import BaseModel

from askmesh.client.live_databases import require_whole
from askmesh.client.uploads import Uploads
from askmesh.errors import Invalid, StorageError, UsageError
from askmesh.limits import MAX_BODY_BYTES, MAX_DOCUMENT_BYTES, MAX_FILE_TIME_US, MAX_FILES, MIB
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import Image, JsonObject
from askmesh.protocol.file_modes import plain_mode
from askmesh.protocol.file_times import listed_times
from askmesh.protocol.output_schema import OutputSchema
from askmesh.protocol.packs import check_path, entry_header, is_utf8
from askmesh.text import decode_text

Program = Path | str | bytes
"""A `.wasm`, `.wat` or `.py` file, or the bytes of a module."""
Command = Sequence[str | Path]
"""A program and its arguments. No shell reads them."""
Content = bytes | str | Path
"""Bytes, text, or a file."""
Input = Content | BinaryIO
Document = Path | str | Mapping[str, Any] | list[Any]
"""A JSON file, or its value."""
Schema = Document | type[BaseModel]


@contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # from a temporary copy
            raise StorageError(
                f"cannot copy the job's input: {error.strerror}",
                "Free some space, or set TMPDIR to a folder that has it.",
            ) from None
        raise UsageError(f"cannot read {error.filename or 'the input'}: {error.strerror}") from None


async def put_input(uploads: Uploads, data: Input) -> Body:
    if isinstance(data, str | bytes | bytearray | memoryview):
        data = data.encode() if isinstance(data, str) else bytes(data)
        _check_size(len(data), "the input")
        return await uploads.put(data)
    if not hasattr(data, "read"):
        check_content(data)
    if not isinstance(data, Path):
        return await _put_stream(uploads, data)
    require_whole(data)
    with readable(), data.open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size, str(data))
        return await (uploads.put(data) if data.is_file() else _put_stream(uploads, file))


def check_content(value: object) -> None:
    if not isinstance(value, str | bytes | bytearray | memoryview | Path):
        raise UsageError(
            f"an input is bytes, text or a Path, and not {type(value).__name__}",
            "Write it as text with str() or json.dumps(), or use askmesh.Executor for any value.",
        )


async def _put_stream(uploads: Uploads, stream: IO[bytes]) -> Body:
    """A pipe can be read only once, and so goes by a temporary file."""
    with readable(), tempfile.NamedTemporaryFile() as spool:
        while chunk := await asyncio.to_thread(stream.read, MIB):
            spool.write(chunk)
            _check_size(spool.tell(), "the input")
        spool.flush()
        return await uploads.put(Path(spool.name))


async def put_files(uploads: Uploads, files: Mapping[str, Content]) -> Body:
    with readable(), tempfile.NamedTemporaryFile() as spool:
        await asyncio.to_thread(write_pack, spool, files)
        return await uploads.put(Path(spool.name))


def check_name(name: str) -> None:
    if not is_utf8(name):
        raise UsageError(f"the name {name!r} is not UTF-8", "Rename the file.")
    check_path(name)


def read_content(content: Content) -> bytes:
    check_content(content)
    if not isinstance(content, Path):
        return content.encode() if isinstance(content, str) else content
    require_whole(content)
    with readable():
        _check_size(content.stat().st_size, str(content))
        return content.read_bytes()


def local_times(files: Mapping[str, Content]) -> tuple[int, ...]:
    """Contents that are in no file count as just written, one after another."""
    written = enumerate(files.items(), time.time_ns() // 1000)
    return listed_times({name: modified_us(file, now_us) for now_us, (name, file) in written})


def modified_us(content: Content, unsaved_us: int) -> int:
    if not isinstance(content, Path):
        return unsaved_us
    with readable():
        return min(max(0, content.stat().st_mtime_ns // 1000), MAX_FILE_TIME_US)


def local_mode(file: Content) -> int:
    return plain_mode(file.stat().st_mode) if isinstance(file, Path) and file.is_file() else 0o644


def read_image(content: Content, name: object) -> Image:
    try:
        return Image.of(read_content(content))
    except Invalid as error:
        raise UsageError(f"cannot show {name} to a model: {error}") from None


def read_document(document: Document) -> Any:
    if not isinstance(document, str | Path):
        return document
    with readable(), Path(document).open("rb") as file:
        data = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise UsageError(f"{document} is over {MAX_DOCUMENT_BYTES // MIB} MiB")
    try:
        return json.loads(decode_text(data, document))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{document} is not valid JSON: {error}") from None


def read_schema(schema: Schema | None) -> JsonObject | None:
    if schema is None:
        return None
    value = schema.model_json_schema() if isinstance(schema, type) else read_document(schema)
    if not isinstance(value, Mapping):
        raise UsageError("a JSON Schema is an object")
    OutputSchema(dict(value))
    return dict(value)


def write_pack(spool: IO[bytes], files: Mapping[str, Content]) -> None:
    if len(files) > MAX_FILES:
        raise UsageError(f"a job has at most {MAX_FILES:,} files")
    paths = {data for data in files.values() if isinstance(data, Path)}
    for path in paths:
        require_whole(path, paths)
    for name, data in files.items():
        check_name(name)
        _write_entry(spool, name, data if isinstance(data, Path) else read_content(data))
    spool.flush()


def _write_entry(spool: IO[bytes], name: str, data: bytes | Path) -> None:
    size = data.stat().st_size if isinstance(data, Path) else len(data)
    spool.write(entry_header(name, size))
    end = spool.tell() + size
    _check_size(end, "the files together")
    if isinstance(data, Path):
        with data.open("rb") as file:
            shutil.copyfileobj(file, spool, MIB)
    else:
        spool.write(data)
    if spool.tell() != end:
        raise UsageError(f"{data!s} changed while it was read, or is not a plain file")


def _check_size(size: int, what: str) -> None:
    if size > MAX_BODY_BYTES:
        raise UsageError(f"{what}: over the limit of {MAX_BODY_BYTES // MIB} MiB")
