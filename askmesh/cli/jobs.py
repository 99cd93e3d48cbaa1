"""`jobs`, `get`, `watch`, `logs`, `tree`, `cancel` and `retry`: the jobs that a home has bought."""

import dataclasses
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from askmesh.cli.format import tree_lines
from askmesh.cli.live_output import LiveOutput
from askmesh.cli.options import budget_option
from askmesh.cli.output_files import OutputFlags
from askmesh.cli.patch_file import PatchFile, PatchOption
from askmesh.cli.progress import ProgressDisplay
from askmesh.cli.results import deliver, follow, summary
from askmesh.cli.terminal import AsJson, one_line, say, show, show_json, show_table
from askmesh.cli.tool_flags import ToolFlags
from askmesh.client.client import Client
from askmesh.errors import UsageError
from askmesh.protocol.approvals import approval_line
from askmesh.protocol.progress import branches_of

if TYPE_CHECKING:
    from askmesh.client.batch.handle import BatchSummary

JobArgument = Annotated[str, typer.Argument(metavar="ID", help="A job's id, or the start of it.")]


async def jobs(
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List this home's jobs, newest first."""
    async with Client() as client:
        await client.catch_up()
        found = client.history.recent(limit)
        batches = {job.id: one.summary() for job in found if (one := client.find_batch(job.id))}
        found = [
            dataclasses.replace(job, cost_msat=batches.get(job.id, job).cost_msat) for job in found
        ]
        if as_json:
            more = {one.id: {"batch": dataclasses.asdict(one)} for one in batches.values()}
            show_json([dataclasses.asdict(job) | more.get(job.id, {}) for job in found])
        elif not found:
            say("No jobs yet. `askmesh run`, `agent` or `llm` starts one.")
        else:
            rows = (
                (
                    job.id[:8],
                    time.strftime("%Y-%m-%d %H:%M", time.localtime(job.created_at)),
                    job.executor,
                    job.status,
                    client.name(job.seller) if job.seller else "-",
                    job.cost_msat,
                    _label(job.label, batches.get(job.id)),
                )
                for job in found
            )
            show_table(("ID", "STARTED", "KIND", "STATUS", "NODE", "MSAT", "JOB"), rows)
        _say_waits(client)


def _label(label: str, batch: "BatchSummary | None") -> str:
    if batch is None:
        return label
    total = "" if batch.total is None else f"/{batch.total:,}"
    failed = f", {batch.failed:,} failed" if batch.failed else ""
    return f"[{batch.ended:,}{total}{failed}] {label}"


async def get(
    job: JobArgument,
    output_flags: OutputFlags,
    tool_flags: ToolFlags,
    patch: PatchOption = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a job's ending, and print its result."""
    patch_file = PatchFile(patch, output_flags.force) if patch else None
    async with Client() as client:
        if batch := client.find_batch(job):
            from askmesh.cli.approval_prompt import announce
            from askmesh.cli.batch_jobs import get_batch

            if patch:
                raise UsageError("--patch is for one job", "--out gives each input's files.")
            client.approvals.on_question(partial(announce, client))
            async with client.unfinished_files() as unfinished:
                await get_batch(batch, output_flags, unfinished, as_json=as_json)
            return
        if "-" in job and (call := client.batches.locate(job)) and not call[0].has_outputs():
            from askmesh.cli.batch_jobs import get_call

            get_call(*call, as_json=as_json)
            return
        handle = await tool_flags.attach(client, job)
        await deliver(client, handle, as_json=as_json, output_flags=output_flags, patch=patch_file)


async def watch(job: JobArgument, tool_flags: ToolFlags, as_json: AsJson = False) -> None:
    """Follow a job's events from its start. With --json, one event a line."""
    async with Client() as client:
        if batch := client.find_batch(job):
            from askmesh.cli.batch_jobs import watch_batch

            await watch_batch(batch, as_json=as_json)
            return
        handle = await tool_flags.attach(client, job)
        if not as_json:
            await deliver(client, handle, as_json=False, output_flags=OutputFlags(), replay=True)
            return
        async for event in handle.watch():
            unused = set() if event.is_stream else {"data", "offset"}
            show_json(event.model_dump(mode="json", exclude_none=True, exclude=unused), indent=None)
        if (await handle.result()).status != "completed":
            raise typer.Exit(1)


async def logs(
    job: JobArgument,
    keep_on: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
) -> None:
    """Print a job's standard output and error so far. Ctrl-C leaves the job running."""
    async with Client() as client:
        if client.find_batch(job):
            raise UsageError("a batch has no live output", "`askmesh watch` follows its progress.")
        handle = client.attach(job)
        if not keep_on and not await handle.catch_up():
            say("Its node has not answered, so there may be more.")
        outline = handle.outline()
        if outline and not (outline.has_ended or keep_on):
            display = ProgressDisplay(handle.id, outline, client.name, LiveOutput())
            for event in handle.events():
                display(event)
            return
        output = LiveOutput()
        if outline and not outline.has_ended:
            result = await follow(client, handle, output)
        else:  # the result has all of standard output, but only the last of standard error
            result = await handle.result()
            for event in handle.events():
                if event.type == "stderr":
                    output.show(event.offset, event.data, is_stderr=True)
        output.finish(result)
        say(summary(client, result))


async def tree(job: JobArgument, as_json: AsJson = False) -> None:
    """Draw a job and its children, with node, fuel, cost and hash."""
    async with Client() as client:
        handle = client.attach(job)
        await client.catch_up(handle.id)
        batch = client.find_batch(job)
        held = {one for root, below in client.history.held().items() for one in (root, *below)}
        if branches := await batch.tree() if batch else handle.running_tree():
            waiting = {"status": "waiting"}
            value: object = [
                one.model_dump() | (waiting if one.id in held else {}) for one in branches
            ]
        else:
            result = await handle.result()
            branches, value = branches_of(result), result.to_json() if as_json else None
        show_json(value) if as_json else show("\n".join(tree_lines(branches, client.name, held)))
        _say_waits(client, handle.id)


def _say_waits(client: Client, root: str | None = None) -> None:
    for wait in client.history.waits():
        if root in (None, wait.root):
            say(one_line(approval_line(wait, client.name), 500))
    for job in client.history.held().keys() - {wait.root for wait in client.history.waits()}:
        if root in (None, job):
            how = f"`askmesh get {job[:8]}` with its --mcp serves them"
            say(f"job {job[:8]} waits for your tools: {how}; see also `askmesh approvals`")


async def cancel(job: JobArgument, as_json: AsJson = False) -> None:
    """Stop a job and all its children. What they have burnt is paid for."""
    async with Client() as client:
        result = await client.attach(job).cancel()
        show_json(result.to_json()) if as_json else say(summary(client, result))


async def retry(
    job: JobArgument,
    budget: Annotated[
        int | None, budget_option("the retry", show_default="what is left of the batch's")
    ] = None,
) -> None:
    """Run a batch's failed inputs again, as their files are now. `get` then gives all results."""
    from askmesh.cli.batch_jobs import retry_batch

    async with Client() as client:
        if (batch := client.find_batch(job)) is None:
            if found := client.batches.locate(job):
                advice = f"`askmesh retry {found[0].id[:8]}` runs all of its failures again."
                raise UsageError(f"{job} is one input of a batch", advice)
            raise UsageError(f"{job} is not a batch", "Run its command again.")
        await retry_batch(batch, budget)
