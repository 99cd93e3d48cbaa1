"""What goes into a native job and what comes back, alone and in a batch."""

import asyncio
import random
import stat

import pytest

from askmesh.errors import Invalid
from askmesh.executors.native.jobs import Command
from askmesh.limits import MIB
from askmesh.protocol.packs import pack
from tests.support.native import files, python, text, write


async def test_a_large_input_passes_through_whole(run, tmp_path):
    data = random.Random(1).randbytes(5 * MIB)
    (path := tmp_path / "input").write_bytes(data)
    for stdin in (data, path):
        ending = await run(Command(["tee", "/out/copy"], stdin=stdin))
        assert (bytes(ending.stdout), files(ending)) == (data, {"copy": data})
    assert text(await run(Command(["true"], stdin=data))) == ""


async def test_made_and_changed_files_come_back(run):
    script = b"#!/bin/sh\nprintf new > d/changed; touch same; printf 1 > made; printf 2 > /out/o"
    given = pack([("go", script), ("same", b"s"), ("d/changed", b"old")])
    ending = await run(Command(["./go"]), files=given, executable={"go"})
    assert files(ending) == {"d/changed": b"new", "made": b"1", "o": b"2"}


async def test_links_and_pipes_stay_behind_and_closed_files_come_back(run, tmp_path):
    secret = write(tmp_path / "kept/secret", "x")
    script = f"""cd /out; ln -s {secret} a; ln -s {secret.parent} b; ln -s /etc/passwd c; mkfifo d
        mkdir e; printf 1 > e/f; chmod 0 e/f e /out"""
    ending = await run(script)
    assert files(ending) == {"e/f": b"1"}
    assert secret.read_text() == "x"
    assert ending.stderr.endswith(b"do not come back: '/out/a', '/out/b', '/out/c'\n")


async def test_a_link_within_the_folders_comes_back_as_a_copy(run):
    script = """mkdir v1; printf 1 > v1/lib.1; ln -s lib.1 v1/lib; ln -s v1 last
        ln -s /in/given /out/g
        ln -s . v1/loop; ln -s self self; ln -s .. up; ln -s gone dangling"""
    ending = await run(script, files=pack([("given", b"g")]))
    copies = dict.fromkeys(("v1/lib.1", "v1/lib", "last/lib.1", "last/lib"), b"1")
    assert files(ending) == copies | {"g": b"g"}
    assert ending.stderr.endswith(b": 'dangling', 'last/loop', 'self', 'up', 'v1/loop'\n")


async def test_an_empty_folder_never_takes_the_place_of_a_file(run):
    folders = "mkdir -p res /out/res /out/done logs /out/logs both/deep /out/both"
    ending = await run(f"{folders}; touch res/a done /out/logs/a")
    assert set(files(ending)) == {"res/a", "done", "logs/a", "both/deep"}
    assert sum(stat.S_ISDIR(mode) for mode, _ in ending.stats) == 1


async def test_files_that_do_not_come_back_are_not_kept_open(run):
    ending = await run("mkdir .mypy_cache; cd .mypy_cache; seq 8300 | xargs truncate -s 300K")
    assert (ending.exit_code, files(ending)) == (0, {})


async def test_the_copy_of_a_file_in_a_private_folder_is_private(run):
    ending = await run("mkdir -m 700 closed; echo > closed/key; ln -s closed/key link")
    assert [mode for mode, _ in ending.stats] == [0o600, 0o600]


