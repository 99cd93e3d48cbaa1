"""`dashboard`: a live web page about this home and its mesh."""

from contextlib import closing
from typing import Annotated

import typer

from askmesh.cli.serving import Stop
from askmesh.cli.terminal import AsJson, command, say, show, show_json
from askmesh.doors.entrance import DEFAULT_LISTEN, Entrance
from askmesh.home import Home

app = typer.Typer()


@app.command()
@command
async def dashboard(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 picks a free one.")
    ] = DEFAULT_LISTEN,
    token: Annotated[
        str | None, typer.Option(envvar="ASKMESH_DASHBOARD_TOKEN", show_default="a new one")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name to answer to, such as a proxy's. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve a live page of nodes, jobs, approvals and money, and print its address."""
    from askmesh.doors.dashboard.server import serve

    stop = Stop()
    with closing(Entrance(listen, token, allow_host or ())) as entrance:
        async with serve(Home(), entrance):
            if as_json:
                show_json({"url": entrance.url, "token": entrance.token}, indent=None)
            else:
                show(entrance.url)
            say("Open that in a browser. Whoever has it can read your jobs and approve steps.")
            await stop.asked.wait()
