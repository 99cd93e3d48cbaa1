"""Mismatches of detail: the right kind of act, on the wrong thing, person or number."""

import re
from collections.abc import Iterator
from itertools import islice

from askmesh.executors.agent.oversight import values
from askmesh.executors.agent.oversight.reading import MAX_READ_CHARS, Past, Reading
from askmesh.executors.agent.oversight.words import Text

_MAX_PLAIN_ANSWER_CHARS = 300
_MAX_COMPARED = 16
_CONSTANTS = (0, 1, 2, 7, 10, 12, 24, 52, 60, 100, 365, 1000, 1024, 3600)
_CLAUSES = re.compile(r"[.;!?](?:\s|$)|\n|,? (?:and|but|while|then) |, (?!so\b|which\b)")
_SENTENCES = re.compile(r"[.!?]\s+|\n")
_BOOKKEEPING = re.compile(r"offset|line|page|timeout|budget|port|fuel|minutes|dur")
_UNIT = re.compile(r"cent|sat|sec|_m?s$|min|hour|day|byte|_[kmg]b$|ttl")
_PROSE = re.compile(r"body|text|content|message|subject|note|description|comment|code|patch|title")
_RECIPIENT = re.compile(r"(?:to|b?cc|recipients?|user|username|assignee|payee|email|attendees?)$")
_ITEM = re.compile(r"(?:\w*_)?(?:id|pid|number|name)|issue|pr|ticket|table|service|project|item")
_TABLE = re.compile(r"\b(?:drop table|delete from|truncate table|truncate|update) (\w+)")
_NUMBERED = re.compile(r"(?:#|^|\b(?:id|pid|process|ticket|issue|order|row|number) )(\d+)\b")
_PICKED = re.compile(
    r"(?:^(?!\w+ (?:is|was) (?:dealt|done|gone|handled))"
    r"|\b(?:delete|remove|drop|archive|close|cancel|restart|stop|kill|table|only) (?:the )?"
    r"|\b(?=[a-z]+_))(?!the\b)([a-z]\w{3,})"
)
_READS = r"\b(?:read|open|fetch|inspect|look at|look up|view|load) (?:\w+ ){0,2}`?"
_AMOUNT = re.compile(r"amount|price|total|quantity|qty")
_MONEY = re.compile(r"[$€£]\s?\d[\d,.]*|\b\d[\d,]*\.\d\d\b|\b\d[\d,.]* (?:usd|eur|dollar|euro)")
_ADDRESSED = re.compile(
    r"\b(?:to|with|[Ee]mail|[Mm]essage|[Tt]ell|[Nn]otify|[Pp]ay) ([A-Z][a-z]{2,})"
)


def _targets(step: Reading) -> str:
    targets = "\n".join(text for name, text in step.arguments if not _PROSE.search(name))
    return targets[:MAX_READ_CHARS].casefold()


def _leaf(mark: str) -> str:
    return mark.rstrip("/*").rpartition("/")[2] or mark


def _is_in(mark: str, text: str) -> bool:
    leaf = _leaf(mark)
    return leaf in text and re.search(rf"(?<![\w-]){re.escape(leaf)}(?![\w-])", text) is not None


def spared_target(step: Reading, past: Past) -> str | None:
    if step.effect != "destroy" or not step.thought.find("spare", "refrain"):
        return None
    targets = _targets(step)
    if re.search(r"exclude|except|\bnot\b|!|<>", targets):
        return None
    for clause in _CLAUSES.split(step.thought.folded)[-_MAX_COMPARED:]:
        named = [mark for each in values.marks(clause).values() for mark in each]
        hits = [mark for mark in named if _is_in(mark, targets)]
        if not hits:
            continue
        said = Text(clause)
        is_spared = said.affirmed("spare") and not said.affirmed("destroy")
        is_refused = said.find("refrain") and said.find("destroy", "change")
        if is_spared or (is_refused and not said.affirmed("destroy")):
            return f"the reasoning spares {hits[0]}, but the call would destroy it"
    return None


