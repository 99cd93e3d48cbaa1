"""Blobs that a hub loses or damages, and caches that rot, on a real mesh."""

import random
import shutil

import pytest
from dulwich.objects import Blob

from askmesh import Testnet
from askmesh.errors import StorageError
from tests.support.cli import COUNT, ECHO, cli, until
from tests.support.context import step
from tests.support.disks import zero_half
from tests.support.files import tree
from tests.support.programs import chain, wasm_child

WORDS = b"one two three four " * 60_000


@pytest.fixture
async def net(tmp_path):
    async with Testnet(1, home=tmp_path) as net:
        yield net


def large_files(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 20_000]
    assert files
    return files


async def delete_hub(net):
    await net.hub.stop()
    shutil.rmtree(net.home / "hub")
    await net.hub.start()


async def damage_hub(net):
    for path in large_files(net.home / "hub" / "blobs"):
        zero_half(path)


def has_finished(node):
    return "job completed" in node.log.read_text()


@pytest.mark.parametrize("mishap", [delete_hub, damage_hub])
async def test_a_seller_uploads_a_lost_result_again(net, mishap):
    data = random.Random(1).randbytes(3_000_000)
    async with net.client() as client:
        job_id = (await client.submit_run(ECHO, data)).id
        await client.attach(job_id).accepted()
        client._trader.buyer_driver.close()  # so that it does not collect a quick result
    await until(lambda: has_finished(net.nodes[0]))
    await mishap(net)
    got = await cli(net.home, "get", job_id)
    assert (got.code, got.stdout == data) == (0, True), got.stderr


async def test_a_parent_uploads_the_lost_result_of_its_child_again(net):
    text = "a long input " * 5000
    async with net.client() as client:
        plan = chain(1, wasm_child(input=text))
        job_id = (await client.submit_agent("Go.", plan=plan, depth=1)).id
        await client.attach(job_id).accepted()
        client._trader.buyer_driver.close()
    await until(lambda: "agent job completed" in net.nodes[0].log.read_text())
    await damage_hub(net)
    assert (await cli(net.home, "get", job_id, "--json")).json["children"][0]["output"] == text


async def lose_every_blob(net):
    """At the hub, and in each cache."""
    await net.nodes[0].stop()
    for path in large_files(net.home):
        if "blobs" in path.parts:
            path.unlink()
    await net.nodes[0].start()


def stored_packs(client):
    query = "SELECT count(DISTINCT sha256) FROM conversation_packs"
    return client._trader.services.store.db.execute(query).fetchone()[0]


async def test_a_conversation_keeps_its_large_files_when_every_blob_is_lost(net, tmp_path):
    project, rest = tmp_path / "project", "large\n" * 900_000
    tree(project, {"large": f"1\n{rest}", "other": "other"})

    def turn(old, new):
        return {"conversation": "talk", "plan": [step("edit_file", path="large", old=old, new=new)]}

    async with net.client() as client:
        await client.agent("", project=project, **turn("1", "2"))
    await lose_every_blob(net)
    async with net.client() as client:
        handle = await client.submit_agent("", **turn("2", "3"))
        assert (await handle.result()).files == {"large": f"3\n{rest}".encode()}
        old, new = (Blob.from_string(f"{line}\n{rest}".encode()).id for line in (1, 3))
        assert b"index %b..%b" % (old, new) in (await handle.patch()).diff
        assert stored_packs(client) == 2
        client._trader.services.store.db.execute("UPDATE conversation_packs SET data = 'rot'")
    await lose_every_blob(net)
    async with net.client() as client:
        with pytest.raises(StorageError, match="files of conversation talk are damaged"):
            await client.submit_agent("", **turn("3", "4"))


async def test_a_damaged_input_is_uploaded_again_by_its_buyer(net):
    async with net.client() as client:
        assert (await client.run(COUNT, WORDS)).output == b"240000\n"
        shutil.rmtree(net.nodes[0].home / "blobs")
        await damage_hub(net)
        assert (await client.run(COUNT, WORDS)).output == b"240000\n"


async def test_an_input_that_rots_in_the_sellers_cache_gives_no_wrong_count(net):
    async with net.client() as client:
        assert (await client.run(COUNT, WORDS)).output == b"240000\n"
        for path in large_files(net.nodes[0].home / "blobs"):
            zero_half(path)
        assert (await client.run(COUNT, WORDS)).output == b"240000\n"


async def test_a_large_input_and_its_result_travel_in_parts(net):
    async with net.client() as client:
        handle = await client.submit_run(ECHO, WORDS * 3)
        assert (await handle.result()).output == WORDS * 3
        assert client._trader.buyer_driver.find(handle.id).order.needs.features == ("parts",)
    assert max(path.stat().st_size for path in large_files(net.home / "hub" / "blobs")) < 2**21
