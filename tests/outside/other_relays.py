"""Two independent relays on loopback. The Node.js one is installed into .cache when missing."""

import asyncio
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import nostr_sdk as sdk

from tests.support.hubs import free_port

CACHE = Path(__file__).parents[2] / ".cache" / "nostr-relay"
PARTS = ("core", "common", "validator", "event-repository-sqlite")
PACKAGES = [*(f"@nostr-relay/{part}@0.0.40" for part in PARTS), "ws@8"]


@asynccontextmanager
async def sdk_relay(events_per_minute=100_000):
    """With None, it keeps its own limit of 60."""
    builder = sdk.LocalRelayBuilder().addr("127.0.0.1").port(port := free_port())
    if events_per_minute:
        builder = builder.rate_limit(sdk.RateLimit(max_reqs=20, notes_per_minute=events_per_minute))
    relay = builder.build()
    await relay.run()
    try:
        yield f"ws://127.0.0.1:{port}"
    finally:
        relay.shutdown()


@asynccontextmanager
async def node_relay():
    process = await asyncio.create_subprocess_exec(
        *("node", Path(__file__).parent / "fixtures" / "relay.cjs"),
        env=os.environ | {"NODE_PATH": str(_install())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        yield f"ws://127.0.0.1:{int(await process.stdout.readline())}"
    finally:
        process.stdin.close()
        await process.wait()


def _install():
    modules = CACHE / "node_modules"
    if not (modules / "better-sqlite3/build/Release/better_sqlite3.node").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        npm = ("nice", "npm", "--prefix", CACHE)
        subprocess.run([*npm, "install", "--ignore-scripts", "--no-audit", *PACKAGES], check=True)
        # Built from source against this Node's headers, or it would download a binary.
        headers = str(Path(shutil.which("node")).resolve().parents[1])
        build = {"npm_config_nodedir": headers, "npm_config_build_from_source": "true"}
        subprocess.run([*npm, "rebuild", "better-sqlite3"], check=True, env=os.environ | build)
    return modules
