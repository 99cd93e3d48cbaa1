"""The whole flow over relays that others wrote."""

import asyncio
import json

import pytest

from askmesh import Testnet
from askmesh.planes.relay.pool import RelayPool
from tests.outside.other_relays import node_relay, sdk_relay
from tests.support.cli import COUNT, ECHO, cli
from tests.support.context import step
from tests.support.hubs import ALICE, note

pytestmark = pytest.mark.timeout(900)  # the first run compiles SQLite
each_relay = pytest.mark.parametrize("relay", [sdk_relay, node_relay])


def half(name, offset):
    part = {"input_file": "text", "offset": offset, "length": 50_000}
    return step("sub_ask", name, executor="wasm", module="count.wat", **part)


@each_relay
async def test_jobs_and_their_children_run_and_verify(relay, tmp_path):
    halves = [
        {"parallel": [half("a", 0), half("b", 50_000)]},
        step("calc", expression="{{a.output}} + {{b.output}}"),
    ]
    files = {"count.wat": COUNT.read_bytes(), "text": b"word " * 20_000}
    async with relay() as url, Testnet(3, relay=url) as net:
        async with net.client() as client:
            inputs = [bytes([n]) * size for n, size in enumerate([1, 16_384, 65_500] * 8)]
            echoes = await asyncio.gather(*(client.run(ECHO, input=data) for data in inputs))
            assert [echo.output for echo in echoes] == inputs
            plan = [step("sub_ask", files=["*"], plan=halves)]
            tree = await client.agent("Count", plan=plan, files=files, depth=2)
        assert (tree.error, tree.output) == (None, b"20000")
        assert [job.depth for job in tree.walk()] == [0, 1, 2, 2]
        (bundle := tmp_path / "bundle.json").write_bytes(
            (await cli(net.home, "receipt", tree.id)).stdout
        )
        assert (await cli(net.home, "verify", bundle)).code == 0

        detached = await cli(net.home, "run", ECHO, "--input", "-", "--detach", stdin=b"later")
        assert (await cli(net.home, "get", detached.text)).stdout == b"later"
        doctor = await cli(net.home, "doctor")
        assert doctor.code == 0, doctor.text


@each_relay
async def test_a_newcomer_joins(relay, tmp_path):
    founder, newcomer = tmp_path / "founder", tmp_path / "newcomer"
    async with relay() as url, Testnet(1, home=founder, relay=url) as net:
        joined = await cli(newcomer, "join", (await cli(net.home, "invite")).text)
        assert joined.code == 0, joined.stderr
        assert (await cli(newcomer, "run", ECHO, "--input", "-", stdin=b"hi")).stdout == b"hi"


@each_relay
async def test_more_stored_events_than_one_answer_holds_all_arrive(relay):
    events = [note(str(n), kind=30811, d=n, age_s=n // 10) for n in range(1200)]
    async with relay() as url, RelayPool([url], ALICE) as pool:
        await asyncio.gather(*map(pool.publish, events))
        assert len(await pool.query([{"kinds": [30811]}])) == 1200


async def test_on_a_relay_with_a_tight_rate_limit_the_user_is_told_so():
    async with sdk_relay(events_per_minute=None) as url, Testnet(1, relay=url) as net:
        async with net.client() as client:
            for n in range(34):  # the last few are past the limit
                result = await client.run(ECHO, input=bytes([n]))
                assert result.output == bytes([n])
        report = json.loads((await cli(net.home, "doctor", "--json")).stdout)
    (finding,) = [check for check in report["checks"] if not check["ok"]]
    assert "rate-limited" in finding["message"]
