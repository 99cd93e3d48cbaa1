"""Agents on a real testnet. The plan and the settings come from the manual."""

import asyncio
import json
import sys
import threading
import tomllib
from pathlib import Path

import pytest
import pytest_asyncio
from pydantic import BaseModel

from askmesh import Testnet
from askmesh.protocol.agent import Goal
from askmesh.settings.agent import AgentSettings
from askmesh.settings.file import update_toml
from tests.support.cli import until
from tests.support.context import step
from tests.support.files import tree
from tests.support.killing import agent_with_a_kill
from tests.support.manual import blocks
from tests.support.model import ModelServer, Say, call
from tests.support.sandbox import COUNT

pytestmark = pytest.mark.asyncio(loop_scope="module")

ROOT = Path(__file__).parents[2]
MCP = {"command": sys.executable, "args": [str(ROOT / "tests" / "support" / "mcp_server.py")]}
GOAL, PLAN = blocks("json", [ROOT / "docs/guides/agents.md"])


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def net(server):
    config = {
        "node": {"max_children": 7},
        "models": {"default": server.table()},
        "agent": {"mcp": {"a": MCP}, "permissions": {"members": ["mcp:a"]}},
    }
    async with Testnet(2, config=config) as net:
        yield net


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(net):
    async with net.client() as client:
        yield client


def adds_up(result):
    agents = [job for job in result.walk() if job.executor == "agent"]
    return all(
        job.cost_msat == job.fuel_used + sum(c.cost_msat for c in job.children) for job in agents
    )


async def test_the_manuals_goal_and_settings_are_valid():
    assert len(Goal.decode(GOAL).criteria) == 3
    pages = [ROOT / "docs/guides/agent-tools.md", ROOT / "docs/reference/agents.md"]
    grants, rest = (AgentSettings(**tomllib.loads(text)["agent"]) for text in blocks("toml", pages))
    assert "members" in grants.permissions and "reviewer" in rest.profiles


async def test_the_manuals_plan_runs_from_the_command_line(net, tmp_path):
    (tmp_path / "plan.json").write_text(PLAN, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "a.txt").write_text("one two three")
    (tmp_path / "b.txt").write_text("four five")
    options = [
        "--plan",
        "plan.json",
        "--file",
        "a.txt",
        "--file",
        "b.txt",
        "--depth",
        "1",
        "--json",
    ]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "askmesh", "--home", net.home, "agent", "Count", *options),
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
    )
    result = json.loads((await process.communicate())[0])
    assert (process.returncode, result["output"]) == (0, "5 words")
    assert result["children"][0]["output"] == "3"
    assert result["fuel_used"] == sum(entry["fuel"] for entry in result["trace"])


async def test_a_tree_of_plans_counts_a_large_file_and_stops_at_its_depth(client):
    def half(name, offset):
        part = {"input_file": "text", "offset": offset, "length": 50_000}
        return step("sub_ask", name, executor="wasm", module="count.wat", **part)

    halves = [
        {"parallel": [half("a", 0), half("b", 50_000)]},
        step("calc", expression="{{a.output}} + {{b.output}}"),
    ]
    plan = [step("sub_ask", files=["*"], plan=halves)]
    files = {"count.wat": COUNT, "text": b"word " * 20_000}
    result = await client.agent("Count", plan=plan, files=files, depth=2)
    assert (result.error, result.output) == (None, b"20000")
    assert [job.depth for job in result.walk()] == [0, 1, 2, 2]
    assert adds_up(result)

    shallow = await client.agent("Count", plan=plan, files=files, depth=1)
    assert shallow.error.code == "plan"
    assert "depth limit" in shallow.error.message


async def test_a_model_that_delegates_five_times_at_every_step_stays_within_bounds(client, server):
    server.script = lambda _: Say(calls=[("sub_ask", {"task": "Delegate the work"})] * 5)
    result = await client.agent("Delegate the work", depth=2, max_steps=2, budget_msat=60_000)
    jobs = list(result.walk())
    assert result.error.code == "max_steps"
    assert max(job.depth for job in jobs) == 2
    assert max(len(job.children) for job in jobs) == 7
    assert all(job.status == "failed" for job in jobs)
    assert result.cost_msat <= 60_000
    assert adds_up(result)


async def test_a_conversation_follows_its_buyer_to_another_node(client, server):
    server.script = lambda seen: " / ".join(seen.said_by("user"))
    await client.agent("I am Ada.", conversation="chat", to="node-1")
    later = await client.agent("Who am I?", conversation="chat", to="node-2")
    assert later.output == b"I am Ada. / Who am I?"


