"""A job's folder and clock, from each front end to the sandbox and back."""

import json
import os
import struct
from datetime import datetime, timedelta, timezone

import pytest

from askmesh import UsageError
from askmesh.protocol.packs import unpack_files
from tests.support.cli import ECHO, cli
from tests.support.files import tree
from tests.support.mcp_client import mcp_client, refusal, use
from tests.support.programs import WRITER
from tests.support.wat import program, show, wasi

CLOCK = program(wasi("clock_time_get", 0, 0, 16) + show(16, 8)).encode()
PLAN = [{"action": "fetch_blob", "input": {"file": "src/main.py"}}]


@pytest.fixture
def project(tmp_path):
    files = {".git/HEAD": "", ".gitignore": "*.key", ".env": "", "a.key": "", "src/main.py": "ok"}
    return tree(tmp_path / "repo", files)


async def sent(client, job_id):
    """The names of the files that a job's seller was given."""
    job, blobs = client._trader.buyer_driver.find(job_id).order.job, client._trader.services.blobs
    task = job.task_type.decode(await blobs.read(job.task))
    return list(unpack_files(await blobs.read(task.files)))


async def test_every_python_call_sends_a_project_without_its_secrets(mesh_client, project):
    inputs = [project / "src/main.py"]
    results = [
        await mesh_client.run(ECHO, project=project),
        *[one async for one in mesh_client.map(ECHO, inputs, project=str(project))],
        await mesh_client.agent("Read.", plan=PLAN, project=project),
    ]
    assert [await sent(mesh_client, one.id) for one in results] == [["src/main.py"]] * 3
    (each,) = [
        one
        async for one in mesh_client.agent_each("Read.", inputs, plan=PLAN, project=project / "src")
    ]
    assert await sent(mesh_client, each.id) == ["main.py"]


async def test_the_command_and_the_mcp_server_say_what_they_left_out(mesh, mesh_client, project):
    ran = await cli(mesh.home, "run", ECHO, "--file", project, "--file", project / ".env", "--json")
    assert "Left out 2 files and 1 folder" in ran.stderr
    assert await sent(mesh_client, ran.json["id"]) == ["repo/src/main.py", ".env"]
    mapped = await cli(mesh.home, "map", ECHO, project)
    assert mapped.text == "ok" and "Left out 3 files and 1 folder" in mapped.stderr
    async with mcp_client(mesh.home, "--budget", "1sat", "--allow", project) as client:
        reply = await use(client, "run_wasm", wat=ECHO.read_text(), paths=["."])
    assert reply["not_sent"].startswith("Left out 3 files and 1 folder")
    assert await sent(mesh_client, reply["id"]) == ["repo/src/main.py"]


async def test_a_name_that_is_not_utf8_does_not_end_the_mcp_server(mesh, project):
    tree(project, {"caf\udce9.key": "", "keys/.caf\udce9": ""})
    async with mcp_client(mesh.home, "--budget", "1sat", "--allow", project) as client:
        refused = await refusal(client, "run_wasm", wat=ECHO.read_text(), paths=["keys"])
        reply = await use(client, "run_wasm", wat=ECHO.read_text(), paths=["."])
    assert "caf\\udce9" in refused and "caf\\udce9.key" in reply["not_sent"]


async def test_results_saved_inside_a_project_do_not_change_its_key(mesh, project):
    (project / "w.wat").write_bytes(WRITER)
    command = ("run", project / "w.wat", "--project", project, "--key", "inside")
    first = await cli(mesh.home, *command)
    assert "1 file(s): askmesh get" in first.stderr
    for _ in range(2):
        again = await cli(mesh.home, *command, "--out", project / "results")
        assert "nothing more is paid" in again.stderr
    assert (project / "results/a.txt").read_bytes() == b"hi"


async def test_the_clock_starts_at_the_given_time(mesh, mesh_client, tmp_path):
    (tmp_path / "clock.wat").write_bytes(CLOCK)
    ran = await cli(mesh.home, "run", tmp_path / "clock.wat", "--time", "2030-01-01T00:00:00Z")
    outputs = [ran.stdout]
    for time in ("2030-01-01", datetime(2030, 1, 1, 2, tzinfo=timezone(timedelta(hours=2)))):
        outputs += [one.output async for one in mesh_client.map(CLOCK, ["a", "b"], time=time)]
    assert {struct.unpack("<Q", output)[0] // 10**9 for output in outputs} == {1_893_456_000}
    for wrong in ("01/02/2030", "", 2030, "1969-12-31", "9999-01-01"):
        with pytest.raises(UsageError, match="the time"):
            await mesh_client.run(CLOCK, time=wrong)


async def test_a_conversation_replaces_its_own_files_unless_they_were_changed(mesh, tmp_path):
    plan, file = tmp_path / "plan.json", tmp_path / "out" / "a"

    async def turn(text):
        plan.write_text(
            json.dumps([{"action": "write_file", "input": {"path": "a", "text": text}}])
        )
        options = ("--plan", plan, "--conversation", "report", "--out", file.parent)
        return (await cli(mesh.home, "agent", "Write.", *options)).code, file.read_text()

    assert [await turn("one"), await turn("two")] == [(0, "one"), (0, "two")]
    file.write_text("mine")
    assert await turn("three") == (1, "mine")


async def test_a_sandboxed_program_sees_when_its_files_were_changed(mesh_client, tmp_path):
    stats = wasi("path_filestat_get", 3, 0, 100, 1, 200) + show(248, 8)
    stats += wasi("path_filestat_get", 3, 0, 101, 1, 200) + show(248, 8)
    source = program(stats, extra='(data (i32.const 100) "ab")').encode()
    project, seen = tree(tmp_path / "p", {"a": "1", "b": "2"}), []
    for older in "ab":
        for name in "ab":
            os.utime(project / name, (0, 7 if name == older else 1_700_000_000))
        times_ns = struct.unpack("<2Q", (await mesh_client.run(source, project=project)).output)
        seen += [one / 10**9 for one in times_ns]
        keyed = await mesh_client.submit_run(source, project=project, key="times")
    assert (seen, keyed.reused) == ([7, 1_700_000_000, 1_700_000_000, 7], True)
