"""Which variables and texts look like secrets."""

import os
import re

_SECRET_NAME = re.compile("KEY|TOKEN(?!I[SZ])|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_COLUMN_NAME = re.compile("(SORT|PARTITION|FOREIGN)_KEY$|KEY_(COLUMN|FIELD)", re.IGNORECASE)
PLAIN_WORD = re.compile("[a-z]{1,11}")
_URL_WITH_PASSWORD = re.compile(r"://[^/:@\s]*:[^/@\s]+@")
_LABELLED = rb":%b@|(?i:password|pwd|secret|api_key|token|bearer)\W{1,8}%b\b"
# In data, `key` and `token` are everyday words, so these are narrower.
_CREDENTIAL_NAME = re.compile(
    r"(passw(or)?d|secret|(api|secret|access|private)[-_]?key|(?P<token>token))$", re.IGNORECASE
)
_ISSUED_TOKEN = re.compile(r"(?=.*\d)[\w.:=+/-]{16,}\s*", re.ASCII)


def is_secret(name: str, value: str) -> bool:
    if _URL_WITH_PASSWORD.search(value):
        return True
    is_count = "TOKENS" in name.upper() and value.isdigit()
    return bool(_SECRET_NAME.search(_COLUMN_NAME.sub("", name))) and not is_count


def is_in(value: str, data: bytes) -> bool:
    """numpy keeps text in UTF-32."""
    return os.fsencode(value) in data or value.encode("utf-32-le", "surrogatepass") in data


def is_by_chance(value: str, holder: str, data: bytes) -> bool:
    """A word such as `postgres` may be in any text."""
    if not PLAIN_WORD.fullmatch(value):
        return False
    is_labelled = re.search(_LABELLED % (value.encode(), value.encode()), data)
    return not (_SECRET_NAME.search(holder) or is_labelled)


def is_credential(name: object, text: str) -> bool:
    if text and type(name) is str and (found := _CREDENTIAL_NAME.search(name)):
        return not found["token"] or bool(_ISSUED_TOKEN.fullmatch(text))
    return bool(_URL_WITH_PASSWORD.search(text))


def is_path_name(name: str) -> bool:
    return name.upper().endswith(("_DIR", "_FILE", "_PATH"))
