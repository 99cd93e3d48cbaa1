"""`agent` and `llm`: the commands that hire a model."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from askmesh.cli.approval_prompt import announce
from askmesh.cli.exec import CommandFlags
from askmesh.cli.options import Flags, RetryFailed, TermFlags
from askmesh.cli.output_files import OutputFlags
from askmesh.cli.patch_file import PatchFile, PatchOption
from askmesh.cli.results import finish_job
from askmesh.cli.submit import FolderFlags, mention_unread, open_client
from askmesh.cli.tool_flags import ToolFlags
from askmesh.errors import UsageError
from askmesh.limits import DEFAULT_STEPS
from askmesh.protocol.reports import OnFlag
from askmesh.structs import Struct
from askmesh.text import MAX_TEXT_BYTES, decode_text

ModelOption = Annotated[
    str | None, typer.Option(help="A model, by a node's or its provider's name.")
]
SchemaOption = Annotated[Path | None, typer.Option(help="A JSON Schema that the answer must meet.")]


class EachFlags(Struct):
    inputs: Annotated[list[Path] | None, typer.Argument(help="With --each: files or folders.")] = (
        None
    )
    each: Annotated[
        bool, typer.Option("--each", help="One job for each of the INPUTS, under one budget.")
    ] = False
    retry_failed: RetryFailed = False

    def __post_init__(self) -> None:
        if self.retry_failed and not self.each:
            raise UsageError("--retry-failed is for a batch", "Give its inputs with --each.")
        if self.inputs and not self.each:
            raise UsageError(
                f"unexpected argument {self.inputs[0]}",
                "Quote the whole task. To put it to each of some files, add --each. Or give them "
                "with --file: an agent takes any file, and `llm` only images.",
            )


class AgentFlags(Flags):
    depth: Annotated[
        int | None,
        typer.Option(
            help="How many levels of child asks it may buy.", show_default="its profile's"
        ),
    ] = None
    max_steps: Annotated[
        int | None, typer.Option(help="It fails after this many.", show_default=str(DEFAULT_STEPS))
    ] = None
    tools: Annotated[
        list[str] | None, typer.Option(help="The tools that it may use, with *. Repeatable.")
    ] = None
    model: ModelOption = None
    schema: SchemaOption = None
    plan: Annotated[Path | None, typer.Option(help="Tool calls to make, in place of a model.")] = (
        None
    )
    profile: Annotated[
        str | None, typer.Option(help="One of the node's profiles, or a .toml file to send.")
    ] = None
    system: Annotated[str | None, typer.Option(help="Instructions, for it and its children.")] = (
        None
    )
    system_file: Annotated[Path | None, typer.Option(help="A file of such instructions.")] = None
    skills: Annotated[
        list[Path] | None,
        typer.Option("--skill", help="A folder with a SKILL.md. Repeatable.", metavar="DIR"),
    ] = None
    context: Annotated[str, typer.Option(help="Background for the task.")] = ""
    conversation: Annotated[str | None, typer.Option(help="A name to keep history under.")] = None
    goal: Annotated[Path | None, typer.Option(help="Criteria that the answer must meet.")] = None
    on_flag: Annotated[OnFlag | None, typer.Option(help="What a flagged step does.")] = None

    def options(self) -> dict[str, Any]:
        if not self.tools:
            return super().options()
        patterns = [part.strip() for one in self.tools for part in one.split(",")]
        return super().options() | {"tools": list(filter(None, patterns))}


class LlmFlags(Flags):
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None
    images: Annotated[
        list[Path] | None,
        typer.Option("--image", "--file", help="An image to look at. Repeatable.", metavar="FILE"),
    ] = None
    model: ModelOption = None
    schema: SchemaOption = None
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None
    temperature: Annotated[float | None, typer.Option(help="From 0 to 2.")] = None


async def agent(
    task: Annotated[str, typer.Argument(help="What to do; - reads it from standard input.")],
    agent_flags: AgentFlags,
    term_flags: TermFlags,
    batch: EachFlags,
    folder_flags: FolderFlags,
    output_flags: OutputFlags,
    command_flags: CommandFlags,
    tool_flags: ToolFlags,
    patch: PatchOption = None,
) -> None:
    """Give a task to an agent on the mesh."""
    if patch and batch.each:
        raise UsageError("--patch is for one job", "With --each, --out gives each job's files.")
    patch_file = PatchFile(patch, output_flags.force) if patch else None
    options = term_flags.options() | folder_flags.options(output_flags.out) | agent_flags.options()
    options |= command_flags.options() | tool_flags.options()
    async with open_client() as client:
        if batch.each:
            from askmesh.cli.batches import run_each  # which one job starts quicker without

            client.approvals.on_question(partial(announce, client))
            start = partial(
                client.agent_each, _text(task), retry_failed=batch.retry_failed, **options
            )
            await run_each(client, start, batch.inputs or [], term_flags, output_flags)
            return
        handle = await client.submit_agent(_text(task), **options)
        await finish_job(client, handle, term_flags, output_flags, patch_file, tool_flags.words())


async def llm(
    prompt: Annotated[str, typer.Argument(help="The prompt; - reads it from standard input.")],
    llm_flags: LlmFlags,
    term_flags: TermFlags,
    batch: EachFlags,
) -> None:
    """Make one model call on the mesh, and stream the answer."""
    options = term_flags.options() | llm_flags.options()
    async with open_client() as client:
        if batch.each:
            from askmesh.cli.batches import run_each  # which one job starts quicker without

            start = partial(
                client.llm_each, _text(prompt), retry_failed=batch.retry_failed, **options
            )
            await run_each(client, start, batch.inputs or [], term_flags, OutputFlags())
            return
        handle = await client.submit_llm(_text(prompt), **options)
        await finish_job(client, handle, term_flags, OutputFlags())


def _text(argument: str) -> str:
    if argument == "-":
        data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise UsageError("standard input is too long for a prompt")
        return decode_text(data, "standard input")
    mention_unread("- in place of the text")
    return argument
