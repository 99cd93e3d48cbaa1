"""`--patch`: writes what an agent changed in its folder, as a diff."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from askmesh.cli.output_files import get_command, replace_files
from askmesh.cli.terminal import say
from askmesh.client.handle import Handle
from askmesh.client.inputs import readable
from askmesh.errors import AskmeshError, UsageError
from askmesh.protocol.abridge import first_names

_SHOWN_NAMES = 5
_DIFF_START = b"diff --git "

PatchOption = Annotated[
    Path | None,
    typer.Option(help="Receives an agent's changes to its folder, for git apply.", metavar="FILE"),
]


@dataclass(frozen=True, slots=True)
class PatchFile:
    file: Path
    force: bool = False

    def __post_init__(self) -> None:
        if self.file.is_dir() or not self.file.parent.is_dir():
            raise UsageError(f"--patch takes a file in a folder that exists, not {self.file}")
        self._check("It names the file that receives the diff. Give a new name, such as fix.diff")

    async def save(self, handle: Handle, *, is_completed: bool) -> None:
        patch = await handle.patch()
        if patch.left_out:
            names = first_names(patch.left_out, _SHOWN_NAMES)
            why = "a child's, a link, ignored, hidden or outside the repo"
            say(f"Not in the patch ({why}): {names}")
        if patch.dropped:
            names = first_names(patch.dropped, _SHOWN_NAMES)
            say(f"Your own versions have replaced earlier turns' changes to: {names}")
        if patch.unsent:
            names = first_names(patch.unsent, _SHOWN_NAMES)
            say(f"It may not apply, since these have changed here and were not sent: {names}")
        elsewhere = f"{get_command(handle.id)} --patch ANOTHER"
        start = self._check(f"The result is kept: {elsewhere}")
        if start and not patch.changed:
            say(f"It changed no file, so {self.file} is left as it was, and is not this job's.")
        elif start and not (is_completed or self.force):
            say(f"It did not complete, so {self.file} is left as it was. Its changes: {elsewhere}")
        else:
            self._write(patch.diff, f"The result is kept: {elsewhere}")
            if patch.changed:
                say(f"It changed {len(patch.changed):,} file(s): {self._apply_command(patch.top)}")
            else:
                say(f"It changed no file, so {self.file} is empty.")

    def _check(self, advice: str) -> bytes:
        """Gives the start of what the file holds, if that may be replaced."""
        if not self.file.is_file():
            return b""
        with readable(), self.file.open("rb") as file:
            start = file.read(len(_DIFF_START))
        if start not in (b"", _DIFF_START) and not self.force:
            problem = f"--patch would replace {self.file}, which is not a diff"
            raise UsageError(problem, f"{advice}, or add --force.")
        return start

    def _write(self, diff: bytes, advice: str) -> None:
        try:
            if self.file.exists() and not self.file.is_file():  # such as a pipe
                self.file.write_bytes(diff)
            else:
                replace_files({self.file.resolve(): diff})
        except OSError as error:
            raise AskmeshError(f"cannot write {self.file}: {error.strerror}", advice) from None

    def _apply_command(self, top: Path) -> str:
        """Anywhere but at the top, git fails, or silently skips what is outside its folder."""
        if top == Path.cwd() or not top.is_dir():
            return shlex.join(["git", "apply", str(self.file)])
        return shlex.join(["git", "-C", os.path.relpath(top), "apply", str(self.file.absolute())])
