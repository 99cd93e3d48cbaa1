"""The jobs that the benchmarks buy. Each has an input of its own, and its output is checked."""

import asyncio
import operator
import os
import secrets
import struct
import time
import zlib
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from askmesh import Executor, Testnet, read_only
from scripts.benchmarks.measuring import expect
from scripts.benchmarks.processes import ROOT, cli, server
from scripts.benchmarks.sums import new_sum
from scripts.benchmarks.vectors import vector_of

ECHO_FILE = ROOT / "askmesh" / "examples" / "echo.wat"
ECHO = ECHO_FILE.read_bytes()
PROGRAMS = ROOT / "scripts" / "benchmarks" / "programs"
KERNEL = (PROGRAMS / "kernel.wat").read_bytes()
KERNEL_FACTOR = 6364136223846793005
EMBEDDER = "vectors"
AMPLE = {"fuel": 10**9, "budget_msat": 10**9}
"""Terms under which a long agent or a large tree can finish."""


@asynccontextmanager
async def mesh(nodes=1, **config):
    """A testnet and its client, with a worker started and the echo program compiled."""
    async with Testnet(nodes, config=config) as net, net.client() as client:
        for node in net.nodes:
            await echo(client, to=node.name)
        yield net, client


@asynccontextmanager
async def mesh_with_model(nodes=1, **config):
    async with server("model") as address:
        url = f"http://{address}/v1"
        models = {
            "default": {"url": url, "model": "mock"},
            EMBEDDER: {"url": url, "model": EMBEDDER, "capabilities": ["embeddings"]},
        }
        async with mesh(nodes, models=models, **config) as (net, client):
            yield net, client


def local_wheels(folder):
    """`[native]` for nodes that build environments in the folder, from `scripts/need`'s wheels."""
    os.environ |= {"UV_FIND_LINKS": str(ROOT / ".cache/wheels"), "UV_OFFLINE": "1"}
    return {"environments_dir": f"{folder}/environments"}


def mesh_with_wheels(folder, **config):
    return mesh(native=local_wheels(folder), **config)


@asynccontextmanager
async def executor(home):
    pool = Executor(home=home, budget_msat=10**9)
    try:
        yield pool
    finally:
        await asyncio.to_thread(pool.shutdown)


