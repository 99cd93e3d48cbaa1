"""A runner with a scratch folder of its own, and a short way to run one command in it."""

import os

import pytest

from askmesh.executors.native.jobs import Command, Limits, NativeJob
from askmesh.executors.native.runner import Runner


@pytest.fixture
async def runner(tmp_path):
    runner = Runner(tmp_path / "scratch", hidden=[tmp_path / "shown/home"])
    await runner.start()
    yield runner
    assert not list((tmp_path / "scratch").iterdir())


@pytest.fixture
def job():
    """Each script is a shell's text, or a whole command."""

    def build(*scripts, files=b"", executable=(), env=(), mounts=(), **limits):
        commands = [Command(["sh", "-c", s]) if isinstance(s, str) else s for s in scripts]
        limits = Limits(**{"cores": [max(os.sched_getaffinity(0))], "timeout_s": 150, **limits})
        return NativeJob(commands, limits, files, executable, dict(env), mounts=mounts)

    return build


@pytest.fixture
def run(runner, job):
    async def run_one(script, **options):
        (ending,) = await runner.run(job(script, **options))
        return ending

    return run_one


@pytest.fixture(autouse=True)
def readable_mounts():
    """A root node's jobs run as another user, who must be able to read what the tests mount."""
    previous = os.umask(0o022)
    yield
    os.umask(previous)
