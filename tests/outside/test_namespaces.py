"""The whole flow across network namespaces, in which only the hub can be reached. Needs root."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, suppress

import pytest

from tests.support.cli import COUNT, finish

HUB = "10.77.0.1"
SPOKES = {"alpha": "10.77.0.2", "beta": "10.77.0.3", "laptop": "10.77.0.4"}
LISTEN = """import socket, sys
server = socket.create_server((sys.argv[1], 7000))
print("listening", flush=True)
sys.stdin.read()"""
DIAL = "import socket, sys; socket.create_connection((sys.argv[1], 7000), 5)"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Host:
    def __init__(self, name, folder):
        self.namespace = f"askmesh-{secrets.token_hex(4)}-{name}"
        self.home = folder / name

    async def python(self, *arguments):
        pipe = asyncio.subprocess.PIPE
        command = ["ip", "netns", "exec", self.namespace, sys.executable, *map(str, arguments)]
        direct = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        return await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=direct
        )

    async def askmesh(self, *arguments):
        ran = await finish(await self.python("-m", "askmesh", "--home", self.home, *arguments))
        assert ran.code == 0, ran.stderr
        return ran

    async def serve(self, stack, *arguments):
        """Start a program that prints a line when it is ready, and ends when its input does."""
        process = await self.python(*arguments)
        stack.push_async_callback(stop, process)
        assert await process.stdout.readline(), await process.stderr.read()

    async def daemon(self, stack, command):
        await self.serve(
            stack, "-m", "askmesh", "--home", self.home, command, "--json", "--tethered"
        )

    async def can_reach(self, address):
        process = await self.python("-c", DIAL, address)
        await process.communicate()
        return process.returncode == 0


async def stop(process):
    with suppress(TimeoutError):
        process.stdin.close()
        await asyncio.wait_for(process.wait(), 20)
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()


@pytest.fixture
def hosts(tmp_path):
    """A star. Each spoke has one link, to the hub, and no route to anywhere else."""
    hosts = {name: Host(name, tmp_path) for name in ("hub", *SPOKES)}
    with ExitStack() as stack:
        for host in hosts.values():
            ip(f"netns add {host.namespace}")
            stack.callback(ip, f"netns delete {host.namespace}")
            ip(f"-n {host.namespace} link set lo up")
        hub = hosts["hub"].namespace
        for name, address in SPOKES.items():
            spoke = hosts[name].namespace
            ip(f"-n {hub} link add {name} type veth peer name uplink netns {spoke}")
            for namespace, link, near, far in (
                (hub, name, HUB, address),
                (spoke, "uplink", address, HUB),
            ):
                ip(f"-n {namespace} address add {near} peer {far} dev {link}")
                ip(f"-n {namespace} link set {link} up")
        yield hosts


async def test_nodes_that_cannot_reach_each_other_hire_each_other(hosts, tmp_path):
    hub, alpha, beta, laptop = hosts.values()
    text, plan = tmp_path / "text.txt", tmp_path / "plan.json"
    text.write_text("three short words " * 5000)  # too large to go inline
    count = {"executor": "wasm", "module": "count.wat", "input_file": "text.txt"}
    steps = [{"id": name, "action": "sub_ask", "input": count} for name in "ab"]
    add = {"action": "calc", "input": {"expression": "{{a.output}} + {{b.output}}"}}
    plan.write_text(json.dumps([{"parallel": steps}, add]))

    async with AsyncExitStack() as stack:
        for name in ("alpha", "beta"):
            await hosts[name].serve(stack, "-c", LISTEN, SPOKES[name])
            assert await hub.can_reach(SPOKES[name])
        assert not await alpha.can_reach(SPOKES["beta"])
        assert not await beta.can_reach(SPOKES["alpha"])
        assert not await laptop.can_reach(SPOKES["alpha"])

        await hub.askmesh("init", "--hub", f"{HUB}:7447", "--name", "hub")
        await hub.daemon(stack, "hub")
        for name in SPOKES:
            ticket = (await hub.askmesh("invite")).text
            await hosts[name].askmesh("join", ticket, "--name", name)
        await asyncio.gather(alpha.daemon(stack, "node"), beta.daemon(stack, "node"))
        peers = (await laptop.askmesh("peers", "--json")).json
        online = {peer["pubkey"]: peer["name"] for peer in peers if peer["online"]}
        assert sorted(online.values()) == ["alpha", "beta"]

        files = ("--file", COUNT, "--file", text)
        ran = await laptop.askmesh(
            "agent", "Count.", "--plan", plan, *files, "--depth", 1, "--json"
        )
        result = ran.json
        assert result["output"] == "30000"
        assert {result["seller"], *(child["seller"] for child in result["children"])} == set(online)

        bundle = tmp_path / "bundle.json"
        bundle.write_bytes((await laptop.askmesh("receipt", result["id"])).stdout)
        await laptop.askmesh("verify", bundle)
