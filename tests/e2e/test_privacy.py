"""Records every byte that passes to and from a relay and a blob server."""

import asyncio
import base64
import hashlib

import aiohttp
from aiohttp import web

from askmesh import Testnet
from askmesh.node.hub.server import Hub
from askmesh.settings.hub import HubSettings
from tests.support.cli import ECHO
from tests.support.programs import chain, wasm_child

TASK, SMALL, LARGE = "a confidential task", b"a confidential input", b"a confidential file " * 5000


class Recorder:
    """A proxy in front of a hub. It reads WebSocket frames too, which are masked on the wire."""

    def __init__(self, target):
        self.target, self.seen = target, bytearray()

    async def __aenter__(self):
        self.http = aiohttp.ClientSession()
        self.runner = web.ServerRunner(web.Server(self.handle), shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.address = f"127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self.runner.cleanup()
        await self.http.close()

    async def handle(self, request):
        if request.headers.get("Upgrade"):
            return await self.relay(request)
        body, token = await request.read(), request.headers.get("Authorization", "")
        self.seen += f"{request.url} {dict(request.headers)}".encode() + body
        self.seen += base64.urlsafe_b64decode(token.removeprefix("Nostr ") + "==")
        url = self.target + request.path_qs
        async with self.http.request(
            request.method, url, headers=request.headers, data=body
        ) as answer:
            return web.Response(
                status=answer.status, body=await answer.read(), headers=answer.headers
            )

    async def relay(self, request):
        near = web.WebSocketResponse()
        await near.prepare(request)
        async with self.http.ws_connect(self.target) as far:
            back = asyncio.create_task(self.pump(far, near))
            await self.pump(near, far)
            back.cancel()
        return near

    async def pump(self, source, sink):
        async for frame in source:
            self.seen += frame.data.encode()
            await sink.send_str(frame.data)


def traces_of(secret):
    """The ways in which it could show: as it is, hashed, or in base64 at any offset."""
    digest = hashlib.sha256(secret)
    encoded = (base64.b64encode(secret[skip : skip + 15]) for skip in range(3))
    return [
        secret[:18],
        secret[:18].hex().encode(),
        digest.digest(),
        digest.hexdigest().encode(),
        *encoded,
    ]


async def test_servers_see_nothing_of_a_job_unless_it_is_public(tmp_path):
    hub = Hub(HubSettings(listen="127.0.0.1:0"), tmp_path, lambda _: None)
    async with hub, Recorder(hub.blossom_url) as proxy:
        testnet = Testnet(2, relay=f"ws://{proxy.address}", blossom=f"http://{proxy.address}")
        async with testnet as net, net.client() as client:
            plan = chain(2, wasm_child(input=SMALL.decode()))
            results = [
                await client.run(ECHO, SMALL),
                await client.run(ECHO, LARGE, verify="dual"),
                await client.agent(TASK, plan=plan, depth=2, files={"secret.txt": LARGE}),
            ]
            private = bytes(proxy.seen)
            await client.run(ECHO, LARGE, public=True)
    assert [result.output for result in results] == [SMALL, LARGE, SMALL]
    assert len(private) > 2 * len(LARGE) and b'"kind":30811' in private
    for secret in (TASK.encode(), SMALL, LARGE, ECHO.read_bytes()):
        assert not [trace for trace in traces_of(secret) if trace in private]
    assert sum(trace in proxy.seen for trace in traces_of(LARGE)) >= 2
