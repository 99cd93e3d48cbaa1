"""Types the manual's `server$` and `laptop$` lines, with a home on loopback for each machine."""

import asyncio
import re
import signal
from contextlib import AsyncExitStack

from askmesh.settings.file import update_toml
from tests.support.cli import until
from tests.support.hubs import reserved_port
from tests.support.manual import environment

_STEP = re.compile(r"^(server|laptop)\$ (.*)\n((?:(?!\w+\$ |```).*\n)*)", re.MULTILINE)
_KEEPS_RUNNING = re.compile(r"askmesh (node|gateway)\b")
_ID = r"\b[0-9a-f]{8}"
_VARIES = (
    rf"{_ID}[0-9a-f]*",
    r"askmesh1\S+",  # a ticket
    r"^\S+Z ",  # a log's time
    r"\S+/config\.toml",
    r"[\d,]+ fuel",
    r"to \d+ s$",  # how closely two clocks agree
    r"(?<=wasm, agent).*",  # the rest of an offer, and the hardware
)


def _shape(output):
    for pattern in _VARIES:
        output = re.sub(pattern, "*", output, flags=re.MULTILINE)
    return [line.split() for line in output.splitlines()]


class Machines(AsyncExitStack):
    def __init__(self, folder, homes, **variables):
        super().__init__()
        self._folder, self._homes, self._variables = folder, homes, variables
        self._running = {}
        self.stand_ins = {"192.168.1.20:7447": f"127.0.0.1:{reserved_port()}"}
        """What to type in place of some words of the page."""

    def home(self, machine):
        return self._homes / machine

    async def follow(self, text):
        """Types each command, and compares what it prints with what the text shows, if anything."""
        steps = _STEP.findall(text)
        assert steps
        for machine, line, shown in steps:
            printed = await self.type(machine, line)
            assert not shown or _shape(printed) == _shape(self._filled(shown)), (line, printed)
            if line.startswith(("askmesh init", "askmesh join")):
                settings = {"wasm": {"compile_after_s": 10**6}}  # no page here needs its Python
                update_toml(self.home(machine) / "config.toml", settings)
            elif line.startswith("askmesh invite"):
                self.stand_ins["TICKET"] = printed.split()[0]
            elif "--detach" in line:
                self.stand_ins[re.findall(_ID, shown)[0]] = re.findall(_ID, printed)[0]

    async def type(self, machine, line):
        """Gives what a terminal would show. A server is left running, in place of the last."""
        server = _KEEPS_RUNNING.match(line)
        name = f"{machine} {server[1] if server else 'command'}"
        if name in self._running:
            await _stop(self._running.pop(name))
        log = self._homes / f"{name}.log"
        with log.open("wb") as terminal:
            process = await asyncio.create_subprocess_shell(
                f"exec {self._filled(line)}",
                cwd=self._folder,
                env=environment(self.home(machine)) | self._variables,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=terminal,
                stderr=terminal,
            )
        self.push_async_callback(_stop, process)
        if not server:
            assert await process.wait() == 0, (line, log.read_text())
            return log.read_text()
        self._running[name] = process
        await until(lambda: "Next" in log.read_text() or process.returncode is not None, 120)
        assert process.returncode is None, (line, log.read_text())
        return next(one for one in log.read_text().splitlines() if "Next" in one)

    def _filled(self, text):
        for written, real in self.stand_ins.items():
            text = text.replace(written, real)
        return text


async def _stop(process):
    if process.returncode is None:
        process.send_signal(signal.SIGINT)
    await process.wait()
