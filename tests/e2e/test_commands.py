"""The command line, as processes."""

import asyncio
import hashlib
import json
import signal
import sys
from contextlib import suppress

import psutil

from tests.support.cli import COUNT, ECHO, cli, finish, start, until
from tests.support.hubs import reserved_port
from tests.support.model import ModelServer, Say, call
from tests.support.programs import SPIN, WRITER


def written(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


async def test_a_job_goes_from_run_to_a_verified_receipt(mesh, tmp_path):
    data = b"\xff\x00\x1b[2J\r\n"
    ran = await cli(mesh.home, "run", ECHO, "--input", "-", "--budget", "50sat", stdin=data)
    assert (ran.code, ran.stdout) == (0, data)
    job = (await cli(mesh.home, "jobs", "--json")).json[0]["id"]
    got, tree, receipt = await asyncio.gather(
        cli(mesh.home, "get", job[:8].upper(), "--json"),
        cli(mesh.home, "tree", job[:8]),
        cli(mesh.home, "receipt", job[:8]),
    )
    digest = hashlib.sha256(data).hexdigest()
    assert (got.json["output"], got.json["output_sha256"]) == (None, digest)
    assert digest[:12] in tree.text and "node-" in tree.text
    saved = written(tmp_path, "reçu 1.json", receipt.text.replace("\n", "\r\n").encode("utf-16"))
    forged = written(tmp_path, "forged.json", receipt.stdout.replace(b'"depth": 0', b'"depth": 1'))
    good, bad = await asyncio.gather(
        cli(tmp_path / "none", "verify", saved, "--replay"),
        cli(tmp_path / "none", "verify", forged),
    )
    assert (good.code, bad.code, "result.depth" in bad.stderr) == (0, 1, True)
    assert not (tmp_path / "none").exists()


async def test_a_detached_job_can_be_watched_and_cancelled(mesh, tmp_path):
    job = (await cli(mesh.home, "run", written(tmp_path, "spin.wat", SPIN), "--detach")).text
    watching = await start(mesh.home, "watch", job, "--json")
    assert json.loads(await watching.stdout.readline())["type"] == "started"
    assert (await cli(mesh.home, "cancel", job, "--json")).json["status"] == "cancelled"
    assert (await finish(watching)).code == 1


async def test_ctrl_c_cancels_an_attached_job(mesh, tmp_path):
    running = await start(mesh.home, "run", written(tmp_path, "spin.wat", SPIN), "--json")
    assert b"running on" in await running.stderr.readline()
    running.send_signal(signal.SIGINT)
    ran = await finish(running)
    assert (ran.code, ran.json["status"]) == (1, "cancelled")


async def test_output_files_never_overwrite_silently(mesh, tmp_path):
    command = ("run", written(tmp_path, "writer.wat", WRITER), "--out", tmp_path)
    mine = written(tmp_path, "a.txt", b"mine")
    refused = await cli(mesh.home, *command)
    assert (refused.code, mine.read_bytes(), "--force" in refused.stderr) == (1, b"mine", True)
    assert ((await cli(mesh.home, *command, "--force")).code, mine.read_bytes()) == (0, b"hi")


async def test_map_prints_one_result_a_line_in_order(mesh, tmp_path):
    for n in range(30):
        written(tmp_path, f"{n:02} é.txt", b"word " * n)
    written(tmp_path, ".env", b"a secret")
    ran = await cli(mesh.home, "map", COUNT, tmp_path, "--json", "--", "--not-ours")
    assert [json.loads(line)["output"] for line in ran.text.splitlines()] == [
        f"{n}\n" for n in range(30)
    ]


async def test_a_blob_comes_back_by_its_hash(mesh):
    digest = (await cli(mesh.home, "blob", "put", COUNT)).text
    assert digest == hashlib.sha256(COUNT.read_bytes()).hexdigest()
    assert (await cli(mesh.nodes[0].home, "blob", "get", digest)).stdout == COUNT.read_bytes()


async def test_a_mistake_gets_its_cause_and_status_2(mesh, tmp_path):
    written(tmp_path, "config.toml", b"\xef\xbb\xbf[node]\r\nslotz = 2\r\n")
    mistakes = {
        "node.slotz; the nearest known key is slots": (tmp_path, "node"),
        "in no mesh yet": (tmp_path / "new", "jobs"),
        "cannot read nothing.wasm": (mesh.home, "run", "nothing.wasm"),
        "with --input": (mesh.home, "run", COUNT, "forgotten.txt"),
        "cannot read nsec1…": (mesh.home, "run", "nsec1secret"),
        "already running": (mesh.nodes[0].home, "node"),
        "no job has an id": (mesh.home, "get", "zz"),
    }
    results = await asyncio.gather(*(cli(*command) for command in mistakes.values()))
    for cause, ran in zip(mistakes, results, strict=True):
        assert (ran.code, cause in ran.stderr) == (2, True), ran.stderr


async def run_demo(*arguments):
    """Gives its output, and the processes that it started."""
    demo = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "askmesh", "demo", *arguments, stdout=asyncio.subprocess.PIPE
    )
    started, reading = set(), asyncio.create_task(demo.stdout.read())
    parent = psutil.Process(demo.pid)
    while not reading.done():
        with suppress(psutil.NoSuchProcess):
            started |= set(parent.children(recursive=True))
        await asyncio.wait([reading], timeout=0.05)
    assert await demo.wait() == 0
    return reading.result(), started


