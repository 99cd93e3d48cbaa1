"""A large input, from the client's disk to a program that reads all of it."""

import hashlib
import os
import struct
import tempfile
from pathlib import Path
from statistics import median

import aiohttp

from scripts.benchmarks import work
from scripts.benchmarks.measuring import MB, expect, in_turns, peaks_mb, seconds
from scripts.benchmarks.processes import server
from scripts.benchmarks.servers.files import save
from scripts.benchmarks.tables import Growth, Target

SMALL_MB, LARGE_MB = 25, 256


def new_file(path, size_mb):
    """Gives what checksum.wat makes of it."""
    block = os.urandom(MB)
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
        file.writelines([block] * size_mb)
    return struct.pack("<Q", size_mb * sum(memoryview(block).cast("Q")) % 2**64)


async def on_mesh(client, path, checksum):
    work.checked(await client.run(work.PROGRAMS / "checksum.wat", path), checksum)


async def in_the_clear(http, path):
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        await http.put(f"/{digest}", data=file)
    async with http.get(f"/{digest}", read_bufsize=MB) as reply:
        expect(await save(reply.content, path.with_name(digest)), digest)


async def large_input():
    async def ours():
        return LARGE_MB / await seconds(on_mesh(client, path, new_file(path, LARGE_MB)))

    async def floor():
        new_file(path, LARGE_MB)
        return LARGE_MB / await seconds(in_the_clear(http, path))

    async def peaks(size_mb):
        job = on_mesh(client, path, new_file(path, size_mb))
        return await peaks_mb(job, os.getpid(), net.hub.pid)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        async with (
            work.mesh() as (net, client),
            server("files") as address,
            aiohttp.ClientSession(f"http://{address}", raise_for_status=True) as http,
        ):
            small, large = await peaks(SMALL_MB), await peaks(LARGE_MB)
            rates, floors = await in_turns(ours, floor, rounds=3)
    name, note = f"A {LARGE_MB} MB input", f"{LARGE_MB / median(rates):.1f} s"
    yield Target(name, "MB/s", rates, "unencrypted up and down", floors, at_least=0.5, note=note)
    for who, low, high in zip(("client", "hub"), small, large, strict=True):
        peer = f"a {SMALL_MB} MB input"
        yield Target(f"{name}, {who}'s peak", "MB", [high], peer, [low], at_most=Growth.LIMIT)
