"""What `map` and `--each` share: many input files in, and one result for each out."""

import asyncio
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import typer

from askmesh.cli.batch_files import BatchFiles
from askmesh.cli.options import TermFlags
from askmesh.cli.output_files import NOTHING_OUT, OutputFlags, get_command
from askmesh.cli.results import CUT, interruption
from askmesh.cli.terminal import say, show, show_json, write_bytes
from askmesh.client.batch.handle import BatchHandle
from askmesh.client.batch.run import BatchRun
from askmesh.client.client import Client
from askmesh.client.folders import Walk
from askmesh.errors import UsageError
from askmesh.limits import MAX_STDERR_BYTES
from askmesh.protocol.abridge import first_names
from askmesh.protocol.jobs import task_type
from askmesh.protocol.results import Result
from askmesh.protocol.wasm import MAX_ITEM_STDERR_BYTES

Start = Callable[..., BatchRun]
"""Takes the inputs, and `on_done`."""


async def run_each(
    client: Client,
    start: Start,
    inputs: list[Path],
    term_flags: TermFlags,
    output_flags: OutputFlags,
    *,
    one_folder: bool = False,
) -> None:
    """`one_folder` is for jobs that know their input's name, and so name their files apart."""
    files = _expand(inputs, output_flags.out)
    if term_flags.detach:
        await _detach(start(files), term_flags, output_flags)
        return
    async with client.unfinished_files() as unfinished:
        saved = BatchFiles(output_flags, unfinished, one_folder=one_folder)
        await _run(client, start, files, saved, term_flags, has_out=bool(output_flags.out))


async def _run(
    client: Client,
    start: Start,
    files: list[Path],
    saved: BatchFiles,
    term_flags: TermFlags,
    *,
    has_out: bool,
) -> None:
    tally, printed, task = _Tally(len(files)), 0, asyncio.current_task()
    try:
        with interruption(lambda: task and task.cancel()), _bar(tally) as on_done:
            async with aclosing(start(files, on_done)) as results:
                tally.id = results.id
                results.on_open(partial(say, f"Batch {results.id[:8]}: {len(files):,} input(s)."))
                async for result in results:
                    item_id = f"{results.id}-{printed}"
                    print_result(item_id, files[printed], result, as_json=term_flags.as_json)
                    saved.save(files[printed], result)
                    if result.status != "completed":
                        tally.failed.append(files[printed])
                    printed += 1
    finally:
        batch = client.find_batch(tally.id) if tally.failed else None
        retriable = batch if batch and not batch.retry_refusal() else None
        if tally.ended or (task and task.cancelling()):
            say("\n".join([*tally.lines(has_out=has_out), *saved.notes()]))
            if retriable:
                say(retry_advice(retriable))
            elif tally.ended < tally.total or tally.starved:
                say(rerun_advice(has_key=term_flags.key is not None))
    if tally.completed < tally.total or saved.failures:
        raise typer.Exit(1)


async def _detach(run: BatchRun, term_flags: TermFlags, output_flags: OutputFlags) -> None:
    task = asyncio.current_task()
    with interruption(lambda: task and task.cancel()):
        await run.detach(say)
    show_json({"id": run.id}) if term_flags.as_json else show(run.id)
    out = f" --out {shlex.quote(str(output_flags.out))}" if output_flags.out else ""
    say(f"Next: {get_command(run.id)}{out}{' --force' * output_flags.force}")


@dataclass
class _Tally:
    total: int
    id: str = ""
    ended: int = 0
    completed: int = 0
    reused: int = 0
    reused_failures: int = 0
    starved: int = 0
    files: int = 0
    failed: list[Path] = field(default_factory=list)
    paid_msat: int = 0

    def add(self, result: Result) -> None:
        self.ended += 1
        self.completed += result.status == "completed"
        self.reused += result.reused and result.status == "completed"
        self.reused_failures += result.reused and result.status != "completed"
        self.starved += bool(result.error and result.error.code == "out_of_budget")
        self.files += len(result.files)
        self.paid_msat += 0 if result.reused else result.outlay_msat

    def lines(self, *, has_out: bool) -> Iterator[str]:
        earlier = f" ({self.reused:,} from an earlier run)" if self.reused else ""
        more = ", and what the cancelled jobs had burnt" if self.ended < self.total else ""
        yield f"{self.completed:,} of {self.total:,} completed{earlier}."
        if self.failed:
            yield f"Not completed: {first_names(self.failed, _SHOWN_NAMES)}"
        if self.reused_failures:
            yield f"{self.reused_failures:,} failed in an earlier run: --retry-failed reruns them."
        yield f"This run paid {self.paid_msat:,} msat{more}."
        if self.files and not has_out:
            yield f"The jobs wrote {self.files:,} file(s): {get_command(self.id)} --out DIR"
        if has_out and self.completed and not self.files:
            yield NOTHING_OUT
        if self.starved:
            yield f"{self.starved:,} ran out of their share of the budget: raise --budget."


_SHOWN_NAMES = 10


def rerun_advice(*, has_key: bool) -> str:
    if has_key:
        return "With the same --key, a rerun pays only for what is missing."
    return "A rerun pays for every input again. --key NAME lets a batch be picked up."


def retry_advice(batch: BatchHandle) -> str:
    budget = " --budget AMOUNT" if batch.needs_budget() else ""
    what = "the rest" if "cancelled" in batch.summary().counts else "the failures again"
    how = "the same program, and each input's file as it is then"
    return f"`askmesh retry {batch.id[:8]}{budget}` runs {what}, with {how}."


def print_result(item_id: str, file: Path | str, result: Result, *, as_json: bool) -> None:
    if result.is_cut:
        say(f"{file}: {CUT}")
    if as_json:
        show_json({"input": str(file)} | result.to_json() | {"id": item_id}, indent=None)
        return
    if is_answer := task_type(result.executor).uses_model:
        say(f"==> {file} <==")
    is_unended = is_answer and not result.output.endswith(b"\n")
    write_bytes(result.output + b"\n" * is_unended)
    if len(result.stderr) in (MAX_ITEM_STDERR_BYTES, MAX_STDERR_BYTES):  # one may travel alone
        say(f"[the last {len(result.stderr):,} bytes of standard error for {file}]")
    if result.stderr:
        write_bytes(result.stderr, to_stderr=True)
    if result.error and result.status != "cancelled":
        say(f"{file}: {result.error.code}: {result.error.message}")


def _expand(inputs: list[Path], out: Path | None) -> list[Path]:
    """A folder stands for the files in and below it, but for hidden and ignored ones."""
    if missing := [path for path in inputs if not path.exists()]:
        raise UsageError(f"cannot read {missing[0]}: No such file or directory")
    walk = Walk(out)
    files = [path for _, path in walk.named(inputs)]
    if note := walk.note(len(files)):
        say(note)
    if not files:
        raise UsageError("there is no input file")
    return files


@contextmanager
def _bar(tally: _Tally) -> Iterator[Callable[[Result], None]]:
    if not sys.stderr.isatty():
        yield tally.add
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=tally.total)

        def on_done(result: Result) -> None:
            tally.add(result)
            bar.advance(task)

        yield on_done
