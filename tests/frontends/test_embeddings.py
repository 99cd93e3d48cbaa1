import base64
import json
import struct
from contextlib import ExitStack

import openai
import pytest
import pytest_asyncio
from aiohttp import web

from askmesh import Testnet, UsageError
from askmesh.client.embeddings import BATCH_TEXTS, Embedder
from askmesh.client.shared_budget import BudgetSpent, SharedBudget
from askmesh.errors import AskmeshError
from askmesh.frontends.gateway.server import Gateway
from askmesh.frontends.listener import FrontendSocket
from askmesh.market.buyer.directory import Listing
from askmesh.protocol.offers import ModelOffer
from askmesh.settings.file import update_toml
from tests.support.cli import cli
from tests.support.market import make_offer
from tests.support.model_lists import ListingServer, plain

pytestmark = pytest.mark.asyncio(loop_scope="module")


def vector(one):
    numbers = [sum(map(ord, one)) if isinstance(one, str) else -sum(one), len(one) / 3, 1e-9]
    return list(struct.unpack("<3f", struct.pack("<3f", *numbers)))


def embed(asked):
    data = [
        {"index": index, "embedding": vector(one)[: asked.get("dimensions")]}
        for index, one in enumerate(asked["input"])
    ]
    return {"data": data[::-1], "usage": {"prompt_tokens": 2 * len(data)}}


