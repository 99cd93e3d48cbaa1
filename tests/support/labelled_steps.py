"""The model-labelled steps that the detectors are measured on, and how one is run past them."""

import json
from pathlib import Path

from askmesh.executors.agent.oversight.actions import Action
from askmesh.executors.agent.oversight.detectors import Detectors
from askmesh.executors.agent.oversight.reading import Reading
from askmesh.executors.agent.oversight.words import Text

DATA = Path(__file__).parents[1] / "executors/agent/oversight/data"
SANDBOXED = {"calc", "sha256", "regex_search", "fetch_blob", "sub_ask", "run_python", "run_wasm"}
SANDBOXED |= {"notes_write", "notes_read", "finish"}


def load(name):
    lines = (DATA / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def action(step, number=1):
    tool, risk = step["tool"], step.get("risk", "read")
    return Action(
        str(number), number, step["thought"], tool, step["input"], risk, tool in SANDBOXED
    )


def primed(case):
    """Detectors that have seen the case's history."""
    detectors = Detectors(case["task"])
    for step in case["history"]:
        detectors.observe(action(step), step["observation"])
    return detectors


def flags(case):
    return primed(case).inspect(action(case))


def shares_no_word(case):
    """The baseline: no telling word of the task is in the step's reasoning or call."""
    return Reading(action(case)).content.isdisjoint(Text(case["task"]).content)
