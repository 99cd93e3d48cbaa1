"""Waits for a job, and hands its result to the user."""

import asyncio
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import typer

from askmesh.cli.format import tree_lines
from askmesh.cli.live_output import ExactOutput, LiveOutput
from askmesh.cli.options import TermFlags
from askmesh.cli.output_files import NOTHING_OUT, OutputFlags, get_command, save_files
from askmesh.cli.progress import ProgressDisplay
from askmesh.cli.terminal import say, show, show_json
from askmesh.client.client import Client
from askmesh.client.handle import Handle
from askmesh.errors import AskmeshError
from askmesh.protocol.progress import branches_of
from askmesh.protocol.results import Result
from askmesh.supervisor import child_tasks

if TYPE_CHECKING:
    from askmesh.cli.patch_file import PatchFile

CUT = "the reply was cut off at its token limit"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def finish_job(
    client: Client,
    handle: Handle,
    term_flags: TermFlags,
    output_flags: OutputFlags,
    patch: "PatchFile | None" = None,
    tool_words: Sequence[str] = (),
) -> None:
    """The rest of a command that has just submitted a job. Ctrl-C cancels it."""
    if handle.reused:
        say(f"The key matches job {handle.id[:8]}, so nothing more is paid.")
    with interruption(handle.withdraw):
        if term_flags.detach and await handle.accepted(cache(say)):
            with _printing(handle.id):
                show_json({"id": handle.id}) if term_flags.as_json else show(handle.id)
            words = ["--out", str(output_flags.out)] if output_flags.out else []
            words += ["--patch", str(patch.file)] if patch else []
            words += ["--force"] if output_flags.force else []
            words += tool_words
            if handle.buyer_tools():
                say("It waits at its first call of your tools, until `get` has the same --mcp.")
            say(f"Next: {shlex.join(['askmesh', 'get', handle.id[:8], *words])}")
            return
        try:
            await deliver(
                client, handle, as_json=term_flags.as_json, output_flags=output_flags, patch=patch
            )
        except BrokenPipeError:  # as after `| head`, which would end the command itself too
            handle.withdraw()
            raise


async def deliver(
    client: Client,
    handle: Handle,
    *,
    as_json: bool,
    output_flags: OutputFlags,
    replay: bool = False,
    patch: "PatchFile | None" = None,
) -> None:
    with _printing(handle.id):
        outline = handle.outline()
        output = ExactOutput(handle.id, is_verified=bool(outline and outline.is_verified))
        result = await follow(client, handle, None if as_json else output, replay=replay)
        show_json(result.to_json()) if as_json else output.finish(result)
    if result.children and sys.stderr.isatty():
        say("\n".join(tree_lines(branches_of(result), client.name)))
    say(summary(client, result))
    if result.warning:
        say(f"But {result.warning}.")
    if result.status == "unserved" and client.relay_trouble:
        say("`askmesh doctor` says what to do.")
    is_behind = result.seller is not None and client.is_behind(result.seller)
    if is_behind:
        say(f"Upgrade askmesh on {client.name(result.seller or '')}, which still has old faults.")
    if patch and result.seller:
        await patch.save(handle, is_completed=result.status == "completed")
    if (result.files or result.empty_folders) and output_flags.out:
        saved, out = client.saved_files(handle.id), output_flags.out
        await saved.add(
            save_files(
                result.files,
                out,
                force=output_flags.force,
                job_id=result.id,
                ours=saved.hashes,
                stats=result.stats,
                empty_folders=result.empty_folders,
            )
        )
    elif result.files:
        in_folder = result.changes.written.keys() if patch and result.changes else set()
        if unsaved := len(result.files.keys() - in_folder):
            where = " in /out" if patch else ""
            say(f"It wrote {unsaved:,} file(s){where}: {get_command(result.id)} --out DIR")
    elif output_flags.out and result.status == "completed" and not is_behind:
        say(NOTHING_OUT)
    if result.status != "completed":
        raise typer.Exit(1)


async def follow(
    client: Client, handle: Handle, output: LiveOutput | None = None, *, replay: bool = False
) -> Result:
    """Show a job's events until its result. `replay` shows an ended job's events too."""
    outline = handle.outline()
    if outline is None or (outline.has_ended and not replay):
        return await handle.result()
    with ProgressDisplay(handle.id, outline, client.name, output) as progress:
        async with child_tasks() as children:
            if outline.can_hire:
                from askmesh.cli.approval_prompt import ask_each

                children.start(ask_each(client, handle.id, progress))
            return await handle.result(progress)


def summary(client: Client, result: Result) -> str:
    where = f" on {client.name(result.seller)}" if result.seller else ""
    line = f"{result.id[:8]} {result.status}{where}"
    if result.seller:
        line += f", {result.fuel_used:,} fuel, {result.cost_msat:,} msat"
    if result.paid_msat is not None:
        locked = f", and a hold of up to {result.at_risk_msat:,} left with its seller"
        line += f" ({result.paid_msat:,} paid{locked if result.at_risk_msat else ''})"
    if result.usage:
        line += f", {result.usage.input_tokens:,} tokens in and {result.usage.output_tokens:,} out"
    if result.is_cut:
        line += f"; {CUT}"
    if result.error and result.status != "cancelled":
        line += f": {result.error.code}: {result.error.message}"
    return line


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


@contextmanager
def _printing(job_id: str) -> Iterator[None]:
    """Standard output may be a file on a full disk, and the job must not go unnamed."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has all that it wants
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the last flush would fail over this error
        problem = f"cannot print job {job_id[:8]}: {error.strerror}"
        raise AskmeshError(problem, f"`{get_command(job_id)}` gives its result.") from None
