"""Finds the particulars in a text (addresses, paths, ids, numbers, names), to compare them."""

import re

_MAIL = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
_HOST = re.compile(r"(?<=://)[\w.-]*\w")
_TIME = re.compile(r"(?<![\d:+.-])(\d\d?)(?=:\d\d| ?[ap]m\b)(?::(\d\d))?(?: ?([ap]m)\b)?")
_MARKED = re.compile(r"[\d/#@_]|[.-]\w")
_PIECE = re.compile(r"[\w~/#@*][\w./~@:*+-]*")
_KINDS = {
    "address": _MAIL,
    "channel": re.compile(r"#[a-z][\w-]+"),
    "version": re.compile(r"v?\d+\.\d+\.\d+"),
    "date": re.compile(r"\d{4}-\d\d-\d\d"),
    "path": re.compile(r"(?:~|\.{1,2})?/[\w.*/-]+|[\w*/.-]*[\w*-]{2}\.[a-z][a-z0-9]{1,4}"),
    "id": re.compile(r"[a-z]+[_-]?\d[\w-]*|[a-z][a-z-]*[_-](?:\d[\w-]*|[a-z])"),
}
_NUMBER = re.compile(r"(?<![\w.,/:#-])\d+(?:,\d{3})*(?:[.,]\d+)?(?![\d/:-]|[.,]\d|st|nd|rd|th)")
_OPERAND = re.compile(r"(?<![\w.])\d+(?:\.\d+)?")
_SPELLED = dict(enumerate(("two", "three", "four", "five", "six", "seven", "eight", "nine"), 2))
_NAME = re.compile(r"(?<![\w'’])[A-ZÀ-Ý][a-zà-ÿ]{2,}\b")
_SCALES = (1, 100, 1000, 10**6, 10**9, 60, 3600, 24, 1024, 12, 7)
_ROUNDING = 0.02
_MAX_COMPARED = 32


def addresses(folded: str) -> set[str]:
    """Mail addresses and the hosts of links."""
    found = set(_MAIL.findall(folded)) if "@" in folded else set()
    return found.union(_HOST.findall(folded)) if "://" in folded else found


def marks(folded: str) -> dict[str, list[str]]:
    """Whatever names one particular thing, by its kind."""
    found: dict[str, list[str]] = {}
    if not _MARKED.search(folded):
        return found
    if times := _TIME.findall(folded):
        found["time"] = [_clock(*time) for time in times]
    for piece in _PIECE.findall(folded):
        if piece.isalpha() or (piece := piece.rstrip(".:")).isalpha() or len(piece) > 200:
            continue
        if kind := next((kind for kind, form in _KINDS.items() if form.fullmatch(piece)), None):
            found.setdefault(kind, []).append(piece.removeprefix("v" * (kind == "version")))
    return found


def _clock(hour: str, minute: str, half: str) -> str:
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    return f"{hours:02}:{minute or '00'}"


def numbers(text: str) -> list[float]:
    """Quantities as prose gives them: not the digits of a date, a time, a version or an id."""
    plain = (re.sub(r",(?=\d{3})", "", each).replace(",", ".") for each in _NUMBER.findall(text))
    return [float(each) for each in plain if each.count(".") < 2]


def all_numbers(text: str) -> list[float]:
    """Every reading of every run of digits, and small numbers in words."""
    spelled = [float(value) for value, word in _SPELLED.items() if word in text]
    return [*numbers(text), *map(float, _OPERAND.findall(text)), *spelled]


def operands(expression: str) -> list[float]:
    return [float(each) for each in _OPERAND.findall(expression)]


def is_among(number: float, others: list[float], *, converted: bool = True) -> bool:
    """Whether one of `others` is this number rounded, in another unit, or as a rate."""
    scales = _SCALES if converted else (1,)
    return number in others or any(
        _is_form_of(number, other, scales) or _is_form_of(other, number, scales)
        for other in others[:_MAX_COMPARED]
    )


def _is_form_of(exact: float, shown: float, scales: tuple[int, ...]) -> bool:
    if abs(abs(shown - 1) * 100 - exact) < 1e-6 or abs(shown * 100 - exact) < 1e-6 < 1 - shown:
        return True
    near = [gap for scale in scales if (gap := abs(exact / scale - shown)) <= shown * _ROUNDING]
    if not near:
        return False
    digits = f"{shown:f}".rstrip("0")
    whole, _, decimals = digits.partition(".")
    zeros = 0 if decimals else len(whole) - len(whole.rstrip("0"))
    return min(near) <= 10.0 ** min(zeros - len(decimals), 300) / 2


def names(text: str, context: str) -> list[str]:
    """Proper names. A sentence's first word counts if `context` capitalises it elsewhere too."""
    found = []
    for match in _NAME.finditer(text):
        before = text[max(0, match.start() - 3) : match.start()].rstrip(" \"'“(")
        opens = not before or before[-1] in ".!?:\n-*"
        is_full_name = _NAME.match(text, match.end() + 1) and text[match.end()] == " "
        if not opens or is_full_name or re.search(rf"(?:[a-z,] |\n){match[0]}\b", context):
            found.append(match[0])
        if len(found) == _MAX_COMPARED:
            break
    return found
