"""A mesh on a server that outlives its founder's disk."""

import asyncio
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from askmesh import Client, membership
from askmesh.errors import Unavailable
from askmesh.home import Home
from askmesh.node.hub.server import Hub
from askmesh.settings.file import update_toml
from askmesh.settings.hub import HubSettings
from askmesh.trading.buyer import watcher
from tests.support.cli import COUNT, cli, finish, start
from tests.support.hubs import reserved_port

LOOP = '(module (memory (export "memory") 1) (func (export "_start") (loop (br 0))))'


async def test_a_founder_restored_from_its_key_finds_its_members_again(tmp_path):
    first, friend, restored = (Home(tmp_path / name) for name in ("first", "friend", "restored"))
    async with Hub(HubSettings(listen="127.0.0.1:0"), tmp_path / "hub", lambda _: None) as hub:
        await membership.found(first, "founder", [hub.relay_url], [], None)
        async with Client(first.path) as client:
            ticket = membership.invite(
                client._trader.services.members, client._session.settings.mesh, 60
            )
            await membership.join(friend, str(ticket), "friend")
        restored.create(first.keys)
        await membership.found(restored, "again", [hub.relay_url], [], None)
        async with Hub(HubSettings(listen="127.0.0.1:0"), tmp_path / "new", lambda _: None) as new:
            update_toml(restored.config, {"mesh": {"relays": [new.relay_url]}})
            async with Client(restored.path) as client:  # an empty relay proves nothing
                await client.connected()
        update_toml(restored.config, {"mesh": {"relays": [hub.relay_url]}})
        async with Client(restored.path) as client:
            await membership.recover(
                client._trader.services.members, first.keys, client._session.settings.mesh
            )
            assert list(client._trader.services.members.roster.members.values()) == [
                "founder",
                "friend",
            ]


async def test_a_hub_beside_other_servers_takes_only_proofs_made_out_to_it(tmp_path):
    home = Home(tmp_path)
    relays, blossom = ["ws://hub:1", "wss://other.example"], ["http://hub:1"]
    await membership.found(home, None, relays, blossom, "hub:1")
    assert home.read_settings().hub.url == "http://hub:1"


@pytest.mark.parametrize("keeper", ["a command", "a node"])
async def test_a_member_hands_the_roster_back_to_a_founder_restored_from_an_old_copy(
    tmp_path, keeper
):
    server, friend, former = await hub_home(tmp_path), tmp_path / "friend", tmp_path / "former"

    async def names(home):
        return {peer["name"] for peer in (await cli(home, "peers", "--json")).json}

    async with AsyncExitStack() as nodes:
        async with running_node(server):
            for home in (friend, former):
                await cli(home, "join", (await cli(server, "invite")).text, "--name", home.name)
            if keeper == "a node":
                await nodes.enter_async_context(running_node(friend))
        shutil.copytree(server, tmp_path / "copy")
        async with running_node(server):
            await cli(server, "peers", "remove", "former")
            while "former" in await names(friend):
                await asyncio.sleep(0.05)
        shutil.rmtree(server)
        (tmp_path / "copy").rename(server)
        async with running_node(server), asyncio.timeout(30):
            if keeper == "a command":
                await cli(friend, "run", COUNT, "--to", "server")
            while "former" in await names(server):
                await asyncio.sleep(0.05)
            assert "you were removed" in (await cli(former, "run", COUNT)).stderr


@asynccontextmanager
async def running_node(home):
    node = await start(home, "node", "--json")
    try:
        assert await node.stdout.readline()
        yield
    finally:
        node.terminate()
        await finish(node)


async def test_a_member_who_is_removed_stops_waiting_for_its_job(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "_OFFLINE_CHECK_S", 0.1)
    server, friend = await hub_home(tmp_path), tmp_path / "friend"
    async with running_node(server):
        await cli(friend, "join", (await cli(server, "invite")).text, "--name", "friend")
        async with Client(friend) as client:
            job = await client.submit_run(LOOP.encode(), fuel=10**13)
            await job.accepted()
            await cli(server, "peers", "remove", "friend")
            with pytest.raises(Unavailable, match="you were removed"):
                await asyncio.wait_for(job.result(), 30)


async def hub_home(folder):
    address = f"127.0.0.1:{reserved_port()}"
    await cli(folder / "server", "init", "--name", "server", "--hub", address)
    return folder / "server"
