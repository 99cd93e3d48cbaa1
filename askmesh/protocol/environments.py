"""The Python and the packages that a job asks for, in a form that can name no address or path."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Self

from annotated_types import MaxLen, MinLen
from pydantic import AfterValidator, Field

from askmesh.protocol.wire import Hex32, Wire

MAX_PACKAGES = 2000
MAX_REQUIREMENT_CHARS = 2000
PYTHON_MINORS = range(8, 100)

_NAME = r"[a-z0-9]+(-[a-z0-9]+)*"
_CHARACTERS = re.compile(r"""[A-Za-z0-9][A-Za-z0-9 ._*+!<>=~,;()\[\]"'-]*""")
_ARCHIVE = re.compile(r"\.(whl|zip|tgz|tbz|txz|tlz|tar|tar\.\w+)$", re.IGNORECASE)


@lru_cache(maxsize=4 * MAX_PACKAGES)
def check_requirement(text: str) -> str:
    """Raises `ValueError` unless uv can read `text` only as a package of the index (PEP 508)."""
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.version import InvalidVersion, Version

    if text.startswith("-") or " -" in text:
        raise ValueError("an installer's option is not a requirement")
    if text.startswith((".", "~")) or re.search(r"[@:/\\]", text):
        raise ValueError("a package must come from the node's index, not from an address or a path")
    malformed = ValueError("this is not a requirement, such as `pandas` or `pandas>=2.2`")
    if len(text) > MAX_REQUIREMENT_CHARS or not _CHARACTERS.fullmatch(text):
        raise malformed
    try:
        requirement = Requirement(text)
        for specifier in requirement.specifier:  # `===` admits any word
            Version(specifier.version.removesuffix(".*"))
    except (InvalidRequirement, InvalidVersion, RecursionError):
        raise malformed from None
    if _ARCHIVE.search(requirement.name):
        raise ValueError("a package must come from the node's index, not from a file")
    return text


def check_python(text: str) -> str:
    if text not in (f"3.{minor}" for minor in PYTHON_MINORS):
        raise ValueError(f"give a minor version of Python from 3.{PYTHON_MINORS[0]}, such as 3.12")
    return text


Requirements = Annotated[
    tuple[Annotated[str, AfterValidator(check_requirement)], ...], MaxLen(MAX_PACKAGES)
]
PackageName = Annotated[str, Field(pattern=rf"^{_NAME}$", max_length=200)]
Pin = Annotated[
    str, Field(pattern=rf"^{_NAME}==[0-9][0-9a-z.!+]*$"), AfterValidator(check_requirement)
]
Pins = Annotated[tuple[Pin, ...], MaxLen(MAX_PACKAGES)]
Hashes = Annotated[tuple[Hex32, ...], MinLen(1), MaxLen(2000)]


class Environment(Wire):
    python: Annotated[str, AfterValidator(check_python)]
    requirements: Requirements = ()
    constraints: Requirements = ()
    """They limit a package's version, and install nothing."""
    hashes: Annotated[dict[PackageName, Hashes], MaxLen(MAX_PACKAGES)] = {}
    """The SHA-256 of each wheel that may be installed for a package."""
    pins: Pins = ()
    """From an earlier resolution. Another architecture may need fewer packages, or others too."""

    def pinned(self, pins: Iterable[str]) -> Self:
        """With the pins of a resolution added. A package that is pinned already stays as it is."""
        by_name = {pin_name(pin): pin for pin in (*pins, *self.pins)}
        return type(self)(**{**dict(self), "pins": tuple(sorted(by_name.values()))})


def pin_name(pin: str) -> str:
    return pin.partition("==")[0]
