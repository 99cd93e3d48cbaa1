import sys
import types

import pytest

from tests.support.context import Bench
from tests.support.model import ModelServer


@pytest.fixture
async def bench(tmp_path):
    async with Bench(tmp_path) as bench:
        yield bench


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
async def agent(bench, server):
    """A bench whose model is `server`."""
    await bench.start({"default": server.settings()})
    return bench


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package whose entry points are the given functions."""

    def install(**functions):
        module = types.ModuleType("operator_tools")
        vars(module).update(functions)
        monkeypatch.setitem(sys.modules, "operator_tools", module)
        info = tmp_path / "site" / "operator_tools-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: operator-tools\nVersion: 1\n")
        lines = [f"{name} = operator_tools:{name}" for name in functions]
        (info / "entry_points.txt").write_text("\n".join(["[askmesh.tools]", *lines]))
        monkeypatch.syspath_prepend(info.parent)

    return install
