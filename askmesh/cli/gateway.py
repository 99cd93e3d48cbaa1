"""`gateway`: the mesh's models, for any OpenAI client."""

from typing import Annotated

import typer

from askmesh.cli.options import parse_msat, parse_seconds
from askmesh.cli.serving import Stop
from askmesh.cli.terminal import AsJson, command, say, show_json
from askmesh.client.terms import Terms
from askmesh.errors import UsageError
from askmesh.limits import DEFAULT_BUDGET_MSAT, DEFAULT_TIMEOUT_S
from askmesh.settings.hub import host_and_port

app = typer.Typer()


@app.command()
@command
async def gateway(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:9813",
    budget: Annotated[
        int,
        typer.Option(
            help="For all requests together: msat, or as 50sat.",
            parser=parse_msat,
            metavar="AMOUNT",
        ),
    ] = DEFAULT_BUDGET_MSAT,
    token: Annotated[
        str | None,
        typer.Option(
            envvar="ASKMESH_GATEWAY_TOKEN", help="The clients' API key.", show_default="a new one"
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="For each request.", parser=parse_seconds, metavar="TIME")
    ] = DEFAULT_TIMEOUT_S,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name by which clients reach this.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve the mesh's models as an OpenAI-compatible API."""
    from askmesh.allowance import Allowance
    from askmesh.client.client import Client
    from askmesh.doors.gateway.server import Gateway
    from askmesh.doors.guard import new_token

    try:
        host, port = host_and_port(listen.strip())
    except ValueError as error:
        raise UsageError(str(error)) from None
    given = (token or "").strip()
    key, allowance, stop = given or new_token(), Allowance(budget), Stop()
    async with Client() as client:
        door = Gateway(client, allowance, Terms(timeout_s=timeout))
        async with door.serve(host, port, key, allow_host or ()) as url:
            if as_json:
                show_json({"url": url, "token": key}, indent=None)
            say(f"The gateway may spend {budget:,} msat. Next, for any OpenAI client:")
            say(f"  export OPENAI_BASE_URL={url} OPENAI_API_KEY={'YOUR_TOKEN' if given else key}")
            await stop.asked.wait()
    say(f"Spent {allowance.spent_msat:,} msat.")
