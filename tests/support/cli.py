"""Runs the real command line, as a process."""

import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import askmesh

EXAMPLES = Path(askmesh.__file__).parent / "examples"
COUNT, ECHO = EXAMPLES / "count.wat", EXAMPLES / "echo.wat"


@dataclass
class Ran:
    code: int
    stdout: bytes
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def text(self):
        return self.stdout.decode().strip()


async def start(home, *arguments):
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-m", "askmesh", "--home", home, *arguments]
    return await asyncio.create_subprocess_exec(
        *map(str, command), stdin=pipe, stdout=pipe, stderr=pipe
    )


async def finish(process, stdin=b""):
    stdout, stderr = await process.communicate(stdin)
    assert b"Traceback" not in stderr or b"exit_code" in stderr, stderr.decode()
    return Ran(process.returncode, stdout, stderr.decode())


async def cli(home, *arguments, stdin=b""):
    return await finish(await start(home, *arguments), stdin)


async def until(condition, timeout_s=60):
    """Wait until a function gives something true, and give that."""
    async with asyncio.timeout(timeout_s):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value
