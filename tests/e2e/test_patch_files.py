"""What `--patch` writes, and what it leaves alone."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import cli
from tests.support.context import step
from tests.support.files import tree

EDIT = step("write_file", path="calc.py", text="mended\n")
FAILURE = step("calc", expression="1/0")


@pytest.fixture
def agent(mesh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "proj").mkdir()
    (tmp_path / "proj/calc.py").write_text("broken\n")

    async def run(plan, *flags):
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        return await cli(mesh.home, "agent", "Go", "--plan=plan.json", "--project=proj", *flags)

    return run


async def test_a_file_that_is_no_diff_is_replaced_only_by_force(agent, tmp_path):
    refused = await agent([EDIT], "--patch", "proj/calc.py")
    assert (refused.code, "running on" in refused.stderr) == (2, False)
    assert (tmp_path / "proj/calc.py").read_text() == "broken\n"
    await agent([EDIT], "--patch", "proj/calc.py", "--force")
    assert "+mended" in (tmp_path / "proj/calc.py").read_text()


async def test_a_patch_outlives_failed_reruns_and_its_hint_applies_it(agent, tmp_path):
    said = (await agent([EDIT], "--patch", "fix.diff")).stderr
    for plan in ([FAILURE], [step("write_file", path="half.py", text="half"), FAILURE]):
        assert "is left as it was" in (await agent(plan, "--patch", "fix.diff")).stderr
    git = await asyncio.create_subprocess_shell(said.partition("file(s): ")[2])
    assert await git.wait() == 0
    assert (tmp_path / "proj/calc.py").read_text() == "mended\n"


def write(path, text):
    return step("write_file", path=path, text=text)


def git(*words):
    subprocess.run(["git", *words], check=True)


@pytest.fixture
def turn(mesh, tmp_path, monkeypatch):
    """One turn of a conversation, in a repository that has a file `n` at its top and in `sub`."""
    monkeypatch.chdir(top := tree(tmp_path / "top", {"n": "1\n", "sub/n": "1\n", "sub/old": "o\n"}))
    git("init", "-q")
    plan, diff = tmp_path / "plan.json", tmp_path / "fix.diff"

    async def run(steps, *flags, applies=True):
        plan.write_text(json.dumps(steps))
        options = ("--plan", plan, "--conversation", tmp_path.name, "--patch", diff, *flags)
        ran = await cli(mesh.home, "agent", "Go", *options)
        if applies:
            git("apply", diff)
        files = (path for path in top.rglob("*") if path.is_file() and ".git" not in path.parts)
        return ran, {path.relative_to(top).as_posix(): path.read_text() for path in files}

    return run


@pytest.mark.parametrize(("given", "new"), [("--project=sub", "sub/z"), ("--file=sub/n", "z")])
async def test_a_later_turns_patch_leads_to_the_files_that_an_earlier_one_gave(turn, given, new):
    await turn([write("n", "2\n")], given, applies=False)
    _, files = await turn([write("z", "z\n")])
    assert files == {"n": "1\n", "sub/n": "2\n", "sub/old": "o\n", new: "z\n"}


@pytest.mark.parametrize("again", [(), ("--project=sub",)])
async def test_a_turn_undoes_what_has_been_applied(turn, again):
    first = [write("n", "2\n"), step("delete_file", path="old"), write("new", "new\n")]
    await turn(first, "--project=sub")
    _, files = await turn([write("z", "z\n")], *again)
    assert files == {"n": "1\n", "sub/n": "2\n", "sub/new": "new\n", "sub/z": "z\n"}
    undo = [write("n", "1\n"), write("old", "o\n"), step("delete_file", path="new")]
    _, files = await turn(undo, *again)
    assert files == {"n": "1\n", "sub/n": "1\n", "sub/old": "o\n", "sub/z": "z\n"}


async def test_an_edit_that_replaces_an_earlier_turns_change_is_named(turn):
    await turn([write("n", "2\n"), write("old", "2\n")], "--project=sub", applies=False)
    tree(Path(), {"sub/n": "mine\n", "sub/old": "2\n"})
    ran, _ = await turn([write("z", "z\n")], "--project=sub")
    assert "replaced earlier turns' changes to: n\n" in ran.stderr


async def test_get_makes_the_same_patch_from_any_folder(mesh, turn, tmp_path, monkeypatch):
    ran, _ = await turn([write("n", "2\n")], "--project=sub", "--json", applies=False)
    monkeypatch.chdir(tmp_path)
    await cli(mesh.home, "get", ran.json["id"], "--patch", "again.diff")
    assert Path("again.diff").read_text() == Path("fix.diff").read_text()


async def test_a_file_that_is_named_later_keeps_its_path_and_other_changes_stand(turn):
    first = [write("n", "2\n"), step("delete_file", path="sub/old")]
    await turn(first, "--project=.", applies=False)
    Path("sub/n").write_text("mine\n")
    _, files = await turn([step("edit_file", path="sub/n", old="mine", new="ours")], "--file=sub/n")
    assert files == {"n": "2\n", "sub/n": "ours\n"}


async def test_a_patch_that_does_not_fit_an_edit_that_was_never_sent_says_so(turn):
    await turn([write("n", "2\n")], "--project=sub")
    Path("sub/n").write_text("2\nmine\n")
    ran, _ = await turn([write("z", "z\n")], applies=False)
    assert "changed here and were not sent: n\n" in ran.stderr


async def test_a_deletion_stays_in_the_patch_when_the_repository_has_moved(turn, tmp_path):
    await turn([step("delete_file", path="old")], "--project=sub", applies=False)
    Path.cwd().rename(tmp_path / "moved")
    ran, _ = await turn([write("z", "z\n")])
    assert "file(s): git apply" in ran.stderr and not Path("sub/old").exists()


async def test_a_keyed_job_is_patched_into_the_checkout_that_asks(mesh_client, tmp_path):
    for name in "ab":
        project = tree(tmp_path / name, {"calc.py": "broken\n"})
        job = await mesh_client.submit_agent("Go", plan=[EDIT], project=project, key="checkouts")
        assert (job.reused, (await job.patch()).top) == (name == "b", project)


async def test_a_keyed_first_turn_is_paid_once(turn):
    runs = [await turn([EDIT], "--project=sub", "--key=turn", applies=False) for _ in range(2)]
    assert "nothing more is paid" in runs[1][0].stderr


async def test_a_file_that_the_buyer_deleted_too_is_new_when_it_is_written_again(turn, tmp_path):
    await turn([step("delete_file", path="old")], "--project=sub")
    await turn([write("old", "o\n")], "--project=sub", "--out", tmp_path / "out")
    assert (tmp_path / "out/old").read_text() == "o\n"


async def test_two_files_that_a_later_turn_would_put_in_one_place_are_refused(turn, tmp_path):
    await turn([write("z", "z\n")], "--project=.")
    other = tree(tmp_path / "sub", {"n": "other"})
    ran, _ = await turn([EDIT], "--file=sub/n", "--file", other, applies=False)
    assert "two files would both be /in/sub/n" in ran.stderr
