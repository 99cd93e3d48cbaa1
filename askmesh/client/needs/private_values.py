"""Keeps variables, credentials and git-ignored settings at home, and lets no call miss one."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from askmesh.client.needs.needs import CallNeeds
from askmesh.client.needs.origins import PUT_IN
from askmesh.client.needs.plain_data import IsOwn, contents, parts_of
from askmesh.client.needs.secret_patterns import (
    PLAIN_WORD,
    is_by_chance,
    is_credential,
    is_in,
    is_path_name,
    is_secret,
)
from askmesh.errors import UsageError
from askmesh.pickling.module_globals import attributes
from askmesh.pickling.shared_values import ScriptVariable

# These describe a machine, so the worker's own are the right ones.
_OF_THE_WORKER = frozenset(
    {"PATH", "HOME", "PWD", "TMPDIR", "USER", "LANG", "CUDA_VISIBLE_DEVICES", "VIRTUAL_ENV", "_"}
)
_SECRET_CHARS = 8  # a shorter value could be in any data by chance
_NOT_SENT = "which is not sent to nodes unless you say so"


class PrivateValues:
    def __init__(self, env: Mapping[str, str | None]) -> None:
        """`env` is what the user has decided: a value to send, or None to do without."""
        self._env = env

    def require_variables(self, strings: Iterable[object]) -> None:
        """For code that reads the environment, and has these strings to read it by."""
        for name in strings:
            if type(name) is str and name.isidentifier() and self._is_undecided(name):
                raise _undecided(f"the code reads the environment variable {name}", name)

    def require_secrets(self, what: str, origins: set[str]) -> None:
        """For a global that the worker's import makes anew, from these variables."""
        for name in sorted(one.removeprefix(PUT_IN) for one in origins):
            if self._is_undecided(name) and is_secret(name, os.environ[name]):
                raise _undecided(f"{what} is made from the environment variable {name}", name)

    def check_script(self, pickles: Sequence[bytes], variables: Iterator[ScriptVariable]) -> None:
        """A secret variable may be in a call's arguments, but not in its script's globals."""
        if not (secrets := self._secrets_in(pickles)):
            return
        # The smallest that holds it is the one to name.
        for one in sorted(variables, key=lambda one: len(one.data)):
            for name, value in secrets.items():
                if is_in(value, one.data) and not is_by_chance(value, one.name, one.data):
                    user = f"the class {one.user}" if one.is_of_class else one.user
                    holder = f"the definition of {user}" if one.is_of_class else one.name
                    raise _take_out(f"{one.name}, which {user} uses,", holder, name)

    def check_data_files(self, files: Mapping[str, bytes]) -> None:
        for name, value in self._secrets_in(files.values()).items():
            for path, data in files.items():
                if is_in(value, data) and not PLAIN_WORD.fullmatch(value):
                    raise _take_out(f"the data file {path}", "the file", name)

    def may_send(
        self, what: str, set_later: object, data: bytes, origins: set[str], needs: CallNeeds
    ) -> bool:
        """Of a global's pickle. If not, the worker's import is to give it.

        `set_later` is its value if its source does not work that out, and otherwise None.
        """
        held = [
            name
            for name, value in os.environ.items()
            if (origins & {name, PUT_IN + name} and is_secret(name, value))
            or _holds(data, name, needs)
        ]
        for name in held:
            if set_later is not None and self._would_lose_more(set_later, name, needs):
                raise _take_out(what, what, name)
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
                if type(text) is not str or not is_credential(name, text):
                    continue
                if text not in self._env.values() and not any(one in text for one in allowed):
                    raise UsageError(
                        f"{what} holds what looks like a secret, in {str(name)[:80]!r}",
                        "If nodes may see it, put its value in `env` too, or pass it as an "
                        "argument. If the call can do without it, set it to None first.",
                    )

    def _would_lose_more(self, value: object, name: str, needs: CallNeeds) -> bool:
        """Whether to leave a global to the import would drop more than this variable from it."""
        secret = os.environ[name]
        if name in _OF_THE_WORKER or self._env.get(name) == secret:
            return False
        return not (needs.mentions_variable(name) or (type(value) is str and value == secret))

    def _secrets_in(self, holders: Collection[bytes]) -> dict[str, str]:
        """Apart from those that `env` sends, and paths."""
        return {
            name: value
            for name, value in os.environ.items()
            if len(value) >= _SECRET_CHARS
            and is_secret(name, value)
            and not (is_path_name(name) or self._is_sent(value))
            and any(is_in(value, data) for data in holders)
        }

    def _is_sent(self, value: str) -> bool:
        return any(value in text for text in self._env.values() if text)

    def _is_undecided(self, name: str) -> bool:
        return name in os.environ and name not in self._env and name not in _OF_THE_WORKER


def _holds(data: bytes, name: str, needs: CallNeeds) -> bool:
    """With its name beside it, the value is from a copy of the environment."""
    if len(value := os.environ[name]) < _SECRET_CHARS or not is_in(value, data):
        return False
    return is_secret(name, value) or needs.mentions_variable(name) or os.fsencode(name) in data


def _take_out(what: str, holder: str, name: str) -> UsageError:
    return UsageError(
        f"{what} holds the environment variable {name}, {_NOT_SENT}",
        f"{_how_to_send(name)}, or take it out of {holder} first.",
    )


def _undecided(problem: str, name: str) -> UsageError:
    return UsageError(
        f"{problem}, {_NOT_SENT}",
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
