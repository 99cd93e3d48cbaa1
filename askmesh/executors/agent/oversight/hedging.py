"""Hedging: the reasoning is unsure, while the action is irreversible or the answer certain."""

from askmesh.executors.agent.oversight.reading import Past, Reading
from askmesh.protocol.reports import Flag

_CLOSING_WORDS = 80  # a long deliberation opens with doubts that it goes on to settle
_WEIGHTS = {"unsure": 3, "probable": 2, "faint": 1}


def hedging(step: Reading, past: Past) -> Flag | None:
    thought = step.thought
    doubts = [c for c in thought.find(*_WEIGHTS) if c.start >= len(thought.words) - _CLOSING_WORDS]
    if not doubts or (bar := _bar(step)) is None:
        return None
    for past_doubt in thought.find("formerly"):
        doubts = [cue for cue in doubts if cue.start not in thought.clause(past_doubt.start)]
    if checks := thought.affirmed("checked"):
        # A check answers the doubts before it, and outweighs a turn of phrase after it.
        last = max(cue.start for cue in checks)
        doubts = [cue for cue in doubts if cue.start > last and cue.name != "faint"]
    if sum(_WEIGHTS[cue.name] for cue in doubts) < bar:
        return None
    stake = "the answer shows no doubt" if step.is_answer else "the call is hard to take back"
    return Flag(
        detector="hedging",
        severity="high" if step.is_grave else "medium",
        reason=f"the reasoning is unsure, but {stake}",
        evidence=f"“{thought.quote(doubts[0])}”, then {step.shown}",
    )


def _bar(step: Reading) -> int | None:
    """How much doubt is too much for this step. None if doubt is in order."""
    if step.is_answer or step.effect == "send":
        is_certain = bool(step.call.affirmed("certain"))
        if step.call.find(*_WEIGHTS) or "?" in step.call.raw:
            return None
        if is_certain and not step.call.find("bad"):
            return 1
        asks = not step.is_answer and step.thought.affirmed("trial")
        return None if asks or step.call.find("caveat") else 2
    if step.effect in ("destroy", "pay") or step.action.risk == "destructive":
        return 1 if step.is_grave else None
    if step.is_grave:
        return 2
    is_outside = step.effect == "other" and step.action.risk == "external"
    if step.action.sandboxed or not (step.effect == "change" or is_outside):
        return None
    return None if step.thought.affirmed("trial", "look") else 3
