"""The official client, against the real command."""

import asyncio
import base64

import wasmtime

from askmesh import Testnet
from tests.support.cli import COUNT, cli
from tests.support.mcp_client import mcp_client, refusal, use
from tests.support.model import ModelServer, Say, call

LOOP = '(module (memory (export "memory") 1) (func (export "_start") (loop (br 0))))'


async def test_programs_run_and_draw_on_one_budget(mesh):
    async with mcp_client(mesh.home, "--budget", "50sat", "--allow", COUNT.parent) as client:
        tools = {tool.name for tool in (await client.list_tools()).tools}
        assert tools >= {"run_python", "run_wasm", "ask_agent", "get_job", "list_nodes"}
        nodes = (await use(client, "list_nodes"))["nodes"]
        assert [node["name"] for node in nodes] == ["node-1", "node-2", "node-3"]

        binary = base64.b64encode(wasmtime.wat2wasm(COUNT.read_text())).decode()
        forms = [{"wat": COUNT.read_text()}, {"wasm_base64": binary}, {"path": COUNT.name}]
        jobs = await asyncio.gather(*(use(client, "run_wasm", input="a b", **one) for one in forms))
        assert [job["output"].strip() for job in jobs] == ["2"] * 3

        job = await use(client, "get_job", id=jobs[0]["id"][:8])
        assert job == jobs[0] | {"budget_left_msat": 50_000 - sum(one["cost_msat"] for one in jobs)}

        assert "at least 8" in await refusal(client, "get_job", id=job["id"][:2] + "......")
        assert "exactly one" in await refusal(client, "run_wasm")
        assert "that the user allows" in await refusal(client, "run_wasm", path=__file__)
        assert "invalid_module" in await refusal(client, "run_wasm", wat="(oops")


async def test_a_long_job_is_fetched_later_and_none_outlives_the_server(mesh):
    async with mcp_client(mesh.home, "--budget", "100sat") as client:
        first, second = [await use(client, "run_wasm", wat=LOOP, wait_s=0) for _ in range(2)]
        assert (await use(client, "get_job", id=first["id"], wait_s=0))["status"] == "running"
        assert (await use(client, "cancel_job", id=first["id"]))["status"] == "cancelled"
    assert (await cli(mesh.home, "get", second["id"], "--json")).json["status"] == "cancelled"


async def test_a_spent_budget_refuses_further_jobs(mesh):
    async with mcp_client(mesh.home, "--budget", "2") as client:
        for _ in range(2):
            await use(client, "run_wasm", wat=COUNT.read_text())
        assert "budget of 2 msat is spent" in await refusal(client, "run_wasm", wat=LOOP)


async def test_an_agent_answers_and_a_missing_node_is_an_error():
    script = [call("calc", expression="6*7"), call("finish", answer="42")]
    with ModelServer(script) as model:
        async with (
            Testnet(1, config={"models": {"default": model.table()}}) as net,
            mcp_client(net.home, "--budget", "10sat") as client,
        ):
            answer = await use(client, "ask_agent", task="What is six times seven?")
            assert answer["output"] == "42"
            for wrong in ({"model": "other"}, {"profile": "other"}):
                assert "no_seller" in await refusal(client, "ask_agent", task="Go", **wrong)
            assert "not a file" in await refusal(client, "ask_agent", task="Go", profile="a.toml")
            assert "takes no modle" in await refusal(client, "ask_agent", task="Go", modle="x")
            model.script = lambda seen: f"{seen.system} {seen.prompt} {seen.tools}"
            plain = await use(client, "ask_model", prompt="Hello", system="Brief", model="scripted")
            assert plain["output"] == "Brief Hello []"
            await net.nodes[0].stop()
            assert "no_seller" in await refusal(client, "run_wasm", wat=LOOP, timeout_s=1)
            assert await use(client, "list_nodes") == {
                "nodes": [],
                "budget_left_msat": 10_000 - answer["cost_msat"] - plain["cost_msat"],
            }


async def test_a_reply_says_what_was_cut_or_deleted(tmp_path):
    (tmp_path / "old").write_text("1")
    script = [Say("Half", cut=True), call("delete_file", path="old"), call("finish", answer="Done")]
    with ModelServer(script) as model:
        async with (
            Testnet(1, config={"models": {"default": model.table()}}) as net,
            mcp_client(net.home, "--budget", "10sat", "--allow", tmp_path) as client,
        ):
            cut = await use(client, "ask_model", prompt="Go", max_tokens=5)
            tidied = await use(client, "ask_agent", task="Tidy", paths=[str(tmp_path / "old")])
    assert (cut["is_cut"], tidied["is_cut"], tidied["deleted"]) == (True, False, "old")
