import pytest

from tests.support.context import Crash, step
from tests.support.model import Say, call


async def crash_and_resume(bench, context, **fields):
    with pytest.raises(Crash):
        await bench.run("Keep a note of 6*7", context, **fields)
    context.restart()
    return await bench.run("Keep a note of 6*7", context, **fields)


def careful_model(seen):
    if "You judge" in seen.system:
        return '{"verdicts": [{"evidence": "it is", "met": true}]}'
    replies = [
        call("notes_write", key="n", text="42"),
        Say(calls=[("sub_ask", {"task": "Check"}), ("calc", {"expression": "6*7"})]),
        "41",
        call("notes_read", key="n"),
        "42",
    ]
    return replies[sum(m["role"] == "assistant" for m in seen.body["messages"])]


@pytest.mark.parametrize("crash_at", range(1, 7))
async def test_a_run_resumed_at_any_point_ends_the_same_and_repeats_no_saved_model_call(
    agent, server, crash_at
):
    server.script = careful_model
    check = {
        "description": "42",
        "check": {"action": "calc", "input": {"expression": "{{answer}}==42"}},
    }
    goal = [check, "Is a number"]
    whole = await agent.run("Keep a note of 6*7", agent.context(depth=1), goal=goal)
    calls = len(server.requests)

    resumed = await crash_and_resume(agent, agent.context(depth=1, crash_at=crash_at), goal=goal)
    assert resumed.answer == "42"
    assert (resumed.outcome, resumed.meter.used) == (whole.outcome, whole.meter.used)
    assert len(server.requests) == 2 * calls + 1  # only the reply that was never saved
    assert len({child.key for step in resumed.hired for child in step}) == 1


async def test_a_crash_between_a_side_effect_and_its_record_is_reported_as_doubt(bench, install):
    sent = []

    async def send() -> str:
        sent.append("mail")
        return "sent"

    install(send=send)
    job = await crash_and_resume(bench, bench.context(crash_at=3), plan=[step("send")], tools=["*"])
    assert (job.error.code, sent) == ("in_doubt", ["mail"])
    assert "may or may not have taken effect" in job.observations[0]

    job = await crash_and_resume(bench, bench.context(crash_at=4), plan=[step("send")], tools=["*"])
    assert (job.answer, sent) == ("sent", ["mail", "mail"])


async def test_a_tool_that_honours_its_key_is_called_again_under_the_same_one(bench, install):
    keys = []

    async def pay(idempotency_key: str) -> str:
        keys.append(idempotency_key)
        return "paid"

    install(pay=pay)
    plan = [step("pay"), step("pay")]
    job = await crash_and_resume(bench, bench.context(crash_at=2), plan=plan, tools=["*"])
    assert job.answer == "paid"
    assert keys[0] == keys[1] != keys[2]


async def test_a_restart_while_waiting_for_a_person_asks_the_same_question(bench, server):
    def die_once(question):
        if len(context.questions) == 1:
            raise Crash

    server.script = [call("calc", expression="6*7"), "42"]
    await bench.start({"default": server.settings()}, tools={"calc": {"risk": "destructive"}})
    context = bench.context()
    context.on_question = die_once
    assert (await crash_and_resume(bench, context)).answer == "42"
    assert context.questions[0] == context.questions[1]


async def test_what_a_step_saves_does_not_grow_with_the_run(agent, server):
    server.script = lambda _: call("calc", expression="1")
    job = await agent.run(max_steps=60)
    sizes = [len(entry) for entry, _ in job.saved]
    assert len(sizes) == 60
    assert sizes[-1] < sizes[1] + 20
