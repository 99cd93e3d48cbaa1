import hashlib
import os
import random
import shutil
from pathlib import Path

import pytest

from askmesh.errors import Missing, Outage, Unavailable
from askmesh.limits import MIB
from askmesh.planes.blobs import integrity
from tests.support.blossom import PlainBlossom
from tests.support.disks import zero_half
from tests.support.hubs import ALICE, reserved_port
from tests.support.websites import refusing, website

LARGE = random.Random(0).randbytes(5 * MIB)
DATA = LARGE[: 2 * MIB + 1]


@pytest.fixture
async def server():
    server = PlainBlossom()
    async with website(server.handle) as server.url:
        yield server


@pytest.mark.parametrize("data", [LARGE[:20_000], LARGE], ids=["small", "large"])
async def test_damage_in_the_cache_is_mended_between_two_uses(hub, store, data):
    async with store(hub.blossom_url) as blobs:
        body, name = await blobs.put(data), await blobs.put_public(data)
        for get in (lambda: blobs.get(body), lambda: blobs.get_public(name)):
            await get()
            zero_half(await get())
            assert (await get()).read_bytes() == data


async def test_a_large_file_in_steady_use_is_read_once_in_a_while(hub, store, monkeypatch):
    async def reads_in_three_uses(trusted_s):
        monkeypatch.setattr(integrity, "TRUSTED_S", trusted_s)
        reads.clear()
        for _ in range(3):
            await blobs.get(body)
        return len(reads)

    reads, digest = [], hashlib.file_digest
    async with store(hub.blossom_url) as blobs:
        body = await blobs.put(LARGE)
        monkeypatch.setattr(hashlib, "file_digest", lambda *args: reads.append(1) or digest(*args))
        assert (await reads_in_three_uses(0), await reads_in_three_uses(3600)) == (3, 1)


async def test_a_file_is_on_the_disk_before_it_has_its_name(hub, store, monkeypatch):
    synced, named, fsync, replace = set(), [], os.fsync, Path.replace

    def noting_fsync(descriptor):
        fsync(descriptor)
        synced.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))

    def noting_replace(path, target):
        named.append((path.stat().st_ino, path.stat().st_size) in synced)
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(Path, "replace", noting_replace)
    async with store(hub.blossom_url, keys=ALICE) as alice, store(hub.blossom_url) as bob:
        await bob.get(await alice.put(DATA))
    assert named == [True] * 3


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("harm", [zero_half, Path.unlink])
async def test_whoever_has_the_bytes_restores_the_hubs_copy(hub, store, tmp_path, harm, in_parts):
    async with store(hub.blossom_url, keys=ALICE) as alice, store(hub.blossom_url) as bob:
        body = await alice.put(DATA, in_parts=in_parts)
        for holder, other, home in [(alice, bob, "nowhere"), (bob, alice, ALICE.public[:8])]:
            shutil.rmtree(tmp_path / home, ignore_errors=True)
            for path in (tmp_path / "hub" / "blobs").iterdir():
                harm(path)
            with pytest.raises(Missing):
                await other.get(body)
            assert not await other.restore(body)
            assert await holder.restore(body)
            assert await other.read(body) == DATA


async def test_only_a_damaged_part_is_deleted_and_sent_again(server, store):
    async with store(server.url, keys=ALICE) as alice, store(server.url) as bob:
        body = await alice.put(DATA, in_parts=True)
        name = next(iter(server.blobs))
        server.blobs[name], server.requests = bytes(len(server.blobs[name])), []
        assert await alice.restore(body)
        assert (server.requests.count("DELETE"), server.requests.count("PUT")) == (1, 1)
        assert await bob.read(body) == DATA


@pytest.mark.parametrize("failure", ["cache lost", "server down", "no deleting"])
async def test_a_put_mends_what_a_restore_could_not(server, store, impatient, failure):
    async with store(server.url, keys=ALICE) as alice, store(server.url, keys=ALICE) as other:
        body = await alice.put(DATA)
        server.blobs[body.blob.sha256] = bytes(body.blob.size)
        if failure == "cache lost":
            zero_half(await other.get(body))
            assert not await other.restore(body)
        else:
            server.refuse = {
                "server down": lambda _: 503,
                "no deleting": lambda request: 405 if request.method == "DELETE" else None,
            }[failure]
            with pytest.raises(Unavailable):
                await other.restore(body)
            server.refuse = lambda _: None
        assert await alice.put(DATA) == body
    async with store(server.url) as bob:
        assert await bob.read(body) == DATA


async def test_a_hash_alone_restores_nothing(server, store):
    async with store(server.url) as blobs:
        body = await blobs.put(DATA)
        server.requests.clear()
        for change in ({"key": "0" * 64}, {"sha256": "0" * 64}, {"part_chunks": 1}):
            blob = body.blob.model_copy(update=change)
            assert not await blobs.restore(body.model_copy(update={"blob": blob}))
    assert server.requests == []


async def test_bytes_are_cached_though_their_upload_fails(server, store, tmp_path, impatient):
    server.refuse = lambda _: 507
    async with store(server.url, keys=ALICE) as blobs:
        with pytest.raises(Outage, match="507"):
            await blobs.put(DATA)
    assert [path.read_bytes() for path in (tmp_path / ALICE.public[:8]).glob("[!.]*")] == [DATA]


@pytest.mark.parametrize(
    ("status", "is_missing", "is_outage"),
    [(410, True, False), (401, True, False), (503, False, True), (None, True, True)],
)
async def test_a_blob_is_missing_unless_a_busy_server_may_have_it(
    server, store, impatient, status, is_missing, is_outage
):
    async with store(server.url, keys=ALICE) as alice:
        body = await alice.put(DATA)
    server.blobs, server.requests = {}, []
    dead = f"http://127.0.0.1:{reserved_port()}"
    async with refusing(status, "no") as url, store(server.url, url if status else dead) as bob:
        with pytest.raises(Unavailable) as raised:
            await bob.get(body)
    assert isinstance(raised.value, Missing) == is_missing == (server.requests == ["GET"])
    assert isinstance(raised.value, Outage) == is_outage
