"""Patches, as the real `git apply` takes them."""

import random
import subprocess

import pytest

from askmesh.client.folders import job_folder
from askmesh.client.git_diff import Version, file_diff
from askmesh.client.origins import origin_of
from askmesh.client.patches import make_patch
from askmesh.errors import Invalid
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.folders import FolderChanges
from askmesh.protocol.packs import pack
from askmesh.protocol.results import Result
from askmesh.protocol.wire import sha256
from tests.support.context import Blobs
from tests.support.files import tree

NAMES = ["a.py", "d/with space", 'q"uote', "tab\there", "new\nline", "é/日本", "back\\slash", "-x "]
PIECES = [b"a\n", b"b\r\n", b"\n", b"c", b"\r", b"\xff\n", b"--- a\n", b"\\ No\n", b"\x0c", b" \n"]


def git(folder, *arguments, patch=b""):
    ran = subprocess.run(["git", *arguments], cwd=folder, input=patch, capture_output=True)
    assert ran.returncode == 0, ran.stderr


def on_disk(folder):
    return {
        path.relative_to(folder).as_posix(): Version(
            path.read_bytes(), path.stat().st_mode & 64 > 0
        )
        for path in folder.rglob("*")
        if path.is_file() and ".git" not in path.parts
    }


def version(rng, old):
    content = b"".join(rng.choices(PIECES, k=rng.choice([0, 1, 5, 30])))
    content = rng.choice([content, content, rng.randbytes(200) + b"\0"])
    if old and rng.random() < 0.5:
        content = rng.choice([old.content, old.content + content, content + old.content])
    return Version(content, rng.random() < 0.3)


def test_any_change_is_applied_exactly(tmp_path):
    git(tmp_path, "init", "-q")
    rng, before = random.Random(1), {}
    for _ in range(40):
        after = {name: version(rng, before.get(name)) for name in NAMES if rng.random() < 0.7}
        patch = b"".join(file_diff(name, before.get(name), after.get(name)) for name in NAMES)
        git(tmp_path, "apply", patch=patch)
        assert on_disk(tmp_path) == after
        before = after


async def patch_of(tmp_path, project, given, written, deleted=(), named=(), returned=None):
    blobs = Blobs(tmp_path)
    task = AgentTask(task="Go", files=blobs.body(pack(given.items())))
    hashes = {name: sha256(content) for name, content in written.items()}
    changes = FolderChanges(written=hashes, deleted=deleted)
    files = written if returned is None else returned
    result = Result("", "agent", "completed", files=files, changes=changes)
    origin = origin_of(project, job_folder(named, project), None)
    return await make_patch(blobs, blobs.body(task.encode()), result, origin)


async def test_a_patch_fits_its_place_in_the_repository_and_skips_what_git_ignores(tmp_path):
    top = tmp_path / "top"
    local = {".gitignore": "*.log\nbuild/\n", "app/run": "1\n", "app/old": "1\n", "app/.env": "key"}
    tree(top, {**local, "lib/x.py": "1\n"})
    (top / "app/run").chmod(0o755)
    git(top, "init", "-q")
    skipped = ["a.log", "build/b/c", ".env", ".git/config", "children/call-3/notes.md"]
    written = dict.fromkeys(["run", "old/now", "x.py", ".flake8", *skipped], b"2\n")
    given = dict.fromkeys(["run", "old", "x.py"], b"1\n")
    patch = await patch_of(tmp_path, top / "app", given, written, ("old",), [top / "lib/x.py"])
    assert patch.left_out == skipped
    git(top, "apply", patch=patch.diff)
    changed = {name: one for name, one in on_disk(top).items() if one.content == b"2\n"}
    assert changed.keys() == {"app/run", "app/old/now", "lib/x.py", "app/.flake8"}
    assert changed["app/run"].is_executable


async def test_a_result_that_does_not_add_up_gives_no_patch(tmp_path):
    with pytest.raises(Invalid, match="not a plain relative path"):
        await patch_of(tmp_path, tmp_path, {}, {"../up": b"1"})
    with pytest.raises(Invalid, match="lacks the changed file"):
        await patch_of(tmp_path, tmp_path, {}, {"a": b"1"}, returned={})


@pytest.mark.parametrize(("project", "place"), [(".", "data/a"), (None, "a")])
async def test_a_change_to_a_named_file_goes_back_to_it(tmp_path, monkeypatch, project, place):
    monkeypatch.chdir(top := tree(tmp_path / "top", {"a": "1\n", "data/a": "1\n"}))
    git(top, "init", "-q")
    given = dict.fromkeys(["a", place], b"1\n")
    written = {"a": b"top\n", place: b"named\n"}
    patch = await patch_of(tmp_path, project and top, given, written, named=[top / "data/a"])
    git(top, "apply", patch=patch.diff)
    assert (top / "data/a").read_text() == "named\n"
    assert (top / "a").read_text() == ("top\n" if project else "1\n")


async def test_an_edit_through_a_link_patches_its_target_and_spoils_no_other(tmp_path):
    top = tmp_path / "top"
    tree(top, dict.fromkeys(["one", "two"], "1\n"))
    links = {"to_one": "one", "also_to_one": "one", "to_two": "two", "gone": "two"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    git(top, "init", "-q")
    given = dict.fromkeys(["one", "two", *links], b"1\n")
    written = {"to_one": b"2\n", "also_to_one": b"3\n", "to_two": b"4\n", "two": b"5\n"}
    patch = await patch_of(tmp_path, top, given, written, deleted=("gone",))
    git(top, "apply", patch=patch.diff)
    assert [(top / name).read_text() for name in ("to_one", "two")] == ["2\n", "5\n"]
    assert patch.left_out == ["gone", "also_to_one", "to_two"]
