import asyncio
import subprocess
import sys

import pytest
from pydantic import ValidationError

from askmesh.errors import JobFailed, UsageError
from askmesh.executors.llm.executor import LlmExecutor
from askmesh.executors.models import http as server_module
from askmesh.executors.models import registry
from askmesh.executors.models.registry import Models
from askmesh.settings.models import ModelSettings
from tests.support.asking import asking
from tests.support.model import ModelServer, Raw, Refuse, Say


def local(model="m", url="http://127.0.0.1:1/v1", **fields):
    return ModelSettings(url=url, model=model, **fields)


async def test_a_job_gets_the_named_model_or_else_a_capable_one():
    models = Models(
        {
            "big": local("meta/Llama-70b", capabilities=["tools", "code"]),
            "default": local("qwen3:8b"),
        }
    )
    assert models.pick().offer.name == models.pick("qwen3:8b").offer.name == "default"
    assert models.pick("big").offer.family == "llama"
    assert models.pick(needs=["code"]).offer.name == "big"
    assert models.pick(avoid_family="qwen").offer.name == "big"
    assert models.pick(needs=["code"], avoid_family="llama").offer.name == "big"
    with pytest.raises(JobFailed, match="no model gpt; it has default, big"):
        models.pick("gpt")
    with pytest.raises(JobFailed, match="default lacks one of the capabilities code"):
        models.pick("default", needs=["code"])
    with pytest.raises(JobFailed, match="has no model"):
        Models({}).pick()


@pytest.mark.parametrize(
    ("listing", "trouble"),
    [
        (Refuse(404), None),
        (Refuse(405), None),
        (Refuse(429), None),
        (Refuse(401, "Missing scopes: api.model.read"), None),
        ({"unexpected": True}, None),
        ({"data": [{"id": "an-alias"}]}, None),
        ({"data": [{"id": "scripted:latest", "owned_by": "library"}]}, None),
        ({"data": [{"id": "other:latest", "owned_by": "library"}]}, "it has other:latest"),
        (Refuse(401, "bad key"), "bad key"),
        (Refuse(503, "Loading model"), "Loading model"),
    ],
)
async def test_a_probe_finds_trouble_without_a_paid_call(listing, trouble):
    async with asking([]) as ask:
        ask.server.listing = listing
        found = (await ask.models.probe())["default"]
    assert trouble in found if trouble else found is None
    assert (len(ask.models.offers), ask.server.requests) == (0 if trouble else 1, [])


@pytest.mark.parametrize(("configured", "offered"), [(None, 4096), (2000, 2000)])
async def test_the_window_is_the_operators_or_else_the_servers(configured, offered):
    async with asking([], context_tokens=configured) as ask:
        ask.server.listing = {"data": [{"id": "scripted", "max_model_len": 4096}]}
        await ask.models.probe()
    assert ask.models.offers[0].context_tokens == offered


async def test_ollamas_window_is_learnt_once_loaded_and_a_prompt_that_fills_it_fails():
    async with asking([Say("A summary", usage=(4096, 3))]) as ask:
        ask.server.listing = {"data": [{"id": "scripted:latest", "owned_by": "library"}]}
        for loaded in ([{"name": "scripted:latest", "context_length": 4096}], []):
            ask.server.loaded = loaded
            await ask.models.probe()
            assert ask.models.offers[0].context_tokens == 4096
        with pytest.raises(JobFailed, match="window is too small"):
            await ask()


async def test_a_server_that_is_too_busy_to_list_its_models_still_works(monkeypatch):
    monkeypatch.setattr(server_module, "PROBE_TIMEOUT_S", 0.05)
    async with asking([Raw([60])]) as ask:
        ask.server.listing = Raw([60])
        call = asyncio.create_task(ask())
        await asyncio.sleep(0)
        assert await ask.models.probe() == {"default": None}
        call.cancel()
        await asyncio.wait([call])
        assert "does not answer" in (await ask.models.probe())["default"]


async def test_a_model_leaves_the_offer_when_its_server_stops_and_returns_with_it(monkeypatch):
    monkeypatch.setattr(registry, "PROBE_WORKING_S", 0.02)
    monkeypatch.setattr(registry, "PROBE_BROKEN_S", 0.02)
    changes = asyncio.Queue()
    with ModelServer() as server:
        models = Models({"default": server.settings()})
        assert await models.probe() == {"default": None}
    async with models:
        watching = asyncio.create_task(models.watch(lambda: changes.put_nowait(models.offers)))
        assert await changes.get() == ()
        with pytest.raises(JobFailed, match="model default: ") as caught:
            models.pick()
        assert "127.0.0.1" not in caught.value.message
        with ModelServer(port=server.port):
            assert len(await changes.get()) == 1
            watching.cancel()
            await asyncio.wait([watching])


def test_a_missing_key_is_an_error_at_start(monkeypatch):
    monkeypatch.delenv("NO_SUCH_KEY", raising=False)
    with pytest.raises(UsageError, match="NO_SUCH_KEY is not set"):
        Models({"default": local(key_env="NO_SUCH_KEY")})
    with pytest.raises(UsageError) as caught:
        Models({"default": local(key_env="gsk_pastedByMistake")})
    assert "pasted" not in caught.value.message


def test_a_node_without_models_does_not_load_the_http_library():
    program = "import sys, askmesh.executors.models.registry as m; m.Models({})"
    program += "; exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("tail", ["", "/", "/v1/", "/v1/chat/completions", "/v1/messages "])
def test_a_url_is_taken_as_people_paste_it(tail):
    assert local(url=f" http://127.0.0.1:1{tail}").url == "http://127.0.0.1:1/v1"


@pytest.mark.parametrize(
    "fields",
    [
        {"url": "ftp://127.0.0.1"},
        {"url": "http://me:secret@127.0.0.1"},
        {"url": "http://127.0.0.1:port"},
        {"ecash_msat": 1000},
        {"ecash_msat": 1000, "ecash_mint": "http://127.0.0.1:1", "key_env": "KEY"},
    ],
)
def test_settings_that_cannot_work_are_refused(fields):
    with pytest.raises(ValidationError):
        local(**fields)


def test_one_model_with_a_key_makes_every_call_wait_for_its_save(monkeypatch):
    monkeypatch.setenv("ZZ_KEY", "hush")
    free = {"default": local()}
    assert LlmExecutor(Models(free)).costs_only_time
    assert not LlmExecutor(Models(free | {"paid": local(key_env="ZZ_KEY")})).costs_only_time
