import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from askmesh import Testnet
from askmesh.errors import UsageError
from tests.support.cli import ECHO, cli
from tests.support.hubs import reserved_port


async def scrape(port):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


async def test_a_node_counts_each_job_once_and_logs_only_its_id():
    port = reserved_port()
    config = {"node": {"metrics": f"127.0.0.1:{port}"}}
    async with Testnet(1, config=config) as net, net.client() as client:
        node = net.nodes[0]
        await node.stop()
        node.log.unlink()
        node.command = ("node", "--log-format", "json", "--log-level", "debug")
        await node.start()
        await client.nodes()
        good = await client.run(ECHO, "CONTENT")
        loop = b'(module (memory (export "memory") 1) (func (export "_start") (loop (br 0))))'
        long = await client.submit_run(loop)
        await long.accepted()
        during = await scrape(port)
        cancelled = await long.cancel()
        await scrape(port)
        after = await scrape(port)
        await node.stop()
        text = node.log.read_text()

    assert all(name.startswith("askmesh_") for name, *_ in after)
    assert (during["askmesh_jobs_running",], after["askmesh_jobs_running",]) == (1, 0)
    assert during["askmesh_jobs_total", "wasm", "cancelled"] == 0
    assert after["askmesh_jobs_total", "wasm", "cancelled"] == 1
    assert after["askmesh_jobs_total", "wasm", "completed"] == 1
    assert after["askmesh_fuel_total", "wasm"] == good.fuel_used + cancelled.fuel_used
    assert after["askmesh_job_seconds_count", "wasm"] == 2
    assert good.id in [json.loads(line).get("job") for line in text.splitlines()]
    assert "CONTENT" not in text


async def test_a_taken_metrics_port_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = {"node": {"metrics": f"127.0.0.1:{taken.getsockname()[1]}"}}
        with pytest.raises(UsageError, match="cannot serve metrics"):
            async with Testnet(1, config=config):
                pass


async def test_the_version_is_printed(tmp_path):
    assert (await cli(tmp_path, "--version")).text == f"askmesh {version('askmesh')}"


def test_a_shell_can_complete_an_option():
    asking = {"COMP_WORDS": "askmesh node --log-f", "COMP_CWORD": "2"}
    environment = os.environ | asking | {"_ASKMESH_COMPLETE": "complete_bash"}
    offered = subprocess.check_output([sys.executable, "-m", "askmesh"], env=environment, text=True)
    assert offered.split() == ["--log-format"]
