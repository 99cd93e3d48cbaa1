"""Shows the caller what its calls have printed, and what their jobs wait for."""

import sys
from contextlib import suppress
from contextvars import Context
from typing import TextIO

from askmesh.client.safe_text import safe


def show_output(stream: TextIO | None, data: bytes) -> None:
    """As it was printed, unless a terminal would act on it."""
    if data and stream:
        with suppress(OSError, ValueError):  # a closed stream is no reason to fail the call
            text = data.decode(errors="replace")
            text = safe(text) if stream.isatty() else text
            encoding = getattr(stream, "encoding", None) or "utf-8"
            # A notebook picks the cell by the context, and ours is that of the pool's start.
            Context().run(stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


def show_note(text: str) -> None:
    show_output(sys.stderr, f"askmesh: {safe(text)}\n".encode())
