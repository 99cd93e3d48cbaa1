"""The `askmesh` command. Every error becomes a line of advice here."""

import asyncio
import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from askmesh.cli import (
    asks,
    blobs,
    dashboard,
    demo,
    doctor,
    gateway,
    jobs,
    mcp,
    mesh,
    oversight,
    receipts,
    serving,
    wallet,
)
from askmesh.cli.logs import start_logging
from askmesh.cli.terminal import say, show
from askmesh.errors import AskmeshError, UsageError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(demo.app)
app.add_typer(asks.app)
app.add_typer(jobs.app)
app.add_typer(receipts.app)
app.add_typer(oversight.app)
app.add_typer(mesh.app)
app.add_typer(serving.app)
app.add_typer(doctor.app)
app.add_typer(dashboard.app)
app.add_typer(mcp.app)
app.add_typer(gateway.app)
app.add_typer(blobs.app, name="blob")
app.add_typer(wallet.app, name="wallet")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show(f"askmesh {version('askmesh')}")
        raise typer.Exit


@app.callback()
def askmesh(
    home: Annotated[
        Path | None,
        typer.Option(envvar="ASKMESH_HOME", help="The folder with one identity and its state."),
    ] = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Run WASM programs and agents on a mesh of machines. `askmesh demo` shows how."""
    if home:
        os.environ["ASKMESH_HOME"] = str(home)


def _home_first(arguments: list[str]) -> list[str]:
    """`--home` may stand anywhere before `--`."""
    for index, argument in enumerate(arguments):
        if argument == "--":
            break
        if argument.partition("=")[0] == "--home":
            end = index + (1 if "=" in argument else 2)
            return arguments[index:end] + arguments[:index] + arguments[end:]
    return arguments


def main() -> None:
    gc.freeze()  # what is imported lives for good, so collections need not walk it
    start_logging("text", "error")
    try:
        app(_home_first(sys.argv[1:]), prog_name="askmesh")
    except AskmeshError as error:
        say(f"error: {error.message}\n{error.advice}".rstrip())
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)
    except asyncio.CancelledError:
        sys.exit(1)
