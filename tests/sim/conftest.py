import pytest

from tests.sim.shortcuts import shortcuts
from tests.sim.stage import Stage


@pytest.fixture
def stage():
    """A calm world with real signatures and encryption, and a `laptop` that buys."""
    with shortcuts(real_ciphers=True):
        yield Stage()