async def test_the_demo_counts_a_text_and_leaves_no_process(tmp_path):
    text = written(tmp_path, "text.txt", "naïve  words\r\nhere ".encode() * 1000)
    output, started = await run_demo(text)
    assert b"counted 3000 words" in output and b"Verified 7 receipt" in output
    assert len(started) >= 4
    assert not [one for one in started if one.is_running() and one.status() != "zombie"]


async def test_the_demo_lets_a_model_decide(tmp_path):
    def script(seen):
        if not seen.observations:
            asks = [
                {"executor": "wasm", "module": "count.wat", "input_file": f"part-{n}.txt"}
                for n in "1234"
            ]
            return Say("Count the words of each part.", [("sub_ask", ask) for ask in asks])
        if len(seen.observations) == 4:
            counts = (json.loads(text)["output"].strip() for text in seen.observations)
            return call("calc", expression="+".join(counts))
        return seen.observations[-1]

    async with ModelServer(script) as model:
        config = written(tmp_path, "model.toml", model.toml().encode())
        output, _ = await run_demo(
            written(tmp_path, "t.txt", b"a b " * 50), "--config", config, "--json"
        )
    agent = json.loads(output)["agent"]
    assert (agent["output"], len(agent["children"]), len(model.requests)) == ("100", 4, 3)


async def test_the_testnet_command_describes_itself_and_stops_whole(tmp_path):
    testnet = await start(tmp_path, "testnet", "--nodes", "2")
    await until((tmp_path / "testnet.json").exists)
    nodes = json.loads((tmp_path / "testnet.json").read_text())["nodes"]
    assert (await cli(tmp_path, "run", COUNT, "--to", nodes[1]["name"], "--json")).json[
        "seller"
    ] == nodes[1]["pubkey"]
    testnet.terminate()
    assert (await finish(testnet)).code == 0
    assert not any(psutil.pid_exists(node["pid"]) for node in nodes)


async def test_a_mesh_is_founded_joined_and_left(tmp_path):
    server, laptop, thief = (tmp_path / name for name in ("server", "laptop", "thief"))
    port = reserved_port()
    assert (
        "Next:" in (await cli(server, "init", "--hub", f"127.0.0.1:{port}", "--name", "box")).stderr
    )
    node = await start(server, "node", "--json")
    try:
        await node.stdout.readline()
        ticket, stale = (
            (await cli(server, "invite")).text,
            (await cli(server, "invite", "--expires", "0")).text,
        )
        assert (
            await cli(laptop, "join", f" '{ticket[:50]}\r\n{ticket[50:]}'", "--name", "lap top")
        ).code == 0
        used, expired = await asyncio.gather(
            cli(thief, "join", ticket), cli(tmp_path / "late", "join", stale)
        )
        assert (used.code, "has been used" in used.stderr) == (1, True)
        assert (expired.code, "expired" in expired.stderr) == (1, True)
        assert (await cli(laptop, "run", COUNT, "--input", "-", stdin=b"a b")).text == "2"
        peers = (await cli(laptop, "peers", "--json")).json
        assert {peer["name"]: peer["online"] for peer in peers} == {"box": True, "lap top": False}

        nsec = (await cli(laptop, "key", "export")).stdout
        assert (await cli(tmp_path / "copy", "key", "import", stdin=nsec)).code == 0
        assert (await cli(tmp_path / "copy", "key", "show", "--json")).json["pubkey"] == peers[1][
            "pubkey"
        ]
        assert (laptop / "secret.key").stat().st_mode & 0o777 == 0o600

        assert (await cli(laptop, "peers", "remove", "box")).code == 2
        assert (await cli(server, "peers", "remove", "Lap Top")).code == 0
        removed = await cli(laptop, "run", COUNT)
        assert (removed.code, "you were removed" in removed.stderr) == (1, True)
    finally:
        node.terminate()
        await finish(node)
