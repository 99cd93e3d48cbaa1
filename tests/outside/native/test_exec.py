"""`askmesh exec` as people use it: a laptop that buys from a server, each with its own home."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from askmesh import BlockingClient, UsageError
from tests.support.function_jobs import add_cloudpickle
from tests.support.hubs import free_port
from tests.support.native import write
from tests.support.package_index import package_index

ROOT = Path(__file__).parents[3]


class Mesh:
    def __init__(self, folder, index):
        self.laptop, self.server, self.index = folder / "laptop", folder / "server", index
        (wheels := folder / "wheels").mkdir()
        for wheel in ROOT.glob(".cache/wheels/polars*"):  # the others there vary by machine
            shutil.copy(wheel, wheels)
        self._env = index.variables(folder) | {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "UV_FIND_LINKS": str(wheels),
        }

    def start(self, *arguments, home=None, stderr=subprocess.PIPE):
        command = [sys.executable, "-Pm", "askmesh", "--home", home or self.laptop, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        return subprocess.Popen(command, env=self._env, text=True, **pipes)

    def run(self, *arguments, home=None, stdin="", status=0):
        with self.start(*arguments, home=home) as process:
            stdout, stderr = process.communicate(stdin)
        assert process.returncode == status and "askmesh/cli" not in stderr, stderr
        return stdout, stderr


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    address = f"127.0.0.1:{free_port()}"
    with package_index() as index:
        mesh = Mesh(tmp_path_factory.mktemp("mesh"), index)
        mesh.run("init", "--hub", address, "--native", home=mesh.server)
        with mesh.start("node", "--json", "--tethered", home=mesh.server, stderr=None) as node:
            assert node.stdout.readline()
            mesh.run("join", mesh.run("invite", home=mesh.server)[0].strip())
            yield mesh


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listing(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def test_ffmpeg_converts_a_folder_and_the_bad_input_is_named(mesh):
    write(Path("talks/old/broken.wav"), "no sound")
    for name, seconds in (("talks/a; b.wav", 1), ("talks/old/long.wav", 5), ("./-y.wav", 1)):
        tone = ["-f", "lavfi", "-i", f"sine=d={seconds}"]
        subprocess.run(["ffmpeg", "-v", "error", *tone, name], check=True)
    convert = ("--", "ffmpeg", "-v", "error", "-i", "{}", "{.}.mp3")
    _, said = mesh.run("exec", "--each", "talks/", "./-y.wav", "--out", "mp3", *convert, status=1)
    assert listing("mp3") == ["-y.mp3", "talks/a; b.mp3", "talks/old/long.mp3"]
    assert Path("mp3/-y.mp3").read_bytes().startswith(b"ID3")
    assert "Not completed: talks/old/broken.wav" in said


def test_a_script_with_a_header_reads_parquet_with_polars(mesh):
    make = "import polars; polars.DataFrame({'n': [1, 2, 39]}).write_parquet('sales.parquet')"
    mesh.run("exec", "--with", "polars", "--out", ".", "--", "python", "-c", make)
    script = """# /// script