class Sum(BaseModel):
    total: int


async def test_a_goal_and_a_schema_are_met_while_the_buyer_watches(client, server):
    server.script = ['{"total": 41}', call("calc", expression="6*7"), '{"total": 42}']
    check = {"action": "calc", "input": {"expression": "{{answer.total}} == 42"}}
    goal = [{"description": "The total is right", "check": check}]
    handle = await client.submit_agent("What is 6*7?", schema=Sum, goal=goal)
    events = [event async for event in handle.watch()]
    result = await handle.result()
    assert result.value == Sum(total=42)
    assert [verdict.met for verdict in result.verdicts] == [False, True]
    assert [event.number for event in events] == list(range(1, len(events) + 1))
    assert {"started", "output", "tool_started", "tool_completed"} <= {e.type for e in events}
    assert (events[-1].type, events[-1].usage.input_tokens) == ("ended", 30)


async def test_saving_the_settings_takes_an_mcp_tool_from_a_running_job(net, client, server):
    async def model(seen):
        if seen.observations[-1:] and seen.observations[-1].startswith("error"):
            return "stopped"
        if len(seen.observations) == 1:
            revoked = {"agent": {"mcp": {"a": MCP}, "permissions": {"members": []}}}
            update_toml(net.nodes[1].home / "config.toml", revoked)
        await asyncio.sleep(0.2)
        return call("a__pid")

    server.script = model
    result = await client.agent("Get the pid", tools=["a__pid"], to="node-2", max_steps=300)
    assert result.trace[0].observation.isdecimal()
    assert "lacks the permission 'mcp:a'" in result.trace[-2].observation


async def test_a_killed_node_resumes_its_agent_and_keeps_its_child(net, client, server):
    reached = threading.Event()

    async def model(seen):
        if not seen.observations:
            return call("sub_ask", task="Say hi", executor="llm") if seen.tools else "hi"
        if not reached.is_set():
            reached.set()
            await asyncio.Future()
        return json.loads(seen.observations[0])["output"]

    server.script, server.requests = model, []
    handle = await client.submit_agent("Get a greeting", depth=1, to="node-1")
    assert await asyncio.to_thread(reached.wait, 60)
    await net.nodes[0].kill()
    await net.nodes[0].start()
    result = await handle.result()
    assert (result.output, len(result.children), len(server.requests)) == (b"hi", 1, 4)
    assert result.fuel_used == sum(entry.fuel for entry in result.trace)
    assert adds_up(result)


async def test_a_coordinator_merges_its_childrens_files_across_a_kill(net, server, tmp_path):
    def model(seen):
        done = seen.observations
        if "Shout" in seen.prompt:
            replies = [call("fetch_blob", file=seen.prompt.split()[1])]
            replies += [call("write_file", path="loud.txt", text=done[0].upper())] if done else []
            return [*replies, "done"][len(done)]
        if not done:
            asks = [{"task": f"Shout {name}", "files": [name]} for name in ("a.txt", "b.txt")]
            return Say("", [("sub_ask", ask) for ask in asks])
        if len(done) == 2:
            return Say("", [("fetch_blob", {"file": json.loads(one)["files"][0]}) for one in done])
        if len(done) == 4:
            return call("write_file", path="/out/all.txt", text="".join(done[2:]))
        return "merged"

    tree(tmp_path / "project", {"a.txt": "one\n", "b.txt": "two\n"})
    options = ("--project", tmp_path / "project", "--out", tmp_path / "out", "--json")
    ran = await agent_with_a_kill(
        net,
        server,
        model,
        lambda seen: "Merge" in seen.prompt and len(seen.observations) == 2,
        *("Merge", "--profile", "coordinator", *options),
    )
    assert (tmp_path / "out/all.txt").read_text() == "ONE\nTWO\n"
    assert len(ran.json["children"]) == 2


async def test_a_folder_goes_with_its_conversation_and_comes_back_when_cancelled(
    client, server, tmp_path
):
    async def model(seen):
        if seen.turns[-1][0] == "user":
            return call("edit_file", path="log", old="|", new=f"{seen.prompt[0]}|")
        return "done" if seen.prompt.startswith("1") else await asyncio.Future()

    server.script, server.requests = model, []
    await client.agent("1", files={"log": "|\n"}, conversation="edits", to="node-1")
    handle = await client.submit_agent("2", conversation="edits", to="node-2")
    await until(lambda: len(server.requests) == 4)
    result = await handle.cancel()
    assert (result.status, result.files) == ("cancelled", {"log": b"12|\n"})
    assert (await handle.patch()).diff.endswith(b"-|\n+12|\n")
