"""A script's pure-Python packages are resolved by its buyer, and become one body."""

import shutil
from pathlib import Path

import pytest

from askmesh.client.bundled_packages import BUNDLED
from askmesh.client.tasks import wasm_draft
from askmesh.errors import Unavailable, UsageError
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import PACKAGES
from askmesh.protocol.packs import unpack_files
from tests.support.files import tree
from tests.support.package_index import buyers_index


class InlineUploads:
    def __init__(self):
        self.sent = []
        self.on_slow = print

    async def put(self, data):
        self.sent.append(data)
        return Body.inline(data.read_bytes() if isinstance(data, Path) else data)

    put_unchanging = put

    async def all_nodes_have(self, feature, **_):
        return True


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with buyers_index(tmp_path, monkeypatch) as server:
        yield server


def header(*requirements):
    return f"# /// script\n# dependencies = {list(requirements)}\n# ///\n"


async def task_of(source="", uploads=None, **options):
    Path("job.py").write_text(source)
    return (await wasm_draft(uploads or InlineUploads(), "job.py", options)).task


def installed(task):
    paths = unpack_files(task.packages.data)
    return [path.partition(".dist-info")[0] for path in paths if path.endswith("/METADATA")]


async def test_only_what_the_runtime_lacks_is_sent(index):
    index.add_wheel("tidy", "1.0", ["part", "pandas>=2", "six", "dll; sys_platform == 'linux'"])
    index.add_wheel("tidy", "2.0", ["numpy<2"])
    index.add_wheel("part", "1.0")
    index.add_wheel("part", "1.0", tag="cp39-abi3-manylinux2014_x86_64")
    index.add_wheel("dll", "1.0", tag="cp39-abi3-manylinux2014_x86_64")
    index.add_wheel("six", "99.0")
    task = await task_of(header("tidy"))
    assert installed(task) == ["part-1.0", "tidy-1.0"]
    assert PACKAGES in task.needs.features


async def test_one_set_is_one_body_whoever_fetches_it_and_is_fetched_once(index):
    index.add_wheel("tidy", "1.0")
    first = await task_of(packages=["tidy"])
    shutil.rmtree("cache")
    shutil.rmtree("uv")
    assert (await task_of(header("tidy"))).packages == first.packages
    index.requests.clear()
    assert (await task_of(packages=["tidy"])).packages == first.packages
    assert index.requests == []


async def test_a_users_settings_for_uvs_output_change_nothing(index, tmp_path, monkeypatch):
    index.add_wheel("tidy", "1.0")
    flags = ("generate-hashes", "emit-index-url", "emit-find-links", "emit-build-options")
    flags += ("emit-marker-expression", "emit-index-annotation", "no-strip-extras")
    (tmp_path / "uv.toml").write_text("[pip]\n" + "".join(f"{flag} = true\n" for flag in flags))
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    assert installed(await task_of(packages=["tidy"])) == ["tidy-1.0"]


async def test_a_header_of_bundled_packages_makes_a_plain_job_with_no_index(index):
    source = header("pandas>=2", "Scikit_Learn", "pywin32; os_name == 'nt'")
    task = await task_of(source.replace("# dep", "# requires-python = '==3.12.*'\n# dep"))
    assert (task.packages, task.needs.features, index.requests) == (None, (), [])


async def test_a_project_brings_its_dependencies_and_its_source_folder(index):
    index.add_wheel("tabulate", "0.1")
    files = {"requirements.txt": "tabulate<0.2\nnumpy", "src/own/__init__.py": "", "a/job.py": ""}
    project = tree(Path("project"), files)
    task = (await wasm_draft(InlineUploads(), project / "a/job.py", {"project": project})).task
    assert installed(task) == ["tabulate-0.1"]
    assert (task.script_path, task.env) == ("a/job.py", {"PYTHONPATH": "/in/src"})


async def test_a_wheel_must_have_the_hash_that_the_project_gives(index):
    index.add_wheel("tidy", "1.0")
    project = tree(Path("project"), {"requirements.txt": f"tidy==1.0 --hash=sha256:{'a' * 64}"})
    with pytest.raises(UsageError, match="Hash mismatch"):
        await task_of(project=project)


@pytest.mark.parametrize("wanted", ["fast", "tidy"])
async def test_native_code_gets_the_exec_command_and_not_an_old_release(index, wanted):
    index.add_wheel("fast", "0.1")
    index.add_wheel("fast", "2.0", tag="cp39-abi3-manylinux2014_x86_64")
    index.add_wheel("tidy", "1.0", ["fast"])
    with pytest.raises(UsageError, match="fast has native code") as raised:
        await task_of(packages=[wanted], uploads=(uploads := InlineUploads()))
    assert raised.value.advice.endswith(f"askmesh exec --with {wanted} -- job.py")
    assert uploads.sent == []


@pytest.mark.parametrize("wanted", ["numpy<2", "old"])
async def test_a_conflict_with_a_built_in_package_names_its_version(index, wanted):
    index.add_wheel("old", "1.0", ["numpy<2"])
    with pytest.raises(UsageError) as raised:
        await task_of(packages=[wanted])
    told = f"{raised.value.message} {raised.value.advice}"
    assert f"numpy {BUNDLED['numpy']} built in" in told
    assert "askmesh exec" in told


async def test_no_package_is_built_here(index, tmp_path):
    index.add_sdist("source", "1.0", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UsageError, match="source"):
        await task_of(packages=["source"])
    assert not (tmp_path / "ran").exists()


async def test_an_index_that_fails_is_not_the_callers_fault(index):
    index.status = 503
    with pytest.raises(Unavailable, match="cannot be reached") as raised:
        await task_of(packages=["tidy"])
    assert "index-password" not in raised.value.message


@pytest.mark.parametrize(
    ("name", "content", "command"),
    [
        ("job.sh", "echo 1", "exec -- ./job.sh"),
        ("my tool", "#!/bin/sh", "exec -- './my tool'"),
        ("tool", "\x7fELF", "exec -- ./tool"),
        ("job.py", "import os\nimport polars as pl", "exec --with polars -- job.py"),
    ],
)
async def test_a_native_program_gets_the_exec_command_before_any_upload(
    index, name, content, command
):
    Path(name).write_text(content)
    with pytest.raises(UsageError) as raised:
        await wasm_draft(uploads := InlineUploads(), name, {"files": {"data": b"1"}})
    assert (raised.value.advice, uploads.sent) == (f"Run it natively: askmesh {command}", [])


async def test_an_import_that_may_not_run_or_is_the_jobs_own_is_let_through(index):
    assert (await task_of('"""\nimport polars\n"""\ntry:\n import torch\nexcept: pass')).runtime
    assert (await task_of("import polars", files={"polars.py": ""})).runtime


async def test_python_values_get_advice(mesh_client):
    with pytest.raises(UsageError, match="not function") as raised:
        await mesh_client.run(lambda x: x)
    assert "Executor" in raised.value.advice
    with pytest.raises(UsageError, match="not int"):
        await mesh_client.run(b"(module)", 1)
    with pytest.raises(UsageError, match="not int"):
        await mesh_client.run(b"(module)", files={"a": 1})
    for each in (mesh_client.map(b"(module)", [1, 2]), mesh_client.map(b"(module)", [{"a": 1}])):
        with pytest.raises(UsageError, match="an input is bytes, text or a Path"):
            await anext(each)
