"""One job's sandbox from the outside: its folders, its inputs and its supervisor's process."""

import marshal
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from askmesh.errors import Invalid
from askmesh.executors.confinement.bubblewrap import PACKAGE, confined
from askmesh.executors.confinement.seccomp import system_call_filter
from askmesh.executors.mapped_files import map_file, view_of
from askmesh.executors.native.jobs import Command, NativeJob, Source
from askmesh.executors.native.supervisor.messages import Instructions, Item, Span
from askmesh.executors.native.supervisor.trees import empty
from askmesh.executors.native.view import job_environment, job_user, job_view
from askmesh.limits import KIB, MAX_BATCH_ITEMS
from askmesh.protocol.packs import check_path, unpack_files

FOLDER_PREFIX = "job-"
_EXIT_WAIT_S = 30
_SUPERVISOR = """import sys
sys.path.append(sys.argv[1])
from {} import main
main()"""
# Root's sandbox keeps these only until its supervisor has become an ordinary user.
_AS_ROOT = ("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID")


class JobSandbox:
    """All that one job holds on the node. `prepare` and `close` block.

    `supervisor` names the module of its first process, whose command inherits `passed_fds`.
    """

    def __init__(
        self, supervisor: str = f"{__package__}.supervisor.main", passed_fds: Sequence[int] = ()
    ) -> None:
        self._program = _SUPERVISOR.format(supervisor)
        self._passed_fds = list(passed_fds)
        self._stack = ExitStack()
        self._fds = list(passed_fds)
        self._process: subprocess.Popen[bytes] | None = None

    def prepare(
        self, job: NativeJob, scratch: Path, hidden: Sequence[Path], *, stream: bool
    ) -> None:
        _check(job)
        self._folder = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=scratch))
        self._stack.callback(remove_folder, self._folder)
        self.channel, self._their_channel = map(self._stack.enter_context, socket.socketpair())
        self._spool, self._stdout, self._files, self._instructions, self._log = (
            self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            for _ in range(5)
        )
        self._fds += (file.fileno() for file in (self._spool, self._stdout, self._files))
        self._fds.append(self._their_channel.fileno())
        view = job_view(job, self._folder, hidden)
        argv = [os.path.realpath(sys.executable), "-ISX", "utf8", "-c", self._program]
        options = ["--as-pid-1", *(("--unshare-user",) if os.getuid() else _AS_ROOT)]
        launch = confined([*argv, str(PACKAGE.parent)], view, options)
        self._launch = self._stack.enter_context(launch)
        limits = job.limits
        instructions = Instructions(
            items=list(map(self._item, job.commands)),
            files=self._span(job.files),
            changes=None if job.changes is None else [self._span(one) for one in job.changes],
            executable=frozenset(job.executable),
            private=frozenset(job.private),
            empty_folders=list(job.empty_folders),
            file_times=tuple(job.file_times),
            env=job_environment(job, streamed=stream),
            mounts=[str(path) for path in view.read_only],
            user=job_user(),
            seccomp=system_call_filter(platform.machine(), metered=True),
            cores=list(limits.cores),
            memory_bytes=limits.memory_bytes,
            disk_bytes=limits.disk_bytes,
            processes=limits.processes,
            timeout_s=limits.timeout_s,
            item_timeout_s=limits.item_timeout_s,
            stream=stream,
            channel_fd=self._their_channel.fileno(),
            stdout_fd=self._stdout.fileno(),
            files_fd=self._files.fileno(),
            passed_fds=self._passed_fds,
        )
        self._spool.flush()
        self._instructions.write(marshal.dumps(tuple(instructions)))
        self._instructions.seek(0)

    def _item(self, command: Command) -> Item:
        stdin, files = self._span(command.stdin), self._span(command.files)
        return list(command.argv), stdin, files, command.mode, command.modified_us

    def start(self) -> None:
        """Call it from the event loop: the sandbox dies with the thread that starts it."""
        with self._their_channel:
            self._process = subprocess.Popen(
                self._launch.argv,
                stdin=self._instructions,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[*self._fds, *self._launch.pass_fds],
                env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                start_new_session=True,
            )

    def stop(self) -> None:
        self.channel.shutdown(socket.SHUT_WR)

    def wait(self) -> str | None:
        """Hangs up, waits for the last process to end, and says what failed, if anything did."""
        if self._process is None:
            return None
        self.channel.shutdown(socket.SHUT_RDWR)
        try:
            status = self._process.wait(_EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            status = self._process.wait()
        if not status:
            return None
        lines = os.pread(self._log.fileno(), 64 * KIB, 0).decode(errors="replace").splitlines()
        return lines[-1] if lines else f"its supervisor ended with status {status}"

    def results(self) -> tuple[memoryview, memoryview]:
        """All the standard output, and all the packs of files."""
        return map_file(self._stdout.fileno()), map_file(self._files.fileno())

    def close(self) -> None:
        self.wait()
        self._stack.close()

    def _span(self, source: Source) -> Span:
        if isinstance(source, Path):
            self._fds.append(fd := self._stack.enter_context(source.open("rb")).fileno())
            return fd, 0, os.fstat(fd).st_size
        start = self._spool.tell()
        return self._spool.fileno(), start, start + self._spool.write(source)


def remove_folder(folder: Path) -> None:
    empty(str(folder))
    folder.rmdir()


def _check(job: NativeJob) -> None:
    if len(job.commands) > MAX_BATCH_ITEMS:
        raise Invalid(f"a batch holds more than {MAX_BATCH_ITEMS:,} items")
    for name, value in job.env.items():
        if not name or "=" in name or "\0" in name + value:
            raise Invalid(f"{name!r} cannot be set as a variable")
    for command in job.commands:
        if not command.argv or not command.argv[0] or "\0" in "".join(command.argv):
            raise Invalid("a command is empty, or holds a zero byte")
    for path in job.empty_folders:
        check_path(path)
    for source in (job.files, *(command.files for command in job.commands)):
        unpack_files(view_of(source))
