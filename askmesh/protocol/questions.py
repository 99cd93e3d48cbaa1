"""A step that waits for a person, and their signed decision on it."""

from pydantic import JsonValue

from askmesh.protocol.reports import Flag
from askmesh.protocol.wire import Count, Name, Text, Wire


class Question(Wire):
    key: Name
    """Names the call within its job."""
    step: Count
    thought: Text
    action: Name
    input: JsonValue
    flags: tuple[Flag, ...]
    operator_only: bool = False
