"""Which of a folder's files are sent."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from askmesh import UsageError
from askmesh.client.folders import job_folder
from askmesh.client.tasks import folder_of
from askmesh.home import Home
from tests.support.files import tree

NAMES = ["a", "b", "ab", "a.log", "b.log", "a b", "#a", "!a", "é", ".a"]
GLOBS = [
    "[[:alpha:]]",
    "*",
    "**",
    "*.log",
    "a*",
    "?",
    "[ab]",
    "[!a]*",
    "[a",
    "\\#a",
    "\\!a",
    "a\\b",
    *NAMES,
]


def random_rule(draw):
    path = "/".join(draw.choices(GLOBS, k=draw.choice([1, 1, 1, 2, 2, 3])))
    return draw.choice(["", "", "/", "!", "!", "!/"]) + path + draw.choice(["", "", "/", " ", "\r"])


def fill(folder, draw, depth):
    folder.mkdir()
    if draw.random() < 0.6:
        rules = [random_rule(draw) for _ in range(draw.randint(1, 5))]
        (folder / ".gitignore").write_text("\n".join([*rules, ""]), "utf-8")
    for name in draw.sample([name for name in NAMES if name.isascii()], 4):
        if depth and draw.random() < 0.5:
            fill(folder / name, draw, depth - 1)
        else:
            (folder / name).touch()


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *arguments], cwd=folder, env=env, text=True)


@pytest.mark.parametrize("seed", range(40))
def test_a_repository_and_its_folders_send_what_git_would_add(tmp_path, seed):
    fill(repository := tmp_path / "repository", random.Random(seed), 3)
    git(repository, "init", "-q", "--template=")
    listed = git(repository, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    visible = [Path(name) for name in listed if "/." not in f"/{name}"]
    for folder in {Path(), *(path.parent for path in visible)}:
        sent = job_folder({"named": b""}, repository / folder).files.keys() - {"named"}
        assert sent == {str(one.relative_to(folder)) for one in visible if folder in one.parents}


def test_what_a_repository_or_its_user_excludes_stays_too(tmp_path):
    tree(tmp_path, {"users": "*.pem", "repo/a.py": "", "repo/k.pem": "", "repo/sub/notes": ""})
    git(tmp_path / "repo", "init", "-q")
    git(tmp_path / "repo", "config", "core.excludesFile", str(tmp_path / "users"))
    tree(tmp_path, {"repo/.git/info/exclude": "notes", "repo/sub/b.py": ""})
    assert list(job_folder((), tmp_path / "repo").files) == ["a.py", "sub/b.py"]
    assert list(job_folder((), tmp_path / "repo" / "sub").files) == ["b.py"]


def test_what_is_left_out_is_counted_but_not_entered(tmp_path, monkeypatch):
    files = {".gitignore": "build/\n*.key", ".env": "", "a.key": "", "main.py": "", "build/a": ""}
    monkeypatch.chdir(tree(tmp_path, files | {".git/HEAD": ""}))
    (tmp_path / "build/out").symlink_to("/nowhere")
    folder = job_folder((), ".")
    assert list(folder.files) == ["main.py"]
    assert folder.note.startswith("Left out 3 files and 2 folders")
    assert folder.note.endswith(": .env, .git/, .gitignore, a.key, build/")


def test_what_is_named_outright_is_sent(tmp_path):
    files = {".git/HEAD": "", ".gitignore": "data\n*.key", ".env": "", "main.py": ""}
    tree(tmp_path, files | {"data/a.csv": "", "data/a.key": ""})
    folder = job_folder([tmp_path / name for name in (".env", "data", "main.py")], tmp_path)
    assert list(folder.files) == ["main.py", ".env", "data/a.csv"]
    assert folder.note.startswith("Left out 2 files and 1 folder,")


def test_rules_above_a_repository_or_outside_one_do_not_hold(tmp_path):
    tree(
        tmp_path, {".gitignore": "*", "plain/a": "", "repository/.git/HEAD": "", "repository/a": ""}
    )
    folder = job_folder([tmp_path / "plain", tmp_path / "repository"])
    assert list(folder.files) == ["plain/a", "repository/a"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_rules_hold_however_they_were_saved(tmp_path, encoding):
    tree(tmp_path, {"secret": "", "a": ""})
    (tmp_path / ".gitignore").write_bytes("secret\r\n# café\r\n".encode(encoding))
    assert list(job_folder((), tmp_path).files) == ["a"]


def test_a_link_gives_away_nothing(tmp_path):
    project = tree(tmp_path / "project", {".env": "", "a": ""})
    (project / "same").symlink_to("a")
    (project / "settings").symlink_to(".env")
    assert list(job_folder((), project).files) == ["a", "same"]
    for target in (tree(tmp_path, {"outside": ""}) / "outside", tmp_path, "missing", "link"):
        (project / "link").symlink_to(target)
        with pytest.raises(UsageError, match="link is a link"):
            job_folder((), project)
        (project / "link").unlink()


def test_results_and_keys_inside_a_project_stay(tmp_path):
    tree(tmp_path, {"a": "", "results/table.csv": ""})
    Home(tmp_path / "mesh").create()
    assert list(job_folder((), tmp_path, out=tmp_path / "results").files) == ["a"]
    assert list(job_folder((), tmp_path, out=tmp_path).files) == ["a", "results/table.csv"]
    with pytest.raises(UsageError, match="holds its keys"):
        job_folder([tmp_path / "mesh"])


def test_what_is_named_in_a_project_keeps_its_path_there(tmp_path, monkeypatch):
    files = {".gitignore": "data\nbig", "data/a.csv": "", "data/raw/b.csv": "", "src/a.csv": ""}
    project = tree(tmp_path / "project", files)
    tree(tmp_path, {"disk/c.csv": ""})
    (project / "big").symlink_to(tmp_path / "disk")
    (tmp_path / "link").symlink_to(project)
    monkeypatch.chdir(project)
    named = ["data/a.csv", project / "data/raw", "src/a.csv", "big", "../disk/c.csv", "."]
    for given in (".", tmp_path / "link"):
        sent = sorted(job_folder(named, given).files)
        assert sent == ["big/c.csv", "c.csv", "data/a.csv", "data/raw/b.csv", "src/a.csv"]
    assert list(job_folder(["data/a.csv", "data/raw"]).files) == ["a.csv", "raw/b.csv"]


def test_a_mistake_is_named(tmp_path):
    tree(tmp_path, {"hidden/.env": "", "one/a": "", "two/a": ""})
    with pytest.raises(UsageError, match=r"no file is left to send.*\.env"):
        job_folder((), tmp_path / "hidden")
    with pytest.raises(UsageError, match="two files would both be /in/a"):
        job_folder([tmp_path / "two/a"], tmp_path / "one")
    with pytest.raises(UsageError, match="is not a folder"):
        job_folder((), tmp_path / "one/a")


def test_a_named_folder_of_ignored_files_is_sent_and_one_of_hidden_files_is_refused(tmp_path):
    files = {".git/HEAD": "", ".gitignore": "*.csv", "a.py": "", "b.csv": "", "keys/.env": ""}
    tree(tmp_path, files | {"data/a.csv": "", "data/raw/b.csv": "", "data/.env": ""})
    folder = job_folder([tmp_path / "data"], tmp_path)
    assert list(folder.files) == ["a.py", "data/a.csv", "data/raw/b.csv"]
    assert folder.note.startswith("Left out 4 files and 1 folder")
    with pytest.raises(UsageError, match=r"no file is left to send in .*keys.*\.env"):
        job_folder([tmp_path / "keys"], tmp_path)


@pytest.mark.parametrize(("name", "level"), [("b.log", "WARNING"), ("__pycache__/c", "INFO")])
async def test_a_python_caller_is_warned_of_a_visible_file_that_is_left_out(
    tmp_path, caplog, name, level
):
    tree(tmp_path, {".gitignore": "*.log\n__pycache__", "a": "1", name: "2"})
    with caplog.at_level("INFO", "askmesh"):
        await folder_of({"project": tmp_path})
    assert [record.levelname for record in caplog.records] == [level]
