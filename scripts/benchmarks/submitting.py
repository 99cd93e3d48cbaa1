"""The commands and calls that buy jobs, at two sizes."""

import hashlib
import tempfile
from functools import partial
from pathlib import Path

from scripts.benchmarks import work
from scripts.benchmarks.growth import FILES, STEPS, timed
from scripts.benchmarks.measuring import expect, in_turns, seconds
from scripts.benchmarks.processes import cli
from scripts.benchmarks.sums import new_sum
from scripts.benchmarks.tables import Growth
from scripts.benchmarks.transfer import new_file

ITEMS = (1000, 10_000)
WORDS = (400, 4000)


async def run():
    async def by_call(size_kb):
        await work.echo(client, size_kb * 1024)

    async def by_command(size_kb):
        await work.echo_by_cli(net.home, size_kb * 1024)

    async with work.mesh() as (net, client):
        for sizes in ((1, 10), (3000, 30_000)):
            yield await timed("`Client.run`, echo", "KB", sizes, by_call)
        yield await timed("`run`, echo", "KB", (3000, 30_000), by_command)
        copy = partial(work.copy_files, client)
        yield await timed("`Client.run`, files in and out", "files", FILES, copy)


async def spread():
    async def by_command(count):
        inputs = [work.fresh() for _ in range(count)]
        with tempfile.TemporaryDirectory() as folder:
            for number, data in enumerate(inputs):
                Path(folder, f"{number:06}").write_bytes(data)
            return await seconds(prints(b"".join(inputs), net.home, "map", work.ECHO_FILE, folder))

    async with work.mesh() as (net, client):
        yield await timed("`Client.map`", "items", ITEMS, partial(work.echo_map, client))
        figures = await in_turns(*(partial(by_command, count) for count in ITEMS), rounds=3)
        yield Growth("`map`", "items", ITEMS, *figures)


async def prints(output, home, *arguments):
    expect((await cli(home, *arguments)).strip(), output)


async def models():
    async def agent(steps):
        task, answer = new_sum(steps - 1)
        await prints(answer.encode(), net.home, "agent", task, "--max-steps", steps)

    async def llm(words):
        prompt = work.fresh_words(words)
        await prints(prompt.encode(), net.home, "llm", prompt)

    async with work.mesh_with_model() as (net, client):
        yield await timed("`Client.agent`", "steps", STEPS, partial(work.agent, client))
        yield await timed("`agent`", "steps", STEPS, agent)
        yield await timed("`Client.llm`", "words", WORDS, partial(work.llm, client))
        yield await timed("`llm`", "words", WORDS, llm)


async def blob():
    sizes, stored = (10, 100), {}

    async def put(size_mb):
        new_file(path, size_mb)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        stored.setdefault(size_mb, []).append(digest)
        return await seconds(prints(digest.encode(), net.home, "blob", "put", path))

    async def get(size_mb):
        """From the node's home, whose cache has never held it."""
        digest = stored[size_mb].pop()
        data = await cli(net.nodes[0].home, "blob", "get", digest)
        expect(hashlib.sha256(data).hexdigest(), digest)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "blob")
        async with work.mesh() as (net, _):
            figures = await in_turns(*(partial(put, size) for size in sizes), rounds=4)
            yield Growth("`blob put`", "MB", sizes, *figures)
            yield await timed("`blob get`", "MB", sizes, get)


async def paid():
    from tests.outside.nutshell import Nutshell

    async def buy(size_kb):
        result = await work.echo(client, size_kb * 1024, pay="cashu", budget_msat=20_000)
        expect(result.paid_msat >= result.cost_msat > 0, True)

    with tempfile.TemporaryDirectory() as folder:
        mint = Nutshell(Path(folder))
        mint.start()
        try:
            await mint.ready()
            async with work.mesh(payments={"mints": [mint.url]}) as (net, _):
                await cli(net.home, "wallet", "deposit", "2000sat", "--mint", mint.url)
                async with net.client() as client:
                    yield await timed("`Client.run`, paid in ecash", "KB", (1, 10), buy, 5)
        finally:
            mint.kill()
