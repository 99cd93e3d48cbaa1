import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from aiohttp import web

from askmesh import membership
from askmesh.home import Home
from askmesh.mesh_session import open_members
from askmesh.node.doctor import probe, relays
from askmesh.node.doctor.run_checks import examine
from askmesh.planes.relay.pool import RelayPool
from askmesh.protocol.nostr.events import Kind
from askmesh.settings.file import update_toml
from tests.support.cli import cli
from tests.support.hubs import ALICE, hub_in, note, reserved_port
from tests.support.model import ModelServer
from tests.support.relays import ScriptedRelay
from tests.support.websites import refusing, website


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(relays, "LINGER_S", 0)


@pytest.fixture
def members():
    return {ALICE.public}


@pytest.fixture
async def hub(tmp_path, members):
    async with hub_in(tmp_path, members) as hub:
        yield hub


@pytest.fixture
async def home(tmp_path, hub):
    home = Home(tmp_path / "home")
    home.create(ALICE)
    await membership.found(home, "alice", [hub.relay_url], [hub.blossom_url], None)
    async with open_members(home, home.read_settings()) as members:
        members.found({ALICE.public: "alice", "0" * 64: "other"})
    return home


async def findings(home, **changes):
    update_toml(home.config, changes)
    found = [check for check in await examine(home) if not check.ok]
    assert all(check.advice for check in found)
    return [f"{check.part}: {check.message} {check.advice}" for check in found]


class Working(ScriptedRelay):
    async def on_event(self, event):
        if reason := self.objection(event):
            return await self.say("OK", event.id, False, reason)
        self.stored.append(event)
        return await super().on_event(event)

    def objection(self, event):
        return None


class NoEphemeralKinds(Working):
    def objection(self, event):
        return "blocked: not here" if event.kind == Kind.MESSAGE else None


class SmallEvents(Working):
    def objection(self, event):
        return "invalid: too long" if len(event.content) > 8000 else None


class SmallFrames(Working):
    max_size = 16_000


class Slow(Working):
    def objection(self, event):
        return "rate-limited: easy" if len(self.taken) >= 60 else None


class FewSubscriptions(Working):
    async def on_request(self, name, filters):
        if len(self.subscriptions) >= 5:
            return await self.say("CLOSED", name, "error: too many")
        return await super().on_request(name, filters)


class ClosesSubscriptions(Working):
    async def on_request(self, name, filters):
        await super().on_request(name, filters)
        await self.say("CLOSED", name, "error: idle")


class Forgetful(ScriptedRelay):
    pass


class Swallows(Working):
    async def on_event(self, event):
        self.stored.append(event)
        await self.say("OK", event.id, True, "")


class OnlyNotices(Working):
    async def on_event(self, event):
        await self.say("NOTICE", "pay first")


@pytest.mark.parametrize(
    ("relay", "expected"),
    [
        (NoEphemeralKinds, "refuses kinds 28810: blocked: not here"),
        (SmallEvents, "refuses an event of 60 KiB: invalid: too long"),
        (SmallFrames, "refuses an event of 60 KiB: it hangs up"),
        (Slow, "of a burst of 100 events, so jobs will be slow: rate-limited: easy"),
        (FewSubscriptions, "allows 5 subscriptions, not 8"),
        (ClosesSubscriptions, "closes open subscriptions: error: idle"),
        (Forgetful, "does not keep receipts"),
        (Swallows, "but passes none on"),
        (OnlyNotices, 'it gives no answer, with the notice "pay first"'),
    ],
)
async def test_it_names_the_limit_of_a_relay_that_is_in_the_way(home, monkeypatch, relay, expected):
    if relay is Swallows:
        monkeypatch.setattr(relays, "DELIVERY_WAIT_S", 0.1)
    if relay is OnlyNotices:
        monkeypatch.setattr(probe, "VERDICT_WAIT_S", 0.5)
    async with relay() as running:
        (found,) = await findings(home, mesh={"relays": [running.url]})
    assert expected in found


