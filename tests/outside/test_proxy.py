"""The example Caddyfile, in front of a real hub and dashboard. Caddy must be on the PATH."""

import asyncio
import os
import socket
import ssl
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import aiohttp

from askmesh.settings.file import update_toml
from tests.support.cli import ECHO, cli, start, until

EXAMPLE = Path(__file__).parents[2] / "config" / "Caddyfile"
# Certificates from an authority of Caddy's own, which this machine is not made to trust.
ON_LOOPBACK = """{
    admin off
    auto_https disable_redirects
    default_bind 127.0.0.1
    local_certs
    skip_install_trust
    ocsp_stapling off
}
"""


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


async def end(process):
    process.terminate()
    await process.communicate()


async def test_a_member_joins_runs_a_job_and_looks_through_tls(tmp_path, monkeypatch):
    hub, page, hub_tls, page_tls = free_ports(4)
    sites = {"hub.example.org": f"localhost:{hub_tls}", ":7447": f":{hub}"}
    sites |= {"dashboard.example.org": f"localhost:{page_tls}", ":9811": f":{page}"}
    text = EXAMPLE.read_text()
    for example, ours in sites.items():
        text = text.replace(example, ours)
    (tmp_path / "Caddyfile").write_text(ON_LOOPBACK + text)
    folders = {"XDG_DATA_HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
    authority = tmp_path / "caddy/pki/authorities/local/root.crt"
    founder, member, url = tmp_path / "founder", tmp_path / "member", f"https://localhost:{hub_tls}"

    async with AsyncExitStack() as stack:
        caddy = await asyncio.create_subprocess_exec(
            "caddy", "run", cwd=tmp_path, env=os.environ | folders
        )
        stack.push_async_callback(end, caddy)
        await until(authority.exists)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))

        assert (await cli(founder, "init", "--relay", url, "--blossom", url)).code == 0
        update_toml(founder / "config.toml", {"hub": {"listen": f"127.0.0.1:{hub}", "url": url}})
        for command in (["node"], ["dashboard", "--listen", f"127.0.0.1:{page}", "--token", "t"]):
            process = await start(founder, *command, "--json")
            stack.push_async_callback(end, process)
            assert await process.stdout.readline()

        assert (await cli(member, "join", (await cli(founder, "invite")).text)).code == 0
        data = os.urandom(3_000_000)
        assert (await cli(member, "run", ECHO, "--input", "-", stdin=data)).stdout == data

        origin = f"https://localhost:{page_tls}"
        async with aiohttp.ClientSession(origin, headers={"Origin": origin}) as http:
            trust = ssl.create_default_context(cafile=authority)
            headers = {"Authorization": "Bearer t"}
            sold = await http.get("/api/jobs?side=sold", headers=headers, ssl=trust)
            assert [row["status"] for row in (await sold.json())["rows"]] == ["completed"]
            assert (await http.get("/api/jobs", ssl=trust)).status == 401
