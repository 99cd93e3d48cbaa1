"""Model calls between this version and the first release."""

import json
from contextlib import AsyncExitStack

import openai
import pytest

from askmesh import Client
from tests.outside.machines import Machine
from tests.support.gateways import ROUTES, gateway_of
from tests.support.hubs import free_port
from tests.support.model import ModelServer, Refuse, Say


@pytest.fixture
async def pair(tmp_path):
    """Makes a seller and a buyer, of which one is old."""
    seller, buyer = Machine("seller", tmp_path), Machine("buyer", tmp_path)

    async def start(*, old_seller):
        seller.is_old, buyer.is_old = old_seller, not old_seller
        hub = f"127.0.0.1:{free_port()}"
        await seller.run("init", "--hub", hub)
        seller.configure({"models": {"default": model.table()}})
        await seller.start_node()
        await buyer.run("join", (await seller.run("invite")).text)
        return buyer, model

    async with AsyncExitStack() as stack:
        model = stack.enter_context(ModelServer())
        stack.push_async_callback(seller.stop_node)
        yield start


async def test_an_old_node_serves_plain_requests_and_is_named_for_the_rest(pair):
    buyer, model = await pair(old_seller=True)
    model.script = lambda _: Say("Looking.", [("weather", {})])
    async with Client(buyer.home) as client, gateway_of(client) as gateway:
        for route in ROUTES.values():
            for stream in (False, True):
                heard = await route(gateway).ask("auto", stream=stream)
                assert (heard.text, heard.calls[0][1]) == ("Looking.", "weather")
        with pytest.raises(openai.InternalServerError, match="upgrade"):
            await gateway.ask(presence_penalty=1)


async def test_an_old_buyer_is_sent_no_detail_that_it_would_refuse(pair):
    buyer, model = await pair(old_seller=False)
    model.script = [Say("Hi", cached_tokens=4), Refuse(400, "too long")]
    assert (await buyer.json("llm", "Hello"))["usage"]["input_tokens"] == 10
    failed = json.loads((await buyer.attempt("llm", "Hello", "--json")).stdout)
    assert failed["error"]["code"] == "invalid_request"
