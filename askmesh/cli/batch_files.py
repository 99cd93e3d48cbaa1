"""`--out` for a batch: where each input's files go, so that none replaces another input's."""

from collections.abc import Iterator
from pathlib import Path

from askmesh.cli.output_files import OutputFlags, path_hash, save_files
from askmesh.cli.terminal import say
from askmesh.client.batch.placeholders import input_path
from askmesh.errors import AskmeshError
from askmesh.protocol.results import Result
from askmesh.protocol.wire import sha256


class BatchFiles:
    def __init__(self, flags: OutputFlags, unfinished: dict[str, str], *, one_folder: bool) -> None:
        """Without `one_folder`, an input's files go under its own path.

        It keeps `unfinished` up to date: the files of failed inputs, which a retry's may replace.
        """
        self.failures = 0
        self._flags = flags
        self._unfinished = unfinished
        self._one_folder = one_folder
        self._digests: dict[str, str] = {}
        self._moved: list[tuple[str, str]] = []

    def save(self, file: Path, result: Result) -> None:
        if not (self._flags.out and (result.files or result.empty_folders)):
            return
        own = input_path(file)
        places = {name: self._place(own, name, data) for name, data in result.files.items()}
        files = {places[name]: data for name, data in result.files.items()}
        stats = {places[name]: one for name, one in result.stats.items()}
        folders = [name if self._one_folder else f"{own}/{name}" for name in result.empty_folders]
        try:
            written = save_files(
                files,
                self._flags.out,
                force=self._flags.force,
                job_id=result.id,
                ours=self._unfinished,
                stats=stats,
                empty_folders=folders,
            )
        except AskmeshError as error:
            say(f"{file}: {error.message}. {error.advice}")
            self.failures += 1
            return
        if result.status != "completed":
            self._unfinished.update(written)
        elif self._unfinished:
            for name in files:
                self._unfinished.pop(path_hash(self._flags.out / name), None)

    def notes(self) -> Iterator[str]:
        if self._moved:
            name, path = self._moved[0]
            yield (
                f"{len(self._moved):,} file(s) had the name of an earlier input's, such as {name},"
                f" and went to a folder for their own input: {self._flags.out}/{path}"
            )

    def _place(self, own: str, name: str, data: bytes) -> str:
        path, digest = name if self._one_folder else f"{own}/{name}", sha256(data)
        while self._digests.setdefault(path, digest) != digest:
            path = f"{own}.out/{path}"
            self._moved.append((name, path))
        return path
