"""The folder that a job's tools, programs, children and conversation share."""

import json
import random
from dataclasses import replace
from itertools import pairwise
from unittest.mock import AsyncMock

import pytest

from askmesh.errors import Invalid
from askmesh.executors.agent import folder as folder_module
from askmesh.executors.agent.file_tree import file_tree
from askmesh.executors.agent.folder import AgentFolder
from askmesh.executors.agent.line_ranges import whole_lines
from askmesh.executors.agent.tools.sub_ask import SubAsk
from askmesh.executors.mapped_files import view_of
from askmesh.executors.wasm.pool import WasmPool
from askmesh.protocol.agent import AgentTask
from askmesh.protocol.folder_changes import apply_changes
from askmesh.protocol.folders import WithFolder
from askmesh.protocol.packs import pack, unpack_files
from askmesh.protocol.results import Result
from askmesh.settings.wasm import WasmSettings
from tests.executors.wasm.test_folder import WRITE_TO
from tests.support.context import STRANGER, Crash, step
from tests.support.model import Say, call
from tests.support.wat import program, wasi

DELETE = program(
    "(i32.store (i32.const 0) (i32.const 100)) (i32.store (i32.const 4) (i32.const 100))"
    + wasi("fd_read", 0, 0, 1, 20)
    + wasi("path_unlink_file", 3, 100, "(i32.load (i32.const 20))")
)


def write(path, text="x"):
    return step("write_file", path=path, text=text)


def edit(path, old, new, **more):
    return step("edit_file", path=path, old=old, new=new, **more)


def read(path):
    return step("fetch_blob", file=path)


def unpacked(data):
    return {path: bytes(content) for path, content in unpack_files(data or b"").items()}


def returned(job):
    return unpacked(job.outcome.files)


async def test_what_is_written_is_read_searched_and_returned(bench):
    plan = [
        write("/out/report.md", "# total\n"),
        write("/in/src/./new.py", "total = 2\n"),
        edit("src/a.py", "1", "3"),
        write("same", "same"),
        step("regex_search", pattern=r"^total = \d$", file="**/*.py"),
        step("list_files", pattern="src"),
        read("/out/report.md"),
    ]
    given = {"src/a.py": b"import os\ntotal = 1\n", "same": b"same", "blob.py": b"\0total = 9"}
    job = await bench.run(plan=plan, files=given)
    assert job.answer == "# total\n"
    found = {"count": 2, "matches": ["src/a.py:2:total = 3", "src/new.py:1:total = 2"]}
    assert list(map(json.loads, job.observations[4:6])) == [found, ["src/a.py", "src/new.py"]]
    assert returned(job) == {
        "report.md": b"# total\n",
        "src/a.py": b"import os\ntotal = 3\n",
        "src/new.py": b"total = 2\n",
    }


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (write("../up"), "outside the job's folder"),
        (write("/etc/x"), "outside the job's folder"),
        (write("/out/../tmp/x"), "outside the job's folder"),
        (write("/out"), "is a folder"),
        (write("."), "is a folder"),
        (write("d"), "is a folder"),
        (write("new/"), "names a folder"),
        (write("d/a/b"), "is a file"),
        (write("a\0b"), "not a plain relative path"),
        (write("n" * 256), "255 bytes"),
        (write("__pycache__/a"), "not kept"),
        (edit("d/a", "one", "1"), "in 2 places"),
        (edit("d/a", "three", "3"), "not in d/a"),
        (edit("missing", "a", "b"), "no file 'missing'"),
        (edit("binary", "a", "b"), "binary"),
        (step("delete_file", path="."), "no file, nor a folder within"),
        (step("delete_file", path="bin"), "no file, nor a folder within"),
        (step("sub_ask", task="Go", into="../x"), "outside the job's folder"),
    ],
)
async def test_a_wrong_write_is_refused_and_changes_nothing(bench, attempt, words):
    files = {"d/a": b"one one", "binary": b"a\0"}
    job = await bench.run(plan=[attempt], files=files, context=bench.context(depth=1))
    assert words in job.observations[0]
    assert (job.outcome.files, job.hired) == (None, [])


async def test_a_file_or_a_folder_is_deleted_and_nothing_beside_it(bench):
    deletions = [step("delete_file", path=path) for path in ("d/", "a*", "/out")]
    plan = [write("/out/x"), write("d/new"), *deletions, step("list_files")]
    job = await bench.run(plan=plan, files=dict.fromkeys(["d/e/f", "dd", "a*", "ab"], b"1"))
    assert json.loads(job.answer) == ["ab", "dd"]
    assert (job.outcome.changes.deleted, job.outcome.files) == (("a*", "d/e/f"), None)


async def test_an_edit_keeps_a_files_line_endings(bench):
    plan = [edit("a", "1\n2", "1\n1.5\n2"), edit("a", "\n", "!\n", all=True), read("a")]
    job = await bench.run(plan=plan, files={"a": b"1\r\n2\r\n"})
    assert job.answer == "1!\r\n1.5!\r\n2!\r\n"


