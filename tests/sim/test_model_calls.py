"""Model calls whose servers die. Each scenario also ends with a check of every invariant."""

from asyncio import gather, sleep
from dataclasses import replace

import pytest

from askmesh.protocol.tasks import Needs
from tests.sim.scripts import Script
from tests.sim.stage import ledger

pytestmark = pytest.mark.parametrize("pay", ["tab", "cashu"])


def test_a_burst_leaves_a_dead_server_and_each_call_is_paid_once(stage, pay):
    dead, _ = stage.add_home("dead"), stage.add_home("sound")
    dead.is_server_down = True

    @stage.play
    async def scenario():
        calls = [stage.buy(Script(is_call=True, seconds=1), pay=pay) for _ in range(12)]
        assert [(await result).status for _, result in calls] == ["completed"] * 12
        assert max(stage.runs.values()) == 2
        assert [msat for _, msat in ledger(stage.laptop, "buy") if msat] == [5] * 12


def test_a_call_whose_words_were_passed_on_does_not_move(stage, pay):
    """Ecash seals the words until they are paid for, so none was passed on."""
    stage.add_home("one"), stage.add_home("other")

    @stage.play
    async def scenario():
        job_id, result = stage.buy(Script(is_call=True, seconds=2), pay=pay)
        await sleep(1)
        stage.seller_of(job_id).is_server_down = True
        ending = (await result).status, (await result).cost_msat, stage.runs[job_id]
        assert ending == {"tab": ("failed", 0, 1), "cashu": ("completed", 5, 2)}[pay]


def test_relayed_calls_end_soon_after_their_only_node_dies(stage, pay):
    """One that is paid in ecash still waits, since the node has its hold."""
    node = stage.add_home("node")

    @stage.play
    async def scenario():
        calls = [stage.buy(Script(is_call=True, seconds=5), pay=pay)[1] for _ in range(12)]
        await sleep(1)
        node.start("node").kill()
        await sleep(50)
        if pay == "tab":
            assert {(call.result().status, call.result().cost_msat) for call in calls} == {
                ("unserved", 0)
            }
        else:
            assert not calls[0].done()
        node.start("node")
        await gather(*calls)


def test_an_embedding_ends_soon_after_its_only_node_dies_and_the_models_go_too(stage, pay):
    node = stage.add_home("node")

    @stage.play
    async def scenario():
        directory = stage.client.trader.directory
        [offer] = directory.member_offers(stage.laptop.stamp())
        order = stage.laptop.order(Script(is_call=True, seconds=5), pay=pay)
        needs = Needs(embedding_model=offer.embedding_models[0].identity)
        embedding = stage.client.buy(replace(order, needs=needs, prompt=None))
        await sleep(1)
        node.start("node").kill()
        await sleep(60)
        assert embedding.result().status == "unserved" if pay == "tab" else not embedding.done()
        assert directory.member_offers(stage.laptop.stamp()) == []
        node.start("node")
        await embedding


def test_a_nodes_log_names_the_code_of_a_failure(stage, pay):
    stage.add_home("node").is_server_down = True

    @stage.play
    async def scenario():
        await stage.buy(Script(is_call=True), pay=pay)[1]
        assert stage.logged("llm job failed: model")


@pytest.mark.parametrize("is_paid", [False, True])
@pytest.mark.parametrize("is_quiet", [False, True])
def test_only_a_free_and_quiet_call_begins_before_its_sale_is_saved(stage, pay, is_paid, is_quiet):
    node = stage.add_home("node")
    node.has_paid_model = is_paid

    @stage.play
    async def scenario():
        node.set_locked(True)
        job_id, result = stage.buy(Script(is_call=True, is_quiet=is_quiet), pay=pay)
        await sleep(2)
        assert stage.runs[job_id] == (pay == "tab" and is_quiet and not is_paid)
        assert not result.done()
        node.set_locked(False)
        assert ((await result).status, stage.runs[job_id]) == ("completed", 1)


def test_a_call_whose_sale_cannot_be_saved_sends_no_word_before_it_moves(stage, pay):
    nodes = stage.add_home("one"), stage.add_home("other")

    @stage.play
    async def scenario():
        for node in nodes:
            node.set_locked(True)
        job_id, result = stage.buy(Script(is_call=True, seconds=1), pay=pay)
        await sleep(2)
        stage.seller_of(job_id).set_write_failures(1)
        for node in nodes:
            node.set_locked(False)
        ending = (await result).status, stage.runs[job_id]
        assert ending == {"tab": ("completed", 1), "cashu": ("unserved", 0)}[pay]
        assert not stage.logged("unexpectedly")
        for node in nodes:
            node.set_write_failures(0)