async def test_a_working_mesh_passes_and_keeps_its_offer_and_roster(home, hub):
    async with RelayPool([hub.relay_url], ALICE) as pool, ModelServer() as model:
        await pool.publish(offer := note(kind=Kind.OFFER, age_s=100))
        update_toml(home.config, {"models": {"default": model.table()}})
        ran = await cli(home.path, "doctor", "--json")
        assert await pool.query([{"kinds": [int(Kind.OFFER)]}]) == [offer]
        assert len(await pool.query([{"kinds": [int(Kind.ROSTER)]}])) == 1
    assert (ran.code, ran.json["ok"]) == (0, True)
    parts = [check["part"] for check in ran.json["checks"]]
    assert parts == ["settings", "relay", "blossom", "clock", "model"]


async def test_a_wrong_setting_is_a_finding_with_status_one(home):
    home.config.write_text("[node]\nslot = 4\n")
    ran = await cli(home.path, "doctor")
    assert ran.code == 1
    assert "FAIL" in ran.text
    assert "the nearest known key is slots" in ran.text


async def test_a_home_without_a_mesh_is_told_how_to_get_one(tmp_path):
    (check,) = await examine(Home(tmp_path / "new"))
    assert "askmesh init" in check.advice


async def test_it_finds_a_readable_key_and_missing_servers(home):
    home.key_file.chmod(0o644)
    found = await findings(home, mesh={"relays": [], "blossom": []})
    for finding, advice in zip(found, ["mesh.relays", "mesh.blossom", "chmod 600"], strict=True):
        assert advice in finding


async def test_a_removed_member_learns_it_from_both_halves_of_the_hub(home, members):
    members.clear()
    relay, blobs = await findings(home)
    assert "refuses you: restricted: not a member" in relay
    assert "403 not a member" in blobs


async def test_it_finds_every_dead_server(home):
    dead = f"http://127.0.0.1:{reserved_port()}"
    found = await findings(
        home,
        mesh={"relays": [dead], "blossom": [dead]},
        models={
            "a": {"url": dead, "model": "m"},
            "b": {"url": dead, "model": "m", "key_env": "NO_KEY"},
        },
        payments={"mints": [dead]},
    )
    assert [each.partition(":")[0] for each in found] == [
        "relay",
        "blossom",
        "model",
        "model",
        "mint",
    ]
    assert "NO_KEY" in found[3]


async def test_it_finds_a_blob_server_that_takes_no_encrypted_bytes(home):
    async with refusing(415, "images only") as url:
        (found,) = await findings(home, mesh={"blossom": [url]})
    assert "415 images only" in found
    assert "application/octet-stream" in found


async def test_it_finds_a_mint_without_hash_locks(home):
    async def info(_):
        return web.json_response({"nuts": {str(nut): {"supported": True} for nut in (7, 9, 12)}})

    async with website(info) as url:
        (found,) = await findings(home, payments={"mints": [url]})
    assert "lacks NUT-14" in found


@pytest.mark.parametrize(("offset_s", "words"), [(500, "s behind"), (-500, "s ahead of")])
async def test_it_finds_a_wrong_clock(home, offset_s, words):
    async def dated(_):
        return web.Response(headers={"Date": formatdate(time.time() + offset_s, usegmt=True)})

    async with website(dated) as url:
        found = await findings(home, mesh={"blossom": [url]})
    assert found[-1].startswith("clock: ")
    assert words in found[-1]


async def test_an_mcp_tool_that_is_dropped_for_its_schema_is_named(home):
    script = str(Path(__file__).parents[1] / "support" / "mcp_server.py")
    sound = {"command": sys.executable, "args": [script]}
    servers = {"a": sound, "b": sound | {"env": {"BROKEN_SCHEMA": "1"}}}
    [found] = await findings(home, agent={"mcp": servers})
    assert found.startswith("mcp: left out b__odd: ")