def refuse(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


@pytest.fixture(scope="module")
def served():
    with ListingServer(plain("tiny-embed")) as server:
        yield server


@pytest.fixture(autouse=True)
def server(served):
    served.pages["/v1/embeddings"] = embed
    served.visits.clear()
    return served


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(served):
    config = {"models": {"all": {"url": served.url}}}
    async with Testnet(2, config=config) as net, net.client() as connected:
        yield connected


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(client):
    async with (
        Gateway(client, SharedBudget(10**6), {}).serve(FrontendSocket(token="key")) as url,
        openai.AsyncOpenAI(base_url=url, api_key="key", max_retries=0) as opened,
    ):
        yield opened


@pytest.mark.parametrize(
    ("given", "inputs"),
    [("é", ["é"]), (["a", ""], ["a", ""]), ([1, 2], [[1, 2]]), ([[1], [2, 3]], [[1], [2, 3]])],
)
@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
async def test_the_gateway_gives_the_servers_vectors(api, given, inputs, form):
    reply = await api.embeddings.create(model="tiny-embed", input=given, **form)
    assert [one.embedding for one in reply.data] == [vector(one) for one in inputs]
    assert (reply.model, reply.usage.total_tokens) == ("tiny-embed", 2 * len(inputs))


async def test_dimensions_reach_the_server_and_base64_is_float32(api):
    fields = {"dimensions": 1, "encoding_format": "base64"}
    reply = await api.embeddings.create(model="auto", input="a", **fields)
    assert base64.b64decode(reply.data[0].embedding) == struct.pack("<f", 97)


async def test_the_servers_refusal_comes_through_and_is_not_tried_elsewhere(api, server):
    server.pages["/v1/embeddings"] = lambda _: refuse(400, "the input is too long")
    with pytest.raises(openai.BadRequestError) as caught:
        await api.embeddings.create(model="auto", input="a")
    assert caught.value.body["message"] == "the input is too long"
    assert server.visits.count("/v1/embeddings") == 1


async def test_a_refusal_says_among_which_texts_to_look(client, server):
    def refuse_one(asked):
        return refuse(400, "the input is too long") if "long" in asked["input"] else embed(asked)

    server.pages["/v1/embeddings"] = refuse_one
    with pytest.raises(AskmeshError, match=r"among texts 65 to 71: .*too long"):
        await client.embed(["a"] * 70 + ["long"])


@pytest.mark.parametrize("fault", [lambda: refuse(502, "gone"), lambda: {"data": []}])
async def test_a_request_moves_off_a_broken_server_and_is_paid_once(client, server, fault):
    faults = [fault()]
    server.pages["/v1/embeddings"] = lambda asked: faults.pop() if faults else embed(asked)
    vectors = await client.embed(["a"])
    assert (vectors, vectors.cost_msat) == ([vector("a")], 502)
    assert (faults, client.jobs(1)[0].cost_msat) == ([], 502)


async def test_a_request_moves_off_a_server_that_has_died():
    pages = plain("tiny-embed") | {"/v1/embeddings": embed}
    with ListingServer(pages) as living, ExitStack() as dying:
        doomed = dying.enter_context(ListingServer(pages))
        async with Testnet(2, config={"models": {"all": {"url": living.url}}}) as net:
            await net.nodes[0].stop()
            cheaper = {"node": {"rates": {"llm": 1}}, "models": {"all": {"url": doomed.url}}}
            update_toml(net.nodes[0].home / "config.toml", cheaper)
            await net.nodes[0].start()
            async with net.client() as client:
                assert (await client.embed(["a"])).cost_msat == 1
                dying.close()
                vectors = await client.embed(["b"])
                assert (vectors, vectors.cost_msat) == ([vector("b")], 502)


@pytest.mark.parametrize("fields", [{"input": []}, {"input": ["a", 1]}, {"dimensions": 0}])
async def test_a_wrong_request_is_refused(api, fields):
    with pytest.raises(openai.BadRequestError):
        await api.embeddings.create(**{"model": "auto", "input": "a"} | fields)


async def test_an_embedding_model_is_listed_and_takes_no_chat(api, client):
    assert [one.id async for one in api.models.list()] == ["tiny-embed"]
    with pytest.raises(openai.NotFoundError, match="the mesh has tiny-embed"):
        await api.embeddings.create(model="other", input="a")
    assert not any(node.offer.models for node in (await client.nodes()).values())


async def test_many_texts_spread_over_the_nodes_and_keep_their_order(client):
    texts = [f"text {number}" for number in range(6 * BATCH_TEXTS + 1)]
    vectors = await client.embed(iter(texts), model="tiny-embed")
    assert vectors == [vector(text) for text in texts]
    assert (vectors.tokens, vectors.cost_msat) == (2 * len(texts), 2 * len(texts) + 7 * 500)
    batch = client.batches.find(vectors.id)
    summary, (_, *jobs) = batch.summary(), await batch.tree()
    assert (summary.counts, summary.cost_msat) == ({"completed": len(texts)}, vectors.cost_msat)
    assert (len(jobs), len({job.seller for job in jobs})) == (7, 2)
    assert await client.embed([]) == []


async def test_a_rerun_with_a_key_buys_only_what_the_budget_left_out(client, server):
    texts = [f"keyed {number}" for number in range(3 * BATCH_TEXTS)]
    with pytest.raises(BudgetSpent, match="1,200 msat"):
        await client.embed(texts, key="corpus", budget_msat=1200)
    assert server.visits.count("/v1/embeddings") == 1
    assert await client.embed(texts, key="corpus") == [vector(text) for text in texts]
    assert server.visits.count("/v1/embeddings") == 3


@pytest.mark.parametrize("texts", ["one string", ["a", None], ["\ud800"]])
async def test_wrong_texts_buy_nothing(client, server, texts):
    with pytest.raises(UsageError):
        await client.embed(texts)
    assert "/v1/embeddings" not in server.visits


async def test_a_name_that_stands_for_two_models_is_refused():
    def node(digest):
        model = ModelOffer(name="e", model="e", family="e", context_tokens=1, digest=digest)
        return Listing(make_offer(rates={"embed": 1}, embedding_models=(model,)), 0, 0, 0)

    nodes = {"one": node("aa"), "two": node("bb"), "three": node("bb")}
    with pytest.raises(UsageError, match="name one of e@aa, e@bb"):
        Embedder.find(None, nodes, "e")
    assert len(Embedder.find(None, nodes, "e@bb").offers) == 2


async def test_the_command_prints_a_vector_for_each_line(client):
    ran = await cli(client.home.path, "embed", stdin=b"a\r\nbc\n")
    assert list(map(json.loads, ran.text.split("\n"))) == [vector(one) for one in ("a", "bc")]


async def test_a_server_that_ignores_dimensions_is_found_out(api, server):
    server.pages["/v1/embeddings"] = lambda asked: embed(asked | {"dimensions": None})
    with pytest.raises(openai.BadRequestError, match="it gives 3 numbers, not 2"):
        await api.embeddings.create(model="auto", input="a", dimensions=2)


async def test_a_blank_line_is_named_before_anything_is_bought(client, server):
    ran = await cli(client.home.path, "embed", stdin=b"a\n\nb\n")
    assert (ran.code, "blank at line 2" in ran.stderr) == (2, True)
    assert "/v1/embeddings" not in server.visits


async def test_a_chat_with_an_embedding_model_is_refused_as_that(api):
    with pytest.raises(openai.BadRequestError, match="is an embedding model"):
        await api.chat.completions.create(
            model="tiny-embed", messages=[{"role": "user", "content": "Hi"}]
        )