# dependencies = ["polars"]
# ///
import sys, polars
print(polars.read_parquet(sys.argv[1])["n"].sum())"""
    write(Path("total.py"), script)
    total, _ = mesh.run("exec", "--file", "sales.parquet", "--", "total.py", "sales.parquet")
    assert total == "42\n"


def test_a_project_runs_unchanged_with_its_package_its_pins_and_its_tools(mesh):
    for version in ("1.0", "2.0"):
        mesh.index.add_wheel("pinned", version)
    metadata = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["pinned==1.0"]'
    write(Path("pyproject.toml"), metadata)
    write(Path("src/mine/__init__.py"), "from pinned import VERSION")
    write(Path("tools/say"), '#!/bin/sh\necho "$@" > said').chmod(0o755)
    train = "import mine, subprocess, sys; subprocess.run(['tools/say', mine.VERSION, *sys.argv])"
    write(Path("train.py"), train)
    mesh.run("exec", "--project", ".", "--out", "out", "--", "train.py", "--epochs", "40")
    assert listing("out") == ["said"]
    assert Path("out/said").read_text() == "1.0 train.py --epochs 40\n"


def test_a_job_is_followed_live_left_and_collected(mesh):
    script = "for n in 1 2 3 4 5 6 7 8; do echo step $n; sleep 1; done; echo done > end"
    job = mesh.run("exec", "--detach", "--", "sh", "-c", script)[0].strip()
    with mesh.start("logs", job, "--follow") as follower:
        assert follower.stdout.readline() == "step 1\n"
        follower.send_signal(signal.SIGINT)
    output, _ = mesh.run("get", job, "--out", "out")
    assert output.splitlines() == [f"step {n}" for n in range(1, 9)]
    assert listing("out") == ["end"]


def test_files_and_inputs_keep_their_times_which_a_key_ignores(mesh):
    def date(*names):
        for day, name in enumerate(names):
            os.utime(write(Path(name), name), (0, day * 86_400))

    show = ("--project", "p", "--", "stat", "-c%Y", "a", "b")
    date("p/b", "first", "p/a", "second")
    assert mesh.run("exec", "--key", "k", *show)[0].split() == ["172800", "0"]
    each = ("--each", "first", "second", *show, "{}")
    times = ["172800", "0", "86400", "172800", "0", "259200"]
    assert mesh.run("exec", "--key", "e", *each)[0].split() == times
    assert mesh.run("get", mesh.run("exec", "--detach", *each)[0].strip())[0].split() == times
    date("second", "first", "p/a", "p/b", "p/logs/.hidden")
    assert "nothing more is paid" in mesh.run("exec", "--key", "k", *show)[1]
    assert mesh.run("exec", "--key", "e", *each)[0].split() == times


@pytest.mark.parametrize("each", [(), ("--each", "given")])
def test_a_file_that_a_job_keeps_private_comes_back_private(mesh, each):
    write(Path("given"), "1"), write(Path("out/closed"), "old").chmod(0o600)
    script = "echo > open; echo > closed; umask 077; echo > key; echo > /out/go; chmod +x /out/go"
    mesh.run("exec", *each, "--out", "out", "--force", "--", "sh", "-c", script, "sh", "{}")
    modes = {path.name: path.stat().st_mode & 0o777 for path in Path("out").iterdir()}
    assert modes == {"open": 0o644, "closed": 0o600, "key": 0o600, "go": 0o700}


def test_private_inputs_and_what_lies_in_a_private_folder_stay_private(mesh):
    for name in ("shared", "input"):
        write(Path(name), name).chmod(0o600)
    script = 'gzip shared "$1"; mkdir -m 700 closed; echo > closed/inner'
    given = ("--file", "shared", "--each", "input", "--out", "out")
    mesh.run("exec", *given, "--", "sh", "-c", script, "sh", "{}")
    modes = {name: Path("out", name).stat().st_mode & 0o777 for name in listing("out")}
    assert modes == dict.fromkeys(["closed/inner", "input.gz", "shared.gz"], 0o600)


def test_a_packed_git_repository_works_there_and_back(mesh):
    make = "git init -q r; cd r; git -c user.name=a -c user.email=a@b commit -qm One --allow-empty"
    mesh.run("exec", "--out", "out", "--", "sh", "-c", f"{make}; git gc -q")
    log = ("git", "log", "--format=%s")
    assert subprocess.check_output(log, cwd="out/r") == b"One\n"
    said, notes = mesh.run("exec", "--file", "out/r/.git", "--out", "none", "--", *log)
    assert said == "One\n" and "No file was made" in notes


@pytest.mark.parametrize("each", [(), ("--each", "p/input")])
def test_a_folder_whose_files_stay_behind_is_there_and_a_new_one_comes_back(mesh, each):
    write(Path("p/logs/.gitkeep"), ""), write(Path("p/input"), "")
    script = ("sh", "-c", "test -d logs && mkdir -p a/b /out/c __pycache__", "sh", "{}")
    mesh.run("exec", "--project", "p", *each, "--out", "out", "--", *script)
    assert sorted(map(str, Path("out").rglob("*"))) == ["out/a", "out/a/b", "out/c"]


def test_new_files_come_back_with_their_times_and_replacements_in_their_order(mesh):
    def dates(text):
        script = f"echo {text} | tee a z; touch -d@200 a; touch -d@100 z"
        mesh.run("exec", "--out", "out", "--force", "--", "sh", "-c", script)
        return [Path("out", name).stat().st_mtime_ns for name in "za"]

    assert dates("first") == [100 * 10**9, 200 * 10**9]
    built_ns = write(Path("built"), "from the first").stat().st_mtime_ns
    z_ns, a_ns = dates("second")
    assert built_ns < z_ns < a_ns


def test_what_a_job_writes_is_newer_than_a_file_from_a_clock_that_runs_ahead(mesh):
    os.utime(write(Path("p/ahead"), "1"), (0, 4 * 10**9))
    os.utime(write(Path("p/old"), "1"), (0, 10**9))
    script = "touch made; ls -tr; find . -type f -mtime +1"
    said = mesh.run("exec", "--project", "p", "--", "sh", "-c", script)[0]
    assert said.split() == ["old", "ahead", "made", "./old"]


def test_a_command_and_a_function_have_their_callers_time_zone(mesh, monkeypatch):
    monkeypatch.setitem(mesh._env, "TZ", "JST-9")
    assert mesh.run("exec", "--", "date", "-d@0", "+%H")[0] == "09\n"
    assert mesh.run("exec", "--env", "TZ=UTC", "--", "date", "-d@0", "+%H")[0] == "00\n"
    add_cloudpickle(mesh.index)
    call = f"""import askmesh, datetime
