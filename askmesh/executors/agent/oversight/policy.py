"""The gate in front of every tool: the operator's rules, by tool and by argument."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from pydantic import JsonValue

from askmesh.executors.agent.oversight.actions import Action, leaves
from askmesh.settings.oversight import DenyRule


def denial(rules: Sequence[DenyRule], action: Action) -> str | None:
    """What to tell the agent, if a rule forbids the call. The rule's pattern stays private."""
    for rule in rules:
        if fnmatchcase(action.tool, rule.tool) and _forbids(rule, action.input):
            refusal = f"the operator's policy denies this call of {action.tool}"
            return f"{refusal}: {rule.reason}" if rule.reason else refusal
    return None


def _forbids(rule: DenyRule, arguments: JsonValue) -> bool:
    import re2  # linear in the text, which a stranger's agent wrote

    value = arguments
    if rule.argument is not None and isinstance(arguments, dict):
        value = arguments.get(rule.argument)
    if rule.matches is not None:
        return any(re2.search(rule.matches, text) for text in leaves(value, keys=True))
    if rule.unless is not None:
        # Left out, an argument takes a default that the rule has not seen.
        texts = list(leaves(value))
        return not texts or not all(re2.fullmatch(rule.unless, text) for text in texts)
    return rule.argument is None or value is not None
