"""The official client, against the real command."""

import asyncio
import base64
import sys

import mcp
import wasmtime

from askmesh import Testnet
from tests.support.cli import COUNT, cli
from tests.support.model import ModelServer, call

LOOP = '(module (memory (export "memory") 1) (func (export "_start") (loop (br 0))))'
SCRIPT = """
import sys
open("/out/seen.txt", "w").write(open("/in/é.txt").read())
open("/out/plot.png", "wb").write(b"\\x89PNG")
print(sys.stdin.read().upper(), sys.argv[1])
"""


def door(home, *options):
    arguments = ["-m", "askmesh", "--home", home, "mcp", *options]
    return mcp.Client(
        mcp.StdioServerParameters(command=sys.executable, args=[*map(str, arguments)])
    )


async def use(client, tool, **arguments):
    reply = await client.call_tool(tool, arguments)
    assert not reply.is_error, reply.content[0].text
    return reply.structured_content


async def refusal(client, tool, **arguments):
    reply = await client.call_tool(tool, arguments)
    assert reply.is_error
    return reply.content[0].text


async def test_programs_run_and_draw_on_one_budget(mesh):
    async with door(mesh.home, "--budget", "50sat", "--allow", COUNT.parent) as client:
        tools = {tool.name for tool in (await client.list_tools()).tools}
        assert tools >= {"run_python", "run_wasm", "ask_agent", "get_job", "list_nodes"}
        nodes = (await use(client, "list_nodes"))["nodes"]
        assert [node["name"] for node in nodes] == ["node-1", "node-2", "node-3"]

        binary = base64.b64encode(wasmtime.wat2wasm(COUNT.read_text())).decode()
        forms = [{"wat": COUNT.read_text()}, {"wasm_base64": binary}, {"path": COUNT.name}]
        jobs = await asyncio.gather(*(use(client, "run_wasm", input="a b", **one) for one in forms))
        assert [job["output"].strip() for job in jobs] == ["2"] * 3

        options = {"input": "[1]", "args": ["x"], "files": {"é.txt": "hello"}, "wait_s": 170}
        reply = await client.call_tool("run_python", {"code": SCRIPT, **options})
        script = reply.structured_content
        assert script["output"] == "[1] x\n"
        assert script["files"] == {"plot.png": None, "seen.txt": "hello"}
        assert base64.b64decode(reply.content[1].data) == b"\x89PNG"
        spent_msat = sum(job["cost_msat"] for job in (*jobs, script))
        assert script["budget_left_msat"] == 50_000 - spent_msat

        assert await use(client, "get_job", id=script["id"][:8]) == script
        assert "at least 8" in await refusal(client, "get_job", id=script["id"][:2] + "......")
        assert "exactly one" in await refusal(client, "run_wasm")
        assert "that the user allows" in await refusal(client, "run_wasm", path=__file__)
        assert "invalid_module" in await refusal(client, "run_wasm", wat="(oops")


async def test_a_long_job_is_fetched_later_and_none_outlives_the_server(mesh):
    async with door(mesh.home, "--budget", "100sat") as client:
        first, second = [await use(client, "run_wasm", wat=LOOP, wait_s=0) for _ in range(2)]
        assert (await use(client, "get_job", id=first["id"], wait_s=0))["status"] == "running"
        assert (await use(client, "cancel_job", id=first["id"]))["status"] == "cancelled"
    assert (await cli(mesh.home, "get", second["id"], "--json")).json["status"] == "cancelled"


async def test_a_spent_budget_refuses_further_jobs(mesh):
    async with door(mesh.home, "--budget", "2") as client:
        for _ in range(2):
            await use(client, "run_wasm", wat=COUNT.read_text())
        assert "budget of 2 msat is spent" in await refusal(client, "run_wasm", wat=LOOP)


async def test_an_agent_answers_and_a_missing_node_is_an_error():
    script = [call("calc", expression="6*7"), call("finish", answer="42")]
    with ModelServer(script) as model:
        async with (
            Testnet(1, config={"models": {"default": model.table()}}) as net,
            door(net.home, "--budget", "10sat") as client,
        ):
            answer = await use(client, "ask_agent", task="What is six times seven?")
            assert answer["output"] == "42"
            await net.nodes[0].stop()
            assert "no_seller" in await refusal(client, "run_wasm", wat=LOOP, timeout_s=1)
            assert await use(client, "list_nodes") == {
                "nodes": [],
                "budget_left_msat": 10_000 - answer["cost_msat"],
            }