with askmesh.Executor(home={str(mesh.laptop)!r}) as pool:
    print(pool.submit(datetime.datetime.fromtimestamp, 0).result().hour)"""
    assert subprocess.check_output([sys.executable, "-c", call], env=mesh._env) == b"9\n"


def test_a_job_whose_reader_has_left_is_cancelled(mesh):
    with mesh.start("exec", "--", "sh", "-c", "while :; do echo tick; sleep .2; done") as process:
        assert process.stdout.readline() == "tick\n"
        process.stdout.close()
    assert json.loads(mesh.run("jobs", "--json")[0])[0]["status"] == "cancelled"


def test_a_standard_error_that_was_cut_says_so(mesh):
    flood = ("--", "sh", "-c", "seq 20000 >&2")
    assert "[the last 65,536 bytes of standard error]" in mesh.run("exec", *flood)[1]
    said = mesh.run("exec", "--each", write(Path("in"), "x"), *flood)[1]
    assert "[the last 4,096 bytes of standard error for in]" in said


def test_a_compiled_program_travels_and_no_shell_reads_its_arguments(mesh):
    source = "#include <stdio.h>\nint main(int n, char **a) { puts(a[1]); return 3; }"
    subprocess.run(["cc", "-o", "tool", write(Path("tool.c"), source)], check=True)
    result = json.loads(mesh.run("exec", "--json", "--", "./tool", "$HOME; *", status=1)[0])
    assert (result["output"], result["exit_code"]) == ("$HOME; *\n", 3)


def test_a_built_program_comes_back_ready_to_run(mesh):
    write(Path("src/a.c"), "int main() { return 7; }")
    mesh.run("exec", "--file", "src", "--out", "one", "--", "sh", "-c", "cc src/a.c; ln -s a.out b")
    mesh.run("exec", "--each", "src", "--out", "each", "--", "cc", "{}", "-o", "{//}/{#}")
    assert [subprocess.call(one) for one in ("one/a.out", "one/b", "each/src/1")] == [7, 7, 7]
    assert not Path("one/b").is_symlink()


def test_numbers_hold_under_a_key_and_detached_and_each_row_has_its_inputs_id(mesh):
    def rows(*arguments):
        return list(map(json.loads, mesh.run(*arguments, "--json")[0].splitlines()))

    def numbered(*options):
        return mesh.run("exec", "--each", "in", "--json", *options, "--", "echo", "{#}", "{/}")[0]

    for name in "bc":
        write(Path("in", name), name)
    numbered("--key", "numbered")
    write(Path("in/a"), "a")
    live = list(map(json.loads, numbered("--key", "numbered").splitlines()))
    batch = json.loads(numbered("--detach"))["id"]
    detached = rows("get", batch)
    assert [row["id"] for row in detached] == [f"{batch}-{n}" for n in range(3)]
    assert [row["id"] for row in live] == [f"{live[0]['id'][:32]}-{n}" for n in range(3)]
    for found in (live, detached):
        assert [row["output"] for row in found] == ["1 a\n", "2 b\n", "3 c\n"]
        assert mesh.run("get", found[2]["id"])[0] == "3 c\n"


def test_input_variables_and_keys_work_as_in_run(mesh):
    options = ("--input", "-", "--env", "A=b=c", "--key", "once")
    command = ("exec", *options, "--", "sh", "-c", "cat; echo $A; date +%N")
    first, again = (mesh.run(*command, stdin="in ")[0] for _ in range(2))
    assert first.startswith("in b=c\n") and again == first


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.txt -- wc", "unexpected argument a.txt"),
        ("--each a.txt", "no command"),
        ("--each a.txt --input a.txt -- wc", "no --input"),
        ("--each a.txt -- {}", "cannot be the program"),
        ("--each -- gzip ::: a.txt", "GNU parallel's :::"),
        ("--python 2.7 -- true", "--python"),
    ],
)
def test_a_wrong_call_names_its_cause(mesh, arguments, cause):
    write(Path("a.txt"), "")
    assert cause in mesh.run("exec", *arguments.split(), status=2)[1]


def test_small_inputs_share_jobs_in_fresh_folders_and_a_large_one_goes_alone(mesh):
    inputs = [b"x" * n for n in (*range(40), 300_000, 1, 1)]
    command = ["sh", "-c", "ls; wc -c; touch left"]
    with BlockingClient(mesh.laptop) as client:
        results = list(client.exec_each(command, inputs, files={"shared": "text"}))
    assert [one.output for one in results] == [b"shared\n%d\n" % len(data) for data in inputs]
    jobs = [one.id[:32] for one in results]
    assert len(set(jobs)) < len(jobs) and jobs.count(jobs[40]) == 1


def test_an_input_from_outside_the_working_folder_stays_inside_its_own(mesh, monkeypatch):
    outside = write(Path("data/a.txt").absolute(), "text")
    monkeypatch.chdir(write(Path("work/other"), "").parent)
    mesh.run("exec", "--each", "../data", "--out", "out", "--", "cp", "{}", "{.}.copy")
    assert listing("out") == [str(outside.with_suffix(".copy")).lstrip("/")]


def test_a_retry_from_another_folder_gives_a_mended_input_its_first_name(mesh, monkeypatch):
    file = write(Path("data/a.txt"), "bad").absolute()
    _, said = mesh.run("exec", "--each", "data", "--", "grep", "-H", "good", "{}", status=1)
    batch = said.partition("Batch ")[2][:8]
    file.write_text("good")
    monkeypatch.chdir(write(Path("work/other"), "").parent)
    mesh.run("retry", batch)
    assert mesh.run("get", batch)[0].strip() == "data/a.txt:good"


def test_an_input_that_times_out_keeps_its_output_so_far(mesh):
    with BlockingClient(mesh.laptop) as client:
        (result,) = client.exec_each(["sh", "-c", "cat; sleep 99"], ["so far"], timeout_s=5)
    assert (result.error.code, result.output) == ("timeout", b"so far")


def test_a_keyed_rerun_pays_only_for_new_inputs_and_keeps_the_versions(mesh):
    mesh.index.add_wheel("moving", "1.0")
    with BlockingClient(mesh.laptop) as client:
        (first,) = client.exec_each(["moving"], ["a"], packages=["moving"], key="k")
        mesh.index.add_wheel("moving", "2.0")
        shutil.rmtree(mesh.server.parent / ".cache/askmesh/environments/resolved")
        assert client.exec(["moving"], packages=["moving"]).output == b"2.0\n"
        rerun = list(client.exec_each(["moving"], ["a", "b"], packages=["moving"], key="k"))
    assert [one.output for one in (first, *rerun)] == [b"1.0\n"] * 3
    assert [one.reused for one in rerun] == [True, False]


def test_packages_that_conflict_stop_a_batch_once(mesh):
    with BlockingClient(mesh.laptop) as client, pytest.raises(UsageError, match="No solution"):
        list(client.exec_each(["true"], ["a", "b"], packages=["polars<1", "polars>2"]))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (b"#!/bin/sh\r\necho hi\r\n", "'./job.sh' has Windows line endings"),
        (b"#!/opt/no/sh\n", "no interpreter for './job.sh', which starts with '#!/opt/no/sh'"),
    ],
)
def test_a_script_whose_interpreter_is_missing_is_not_called_missing_itself(mesh, script, words):
    Path("job.sh").write_bytes(script)
    assert words in mesh.run("exec", "--", "./job.sh", status=1)[1]


def test_a_detached_batch_of_commands_is_collected_with_its_files(mesh):
    for n in range(40):
        write(Path(f"notes/{n}.txt"), f"note {n}")
    batch, _ = mesh.run("exec", "--each", "notes", "--detach", "--", "cp", "{}", "{.}.copy")
    mesh.run("get", batch.strip(), "--out", "copies")
    copies = [Path(f"copies/notes/{n}.copy").read_text() for n in range(40)]
    assert copies == [f"note {n}" for n in range(40)]
