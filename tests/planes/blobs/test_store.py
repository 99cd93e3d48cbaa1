import asyncio
import hashlib
import os
import random
import time
import tracemalloc

import pytest
from aiohttp import web

from askmesh.errors import Invalid, StorageError, Unavailable, UsageError
from askmesh.limits import DAY_S, MAX_BODY_BYTES, MAX_INLINE_BYTES, MIB, RECEIPT_LIFE_S
from askmesh.planes.blobs.address_guard import is_public
from tests.support.disks import files_limited_to
from tests.support.hubs import ALICE, BOB, STRANGER, hub_in, reserved_port
from tests.support.websites import refusing, website

DATA = random.Random(0).randbytes(65_500)


@pytest.fixture
async def body(hub, store):
    async with store(hub.blossom_url, keys=ALICE) as blobs:
        return await blobs.put(DATA)


@pytest.fixture
def sealed(body, tmp_path):
    return (tmp_path / "hub" / "blobs" / body.blob.sha256).read_bytes()


def files_in(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def with_blob(body, **changes):
    return body.model_copy(update={"blob": body.blob.model_copy(update=changes)})


def serving(content, requests=None, **options):
    async def handler(request):
        if requests is not None:
            requests.append(request)
        return web.Response(body=content, **options)

    return website(handler)


def redirecting(to):
    return serving(b"", status=302, headers={"Location": to})


@pytest.mark.parametrize("size", [0, MAX_INLINE_BYTES, MAX_INLINE_BYTES + 1, MIB, 2 * MIB + 1])
async def test_bytes_and_files_come_back_whole_on_another_machine(hub, store, tmp_path, size):
    data, file = random.Random(size).randbytes(size), tmp_path / "é file"
    file.write_bytes(data)
    async with store(hub.blossom_url, keys=ALICE) as alice, store(hub.blossom_url) as bob:
        body = await alice.put(file)
        assert body == await alice.put(data)
        assert (body.blob is None) == (size <= MAX_INLINE_BYTES)
        assert await bob.read(body) == data


async def test_the_server_sees_neither_the_bytes_nor_their_hash(body, sealed, tmp_path):
    held = b"".join(p.read_bytes() for p in (tmp_path / "hub").rglob("*") if p.is_file())
    assert sealed in held
    for secret in (DATA[:32], body.sha256.encode(), body.blob.key.encode()):
        assert secret not in held


async def test_the_same_bytes_are_uploaded_once_even_by_a_later_process(hub, store, body, tmp_path):
    stored = tmp_path / "hub" / "blobs" / body.blob.sha256
    before = stored.stat().st_ino
    async with store(hub.blossom_url, keys=ALICE) as blobs:
        assert await blobs.put(DATA) == body
    assert stored.stat().st_ino == before


async def test_a_file_is_read_once_so_a_change_cannot_split_hash_from_cipher(hub, store, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writing = asyncio.create_task(asyncio.to_thread(pipe.write_bytes, DATA))
    async with store(hub.blossom_url, keys=ALICE) as alice, store(hub.blossom_url) as bob:
        assert await bob.read(await alice.put(pipe)) == DATA
    await writing


async def test_memory_stays_flat_for_a_large_file(hub, store, tmp_path):
    with (file := tmp_path / "large").open("wb") as large:
        large.truncate(48 * MIB)
    async with store(hub.blossom_url, keys=ALICE) as alice, store(hub.blossom_url) as bob:
        tracemalloc.start()
        fetched = await bob.get(await alice.put(file))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert fetched.stat().st_size == 48 * MIB
    assert peak < 20 * MIB


async def test_knowing_a_hash_does_not_open_the_cache(hub, store, body):
    async with store(hub.blossom_url) as blobs:
        await blobs.get(body)
        with pytest.raises(Unavailable, match="or the key is not"):
            await blobs.get(with_blob(body, key="0" * 64))
        with pytest.raises(Unavailable, match="404"):
            await blobs.get_public(body.sha256)


async def test_a_body_that_lies_about_its_content_is_refused(hub, store, body):
    async with store(hub.blossom_url) as blobs:
        with pytest.raises(Unavailable, match="do not match their hash"):
            await blobs.get(body.model_copy(update={"sha256": "0" * 64}))
        with pytest.raises(Invalid, match="size"):
            await blobs.get(with_blob(body, size=10**12))


async def test_many_gets_of_one_body_download_it_once(store, body, sealed):
    requests = []
    async with serving(sealed, requests) as url, store(url) as blobs, store(url) as neighbour:
        paths = await asyncio.gather(*(blobs.get(body) for _ in range(10)))
        assert {*paths} == {await neighbour.get(body)}
    assert len(requests) == 1


async def test_two_copies_are_kept_and_either_serves(store, tmp_path):
    async with hub_in(tmp_path / "1") as one, hub_in(tmp_path / "2") as two:
        async with hub_in(tmp_path / "3") as three:
            dead = f"http://127.0.0.1:{reserved_port()}"
            urls = [dead, one.blossom_url, two.blossom_url, three.blossom_url]
            async with store(*urls, keys=ALICE) as blobs:
                body = await blobs.put(DATA)
        copies = sorted(tmp_path.glob("?/hub/blobs/*"))
        assert [copy.parts[-4] for copy in copies] == ["1", "2"]
        copies[0].unlink()
        async with store(*urls) as blobs:
            assert await blobs.read(body) == DATA


async def test_an_upload_outlasts_a_restart_of_the_server(store, tmp_path):
    address = f"127.0.0.1:{reserved_port()}"
    async with store(f"http://{address}") as blobs:
        putting = asyncio.create_task(blobs.put(DATA))
        await asyncio.sleep(0.05)
        async with hub_in(tmp_path, listen=address):
            assert (await putting).size == len(DATA)


@pytest.mark.parametrize("status", [402, 413, 415, 429])
async def test_a_refusal_is_reported_and_the_next_server_is_tried(hub, store, impatient, status):
    async with refusing(status, "not here") as one, refusing(415, "images only") as two:
        async with store(one, two) as blobs:
            with pytest.raises(Unavailable) as raised:
                await blobs.put(DATA)
        assert f"{one}: {status} not here" in raised.value.message
        assert f"{two}: 415 images only" in raised.value.message
        async with store(one, two, hub.blossom_url) as blobs:
            assert (await blobs.put(DATA)).blob


@pytest.mark.parametrize("answer", [b"<html>Welcome</html>", b'{"sha256": "00"}', b"[]", b""])
async def test_an_upload_needs_a_descriptor_of_the_same_blob(store, answer):
    async with serving(answer) as url, store(url) as blobs:
        with pytest.raises(Unavailable, match="does not describe"):
            await blobs.put(DATA)


@pytest.mark.parametrize("fault", ["page", "long", "short", "flipped", "empty"])
async def test_wrong_bytes_are_never_cached(hub, store, body, sealed, tmp_path, fault):
    wrong = {
        "page": b"<html>Log in</html>",
        "long": sealed * 40,
        "short": sealed[:-1],
        "flipped": bytes([sealed[0] ^ 1]) + sealed[1:],
        "empty": b"",
    }[fault]
    async with serving(wrong) as url:
        async with store(url) as blobs:
            with pytest.raises(Unavailable, match="bytes"):
                await blobs.get(with_blob(body, servers=()))
            with pytest.raises(Unavailable, match="do not match their hash"):
                await blobs.get_public(body.blob.sha256)
        assert files_in(tmp_path / BOB.public[:8]) == []
        async with store(url, hub.blossom_url) as blobs:
            assert await blobs.read(body) == DATA


async def test_a_redirect_is_followed_without_credentials(store, body, sealed):
    requests = []
    async with (
        serving(sealed, requests) as cdn,
        redirecting(f"{cdn}/blob") as url,
        store(url, cdn) as blobs,
    ):
        assert await blobs.read(body) == DATA
    assert [(each.path, each.headers.get("Authorization")) for each in requests] == [
        ("/blob", None)
    ]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
async def test_neither_a_peer_nor_a_redirect_reaches_a_private_address(store, body, sealed, host):
    requests = []
    async with serving(sealed, requests) as private:
        private = private.replace("127.0.0.1", host)
        async with redirecting(f"{private}/blob") as url, store(url) as blobs:
            with pytest.raises(Unavailable) as raised:
                await blobs.get(with_blob(body, servers=(private,)))
    assert raised.value.message.count("public address") == 2
    assert requests == []


@pytest.mark.parametrize("to", ["/again", "file:///nothing", "http://[", ""])
async def test_endless_or_broken_redirects_end(store, body, impatient, to):
    async with redirecting(to) as url, store(url) as blobs:
        with pytest.raises(Unavailable):
            await blobs.get(with_blob(body, servers=("", "ftp://x", "http://", "http://[", "\x1b")))


def test_only_addresses_on_the_internet_are_public():
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1
        192.0.0.192 255.255.255.255 :: ::1 fe80::1%lo fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1
        ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1"""
    assert not [address for address in private.split() if is_public(address)]
    assert all(map(is_public, ["11.0.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"]))


async def test_a_full_disk_is_a_storage_error_and_leaves_nothing(hub, store, body, tmp_path):
    async with store(hub.blossom_url) as blobs:
        for call in (blobs.get(body), blobs.put(DATA)):
            with files_limited_to(20_000), pytest.raises(StorageError, match="cannot write"):
                await call
        assert files_in(tmp_path / BOB.public[:8]) == []
        assert await blobs.read(body) == DATA


async def test_a_cancelled_download_leaves_nothing(store, body, tmp_path):
    asked = asyncio.Event()

    async def stalls(_):
        asked.set()
        await asyncio.Event().wait()

    async with website(stalls) as url, store(url) as blobs:
        getting = asyncio.create_task(blobs.get(body))
        await asked.wait()
        getting.cancel()
        await asyncio.wait([getting])
    assert files_in(tmp_path / BOB.public[:8]) == []


async def test_the_cache_keeps_to_its_size_and_age_and_mends_itself(hub, store, tmp_path):
    folder = tmp_path / BOB.public[:8]
    async with store(hub.blossom_url, cache_bytes=3 * len(DATA)) as blobs:
        bodies = [await blobs.put(DATA + bytes([n])) for n in range(12)]
        assert len(files_in(folder)) == 5  # all are in use, so they may take up to twice the room
        for name in files_in(folder):
            os.utime(folder / name, (0, time.time() - 32 * DAY_S))
        path = await blobs.get(bodies[0])
        assert files_in(folder) == [path.name]
        path.write_bytes(b"cut short by a power failure")
        assert await blobs.read(bodies[0]) == DATA + b"\0"


async def test_a_result_can_be_restored_for_as_long_as_its_receipt_waits(hub, store, tmp_path):
    folder = tmp_path / BOB.public[:8]
    async with store(hub.blossom_url) as blobs:
        body = await blobs.put(DATA)
        for name in (*files_in(folder), ".swept"):
            os.utime(folder / name, (0, time.time() - RECEIPT_LIFE_S))
        await blobs.put(DATA + b"later")
        assert await blobs.restore(body)


async def test_public_blobs_are_named_by_their_hash_and_need_membership(hub, store):
    async with store(hub.blossom_url, keys=ALICE) as alice, store(hub.blossom_url) as bob:
        for data in (b"", b"plain"):
            assert await alice.put_public(data) == hashlib.sha256(data).hexdigest()
            assert (await bob.get_public(hashlib.sha256(data).hexdigest())).read_bytes() == data
    async with store(hub.blossom_url, keys=STRANGER) as stranger:
        with pytest.raises(Unavailable, match="403 not a member"):
            await stranger.put(bytes(5 * MIB))


async def test_wrong_calls_are_usage_errors(store, tmp_path):
    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_BODY_BYTES + 1)
    async with store() as blobs:
        for path, cause in [
            (huge, "over the limit"),
            (tmp_path / "no", "read"),
            (tmp_path, "read"),
        ]:
            with pytest.raises(UsageError, match=cause):
                await blobs.put(path)
        with pytest.raises(UsageError, match="64 lowercase"):
            await blobs.get_public("../secret")
        with pytest.raises(Unavailable, match="no blob server is configured"):
            await blobs.put(DATA)
    with pytest.raises(UsageError, match="not a blob server's address"):
        store("ws://127.0.0.1:1")