async def test_executable_files_are_named_also_if_only_their_mode_changed(run):
    script = "echo 1 > a; echo 2 > /out/a; echo 3 > plain; chmod +x a given; ln -s a link; touch go"
    ending = await run(script, files=pack([("given", b"g"), ("go", b"")]), executable={"go"})
    assert set(files(ending)) == {"a", "in/a", "given", "link", "plain"}
    modes = {path: mode for path, (mode, _) in zip(files(ending), ending.stats, strict=True)}
    assert {path for path in modes if modes[path] == 0o755} == {"in/a", "given", "link"}


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("for _ in range(1100): os.mkdir('deep'); os.chdir('deep')\nopen('f', 'w')", "longer than"),
        ("open(b'\\xff', 'w')", "not UTF-8"),
        ("open('sparse', 'w').truncate(300 << 20)", "more than 256 MiB"),
    ],
)
async def test_a_file_that_cannot_come_back_is_named(runner, job, code, reason):
    first, second = await runner.run(job(python(f"import os; open('ok', 'w')\n{code}"), "ls"))
    assert files(first) == {"ok": b""}
    assert reason in first.left_out
    assert (text(second), second.left_out) == ("", None)


@pytest.mark.parametrize(
    "command",
    [python("import time; print('now'); time.sleep(100)"), "(echo now; sleep 100) | cut -c1-"],
)
async def test_output_streams_while_the_job_runs(runner, job, command):
    stop, seen = asyncio.Event(), bytearray()

    def on_output(index, stream, chunk):
        assert (index, stream) == (0, "stdout")
        seen.extend(chunk)
        if seen == b"now\n":
            stop.set()

    (ending,) = await runner.run(job(command), on_output=on_output, stop=stop)
    assert ending.limit == "stopped"


async def test_a_failing_item_stops_no_other(runner, job):
    items = (
        "echo why >&2; exit 3",
        "kill -TERM $$",
        Command(["no-such"]),
        Command(["/in"]),
        "true",
    )
    endings = await runner.run(job(*items))
    assert [(e.exit_code, e.signal, e.started) for e in endings] == [
        *(
            (3, None, True),
            (None, 15, True),
            (127, None, False),
            (126, None, False),
            (0, None, True),
        )
    ]
    assert endings[0].stderr == b"why\n"
    assert b"no-such" in endings[2].stderr


async def test_an_item_finds_nothing_that_another_left(runner, job, tmp_path):
    tool = write(tmp_path / "shown/tool", "x")
    look = """find /in /out /tmp ~ /dev/shm -printf '%p %m\n' | sort; cat d/* e/*
        set /proc/[0-9]*; echo $#"""
    mess = """for d in /in /out /tmp ~ /dev/shm; do mkdir $d/x; touch $d/x/y; chmod 0 $d/x; done
        printf A > d/a; rm d/b; ln -s /tmp d/b; chmod 700 e; setsid sleep 100 & chmod 0 /out /in"""
    shared = pack([("d/a", b"a"), ("d/b", b"b"), ("e/c", b"c")])
    own = Command(["cat", "-", "e/c", "own"], b"0", pack([("e/c", b"1"), ("own", b"2")]))
    endings = await runner.run(job(look, mess, look, own, look, files=shared, mounts=[tool.parent]))
    assert text(endings[0]) == text(endings[2]) == text(endings[4])
    assert text(endings[0]).endswith("abc2\n")
    assert text(endings[3]) == "012"


async def test_a_batch_keeps_each_items_output_and_files_apart(runner, job):
    endings = await runner.run(job(*(f"echo {n} | tee f{n}" for n in range(100))))
    assert [(text(e), files(e)) for e in endings] == [
        (f"{n}\n", {f"f{n}": b"%d\n" % n}) for n in range(100)
    ]


async def test_a_command_is_looked_for_inside_the_sandbox(run, tmp_path):
    (tool := write(tmp_path / "shown/tool", "#!/bin/sh")).chmod(0o755)
    env = {"PATH": str(tool.parent)}
    assert (await run(Command(["tool"]), env=env, mounts=[tool.parent])).started
    assert not (await run(Command(["tool"]), env=env)).started
    assert not (await run(Command([str(tool)]))).started
    assert not (await run(Command(["cd"]))).started


@pytest.mark.parametrize(
    "command", [Command([]), Command(["a\0"]), Command(["true"], files=pack([("../a", b"")]))]
)
async def test_a_malformed_command_is_refused(run, command):
    with pytest.raises(Invalid):
        await run(command)
