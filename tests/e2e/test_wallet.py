"""The wallet's commands, as far as they need no mint."""

import pytest

from askmesh import Testnet
from askmesh.home import Home
from tests.support.cli import COUNT, cli


async def test_both_sides_see_the_same_tab():
    async with Testnet(1) as net:
        cost = (await cli(net.home, "run", COUNT, "--json")).json["cost_msat"]
        balance = (await cli(net.home, "wallet", "balance", "--json")).json
        table = (await cli(net.nodes[0].home, "wallet", "balance")).text
    assert (balance["ecash_msat"], balance["tabs"][0]["spent_msat"]) == (0, cost)
    assert table.splitlines()[-1].split() == ["client", "0", str(cost)]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("deposit", "100sat"), "--mint URL"),
        (("deposit", "100"), "100sat"),
        (("receive", "cashuB123"), "Copy all"),
        (("withdraw", "alice@example"), "lnbc"),
        (("restore", "one two three"), "type the phrase"),
    ],
)
async def test_a_wrong_call_gets_the_next_step(tmp_path, arguments, advice):
    Home(tmp_path).create()
    ran = await cli(tmp_path, "wallet", *arguments)
    assert ran.code == 2
    assert advice in ran.stderr
