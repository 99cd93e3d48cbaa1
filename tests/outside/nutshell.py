"""A real Nutshell mint that charges input fees, behind a proxy at which tests can break things."""

import asyncio
import json
import re
import socket
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from tests.support.hubs import free_port

VENV = Path(__file__).parents[2] / ".cache" / "nutshell"


def install():
    if (VENV / "bin" / "mint").exists():
        return
    uv = [sys.executable, "-m", "uv"]
    subprocess.run([*uv, "venv", "--clear", VENV], check=True)
    overrides = VENV / "overrides.txt"
    overrides.write_text("breez-sdk-spark==0.18.0\n")
    packages = ["cashu==0.21.0", "marshmallow<4", "limits<5"]
    python = VENV / "bin" / "python"
    subprocess.run(
        [*uv, "pip", "install", "--python", python, "--override", overrides, *packages], check=True
    )


class Nutshell:
    """The mint's process. Its Lightning is Nutshell's fake, which pays every invoice."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None

    def start(self, **settings):
        install()
        self.folder.mkdir(exist_ok=True)
        places = ("HOME", "CASHU_DIR", "MINT_DATABASE", "MINT_AUTH_DATABASE")
        environment = dict.fromkeys(places, str(self.folder)) | {
            "TOR": "false",
            "MINT_URL": self.url,
            "MINT_LISTEN_HOST": "127.0.0.1",
            "MINT_LISTEN_PORT": str(self.port),
            "MINT_PRIVATE_KEY": f"test-only-{self.port}",
            "MINT_BACKEND_BOLT11_SAT": "FakeWallet",
            "MINT_INPUT_FEE_PPK": "100",
            "MINT_RATE_LIMIT": "false",
            "FAKEWALLET_DELAY_INCOMING_PAYMENT": "0",
            "FAKEWALLET_DELAY_OUTGOING_PAYMENT": "0",
        }
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [VENV / "bin" / "mint"],
                env=environment | settings,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )

    async def ready(self):
        async with asyncio.timeout(120):
            while self.process.poll() is None:
                try:
                    socket.create_connection(("127.0.0.1", self.port)).close()
                    return
                except ConnectionRefusedError:
                    await asyncio.sleep(0.1)
        pytest.fail((self.folder / "log").read_text()[-2000:])

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def restart(self, **settings):
        self.kill()
        self.start(**settings)
        await self.ready()

    async def rotate(self, fee_ppk):
        """Retire the keysets so far, and sign with a new one."""
        self.kill()
        with closing(sqlite3.connect(self.folder / "mint.sqlite3")) as db, db:
            count = db.execute("UPDATE keysets SET active = 0").rowcount
        self.start(MINT_DERIVATION_PATH=f"m/0'/0'/{count}'", MINT_INPUT_FEE_PPK=str(fee_ppk))
        await self.ready()

    def fees_sat(self):
        """By the mint's own books."""
        with closing(sqlite3.connect(self.folder / "mint.sqlite3")) as db:
            return db.execute("SELECT sum(fees_paid) FROM keysets").fetchone()[0]


class Proxy:
    """Passes requests to the mint. A trap springs once, before or after the mint has acted.

    Like cdk, and unlike Nutshell, it refuses an HTLC witness that has no `preimage`.
    """

    def __init__(self, mint, http):
        self.mint = mint
        self.url = None
        self.requests = []
        self.edit = lambda path, reply: reply
        self._http = http
        self._traps = []
        self._delays = {}

    def trap(self, path, when, action=None, *, having=""):
        """The connection drops, unless the action gives a response. Returns a future."""
        sprung = asyncio.get_running_loop().create_future()
        self._traps.append((path, when, having, action, sprung))
        return sprung

    def delay(self, path, until):
        """Hold the next such request back while `until` runs. Returns a future."""
        self._delays[path] = until, asyncio.get_running_loop().create_future()
        return self._delays[path][1]

    async def handle(self, request):
        path, body = request.path.removeprefix("/v1/"), await request.text()
        self.requests.append((path, body))
        if path in self._delays:
            until, done = self._delays.pop(path)
            done.set_result(await until())
        if (response := await self._spring(request, path, "before", body)) is not None:
            return response
        if path == "swap" and any(map(_lacks_preimage, json.loads(body)["inputs"])):
            return web.json_response({"code": 20008, "detail": "not an HTLC witness"}, status=400)
        try:
            async with self._http.request(
                request.method,
                self.mint.url + request.path,
                data=body or None,
                # Nutshell limits the rate of any client but 127.0.0.1.
                headers={"Content-Type": "application/json", "X-Forwarded-For": "127.0.0.2"},
            ) as reply:
                status, answer = reply.status, await reply.json()
        except aiohttp.ClientError:
            return web.Response(status=502)
        if (response := await self._spring(request, path, "after", body)) is not None:
            return response
        return web.json_response(self.edit(path, answer), status=status)

    async def _spring(self, request, path, when, body):
        trap = next((t for t in self._traps if t[:2] == (path, when) and t[2] in body), None)
        if trap is None:
            return None
        self._traps.remove(trap)
        action, sprung = trap[3:]
        response = action() if action else None
        sprung.set_result(None)
        if response is not None:
            return response
        if request.transport:
            request.transport.abort()
        return web.Response(status=502)


def _lacks_preimage(proof):
    witness = json.loads(proof.get("witness") or "{}")
    return proof["secret"].startswith('["HTLC"') and not isinstance(witness.get("preimage"), str)


@asynccontextmanager
async def proxied(mint):
    await mint.ready()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
        proxy = Proxy(mint, http)
        server = web.ServerRunner(web.Server(proxy.handle), shutdown_timeout=1)
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        proxy.url = f"http://127.0.0.1:{server.addresses[0][1]}"
        try:
            yield proxy
        finally:
            await server.cleanup()


@pytest.fixture(scope="module")
def nutshell(tmp_path_factory):
    mint = Nutshell(tmp_path_factory.mktemp("mint"))
    mint.start()
    yield mint
    mint.kill()


@pytest.fixture
async def mint(nutshell):
    async with proxied(nutshell) as proxy:
        yield proxy


async def their_wallet(folder, mint_url, *words, typed=""):
    """Run a command of Nutshell's own wallet, and return what it prints."""
    folder.mkdir(exist_ok=True)
    environment = {"HOME": str(folder), "CASHU_DIR": str(folder), "TOR": "false"}
    process = await asyncio.create_subprocess_exec(
        VENV / "bin" / "cashu",
        *words,
        env=environment | {"MINT_URL": mint_url},
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    output = (await process.communicate(typed.encode()))[0].decode()
    assert process.returncode == 0, output
    return output


async def foreign_invoice(tmp_path, sat):
    """An invoice that the mint under test did not issue."""
    other = Nutshell(tmp_path / "other")
    other.start()
    try:
        await other.ready()
        printed = await their_wallet(tmp_path / "payee", other.url, "invoice", str(sat), "-n")
    finally:
        other.kill()
    return re.search(r"lnbc\w+", printed)[0]
