"""Turns a module, as a buyer sent it, into compiled code."""

from collections.abc import Iterator

import wasmtime

from askmesh.errors import JobFailed

START_EXPORT = "askmesh:start"
_MAGIC = b"\0asm"
_HEADER_BYTES = 8
_EXPORT_SECTION, _START_SECTION = 7, 8
_FUNCTION = b"\0"


def compile_module(engine: wasmtime.Engine, source: bytes) -> wasmtime.Module:
    try:
        if not source.startswith(_MAGIC):
            source = bytes(wasmtime.wat2wasm(source.decode("utf-8-sig")))
        wasmtime.Module.validate(engine, source)
        return wasmtime.Module(engine, _export_start(source))
    except UnicodeDecodeError:
        cause = "it is neither binary nor text WASM"
    except wasmtime.WasmtimeError as error:
        cause = last_cause(error)
    raise JobFailed("invalid_module", f"the program is not a valid module: {cause}")


def last_cause(error: Exception) -> str:
    """The root of one of wasmtime's chains of errors, in one line."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or ["unknown error"]
    if len(lines) > 1 and lines[1].startswith("--> "):  # the text parser points at the place
        return f"{lines[0][:300]} at line {lines[1].partition(':')[2]}"
    number, _, cause = lines[-1].partition(": ")
    return (cause if number.isdigit() else lines[-1])[:300]


def _export_start(module: bytes) -> bytes:
    """Make a valid module's start function an export.

    Left as it is, it would run during instantiation, whose fuel is not the job's.
    """
    sections = list(_sections(module))
    start = next((body for kind, body in sections if kind == _START_SECTION), None)
    if start is None:
        return module
    parts: list[bytes | memoryview] = [module[:_HEADER_BYTES]]
    for kind, body in sections:
        if kind == _EXPORT_SECTION:
            count, at = _read_number(body, 0)
            export = _number(len(START_EXPORT)) + START_EXPORT.encode() + _FUNCTION + start
            body = memoryview(_number(count + 1) + body[at:] + export)
        if kind != _START_SECTION:
            parts += [bytes([kind]), _number(len(body)), body]
    return b"".join(parts)


def _sections(module: bytes) -> Iterator[tuple[int, memoryview]]:
    view, at = memoryview(module), _HEADER_BYTES
    while at < len(view):
        size, start = _read_number(view, at + 1)
        yield view[at], view[start : start + size]
        at = start + size


def _read_number(data: memoryview, at: int) -> tuple[int, int]:
    """An unsigned LEB128 number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 5]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            break
    return value, at + index + 1


def _number(value: int) -> bytes:
    """LEB128, padded to its full five bytes."""
    return bytes(value >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + bytes([value >> 28])
