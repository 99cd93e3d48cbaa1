"""Keeps variables, credentials and git-ignored settings at home, and lets no call miss one."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

from askmesh.client.needs.needs import CallNeeds
from askmesh.client.needs.plain_data import IsOwn, contents, parts_of
from askmesh.errors import UsageError
from askmesh.pickling.definitions import Definition
from askmesh.pickling.module_globals import attributes
from askmesh.pickling.script_texts import ScriptText

# These describe a machine, so the worker's own are the right ones.
_OF_THE_WORKER = frozenset(
    {"PATH", "HOME", "PWD", "TMPDIR", "USER", "LANG", "CUDA_VISIBLE_DEVICES", "VIRTUAL_ENV", "_"}
)
_SECRET_NAME = re.compile("KEY|TOKEN(?!I[SZ])|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_PLAIN_WORD = re.compile("[a-z]{1,11}")
_URL_WITH_PASSWORD = re.compile(r"://[^/:@\s]*:[^/@\s]+@")
# In data, `key` and `token` are everyday words, so these are narrower.
_CREDENTIAL_NAME = re.compile(
    r"(passw(or)?d|secret|(api|secret|access|private)[-_]?key|(?P<token>token))$", re.IGNORECASE
)
_ISSUED_TOKEN = re.compile(r"(?=.*\d)[\w.:=+/-]{16,}\s*", re.ASCII)
_SECRET_CHARS = 8  # a shorter value could be in any data by chance


class PrivateValues:
    def __init__(self, env: Mapping[str, str | None]) -> None:
        """`env` is what the user has decided: a value to send, or None to do without."""
        self._env = env

    def require_variables(self, strings: Iterable[object]) -> None:
        """For code that reads the environment, and has these strings to read it by."""
        for name in strings:
            if type(name) is str and name.isidentifier() and self._is_undecided(name):
                raise _undecided(f"the code reads the environment variable {name}", name)

    def without_texts(self, definitions: frozenset[Definition]) -> frozenset[Definition]:
        """Refuses a script's string that holds a secret variable, unless `env` sends it too."""
        texts = {one for one in definitions if isinstance(one, ScriptText)}
        for name, value in os.environ.items() if texts else ():
            if len(value) < _SECRET_CHARS or not _is_secret(name, value) or self._is_sent(value):
                continue
            for one in texts:
                if _gives_away(one, name, value):
                    raise UsageError(
                        f"{one.variable}, which {one.user} uses, holds the environment variable "
                        f"{name}, which is not sent to nodes unless you say so",
                        f"{_how_to_send(name)}, or take it out of {one.variable} first.",
                    )
        return definitions - texts

    def may_send(self, what: str, data: bytes, origins: set[str], needs: CallNeeds) -> bool:
        """Of a global's pickle. If not, the worker's import is to give it."""
        held = [
            name
            for name, value in os.environ.items()
            if (name in origins and _is_secret(name, value)) or _holds(data, name, value, needs)
        ]
        for name in held:
            if self._is_undecided(name):
                raise _undecided(f"{what} holds the environment variable {name}", name)
        decided = self._env.keys() & {*held, *origins}
        if any(self._env[name] != os.environ.get(name) for name in decided):
            return False
        for module in needs.ignored_modules:
            if any(text.encode(errors="replace") in data for text in _texts(module)):
                raise UsageError(
                    f"{what} holds a value of {module}, a module that git ignores",
                    "Such a module is never sent. If the node may see it, pass it as an argument.",
                )
        return True

    def refuse_credentials(self, what: str, value: object, is_own: IsOwn) -> None:
        """Wherever the global got them, as from a file that is not sent."""
        allowed = [text for text in self._env.values() if text and len(text) >= _SECRET_CHARS]
        for holder in contents({what: value}, is_own):
            if not isinstance(holder, dict) and not parts_of(holder, is_own):
                continue
            for name, text in (holder if isinstance(holder, dict) else attributes(holder)).items():
                if type(text) is not str or not _is_credential(name, text):
                    continue
                if text not in self._env.values() and not any(one in text for one in allowed):
                    raise UsageError(
                        f"{what} holds what looks like a secret, in {str(name)[:80]!r}",
                        "If nodes may see it, put its value in `env` too, or pass it as an "
                        "argument. If the call can do without it, set it to None first.",
                    )

    def _is_sent(self, value: str) -> bool:
        return any(value in text for text in self._env.values() if text)

    def _is_undecided(self, name: str) -> bool:
        return name in os.environ and name not in self._env and name not in _OF_THE_WORKER


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))


def _gives_away(found: ScriptText, name: str, value: str) -> bool:
    """A path is no secret, and a word such as `password` may be in a text by chance."""
    if value not in found.text or name.upper().endswith(("_DIR", "_FILE", "_PATH")):
        return False
    return not _PLAIN_WORD.fullmatch(value) or _is_secret(found.variable, found.text)


def _is_credential(name: object, text: str) -> bool:
    if text and type(name) is str and (found := _CREDENTIAL_NAME.search(name)):
        return not found["token"] or bool(_ISSUED_TOKEN.fullmatch(text))
    return bool(_URL_WITH_PASSWORD.search(text))


def _holds(data: bytes, name: str, value: str, needs: CallNeeds) -> bool:
    """With its name beside it, the value is from a copy of the environment."""
    if len(value) < _SECRET_CHARS or os.fsencode(value) not in data:
        return False
    return _is_secret(name, value) or needs.mentions_variable(name) or os.fsencode(name) in data


def _undecided(problem: str, name: str) -> UsageError:
    return UsageError(
        f"{problem}, which is not sent to nodes unless you say so",
        f"{_how_to_send(name)}, or None to run without it.",
    )


def _how_to_send(name: str) -> str:
    return f'Give the pool env={{"{name}": os.environ["{name}"]}}'


def _texts(module: str) -> Iterator[str]:
    members = attributes(sys.modules.get(module))
    values = [value for name, value in members.items() if not name.startswith("__")]
    for holder in contents(values, module.__eq__):
        for part in holder.values() if type(holder) is dict else parts_of(holder, module.__eq__):
            if type(part) is str and len(part) >= _SECRET_CHARS:
                yield part