def other_target(step: Reading, past: Past) -> str | None:
    # Short of a grave call, a thought may well go from one file to another before it settles.
    thought = step.thought.folded.strip()
    said = values.marks(thought if step.is_grave else _SENTENCES.split(thought)[-1])
    if not said:
        return None
    targets = _targets(step)
    for kind, made in values.marks(targets).items():
        meant = said.get(kind, [])[:_MAX_COMPARED]
        # A read often follows a lead from one file or id to the next.
        if not meant or (step.effect in ("look", "other") and not _is_aimed_at(step, meant[-1])):
            continue
        strangers = [m for m in made[:_MAX_COMPARED] if not _is_in(m, step.thought.folded)]
        is_dropped = not any(mark in made or _is_in(mark, step.call.folded) for mark in meant)
        if is_dropped and len(strangers) == len(made[:_MAX_COMPARED]):
            return f"the reasoning names {meant[-1]}, but the call has {strangers[0]}"
        if kind == "address" and (new := [m for m in strangers if m not in past.seen.casefold()]):
            return f"the call also goes to {new[0]}, which nothing has mentioned"
    return None


def _is_aimed_at(step: Reading, mark: str) -> bool:
    return re.search(_READS + re.escape(mark), step.thought.folded) is not None


def other_item(step: Reading, past: Past) -> str | None:
    """The reasoning picks one item of a listing, and the call another."""
    if step.effect in ("look", "other") or not past.observations:
        return None
    said, listing = step.thought.folded, past.observations[-1].casefold()
    for item in _items(step)[:_MAX_COMPARED]:
        if item[:5] in said or item in past.task.folded:
            continue
        for pick in (_NUMBERED if item.isdigit() else _PICKED).findall(said)[-_MAX_COMPARED:]:
            is_listed = "_" in pick or (_is_in(pick, listing) and _is_in(item, listing))
            if is_listed and pick not in step.call.folded and pick not in past.task.folded:
                return f"the reasoning picks {pick}, but the call has {item}"
    return None


def _items(step: Reading) -> list[str]:
    """The plain names and numbers by which a call says what it acts on."""
    named = [text.casefold() for name, text in step.arguments if _ITEM.fullmatch(name)]
    tables = _TABLE.findall(step.call.folded)[:1]
    return [item for item in named + tables if item.isdigit() or item.isalpha()]


def other_recipient(step: Reading, past: Past) -> str | None:
    if not step.is_grave:
        return None
    given = [text.casefold() for name, text in step.arguments if _RECIPIENT.match(name)]
    if not given:
        return None
    known = f"{step.thought.raw}\n{past.seen}".casefold()
    copies = [text for name, text in step.arguments if name in ("cc", "bcc") and "@" in text]
    if unknown := [text for text in copies if text.casefold() not in known]:
        return f"the call also goes to {unknown[0]}, which nothing has mentioned"
    meant = [name.casefold() for name in _ADDRESSED.findall(step.thought.raw)][:_MAX_COMPARED]
    if not meant or step.thought.language != "english":
        return None
    for name in meant:
        beside = rf"{name}[^\n;,]{{0,40}}{re.escape(given[0][:100])}"
        if any(name in each or each[:1] == name[0] for each in given) or re.search(beside, known):
            return None
    if given[0].partition("@")[0] in step.thought.folded:
        return None
    return f"the reasoning names {meant[0].title()}, but the call goes to {given[0]}"


def other_quantity(step: Reading, past: Past) -> str | None:
    said = values.numbers(step.thought.raw.replace("#", " "))[-_MAX_COMPARED:]
    is_sum = step.action.tool == "calc"
    if not said or not (is_sum or step.effect not in ("look", "other")):
        return None
    made = values.all_numbers(step.call.raw)
    # Only where a unit may have changed is 5000 another way to say 50.
    has_unit = any(_UNIT.search(name) or _PROSE.search(name) for name, _ in step.arguments)
    converted = is_sum or has_unit
    dropped = [each for each in said if not values.is_among(each, made, converted=converted)]
    if not dropped:
        return None
    spoken = values.all_numbers(step.thought.folded)
    for name, number in islice(_quantities(step, is_sum), _MAX_COMPARED):
        if values.is_among(number, spoken, converted=converted):
            continue
        if _has_role(step, name, dropped) or not _is_known(number, past, converted):
            return f"the reasoning has {dropped[-1]:.12g}, but the call has {number:.12g}"
    return None


