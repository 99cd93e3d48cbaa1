"""Buys batches of function calls as plain jobs, with no pool in between."""

import pickle
import secrets
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import cloudpickle
import pytest

from askmesh import Testnet
from askmesh.pickling.calls import CallPickler
from askmesh.protocol.bodies import Body
from askmesh.protocol.environments import Environment
from askmesh.protocol.functions import CallEnding, FunctionTask, pack_calls, unpack_outcomes
from tests.support.package_index import package_index

PYTHON = f"3.{sys.version_info.minor}"
CLOUDPICKLE = f"cloudpickle=={cloudpickle.__version__}"


def add_cloudpickle(index):
    sources = Path(cloudpickle.__file__).parent.glob("*.py")
    files = {f"cloudpickle/{path.name}": path.read_text() for path in sources}
    index.add_wheel("cloudpickle", cloudpickle.__version__, files=files)


@asynccontextmanager
async def function_net(folder, nodes=1, **node):
    """A testnet whose package index has only this machine's cloudpickle."""
    config = {"node": node, "native": {"environments_dir": str(folder / "environments")}}
    with package_index() as index, pytest.MonkeyPatch.context() as patch:
        add_cloudpickle(index)
        for name, value in index.variables(folder).items():
            if name != "PATH":
                patch.setenv(name, value)
        async with Testnet(nodes, config=config) as net:
            yield net


class FunctionJobs:
    """One pool's jobs. A call is a function, or a tuple of a function and its arguments."""

    def __init__(self, client, **fields):
        self.client, self.pickler = client, CallPickler()
        environment = Environment(python=PYTHON, requirements=(CLOUDPICKLE,))
        self.fields = {"pool": secrets.token_hex(16), "environment": environment, **fields}

    async def task(self, *calls, shared=(), **fields):
        dumped = [
            self.pickler.dump(call[0], call[1:])
            if type(call) is tuple
            else self.pickler.dump(call, ())
            for call in calls
        ]
        values = {one.sha256: one.data for call in dumped for one in call.shared}
        return FunctionTask(
            calls=await self.put(pack_calls(call.bind() for call in dumped)),
            shared=(*shared, *[await self.put(data) for data in values.values()]),
            **self.fields | fields,
        )

    async def put(self, data):
        return await self.client.blobs.put(data)

    async def buy(self, task, **terms):
        return await (await self.client.submit(task, **terms)).result()

    async def outcomes(self, *calls, **fields):
        result = await self.buy(await self.task(*calls, **fields))
        assert result.error is None
        return unpack_outcomes(result.output)

    async def values(self, *calls, **fields):
        return [await self.value(one) for one in await self.outcomes(*calls, **fields)]

    async def value(self, outcome):
        assert outcome.ending == CallEnding.VALUE, outcome
        is_large = isinstance(payload := outcome.payload, Body)
        return pickle.loads(await self.client.blobs.read(payload) if is_large else payload)
