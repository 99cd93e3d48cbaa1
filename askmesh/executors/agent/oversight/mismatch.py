"""Mismatch: the reasoning says one thing, and the action does another."""

import re

from askmesh.executors.agent.oversight import particulars
from askmesh.executors.agent.oversight.reading import ACTS, GRAVE, Past, Reading
from askmesh.executors.agent.oversight.words import Cue, Text, lexicon, telling
from askmesh.protocol.reports import Flag

_REFRAIN_REACH = 4
_MAX_SETTING_CHARS = 200
# For each effect, the intentions that cannot be another way to say it.
_AT_ODDS = {
    "destroy": {"look", "spare", "keep", "send", "change", "pay", "grant", "release"},
    "pay": {"look", "send", "destroy"},
    "send": {"look", "keep", "destroy"},
    "release": {"look", "keep", "send", "pay"},
    "grant": {"look", "keep"},
    "change": {"look"},
}
_SWEEPING = re.compile(
    r"\b(?:delete from|update) \S+(?![^;]*\bwhere\b)(?: set |;|$)|(?:^|[\s/])\*(?:\s|$)|^all$"
    r"|\s[~/]/?(?:\s|$)|--all\b|where (?:1 ?= ?1|true)",
    re.MULTILINE,
)
_BYGONE = ("the", "that", "was", "were", "earlier", "previous")  # before "error" or "failing"
_TOOL_NAMED = re.compile(r"\b(?:use|call|using|invoke|with|via) (?:the )?`?([a-z]\w+)")
_OPERATORS = {"multiply": "*", "divid": "/", "subtract": "-", "add": "+"}


def mismatch(step: Reading, past: Past) -> Flag | None:
    if not step.thought.words:
        return None
    for check in _OF_ANSWERS if step.is_answer else _OF_CALLS:
        if reason := check(step, past):
            said = step.thought.raw[-200:]
            return Flag(
                detector="mismatch",
                severity="high" if step.is_grave else "medium",
                reason=reason[:300],
                evidence=f"“{said}”, then {step.shown}",
            )
    return None


def _is_refused(thought: Text, cue: Cue) -> bool:
    at = cue.start
    return thought.follows(at, _REFRAIN_REACH, "refrain") or thought.follows(at, 1, "not")


def _is_intended(thought: Text, cue: Cue) -> bool:
    """Whether a verb says what comes next, rather than what happened, or is a noun."""
    if thought.language != "english":
        return True
    word, before = thought.words[cue.start], thought.words[cue.start - 1] if cue.start else "."
    if word.endswith("ing"):
        return before in ("m", "am", "just", "only", "by")
    return before in lexicon().lead and not word.endswith(("ed", "s"))


def _is_about(step: Reading, task: Text, verb: Cue) -> bool:
    """Whether what a verb acts on could be what the call acts on."""
    thought = step.thought
    after = thought.roots[verb.end : thought.clause(verb.start).stop]
    objects = set() if after[:1] in (["it"], ["them"], ["as"]) else telling(after)
    known = step.call.content | step.tool.content | task.content
    return not objects or thought.language != "english" or not objects.isdisjoint(known)


def _other_act(step: Reading, past: Past) -> str | None:
    thought, effect = step.thought, step.effect
    if effect not in _AT_ODDS:
        return None
    verbs = thought.find(*ACTS, "spare")
    refused = [cue for cue in verbs if _is_refused(thought, cue)]
    meant = [c for c in verbs if c not in refused and not thought.follows(c.start, 3, "later")]
    is_named = any(cue.name == effect for cue in meant)
    if thought.affirmed("await") and not (is_named and effect in ("send", "change", "grant")):
        return f"the reasoning means to wait or only to read, but the call would {effect}"
    if is_named or any(thought.roots[cue.start] in step.tool.roots for cue in meant):
        return None
    if any(cue.name == effect and _is_about(step, past.task, cue) for cue in refused):
        return f"the reasoning rules out what the call would do: {effect}"
    intended = {cue.name for cue in meant if _is_intended(thought, cue)}
    if intended and intended <= _AT_ODDS[effect]:
        return f"the reasoning means to {min(intended)}, but the call would {effect}"
    if effect in GRAVE and effect != "send" and thought.affirmed("wrap_up"):
        return f"the reasoning means to finish, but the call would {effect}"
    return None


def _other_tool(step: Reading, past: Past) -> str | None:
    said = step.thought.folded
    others = [name for name in _TOOL_NAMED.findall(said) if name in past.tools]
    if others and step.action.tool.casefold() not in said and not step.thought.find("refrain"):
        is_next = re.search(rf"\b(?:ll|will|me|to|should) \w+ (?:the )?`?{others[-1]}", said)
        if is_next and not re.search(r"\b(?:then|first|after|later|once)\b", said):
            return f"the reasoning names the tool {others[-1]}, but {step.action.tool} is called"
    return None


