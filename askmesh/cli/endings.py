"""Waits for a job, and hands its result to the user."""

import asyncio
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from askmesh.cli.attending import attended
from askmesh.cli.progress import Progress
from askmesh.cli.terminal import say, show, show_json, write_bytes
from askmesh.client.client import Client
from askmesh.client.handle import Handle
from askmesh.errors import AskmeshError
from askmesh.protocol.results import Result

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Saving:
    out: Annotated[
        Path | None, typer.Option(help="The folder for what the job writes under /out.")
    ] = None
    force: Annotated[bool, typer.Option("--force", help="Replace files in that folder.")] = False


async def see_through(
    client: Client, handle: Handle, *, detach: bool, as_json: bool, saving: Saving | None = None
) -> None:
    """The rest of a command that has just submitted a job. Ctrl-C cancels it."""
    with interruption(handle.withdraw):
        if detach and await handle.accepted():
            show_json({"id": handle.id}) if as_json else show(handle.id)
            say(f"Next: askmesh get {handle.id[:8]}")
            return
        await deliver(client, handle, as_json=as_json, saving=saving or Saving())


async def deliver(
    client: Client, handle: Handle, *, as_json: bool, saving: Saving, replay: bool = False
) -> None:
    result, streamed = await follow(client, handle, stream=not as_json, replay=replay)
    if as_json:
        show_json(result.to_json())
    else:
        _write_output(result, streamed)
    say(summary(client, result))
    if result.files and saving.out:
        save_files(result.files, saving.out, force=saving.force, job_id=result.id)
    elif result.files:
        say(f"It wrote {len(result.files)} file(s): askmesh get {result.id[:8]} --out DIR")
    if result.status != "completed":
        raise typer.Exit(1)


async def follow(
    client: Client, handle: Handle, *, stream: bool, replay: bool = False
) -> tuple[Result, bytes]:
    """The result, and what was streamed of it. `replay` shows an ended job's events too."""
    purchase = client.trader.buying.find(handle.id)
    if purchase is None or (purchase.ending and not replay):
        return await handle.result(), b""
    executor = purchase.order.job.executor
    stream = stream and executor == "llm" and purchase.order.schema is None
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(handle.id, executor, client.name, stream=stream))
        is_agent = executor == "agent"
        on_event = (
            stack.enter_context(attended(client, handle.id, progress)) if is_agent else progress
        )
        return await handle.result(on_event), progress.streamed


def summary(client: Client, result: Result) -> str:
    where = f" on {client.name(result.seller)}" if result.seller else ""
    line = f"{result.id[:8]} {result.status}{where}"
    if result.seller:
        line += f", {result.fuel_used:,} fuel, {result.cost_msat:,} msat"
    if result.paid_msat is not None:
        line += f" ({result.paid_msat:,} paid)"
    if result.usage:
        line += f", {result.usage.input_tokens:,} tokens in and {result.usage.output_tokens:,} out"
    return f"{line}: {result.error.code}: {result.error.message}" if result.error else line


@contextmanager
def interruption(cancel: Callable[[], object]) -> Iterator[None]:
    """The first Ctrl-C cancels the work and waits for its ending. The second leaves."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()

    def on_signal() -> None:
        say("Cancelling. Ctrl-C again leaves at once.")
        cancel()
        for number in _SIGNALS:
            loop.add_signal_handler(number, task.cancel if task else loop.stop)

    for number in _SIGNALS:
        loop.add_signal_handler(number, on_signal)
    try:
        yield
    finally:
        for number in _SIGNALS:
            loop.remove_signal_handler(number)


def save_files(files: Mapping[str, bytes], folder: Path, *, force: bool, job_id: str) -> None:
    """All are checked before any is written."""
    root = folder.resolve()
    advice = f"The result is kept: askmesh get {job_id[:8]} --out ANOTHER, or add --force."
    for name, data in files.items():
        path = root / name
        if not path.resolve().is_relative_to(root):
            raise AskmeshError(f"{path} leads out of {folder}, by a link", advice)
        if path.exists() and not force and not (path.is_file() and path.read_bytes() == data):
            raise AskmeshError(f"{path} exists, so nothing was written", advice)
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def _write_output(result: Result, streamed: bytes) -> None:
    if result.output.startswith(streamed):
        write_bytes(result.output[len(streamed) :])
    elif result.status == "completed":
        say("\nThe seller changed during the answer. All of it follows.")
        write_bytes(b"\n" + result.output)
    last = result.output or streamed
    if sys.stdout.isatty() and last and not last.endswith(b"\n"):
        write_bytes(b"\n")
    write_bytes(result.stderr, to_stderr=True)
