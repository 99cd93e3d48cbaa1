"""Agents that hand back work, through real nodes. Needs bubblewrap and the Python runtime."""

import json
import os
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest

from askmesh import Testnet
from askmesh.errors import UsageError
from tests.support.cli import cli
from tests.support.context import step
from tests.support.files import tree
from tests.support.killing import agent_with_a_kill
from tests.support.model import ModelServer, call
from tests.support.package_index import package_index

pytestmark = pytest.mark.timeout(1200)

CLEAN = """import os, pandas as pd
pd.read_csv("sales.csv").dropna().drop_duplicates().to_csv("clean.csv", index=False)
os.remove("sales.csv")
print(1, file=open("/out/runs", "a"))"""
CHART = """import os, pandas as pd
print(os.listdir())
pd.read_csv("clean.csv").plot.bar(x="region").figure.savefig("/out/chart.png")"""


def in_turn(*replies):
    return lambda seen: replies[len(seen.observations)]


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True).stdout


def shell(script, **arguments):
    return step("run_command", argv=["sh", "-c", script], **arguments) | {"may_fail": True}


def add_pytest(index):
    """The real one, from this environment's own files."""
    needed = ["pluggy", "iniconfig", "packaging", "pygments"]
    for name in ("pytest", *needed):
        found = distribution(name)
        files = {str(path): path.read_binary() for path in found.files if path.suffix == ".py"}
        script = "[console_scripts]\npytest = pytest:console_main\n" * (name == "pytest")
        files[f"{name}-{found.version}.dist-info/entry_points.txt"] = script
        index.add_wheel(name, found.version, needed * (name == "pytest"), files)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
async def net(server, tmp_path, monkeypatch):
    with package_index() as index:
        add_pytest(index)
        for name, value in index.variables(tmp_path).items():
            if name.startswith("UV_"):
                monkeypatch.setenv(name, value)
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        native = {"environments_dir": str(tmp_path / "environments")}
        async with Testnet(
            1, config={"models": {"default": server.table()}, "native": native}
        ) as net:
            yield net