async def test_past_the_limit_a_write_is_refused_and_a_failed_job_returns_the_rest(
    bench, monkeypatch
):
    monkeypatch.setattr(folder_module, "MAX_OUTPUT_BYTES", 1000)
    job = await bench.run(
        plan=[write("a", "a" * 600), write("a", "b" * 600), write("c", "c" * 600)]
    )
    assert "step 3" in job.error.message and "no file was changed" in job.error.message
    assert returned(job) == {"a": b"b" * 600}


async def test_programs_share_the_folder_even_when_they_fail(bench):
    settings = WasmSettings(cache_dir=bench.home / "cache")
    await bench.start(sandbox=await bench.enter_async_context(WasmPool(settings, workers=1)))
    plan = [
        write("d/mine"),
        write("/out/old"),
        *(step("run_wasm", module=DELETE, input=path) for path in ("d/mine", "d/given", "out/old")),
        step("run_wasm", module=WRITE_TO, input="out/new"),
        step("run_wasm", module=WRITE_TO, input="failing") | {"may_fail": True},
        step("run_wasm", module=DELETE, input="d/given"),
        write("d"),
        step("list_files"),
    ]
    job = await bench.run(plan=plan, files={"d/given": b"1", "kept": b"2"})
    assert json.loads(job.answer) == ["/out/new", "d", "failing", "kept"]
    assert job.observations[6].startswith("error: trap") and job.observations[7] == ""
    assert returned(job) == {"new": b"hi", "failing": b"hi", "d": b"x"}
    assert job.outcome.changes.deleted == ("d/given",)


async def test_a_program_gets_the_present_files_without_large_ones_being_packed_again(
    bench, monkeypatch
):
    monkeypatch.setattr(folder_module, "LARGE_BYTES", 20_000)
    given = {"0": memoryview(b"given")}
    folder, rng = AgentFolder(bench.blobs, None, given), random.Random(1)
    for _ in range(200):
        names = rng.sample("012345", 2)
        sizes = (10, 9000, 30_000)
        changes = [(rng.choice("==-") + name, rng.randbytes(rng.choice(sizes))) for name in names]
        await folder.change(pack(changes))
        seen, packs = dict(given), await folder.for_program()
        apply_changes(seen, map(view_of, packs))
        assert seen == folder.files
        assert len(packs) <= 7 and len(packs[-1]) < 21_000


@pytest.mark.parametrize("crash_at", range(1, 9))
async def test_each_change_is_made_once_and_in_order_across_a_crash(bench, crash_at):
    large = "line\n" * 10_000
    together = [edit("log", "|", "b|"), read("log"), edit("log", "|", "c|"), write("large", large)]
    plan = [edit("log", "|", "a|"), {"parallel": together}, read("log")]
    context = bench.context(crash_at=crash_at)
    with pytest.raises(Crash):
        await bench.run(plan=plan, files={"log": b"|"}, context=context)
    context.restart()
    job = await bench.run(plan=plan, files={"log": b"|"}, context=context)
    assert (job.answer, job.observations[2]) == ("abc|", "ab|")
    assert returned(job) == {"log": b"abc|", "large": large.encode()}


async def test_a_conversation_keeps_changes_until_the_buyer_alters_the_file(bench, monkeypatch):
    async def turn(plan, before=None, files=None):
        earlier = before and before.outcome.conversation
        return await bench.run(plan=plan, files=files, conversation=earlier, conversational=True)

    monkeypatch.setattr("askmesh.executors.agent.kept_folder.LARGE_BYTES", 17_000)
    given = {"a": b"1", "b": b"1", "large": b"." * 20_000}
    first = await turn([edit("a", "1", "2"), edit("b", "1", "2"), write("d/new")], files=given)
    assert len(first.outcome.conversation) < 2000
    second = await turn([read("large")], first)
    assert (len(second.answer), returned(second)) == (20_000, returned(first))
    third = await turn([read("b")], second, {"a": b"1", "b": b"mine", "d": b"a file now"})
    assert (third.answer, returned(third)) == ("mine", {"a": b"2"})


async def test_a_buyer_without_the_feature_gets_nothing_that_it_cannot_read(bench):
    context = bench.context()
    context.readable = ()
    job = await bench.run(plan=[write("a")], context=context, conversational=True)
    assert (returned(job), job.outcome.changes) == ({"a": b"x"}, None)
    assert WithFolder.decode(job.outcome.conversation).folder is None
    assert AgentTask(task="Go").needs.features == ()


async def test_a_child_gets_the_present_files_and_its_own_land_in_the_folder(bench):
    context = bench.context(depth=1)
    hire = context.sub_ask

    async def with_files(children):
        return [replace(result, files={"r/x": b"made"}) for result in await hire(children)]

    context.sub_ask = with_files
    asks = [step("sub_ask", task="Go", files=["d"], into=into) for into in (None, ".", "other")]
    plan = [{"parallel": [*asks, write("d/new")]}, read("r/x")]
    job = await bench.run(plan=plan, files={"d/a": b"1", "other": b"2"}, context=context)
    given = await bench.blobs.read(job.hired[0][0].task.files)
    assert unpacked(given) == {"d/a": b"1", "d/new": b"x"}
    told = list(map(json.loads, job.observations[:3]))
    assert [one.get("files") for one in told] == [["children/call-1/r/x"], ["r/x"], None]
    assert "'other' is a file" in told[2]["files_withheld"]
    assert returned(job).keys() == {"children/call-1/r/x", "r/x", "d/new"}