def fresh(size=64):
    return secrets.token_hex(size // 2).encode()


def fresh_words(count):
    """In one call, since it is made on the clock."""
    return os.urandom(3 * count).hex(" ", 3)


def fresh_history(turns, words):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": fresh_words(words)} for n in range(turns)]


def checked(result, output):
    expect((result.error, result.status), (None, "completed"))
    expect(result.output, output)
    return result


async def echo(client, size=64, **terms):
    data = fresh(size)
    return checked(await client.run(ECHO, data, **terms), data)


async def echo_by_cli(home, size=64, *options):
    data = fresh(size)
    expect(await cli(home, "run", ECHO_FILE, "--input", "-", *options, stdin=data), data)


async def echoes(start_batch, count):
    prefix, done = fresh(56), 0
    async for result in start_batch(b"%b%08d" % (prefix, n) for n in range(count)):
        checked(result, b"%b%08d" % (prefix, done))
        done += 1
    expect(done, count)


async def echo_map(client, count):
    await echoes(partial(client.map, ECHO), count)


async def echo_detached(client, count):
    async def collected(inputs):
        batch_id = await client.map(ECHO, inputs).detach()
        async for _, result in client.batches.find(batch_id).results():
            yield result

    await echoes(collected, count)


async def cat(client, size=64):
    data = fresh(size)
    return checked(await client.exec(["cat"], data), data)


async def cat_by_cli(home, size=64):
    data = fresh(size)
    expect(await cli(home, "exec", "--input", "-", "--", "cat", stdin=data), data)


async def cat_each(client, count):
    await echoes(partial(client.exec_each, ["cat"]), count)


async def call(pool, function, *arguments):
    """Its output is checked against that of the same call here."""
    future = await asyncio.to_thread(pool.submit, function, *arguments)
    expect(await asyncio.wrap_future(future), function(*arguments))


async def tiny_call(pool):
    await call(pool, operator.neg, secrets.randbits(60))


async def large_argument(pool, size):
    await call(pool, zlib.crc32, os.urandom(size))


async def large_result(pool, size):
    await call(pool, operator.mul, os.urandom(64), size // 64)


async def map_calls(pool, count):
    values = [secrets.randbits(60) for _ in range(count)]
    outputs = await asyncio.to_thread(lambda: list(pool.map(operator.neg, values)))
    expect(outputs, [-value for value in values])


async def map_waits(pool, count):
    """Each call brings 15 KB and waits 50 ms, so that its batch is a blob and needs no CPU."""
    inputs = [os.urandom(15_000) for _ in range(count)]
    outputs = pool.map(lambda data: time.sleep(0.05) or zlib.crc32(data), inputs)
    expect(await asyncio.to_thread(list, outputs), list(map(zlib.crc32, inputs)))


def kernel_case(loops):
    """An input for the kernel, and its output."""
    start = secrets.randbits(64) | 1
    end = start * pow(KERNEL_FACTOR, loops, 2**64) % 2**64
    return struct.pack("<QQ", start, loops), struct.pack("<Q", end)


async def kernel(client, loops):
    data, output = kernel_case(loops)
    return checked(await client.run(KERNEL, data), output)


async def agent(client, steps):
    """Every step but the last calls `calc`."""
    task, answer = new_sum(steps - 1)
    result = checked(await client.agent(task, max_steps=steps, **AMPLE), answer.encode())
    expect(sum(step.action == "calc" for step in result.trace), steps - 1)
    return result


async def llm(client, words):
    prompt = fresh_words(words)
    return checked(await client.llm(prompt), prompt.encode())


async def embed(client, count):
    texts = [fresh_words(8) for _ in range(count)]
    vectors = await client.embed(texts, model=EMBEDDER)
    expect([list(vector) for vector in vectors], [vector_of(text) for text in texts])


def plan_of(*steps):
    return [*steps, {"action": "finish", "input": {"answer": "done"}}]


def writing_plan(files):
    return plan_of(
        *(
            {"action": "write_file", "input": {"path": path, "text": data.decode()}}
            for path, data in files.items()
        )
    )


async def agent_files(client, count, **options):
    files = fresh_files(count)
    options |= {"plan": writing_plan(files), "max_steps": count + 1, **AMPLE}
    result = await client.agent("Write the files.", **options)
    expect(checked(result, b"done").files, files)


async def agent_with_tool(client, calls):
    @read_only
    def reverse(text: str) -> str:
        """The text, backwards."""
        return text[::-1]

    texts = [fresh().decode() for _ in range(calls)]
    plan = plan_of(*({"action": "reverse", "input": {"text": text}} for text in texts))
    options = {"plan": plan, "tools": [reverse], "max_steps": calls + 1, **AMPLE}
    result = await client.agent("Reverse the texts.", **options)
    outputs = [step.observation for step in checked(result, b"done").trace[:-1]]
    expect(outputs, [text[::-1] for text in texts])


def fresh_files(count):
    """In 50 folders, and in the order of their names."""
    return {f"{50 * n // count:02}/{n:05}.txt": fresh(1024) for n in range(count)}


def write_files(folder, files):
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


async def copy_files(client, count):
    files = fresh_files(count)
    result = checked(await client.run(PROGRAMS / "copy_files.py", files=files), b"%d\n" % count)
    expect(result.files, files)
    return result


async def tree(client, branches, leaves):
    """A plan that hires `branches` plans, each of which hires `leaves` echo jobs."""

    def hire(**arguments):
        return {"action": "sub_ask", "input": arguments}

    def plan(calls):
        return plan_of(*({"parallel": calls[at : at + 10]} for at in range(0, len(calls), 10)))

    inputs = [[fresh().decode() for _ in range(leaves)] for _ in range(branches)]
    parts = [
        hire(plan=plan([hire(executor="wasm", module=ECHO.decode(), input=x) for x in texts]))
        for texts in inputs
    ]
    result = await client.agent("Echo every input.", plan=plan(parts), depth=2, **AMPLE)
    echoed = [job.output.decode() for job in checked(result, b"done").walk() if job.depth == 2]
    expect(sorted(echoed), sorted(text for texts in inputs for text in texts))
    return result
