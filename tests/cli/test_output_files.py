"""`--out` loses none of the user's files."""

import pytest

from askmesh import AskmeshError
from askmesh.cli.output_files import save_files
from askmesh.protocol.file_modes import FileStat
from tests.support.disks import files_limited_to
from tests.support.files import tree


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_disk_replaces_nothing(tmp_path):
    tree(tmp_path, {"a": "mine", "b": "mine"})
    with files_limited_to(1000), pytest.raises(AskmeshError, match="cannot write"):
        save_files({"a": b"new", "b": bytes(5000)}, tmp_path, force=True, job_id="0" * 32)
    assert contents(tmp_path) == {"a": b"mine", "b": b"mine"}


@pytest.mark.parametrize("name", ["folder", "a/below", "away/b"])
def test_one_file_with_no_place_stops_all(tmp_path, name):
    out = tree(tmp_path / "out", {"a": "mine", "folder/c": "mine"})
    (out / "away").symlink_to(tmp_path)
    with pytest.raises(AskmeshError) as caught:
        save_files({"a": b"new", name: b"new"}, out, force=True, job_id="0" * 32 + "-7")
    assert "get 00000000-7 --out" in caught.value.advice
    assert contents(tmp_path) == {"a": b"mine", "c": b"mine"}


def test_a_replaced_file_keeps_its_mode(tmp_path):
    (tree(tmp_path, {"run.sh": "old"}) / "run.sh").chmod(0o700)
    save_files({"run.sh": b"new"}, tmp_path, force=True, job_id="0" * 32)
    assert contents(tmp_path) == {"run.sh": b"new"}
    assert (tmp_path / "run.sh").stat().st_mode & 0o777 == 0o700


def test_a_job_cannot_plant_a_hook_in_the_users_repository(tmp_path):
    hook = ".git/hooks/pre-commit"
    tree(tmp_path, {".git/HEAD": "mine"})
    with pytest.raises(AskmeshError, match="from where git runs code"):
        save_files(
            {"a": b"new", hook: b"new"},
            tmp_path,
            force=True,
            job_id="",
            stats={hook: FileStat(0o755)},
        )
    assert contents(tmp_path) == {"HEAD": b"mine"}
    for _ in range(2):
        save_files({"clone/.git/config": b"new"}, tmp_path, force=False, job_id="")
    assert contents(tmp_path) == {"HEAD": b"mine", "config": b"new"}


def test_a_result_changes_no_mode_in_git_and_its_folders_give_way_to_files(tmp_path):
    tree(tmp_path, {".git/hooks/pre-commit": "same", "d": "mine"})
    hook, stats = tmp_path / ".git/hooks/pre-commit", {".git/hooks/pre-commit": FileStat(0o755)}
    files = {".git/hooks/pre-commit": b"same", "f": b"new"}
    save_files(files, tmp_path, force=False, job_id="", stats=stats, empty_folders=["d/e", "g"])
    assert not hook.stat().st_mode & 0o111 and (tmp_path / "g").is_dir()
    assert contents(tmp_path) == {"pre-commit": b"same", "d": b"mine", "f": b"new"}