async def test_children_of_one_step_do_not_overwrite_each_others_files(bench):
    context = bench.context(depth=1)
    hire = context.sub_ask

    async def with_files(children):
        return [
            replace(result, files={"part": child.key.encode(), "same": b"x"})
            for child, result in zip(children, await hire(children), strict=True)
        ]

    context.sub_ask = with_files
    ask = step("sub_ask", task="Go", into="d")
    job = await bench.run(plan=[{"parallel": [ask, ask]}, read("d/part"), ask], context=context)
    first, second, kept, again = job.observations[:4]
    assert "conflict" not in first + again and kept == "call-1"
    assert "1 file(s) went to children/call-2" in json.loads(second)["conflict"]
    assert returned(job) == {"d/part": b"call-4", "d/same": b"x", "children/call-2/part": b"call-2"}


async def test_a_childs_files_do_not_replace_those_of_an_earlier_jobs_child(bench):
    conversation = None
    for made in (b"first", b"second"):
        context = bench.context(depth=1)
        result = Result("3" * 32, "agent", "completed", files={"x": made})
        context.sub_ask = AsyncMock(return_value=[result])
        plan = [step("sub_ask", task="Go")]
        job = await bench.run(
            "Go", context, plan=plan, conversation=conversation, conversational=True
        )
        conversation = job.outcome.conversation
    assert returned(job) == {"children/call-1/x": b"first", "children/call-1-2/x": b"second"}


async def test_children_that_take_even_ranges_of_a_text_get_whole_lines(bench):
    text = "".join(f"line {number} é\n" for number in range(200))
    third = len(text.encode()) // 3 + 1
    asks = [
        step("sub_ask", task="Go", input_file="t", offset=n * third, length=third) for n in range(3)
    ]
    job = await bench.run(
        plan=[{"parallel": asks}], files={"t": text.encode()}, context=bench.context(depth=1)
    )
    parts = [child.task.context for child in job.hired[0]]
    assert "".join(parts) == text and all(part.endswith("é\n") for part in parts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_any_ranges_that_meet_are_cut_between_lines(encoding):
    rng = random.Random(encoding)
    for _ in range(100):
        data = ("\ufeffa\n" + "".join(rng.choices("ab\u0a05\u0100\n", k=40))).encode(encoding)
        cuts = sorted([0, len(data), *rng.sample(range(len(data)), 4)])
        parts = [data[slice(*whole_lines(memoryview(data), *ends))] for ends in pairwise(cuts)]
        texts = [part.decode(encoding) for part in parts if part]
        assert b"".join(parts) == data and all(text.endswith("\n") for text in texts[:-1])
    assert whole_lines(memoryview(b"\0\1\n\2\3\4\n"), 1, 4) == (1, 4)


def test_a_large_project_is_a_short_tree_that_shows_its_source():
    vendored = [(f"vendor/p{n % 500}/f{n}.js", 10) for n in range(20_000)]
    lines = file_tree([*vendored, ("src/app/main.py", 5), ("a\nb", 1), ("/out/c", 2)]).split("\n")
    assert lines[:5] == ["/out/", "  c (2 bytes)", "src/", "  app/", "    main.py (5 bytes)"]
    assert len(lines) <= 151 and lines[-2:] == ["  and 450 more", '"a\\nb" (1 bytes)']


async def test_the_prompt_tells_of_the_folder_and_only_grows_at_its_end(agent, server):
    server.script = [call("write_file", path="b", text="new"), Say("", [("list_files", {})]), "ok"]
    job = await agent.run(files={"a": b"1"}, context=agent.context(depth=1))
    first, _, last = (seen.body for seen in server.requests)
    assert last["messages"][:2] == first["messages"] and last["tools"] == first["tools"]
    assert "go back to the user" in server.requests[0].system
    assert job.observations[1] == "a (1 bytes)\nb (3 bytes)"
    specs = {tool["function"]["name"]: tool["function"] for tool in first["tools"]}
    assert specs["sub_ask"]["parameters"]["properties"].keys() == SubAsk.model_fields.keys()
    assert "$defs" not in specs["sub_ask"]["parameters"]


async def test_a_coordinator_that_cannot_hire_is_not_told_to(agent, server):
    server.script = ["ok", "ok"]
    for depth in (0, 1):
        await agent.run(profile="coordinator", context=agent.context(depth=depth))
    assert ["sub_ask" in seen.system for seen in server.requests] == [False, True]


async def test_run_command_is_not_for_a_pattern_nor_for_a_stranger(bench):
    assert "Ask for it by name" in await bench.call("run_command", argv=["true"])
    with pytest.raises(Invalid, match="only for the members"):
        await bench.run(plan=[write("a")], commands={}, context=bench.context(requester=STRANGER))
