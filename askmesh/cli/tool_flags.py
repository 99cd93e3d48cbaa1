"""The options that serve a job's tools from this machine."""

import logging
from typing import Annotated, Any

import typer

from askmesh.cli.terminal import say
from askmesh.client.client import Client
from askmesh.client.handle import Handle
from askmesh.errors import UsageError
from askmesh.protocol.abridge import first_names
from askmesh.structs import Struct


class ToolFlags(Struct):
    mcp: Annotated[
        list[str] | None,
        typer.Option(
            help="An MCP server that runs on this machine, for this job. Repeatable.",
            metavar="NAME=COMMAND|URL",
        ),
    ] = None
    approve: Annotated[
        list[str] | None,
        typer.Option(
            help="Tools of --mcp that need not ask you first, with *. Repeatable.", metavar="TOOL"
        ),
    ] = None

    def options(self) -> dict[str, Any]:
        if not self.mcp:
            if self.approve:
                raise UsageError("--approve is for the tools of --mcp")
            return {}
        servers: dict[str, str] = {}
        for given in self.mcp:
            name, equals, server = given.partition("=")
            if not equals or name.strip() in servers:
                advice = "Write it as --mcp 'calendar=python calendar_server.py'."
                raise UsageError("each --mcp needs a name of its own", advice)
            servers[name.strip()] = server
        # A seller is not told why a tool broke, so nobody else can tell the user.
        logging.getLogger("askmesh.trading.buyer.tool_host").setLevel(logging.WARNING)
        return {"mcp": servers, "approve": self.approve or ()}

    def words(self) -> list[str]:
        """As they were typed."""
        given = {"--mcp": self.mcp, "--approve": self.approve}
        return [
            word for flag, values in given.items() for one in values or () for word in (flag, one)
        ]

    async def attach(self, client: Client, job_id: str) -> Handle:
        handle = client.attach(job_id)
        if options := self.options():
            await client.serve_tools(handle.id, **options)
        elif tools := handle.buyer_tools():
            say(f"It waits at any call of {first_names(tools, 3)} unless a process here serves it.")
            say("To serve it, give the same --mcp and --approve, or rerun it with the same key.")
        return handle
