"""`verify --out`: a bundle's programs, inputs and results as files, for its reader to look at."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from askmesh.cli.output_files import save_files
from askmesh.cli.terminal import say
from askmesh.errors import UsageError
from askmesh.protocol.batches import finished_items
from askmesh.protocol.bundles import Contents
from askmesh.protocol.packs import check_path, unpack, unpack_files
from askmesh.protocol.results import Result
from askmesh.protocol.wasm import WasmTask

_Entries = Iterator[tuple[str, bytes | memoryview]]
_SETTINGS = {"runtime", "script_path", "args", "env", "seed", "memory_bytes", "time", "file_times"}


def require_empty(folder: Path) -> None:
    """A file that was there before would pass for one that the receipts prove."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"--out takes a new or empty folder, and {folder} is not one")


def save_bundle(folder: Path, trees: Mapping[str, Contents]) -> None:
    """`trees` are by the path that their files' names start with."""
    files = {
        path: bytes(data)
        for start, contents in trees.items()
        for path, data in _job(start, contents.result, contents)
    }
    save_files(files, folder, force=False, job_id=None)
    say(f"Saved {len(files):,} file(s) in {folder}.")


def _job(start: str, result: Result, contents: Contents) -> _Entries:
    task = contents.tasks.get(result.id)
    if task:
        yield from _given(start, task, contents.bodies)
    else:
        say(f"The bundle has only the result of job {result.id[:8]}, and not what it was given.")
    if task and task.is_batch:
        for index, item in enumerate(finished_items(result)):
            yield from _returned(f"{start}items/{index}/", item)
    else:
        yield from _returned(start, result)
    for child in result.children:
        yield from _job(f"{start}children/{child.id}/", child, contents)


def _given(start: str, task: WasmTask, bodies: Mapping[str, bytes]) -> _Entries:
    yield f"{start}task.json", json.dumps(task.model_dump(include=_SETTINGS), indent=2).encode()
    parts: dict[str, bytes] = {}
    for name in ("program", "input", "files", "packages"):
        if body := getattr(task, name):
            data = bodies.get(body.sha256) if body.data is None else body.data
            if data is None:
                say(f"The bundle lacks a job's {name}, of {body.size:,} bytes.")
            else:
                parts[name] = data
    for name, place in (("files", "in"), ("packages", "site-packages")):
        for path, content in unpack_files(parts.get(name, b"")).items():
            yield f"{start}{place}/{path}", content
    if "program" in parts:  # as in the sandbox, it replaces a file that has its path
        yield start + _program_path(task, parts["program"]), parts["program"]
    if task.is_batch:
        for index, (_, content) in enumerate(unpack(parts.get("input", b""))):
            yield f"{start}items/{index}/stdin", content
    elif parts.get("input"):
        yield f"{start}stdin", parts["input"]


def _program_path(task: WasmTask, program: bytes) -> str:
    if not task.runtime:
        return "main.wasm" if program.startswith(b"\0asm") else "main.wat"
    if task.script_path is None:
        return "main.py"
    check_path(task.script_path)
    return f"in/{task.script_path}"


def _returned(start: str, result: Result) -> _Entries:
    yield f"{start}stdout", result.output
    if result.stderr:
        yield f"{start}stderr", result.stderr
    for path, content in result.files.items():
        yield f"{start}out/{path}", content
