"""Server-sent events, cut out of a stream of bytes."""

import codecs

from askmesh.dialects.errors import read_error, reported
from askmesh.limits import MIB

MAX_STREAM_BYTES = 64 * MIB


class EventStream:
    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._data: list[bytes] = []
        self._is_error = False
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes. An empty chunk ends the stream."""
        if not chunk:
            chunk = b"\n\n"  # some servers leave the last event open; JSON shows if it is whole
        elif self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._unended:
            lines[0] = b"".join([*self._unended, lines[0]])
            self._unended.clear()
        if rest:
            self._unended.append(rest)
        events = []
        for line in lines:
            if line:
                self._read_field(line)
            elif event := self._end_event():
                events.append(event)
        return events

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        if name == b"data":
            self._data.append(value)
        elif name == b"event":
            self._is_error = value.strip() == b"error"
        elif name == b"error":  # how older llama.cpp servers report one
            self._data.append(value)
            self._is_error = True

    def _end_event(self) -> bytes:
        data, is_error = b"\n".join(self._data).strip(), self._is_error
        self._data.clear()
        self._is_error = False
        if is_error and not (data.startswith(b"{") and b'"error"' in data):
            raise reported(read_error(data) or "the stream reported an error")
        return data
