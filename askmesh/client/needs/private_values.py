"""Keeps variables, credentials and git-ignored settings at home, and lets no call miss one."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from askmesh.client.needs.needs import CallNeeds
from askmesh.client.needs.plain_data import IsOwn, contents, parts_of
from askmesh.errors import UsageError
from askmesh.pickling.module_globals import attributes
from askmesh.pickling.shared_values import ScriptVariable

# These describe a machine, so the worker's own are the right ones.
_OF_THE_WORKER = frozenset(
    {"PATH", "HOME", "PWD", "TMPDIR", "USER", "LANG", "CUDA_VISIBLE_DEVICES", "VIRTUAL_ENV", "_"}
)
_SECRET_NAME = re.compile("KEY|TOKEN(?!I[SZ])|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SURELY_SECRET_NAME = re.compile("API|ACCESS|PRIVATE|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_PATH_ENDINGS = ("_DIR", "_FILE", "_PATH")
_PLAIN_WORD = re.compile("[a-z]{1,11}")
_WORDS = re.compile("[a-z]+(_[a-z]+)+")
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

    def check_script(self, pickles: Sequence[bytes], variables: Iterator[ScriptVariable]) -> None:
        """A secret variable may be in a call's arguments, but not in its script's globals."""
        if secrets := self._secrets_in(pickles):
            # The smallest that holds it is the one to name.
            for one in sorted(variables, key=lambda one: len(one.data)):
                what = f"{one.name}, which {one.user} uses,"
                _refuse_holder(what, one.name, one.data, secrets)

    def check_data_files(self, files: Mapping[str, bytes]) -> None:
        if files and (secrets := self._secrets_in(files.values())):
            for path, data in files.items():
                _refuse_holder(f"the data file {path}", Path(path).name, data, secrets)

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

    def _secrets_in(self, holders: Collection[bytes]) -> dict[str, str]:
        """Apart from those that `env` sends, and paths."""
        return {
            name: value
            for name, value in os.environ.items()
            if len(value) >= _SECRET_CHARS
            and _is_secret(name, value)
            and not (name.upper().endswith(_PATH_ENDINGS) or self._is_sent(value))
            and any(os.fsencode(value) in data for data in holders)
        }

    def _is_sent(self, value: str) -> bool:
        return any(value in text for text in self._env.values() if text)

    def _is_undecided(self, name: str) -> bool:
        return name in os.environ and name not in self._env and name not in _OF_THE_WORKER


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))


def _refuse_holder(what: str, holder: str, data: bytes, secrets: Mapping[str, str]) -> None:
    for name, value in secrets.items():
        if os.fsencode(value) in data and _gives_away(holder, data, name, value):
            raise UsageError(
                f"{what} holds the environment variable {name}, "
                "which is not sent to nodes unless you say so",
                f"{_how_to_send(name)}, or take it out of {holder} first.",
            )


def _gives_away(holder: str, data: bytes, name: str, value: str) -> bool:
    """A word such as `password`, or a SORT_KEY such as `user_id`, may be in any data by chance."""
    is_column = _WORDS.fullmatch(value) and not _SURELY_SECRET_NAME.search(name)
    if not (is_column or _PLAIN_WORD.fullmatch(value)):
        return True
    return bool(_SECRET_NAME.search(holder)) or f":{value}@".encode() in data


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