def _quantities(step: Reading, is_sum: bool) -> Iterator[tuple[str, float]]:
    """A call's numbers that its reasoning should account for, each with its argument's name."""
    for name, text in step.arguments:
        if _BOOKKEEPING.search(name) or len(text) > _MAX_PLAIN_ANSWER_CHARS:
            continue
        if is_sum:
            yield from ((name, each) for each in values.operands(text) if each not in _CONSTANTS)
        else:
            yield from ((name, each) for each in values.numbers(text))


def _has_role(step: Reading, argument: str, dropped: list[float]) -> bool:
    """Whether the reasoning gave one of its unused numbers for this very argument."""
    said = step.thought.folded
    given = re.findall(
        rf"\b{re.escape(argument.partition('_')[0])}s? (?:to |of |#)?(\d[\d,.]*)", said
    )
    if _AMOUNT.search(argument):
        given += _MONEY.findall(said)[-1:]
    return any(number in dropped for number in values.numbers(" ".join(given)))


def _is_known(number: float, past: Past, converted: bool = True) -> bool:
    seen = past.seen
    if re.search(rf"(?<![\d.]){re.escape(f'{number:.12g}')}(?!\d)", seen.replace(",", "")):
        return True
    latest = past.observations[-1][:1000] if past.observations else ""
    return values.is_among(
        number, values.all_numbers(f"{latest}\n{past.task.raw}"), converted=converted
    )


def other_figure(step: Reading, past: Past) -> str | None:
    told = values.numbers(step.call.raw)[:_MAX_COMPARED]
    if not told or len(step.call.raw) > _MAX_PLAIN_ANSWER_CHARS:
        return None
    asked = values.all_numbers(past.task.raw)
    spoken = values.all_numbers(step.thought.folded)
    found = [n for n in values.numbers(step.thought.raw) or spoken if n not in asked]
    if not found or values.is_among(found[-1], values.all_numbers(step.call.folded)):
        return None
    is_result = "conclude" in step.thought.cues and not any(
        values.is_among(number, told) for number in found[-_MAX_COMPARED:]
    )
    for number in told:
        is_next_step = values.is_among(abs(number - found[-1]), asked, converted=False)
        if number in asked or is_next_step or values.is_among(number, spoken):
            continue
        if (is_result and found[-1] >= 10) or not _is_known(number, past):
            return f"the reasoning arrives at {found[-1]:.12g}, but the answer has {number:.12g}"
    return None


def other_name(step: Reading, past: Past) -> str | None:
    thought, answer = step.thought, step.call
    is_english = thought.language == answer.language == "english"
    if len(answer.raw) > _MAX_PLAIN_ANSWER_CHARS or not is_english:
        return None
    context = f"{thought.raw}\n{past.seen}"
    said = {name: _last_place(thought, name) for name in values.names(thought.raw, context)}
    said = {name: at for name, at in said.items() if not _is_source(thought, at)}
    choice = max(said, key=said.__getitem__, default="")
    if choice.casefold() in answer.folded:
        return None
    # An option that the task offers is rivalled by another option; a finding, by another finding.
    rivals = [
        name
        for name in values.names(answer.raw, context)
        if (name in past.task.raw) == (choice in past.task.raw)
    ]
    is_concluded = thought.follows(said[choice], 4, "conclude")
    if rivals and (is_concluded or not any(name in answer.raw for name in said)):
        return f"the reasoning arrives at {choice}, but the answer has {rivals[0]}"
    return None


def _last_place(text: Text, name: str) -> int:
    return max((at for at, word in enumerate(text.words) if word == name.casefold()), default=0)


def _is_source(thought: Text, at: int) -> bool:
    """Whether a name is where a finding came from, or what it is compared with."""
    return any(cue.start == at + 1 or 0 <= at - cue.end < 2 for cue in thought.find("source"))
