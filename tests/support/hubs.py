"""A hub on loopback, events to give it, and a client that speaks raw frames."""

import asyncio
import json
import socket
import time
from contextlib import asynccontextmanager

from websockets.asyncio.client import connect

from askmesh.node.hub.server import Hub
from askmesh.protocol.nostr import nip42
from askmesh.protocol.nostr.events import sign
from askmesh.protocol.nostr.keys import Keys
from askmesh.settings.hub import HubSettings

ALICE, BOB, STRANGER = (Keys(bytes([n]) * 32) for n in (1, 2, 3))
EPHEMERAL = 28810
_RESERVED = []


def hub_in(folder, members=None, listen="127.0.0.1:0", mesh=None, **settings):
    members = {ALICE.public, BOB.public} if members is None else members

    def gate(key):
        return None if key in members else "not a member"

    return Hub(HubSettings(listen=listen, **settings), folder / "hub", gate, mesh)


def note(content="", *, by=ALICE, kind=1, age_s=0, at=None, **tags):
    created_at = int(time.time()) - age_s if at is None else at
    return sign(by, kind, [[name, str(value)] for name, value in tags.items()], content, created_at)


def reserved_port():
    """No other test is given it, but a server that sets SO_REUSEADDR, as ours do, can take it."""
    _RESERVED.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def free_port():
    """Nothing holds it, so any server can take it, and so can another test."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def until(condition, timeout_s=20):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


class RawClient:
    def __init__(self, socket, challenge):
        self.socket = socket
        self.challenge = challenge

    async def say(self, *parts):
        await self.socket.send(json.dumps(parts, default=lambda event: event.model_dump()))

    async def hear(self):
        async with asyncio.timeout(20):
            return json.loads(await self.socket.recv())

    async def ask(self, *parts):
        await self.say(*parts)
        return await self.hear()

    async def publish(self, event):
        """Whether it was taken, and the reason."""
        return tuple((await self.ask("EVENT", event))[2:])

    async def stored(self, *filters):
        """The contents of the stored events, in the relay's order."""
        frame, contents = await self.ask("REQ", "stored", *filters), []
        while frame[0] == "EVENT":
            contents.append(frame[2]["content"])
            frame = await self.hear()
        assert frame == ["EOSE", "stored"]
        await self.say("CLOSE", "stored")
        return contents


@asynccontextmanager
async def raw_client(url, keys=None, **options):
    async with connect(url, proxy=None, close_timeout=0.1, **options) as socket:
        client = RawClient(socket, json.loads(await socket.recv())[1])
        if keys:
            proof = nip42.answer(keys, url, client.challenge, int(time.time()))
            assert await client.ask("AUTH", proof) == ["OK", proof.id, True, ""]
        yield client
