"""What `map` and `--each` share: many input files in, and one result for each out."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

import typer

from askmesh.cli.endings import Saving, interruption, save_files
from askmesh.cli.options import Asking
from askmesh.cli.terminal import say, show_json, write_bytes
from askmesh.errors import UsageError
from askmesh.protocol.results import Result

Start = Callable[[list[Path], Callable[[Result], None]], AsyncGenerator[Result]]


async def run_each(start: Start, inputs: list[Path], asking: Asking, saving: Saving) -> None:
    if asking.detach:
        raise UsageError("a batch cannot be detached", "With --key, a rerun picks it up again.")
    files = _expand(inputs)
    folders = _folders(files) if saving.out else []
    done = failed = cost_msat = 0
    task = asyncio.current_task()
    try:
        with interruption(lambda: task and task.cancel()), _bar(len(files)) as advance:
            async with aclosing(start(files, advance)) as results:
                async for result in results:
                    _report(files[done], result, as_json=asking.as_json)
                    if saving.out and result.files:
                        folder = saving.out / folders[done]
                        save_files(result.files, folder, force=saving.force, job_id=result.id)
                    done, failed = done + 1, failed + (result.status != "completed")
                    cost_msat += result.cost_msat
    finally:
        say(f"{done - failed:,} of {len(files):,} completed, for {cost_msat:,} msat.")
        if done - failed < len(files) and asking.key is not None:
            say("The same command again pays only for what is missing.")
    if failed:
        raise typer.Exit(1)


def _report(file: Path, result: Result, *, as_json: bool) -> None:
    if as_json:
        show_json({"input": str(file)} | result.to_json(), indent=None)
        return
    is_unended = result.executor != "wasm" and not result.output.endswith(b"\n")
    write_bytes(result.output + b"\n" * is_unended)
    if result.stderr:
        write_bytes(result.stderr, to_stderr=True)
    if result.error:
        say(f"{file}: {result.error.code}: {result.error.message}")


def _expand(inputs: list[Path]) -> list[Path]:
    """A folder stands for the files in it."""
    files: list[Path] = []
    for path in inputs:
        if not path.exists():
            raise UsageError(f"cannot read {path}: No such file or directory")
        inner = path.rglob("*") if path.is_dir() else None
        files += sorted(one for one in inner if one.is_file()) if inner else [path]
    if not files:
        raise UsageError("there is no input file")
    return files


def _folders(files: list[Path]) -> list[str]:
    """Each input's files go in a folder of its name, numbered if names repeat."""
    names = [file.name for file in files]
    return (
        names
        if len(set(names)) == len(names)
        else [f"{n}-{name}" for n, name in enumerate(names, 1)]
    )


@contextmanager
def _bar(total: int) -> Iterator[Callable[[Result], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda _: bar.advance(task)
