"""Prints a job's output as it comes, and in the end whatever the result has beyond that."""

import codecs
import hashlib
import os
import stat
import sys

from askmesh.cli.terminal import say, write_bytes
from askmesh.errors import AskmeshError
from askmesh.limits import MAX_STDERR_BYTES
from askmesh.protocol.results import Result


class StreamView:
    """One stream for a reader: every piece that comes, with a line where some are missing."""

    def __init__(self, name: str, *, to_stderr: bool, position: int = 0) -> None:
        self._name = name
        self._to_stderr = to_stderr
        self._is_terminal = (sys.stderr if to_stderr else sys.stdout).isatty()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._last = b""
        self._is_mid_line = False
        self._size: int | None = None
        self.position = position

    def show(self, offset: int, data: bytes) -> None:
        if not data:
            self._size = offset
            return
        if offset != self.position:
            self.end_line()
            skipped = f"{offset - self.position:,} bytes of {self._name} are skipped"
            say(f"[{skipped}]" if offset > self.position else f"[{self._name} starts again]")
        self.position, self._last, self._size = offset + len(data), data, None
        self._is_mid_line = not data.endswith(b"\n")
        if self._is_terminal:  # a character may be split between two pieces
            data = self._decoder.decode(data).encode()
        write_bytes(data, to_stderr=self._to_stderr)

    def show_rest(self, tail: bytes, *, is_whole: bool) -> None:
        """`tail` is the end of the stream, as the result has it."""
        if not is_whole and self._size is None:  # nothing says where it starts
            self.end_line()
            say(f"[the last {len(tail):,} bytes of {self._name}]")
            start = self.position = 0
        else:
            start = 0 if is_whole else max(0, (self._size or 0) - len(tail))
        shown = max(0, self.position - start)
        if shown > len(tail) or not tail[:shown].endswith(self._last[-shown:] if shown else b""):
            shown = 0  # that was another run's
        self.show(start + shown, tail[shown:])
        if cut_short := self._decoder.decode(b"", final=True):
            write_bytes(cut_short.encode(), to_stderr=self._to_stderr)

    def end_line(self) -> None:
        """Keep our own next line on standard error from running on from the job's."""
        if self._is_mid_line and (self._to_stderr or os.path.sameopenfile(1, 2)):
            write_bytes(b"\n", to_stderr=True)
        self._is_mid_line = False


class LiveOutput:
    """A job's two streams, each on ours of the same name."""

    def __init__(self) -> None:
        self._stdout = StreamView("standard output", to_stderr=False)
        self._stderr = StreamView("standard error", to_stderr=True)

    def show(self, offset: int, data: bytes, *, is_stderr: bool) -> None:
        (self._stderr if is_stderr else self._stdout).show(offset, data)

    def finish(self, result: Result) -> None:
        self._finish_stdout(result)
        self._stdout.end_line()
        self._stderr.show_rest(result.stderr, is_whole=len(result.stderr) < MAX_STDERR_BYTES)
        self._stderr.end_line()

    def _finish_stdout(self, result: Result) -> None:
        self._stdout.show_rest(result.output, is_whole=True)


class ExactOutput(LiveOutput):
    """Standard output gets the result's bytes, each once: so only those that follow on.

    Other pieces are shown on standard error, if the user is reading the output on a terminal.
    """

    def __init__(self, job_id: str, *, is_verified: bool) -> None:
        super().__init__()
        self._job_id = job_id
        self._is_verified = is_verified
        self._aside: StreamView | None = None
        self._printed = hashlib.sha256()
        self._run, self._run_bytes = hashlib.sha256(), 0
        """What the present run has streamed without a gap."""

    def show(self, offset: int, data: bytes, *, is_stderr: bool) -> None:
        if is_stderr:
            self._stderr.show(offset, data)
            return
        if offset == 0:
            self._run, self._run_bytes = hashlib.sha256(), 0
        if self._aside is None and not self._is_verified and self._print_if_next(offset, data):
            return
        if self._aside is None:
            self._stdout.end_line()
            follow = f"askmesh logs {self._job_id[:8]} --follow"
            advice = "this is a live view" if sys.stdout.isatty() else f"`{follow}` shows it live"
            say(f"[the output that is still due is printed when the job ends; {advice}]")
            position = self._stdout.position
            self._aside = StreamView("standard output", to_stderr=True, position=position)
        if sys.stdout.isatty():
            self._aside.show(offset, data)

    def _print_if_next(self, offset: int, data: bytes) -> bool:
        """A new run goes on from what an earlier one printed, once it has repeated that."""
        if offset != self._run_bytes:
            return False
        printed_bytes = self._stdout.position
        repeated, fresh = data[: printed_bytes - offset], data[printed_bytes - offset :]
        self._run.update(repeated)
        self._run_bytes += len(data)
        if fresh:
            if self._run.digest() != self._printed.digest():
                return False
            self._run.update(fresh)
            self._printed.update(fresh)
            self._stdout.show(printed_bytes, fresh)
        return True

    def _finish_stdout(self, result: Result) -> None:
        if self._aside:
            self._aside.end_line()
        start = memoryview(result.output)[: self._stdout.position]
        if hashlib.sha256(start).digest() != self._printed.digest():
            if _take_back(self._stdout.position):
                self._stdout = StreamView("standard output", to_stderr=False)
            elif result.status == "completed":
                raise AskmeshError(
                    "the job ran again with other output, so what was printed is not its start",
                    f"askmesh get {result.id[:8]} prints all of it.",
                )
            else:
                self._stdout.end_line()
                say("[what was printed is not the result's output]")
                return
        self._stdout.show_rest(result.output, is_whole=True)


def _take_back(size: int) -> bool:
    """Empty standard output, if it is a file that holds nothing but our `size` bytes."""
    status = os.fstat(sys.stdout.fileno())
    if not stat.S_ISREG(status.st_mode) or status.st_size != size:
        return False
    sys.stdout.buffer.seek(0)
    sys.stdout.buffer.truncate()
    return True