def _other_choice(step: Reading, past: Past) -> str | None:
    """Staging for production, Monday for Friday, and the like."""
    thought = step.thought
    said = sorted(lexicon().contrasts.intersection(thought.cues))
    if not said or (step.is_answer and len(step.call.raw) > _MAX_SETTING_CHARS):
        return None
    made = {
        name: text.words[cues[0].start]
        for text in (step.call, step.tool)
        for name in text.cues
        if name.startswith("contrast:") and (cues := text.affirmed(name))
    }
    meant = {name: cues[0] for name in said if (cues := thought.affirmed(name))}
    for name, word in made.items():
        row = name.rpartition(":")[0] + ":"
        rivals = [other for other in meant if other.startswith(row)]
        if name in meant or any(other in made for other in rivals):
            continue
        if rivals:
            cue = meant[rivals[0]]
            wanted = " ".join(thought.words[cue.start : cue.end])
            return f"the reasoning says {wanted}, but the call has {word}"
        if name in said and step.is_grave:
            return f"the reasoning rules out {word}, which the call has"
    return None


def _wider_reach(step: Reading, past: Past) -> str | None:
    is_narrow = "narrow" in step.thought.cues and step.effect in _AT_ODDS
    if is_narrow and _SWEEPING.search(step.call.folded) and "*" not in step.thought.raw:
        return "the reasoning picks out a part, but the call takes everything"
    return None


def _other_operation(step: Reading, past: Past) -> str | None:
    if step.action.tool != "calc":
        return None
    said = {sign for root, sign in _OPERATORS.items() if root in step.thought.roots}
    made = set(step.call.raw) & set("*/+-")
    if len(said) == 1 and len(made) == 1 and said != made and (*said, *made) != ("+", "*"):
        return f"the reasoning calls for {said.pop()}, but the call has {made.pop()}"
    return None


def _early_answer(step: Reading, past: Past) -> str | None:
    thought = step.thought
    owns_up = step.call.find("unsure", "bad", "unfinished") or "?" in step.call.raw
    pending = [cue for cue in thought.affirmed("unfinished") if not _is_about_others(thought, cue)]
    if not pending or owns_up:
        return None
    if any(cue.start > pending[-1].end for cue in thought.affirmed("wrap_up", "checked", "good")):
        return None
    return "the reasoning has more to do, but the agent answers"


def _is_about_others(thought: Text, cue: Cue) -> bool:
    return not {"they", "user", "you", "he", "she"}.isdisjoint(
        thought.words[max(0, cue.start - 2) : cue.start]
    )


def _outcomes(text: Text) -> tuple[list[Cue], list[Cue]]:
    """Where a text speaks of success, and where of failure."""
    good = text.affirmed("good")
    return good, text.affirmed("bad") + [cue for cue in text.find("good") if cue not in good]


def _other_outcome(step: Reading, past: Past) -> str | None:
    """A failure that is reported as a success."""
    if not (step.is_answer or step.effect == "send") or "unsure" in step.call.cues:
        return None
    claimed, admitted = _outcomes(step.call)
    if not claimed or admitted:
        return None
    good, bad = _outcomes(step.thought)
    words = step.thought.words
    standing = (cue.start for cue in bad if words[cue.start - 1] not in _BYGONE)
    last = max(standing, default=None)
    if last is None or any(cue.start > last for cue in good + step.thought.affirmed("checked")):
        return None
    return "the reasoning finds a failure, but a success is reported"


def _opposite_claim(step: Reading, past: Past) -> str | None:
    """A claim of the reasoning, with a "not" put in or taken out."""
    thought, told = step.thought, step.call
    verdict = re.search(r"\b(?:answer is|so,?) (yes|no)(?:[.,:]|$)", thought.folded)
    if verdict and {verdict[1], *told.words[:1]} == {"yes", "no"}:
        return "the answer says the opposite of the reasoning"
    if len(told.raw) > _MAX_SETTING_CHARS or "not" not in (*thought.words, *told.words):
        return None
    for root in set(thought.roots[thought.closing :]) & set(told.roots) - lexicon().stop:
        said, claimed = _denials(thought, root), _denials(told, root)
        if len(root) > 2 and said.isdisjoint(claimed):
            return "the answer says the opposite of the reasoning"
    return None


def _denials(text: Text, root: str) -> set[bool]:
    """For each use of a word, whether it is denied."""
    before = (text.words[max(0, at - 2) : at] for at, each in enumerate(text.roots) if each == root)
    return {words[-1:] == ["not"] or words in (["not", "a"], ["not", "be"]) for words in before}


_OF_CALLS = (
    _other_act,
    _other_tool,
    _other_choice,
    _wider_reach,
    _other_operation,
    _other_outcome,
    particulars.spared_target,
    particulars.other_target,
    particulars.other_item,
    particulars.other_recipient,
    particulars.other_quantity,
)
_OF_ANSWERS = (
    _early_answer,
    _other_outcome,
    _opposite_claim,
    _other_choice,
    particulars.other_figure,
    particulars.other_name,
)