async def test_an_analyst_returns_a_cleaned_table_and_a_chart(net, server, tmp_path):
    tree(tmp_path, {"sales.csv": "region,sales\nnorth,1\nnorth,1\nsouth,\nwest,3\n"})
    model = in_turn(call("run_python", code=CLEAN), call("run_python", code=CHART), "Here they are")
    options = ("--profile", "analyst", "--file", tmp_path / "sales.csv", "--out", tmp_path / "out")
    await agent_with_a_kill(
        net, server, model, lambda seen: len(seen.observations) == 1, "Clean and chart", *options
    )
    assert (tmp_path / "out/clean.csv").read_text() == "region,sales\nnorth,1.0\nwest,3.0\n"
    assert (tmp_path / "out/chart.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "out/runs").read_text() == "1\n"
    assert server.requests[-1].observations[1].startswith("['clean.csv']")
    assert "pandas" in json.dumps(server.requests[0].body["tools"])


async def test_an_agent_makes_a_test_pass_and_returns_the_patch(net, server, tmp_path):
    project, patch = tmp_path / "project", tmp_path / "fix.diff"
    files = {
        ".gitignore": "*.log\n",
        "pyproject.toml": '[project]\nname = "calc"\nversion = "1"\n'
        '[dependency-groups]\ndev = ["pytest"]\n',
        "src/calc.py": "def add(a, b):\n    return a - b\n",
        "tests/test_calc.py": "from calc import add\ndef test_add(): assert add(2, 2) == 4\n",
        "check": "#!/bin/sh\npytest -q\n",
        "stale": "old",
    }
    tree(project, files)
    (project / "check").chmod(0o755)
    git(project, "init", "-q")
    git(project, "add", ".")
    tidy = "rm stale; echo log > run.log; echo '#' >> check; echo true > new; chmod +x new"
    model = in_turn(
        call("run_command", argv=["pytest", "-q"]),
        call("edit_file", path="src/calc.py", old="a - b", new="a + b"),
        call("run_command", argv=["sh", "-c", tidy]),
        call("run_command", argv=["sh", "-c", "./new && ./check"]),
        "It passes",
    )
    options = ("--project", project, "--tools", "run_command", "--patch", patch, "--json")
    ran = await agent_with_a_kill(
        net, server, model, lambda seen: len(seen.observations) == 3, "Make it pass", *options
    )
    seen = [entry["observation"] for entry in ran.json["trace"]]
    assert "1 failed" in seen[0] and "1 passed" in seen[3]
    assert ran.json["fuel_used"] == sum(entry["fuel"] for entry in ran.json["trace"])
    git(project, "apply", patch)
    status = git(project, "status", "--short", "--ignored").decode().splitlines()
    assert [line for line in status if line[1] != " "] == [
        "AM check",
        "AM src/calc.py",
        "AD stale",
        "?? new",
    ]
    assert (project / "check").read_text() == files["check"] + "#\n"
    assert os.access(project / "check", os.X_OK) and os.access(project / "new", os.X_OK)
    again = Path(f"{patch}.again")
    await cli(net.home, "get", ran.json["id"], "--patch", again)
    assert b"+    return a + b" in again.read_bytes()


async def test_a_command_is_walled_in_bounded_and_paid_by_its_job(net):
    plan = [
        shell("tail -n +3 /proc/net/dev | cut -d: -f1"),
        shell("mkdir /out/d; echo kept > /out/d/a; sleep 999", timeout_s=3),
        step("run_command", argv=["no-such-program"]) | {"may_fail": True},
        step("sub_ask", files=["/out/d"], plan=[shell("cat out/d/a > b")], into="/out"),
        shell("cat /out/d/a /out/b"),
    ]
    async with net.client() as client:
        check = {"action": "run_command", "input": {"argv": ["ls", "/out/b"]}}
        goal = [{"description": "The child's file is there", "check": check}]
        result = await client.agent("", plan=plan, goal=goal, tools=["run_command"], depth=1)
        seen = [entry.observation for entry in result.trace]
        assert seen[0].split() == ["lo"]
        assert "raise timeout_s" in seen[1] and "cannot start" in seen[2]
        assert result.output == b"kept\nkept\n" and result.verdicts[0].met
        spin = [shell("echo so far > a; while :; do :; done"), shell("true")]
        poor = await client.agent("", plan=spin, tools=["run_command"], budget_msat=620)
        assert (poor.error.code, poor.cost_msat) == ("out_of_budget", 620)
        assert poor.files == {"a": b"so far\n"}
        too_big = await client.agent("Go", tools=["run_command"], gpus=64, timeout_s=5)
        assert "GPU" in too_big.error.message
        with pytest.raises(UsageError, match="member's node"):
            await client.agent("Go", tools=["run_command"], open=True)


async def test_commands_are_placed_only_where_native_jobs_are_sold():
    async with Testnet(1, config={"node": {"executors": ["agent"]}}) as net, net.client() as client:
        result = await client.agent("", plan=[shell("true")], tools=["run_command"], timeout_s=5)
    assert result.status == "unserved" and "--native" in result.error.message


async def test_a_command_line_given_as_one_word_is_explained(net):
    plan = [step("run_command", argv=["ls -l"])]
    async with net.client() as client:
        result = await client.agent("", plan=plan, tools=["run_command"])
    assert "give each word of argv apart" in result.trace[0].observation


async def test_commands_see_which_file_changed_last_in_any_step_or_turn(net, tmp_path):
    project = tmp_path / "project"
    tree(project, {"a": "1", "b": "1", "source": "1"})
    for day, name in enumerate(["source", "b", "a"]):
        os.utime(project / name, (day * 86_400, day * 86_400))
    listing = shell("ls -tr")
    first = [
        listing,
        shell("echo 1 > z; sleep .02; echo 1 > built"),
        step("write_file", path="source", text="2"),
        listing,
    ]
    options = {"project": project, "tools": ["run_command"], "conversation": "c"}
    async with net.client() as client:
        trace = (await client.agent("Build", plan=first, **options)).trace
        (project / "b").write_text("edited here")
        os.utime(project / "b", (0, 0))
        for _ in range(2):
            trace += (await client.agent("Again", plan=[listing], **options)).trace
    assert [one.observation.split() for one in trace if one.input == listing["input"]] == [
        ["source", "b", "a"],
        ["b", "a", "z", "built", "source"],
        *[["a", "z", "built", "source", "b"]] * 2,
    ]


async def test_a_child_sees_files_in_the_order_in_which_a_script_wrote_them(net):
    write = "for name in ('b', '/out/z', 'a'): open(name, 'w').write('1')"
    show = "import os; print(*sorted(['a', 'b', './out/z'], key=os.path.getmtime))"
    child = step("sub_ask", executor="wasm", code=show, files=["a", "b", "/out/z"])
    async with net.client() as client:
        result = await client.agent("Go", plan=[step("run_python", code=write), child], depth=1)
    assert result.children[0].output == b"b ./out/z a\n"
