"""Once a node or a front end is serving, it imports nothing slow on its event loop."""

import asyncio
import json
import os
import re
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import mcp
import pytest
from yarl import URL

from askmesh import Client, Testnet
from askmesh.threaded_import import import_in_thread
from tests.executors.agent.test_mcp import STDIO, http_server
from tests.support.cli import ECHO, finish, start
from tests.support.context import step
from tests.support.mcp_client import use
from tests.support.model import ModelServer, call

SUPPORT = Path(__file__).parents[1] / "support"
BUDGET = ("--budget", "1000sat")
LARGE = b"x" * 200_000  # travels through the blob server

QUICK = ("anyio._core._subprocesses", "encodings.", "jsonschema_rs", "re2", "stringprep")
QUICK += ("email.", "importlib.metadata.")  # newer Pythons load these to read a package's version
"""Modules that take a few milliseconds each."""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Gives what askmesh's processes have imported on their loops since it was last called."""
    shutil.copy(SUPPORT / "loop_imports.py", tmp_path / "sitecustomize.py")
    record = tmp_path / "imports"
    monkeypatch.setenv("TOKEN", "sesame")
    monkeypatch.setenv("LOOP_IMPORTS", str(record))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def imported():
        names = record.read_text().split()
        record.write_text("")
        return [name for name in names if not name.startswith(QUICK)]

    return imported


@pytest.fixture
def model():
    def script(seen):
        calls = [call("calc", "I will multiply.", expression="6*7")] if seen.tools else []
        return [*calls, "42"][len(seen.observations)]

    with ModelServer(script) as server:
        yield server


async def test_a_node_that_has_loaded_no_http_client_serves_its_first_tools(imported, model):
    with http_server() as (url, _):
        servers = {"a": STDIO, "b": {"url": url, "key_env": "TOKEN"}}
        agent = {"mcp": servers, "web_search_url": model.table()["url"]}
        async with Testnet(1, config={"agent": agent}) as net, Client(net.nodes[0].home) as client:
            assert imported()
            search = step("web_search", query="sheep") | {"may_fail": True}
            found = step("regex_search", pattern="x", text="x")
            child = step("sub_ask", task="Go", plan=[search, found, step("a__pid"), step("b__pid")])
            assert (await client.agent("Go", plan=[child], tools=["*"], depth=1)).output.isdigit()
            assert imported() == []


async def test_a_node_that_has_loaded_no_http_client_fetches_its_first_blob(imported):
    async with Testnet(1) as net, net.client() as client:
        imported()
        assert (await client.run(ECHO, LARGE)).output == LARGE
        assert imported() == []


async def test_a_node_with_a_model_and_the_front_ends_serve_their_first_jobs(imported, model):
    async with AsyncExitStack() as stack:
        config = {"models": {"default": model.table()}}
        net = await stack.enter_async_context(Testnet(1, config=config))
        gateway = await serve(stack, net.home, "gateway", *BUDGET)
        page = await serve(stack, net.home, "dashboard")
        command = {"command": sys.executable, "args": ["-m", "askmesh", "mcp", *BUDGET]}
        environment = {**os.environ, "ASKMESH_HOME": str(net.home)}
        tools = mcp.Client(mcp.StdioServerParameters(**command, env=environment))
        await use(await stack.enter_async_context(tools), "list_nodes")
        assert imported()

        job = await use(tools, "ask_agent", task="What is six times seven?")
        assert job["output"] == "42"
        await use(tools, "run_wasm", wat=ECHO.read_text(), input=LARGE.decode())
        schema = {"name": "answer", "schema": {"type": "integer"}}
        request = {
            "model": "auto",
            "messages": [{"role": "user", "content": "What is six times seven?"}],
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        await gateway("POST", "/v1/chat/completions", json=request)
        for path in ("", "api/pulse", "api/nodes", "api/jobs", f"api/bought/{job['id']}"):
            await page("GET", f"/{path}")
        assert imported() == []


async def serve(stack, home, *command):
    """Starts a front end, and gives the way to call it."""
    process = await start(home, *command, "--listen", "127.0.0.1:0", "--json")
    stack.push_async_callback(finish, process)
    stack.callback(process.terminate)
    said = json.loads(await process.stdout.readline())
    headers = {"Authorization": f"Bearer {said['token']}"}
    http = aiohttp.ClientSession(URL(said["url"]).origin(), headers=headers, raise_for_status=True)
    return (await stack.enter_async_context(http)).request


async def test_a_second_caller_waits_for_an_import_that_is_under_way(tmp_path, monkeypatch):
    (tmp_path / "gated.py").write_text("import gate\ngate.entered.set()\ngate.opened.wait()\n")
    (tmp_path / "gate.py").write_text(
        "from threading import Event\nentered, opened = Event(), Event()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import gate

    first = asyncio.create_task(import_in_thread("gated"))
    await asyncio.to_thread(gate.entered.wait)
    second = asyncio.create_task(import_in_thread("gated"))
    await asyncio.sleep(0)
    was_early = second.done()
    gate.opened.set()
    await asyncio.gather(first, second)
    assert not was_early


async def loaded_by(home, *command):
    """The modules that a command imports, askmesh's own without the package's name."""
    process = await start(home, *command)
    _, errors = await process.communicate()
    assert process.returncode == 0
    return set(re.findall(r"(?m)^import '(?:askmesh\.)?([\w.]+)'", errors.decode()))


async def test_a_plain_command_loads_nothing_that_only_others_need(monkeypatch, model):
    async with Testnet(1, config={"models": {"default": model.table()}}) as net:
        monkeypatch.setenv("PYTHONVERBOSE", "1")
        commands = (("run", ECHO), ("llm", "Hello"), ("jobs",), ("--version",))
        run, llm, jobs, version = [await loaded_by(net.home, *one) for one in commands]
    assert "client.client" in (run & llm & jobs) - version
    unneeded = ("cli.batches", "client.batch", "client.native", "client.functions", "replay")
    unneeded += ("executors", "node", "planes.settlement.cashu", "trading.seller")
    unneeded += ("protocol.agent", "protocol.batch", "protocol.bundles", "protocol.embeddings")
    unneeded += ("protocol.functions", "protocol.native", "trading.buyer.cross_check")
    unneeded += ("aiohttp", "cbor2", "rich", "tomlkit", "wasmtime")
    assert [name for name in run | llm | jobs if name.startswith(unneeded)] == []
    assert "cli.agent" not in run
