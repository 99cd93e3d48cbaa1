import json

import pytest

from askmesh.errors import Invalid
from tests.support.context import step
from tests.support.model import ModelServer, Say

IS_42 = {
    "description": "The answer is 42",
    "check": {"action": "calc", "input": {"expression": "{{answer}} == 42"}},
}


def verdicts(*met):
    return json.dumps({"verdicts": [{"evidence": f"seen {each}", "met": each} for each in met]})


def told(job):
    return [(v.attempt, v.met, v.decided_by, v.evidence) for v in job.outcome.verdicts]


async def test_a_goal_is_met_at_the_second_attempt(agent, server):
    server.script = ["41", "42"]
    job = await agent.run(goal=[IS_42], tools=[])
    assert job.answer == "42"
    assert told(job) == [(1, False, "calc", "false"), (2, True, "calc", "true")]
    assert "The answer is 42 (false)" in server.requests[1].prompt
    assert sum(step.fuel for step in job.outcome.trace) == job.meter.used


@pytest.mark.parametrize(
    ("terms", "fields", "code", "attempts"),
    [
        ({"budget_msat": 1900}, {}, "out_of_budget", 2),
        ({}, {"max_steps": 3}, "max_steps", 3),
        ({}, {}, "goal_unmet", 5),
    ],
)
async def test_budget_steps_and_attempts_each_stop_a_goal(
    agent, server, terms, fields, code, attempts
):
    server.script = lambda _: "41"
    job = await agent.run(context=agent.context(**terms), goal=[IS_42], tools=[], **fields)
    assert (job.error.code, len(job.outcome.verdicts), job.outcome.output) == (code, attempts, b"")
    assert job.meter.used <= job.job.budget_msat


async def test_another_family_judges_all_other_criteria_in_one_call_once_checks_pass(bench, server):
    server.script = ["41", "42", "42"]
    with ModelServer([verdicts(True, False), verdicts(True, True)]) as judge:
        await bench.start({"default": server.settings(), "other": judge.settings(model="critic")})
        job = await bench.run(goal=["Is short", IS_42, "Is polite"])
    assert job.answer == "42"
    assert json.loads(judge.requests[0].prompt)["criteria"] == ["Is short", "Is polite"]
    assert told(job)[3] == (2, False, "critic", "seen False")
    assert job.outcome.usage.input_tokens == 50


@pytest.mark.parametrize("reply", ["Looks good!", verdicts(), verdicts("yes"), Say("{", cut=True)])
async def test_an_unreadable_judge_passes_nothing(agent, server, reply):
    server.script = ["42", reply, reply]
    job = await agent.run(goal=["Is right"])
    assert (job.error.code, job.outcome.output) == ("model", b"")


@pytest.mark.parametrize("expression", ["1", "1/0", "{{answer}}"])
async def test_only_a_clear_true_meets_a_check(bench, expression):
    check = {"action": "calc", "input": {"expression": expression}}
    job = await bench.run(plan=[step("finish", answer="42")], goal=[IS_42 | {"check": check}])
    assert job.error.code == "goal_unmet"


@pytest.mark.parametrize(("answer", "met"), [("see [1]", True), ("trust me", False)])
async def test_a_search_check_is_met_by_a_match_in_the_answer(bench, answer, met):
    check = {"action": "regex_search", "input": {"pattern": r"\[\d\]"}}
    job = await bench.run(plan=[step("finish", answer=answer)], goal=[IS_42 | {"check": check}])
    assert (job.error is None) == met


async def test_a_check_that_the_node_cannot_run_is_refused_before_any_fuel_is_burnt(agent):
    context = agent.context()
    with pytest.raises(Invalid, match="cannot be checked"):
        await agent.run(context=context, goal=[IS_42 | {"check": {"action": "run_python"}}])
    assert context.meter.used == 0
