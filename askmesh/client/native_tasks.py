"""A native task, built from a caller's command and options."""

import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from askmesh.client.commands import invocation
from askmesh.client.folders import Folder
from askmesh.client.inputs import (
    Command,
    Content,
    local_mode,
    local_times,
    put_files,
    readable,
)
from askmesh.client.tasks import (
    AgentOptions,
    CommandOptions,
    ExecOptions,
    TaskDraft,
    add_python_path,
    folder_of,
    names_of,
    project_of,
)
from askmesh.client.terms import given
from askmesh.client.time_zone import zone_variable
from askmesh.client.uploads import Uploads
from askmesh.protocol.file_modes import is_private, may_run
from askmesh.protocol.native import CommandSetup, NativeTask
from askmesh.protocol.packs import is_utf8

if TYPE_CHECKING:
    from askmesh.client.requirements import JobRequirements


async def native_draft(uploads: Uploads, command: Command, options: ExecOptions) -> TaskDraft:
    """Without its input."""
    folder = await folder_of(options) or Folder()
    folder = replace(folder, files=dict(folder.files))
    files = folder.files
    call = invocation(command, files, project_of(options))
    setup = await command_setup(folder, options, call.program, is_python=call.is_python)
    task = NativeTask(
        **dict(setup),
        argv=call.argv,
        architecture=call.architecture,
        files=await put_files(uploads, files) if files else None,
        file_times=local_times(files),
        **given(options, "network"),
    )
    return TaskDraft(task, shared=files)


async def command_setup(
    folder: Folder,
    options: ExecOptions | AgentOptions,
    program: str | None = None,
    *,
    is_python: bool,
    with_dev_group: bool = False,
) -> CommandSetup:
    """`program` is the file that is to be run, if that is known."""
    env, environment = zone_variable() | dict(options.get("env", {})), None
    if is_python or options.get("packages") or options.get("python"):
        script = folder.files[program] if is_python and program else None
        found = await asyncio.to_thread(
            _requirements, script, project_of(options), options, with_dev_group
        )
        environment = found.environment
        add_python_path(env, found.python_path)
    with readable():
        modes = {name: local_mode(folder.files[name]) for name in sorted(folder.files)}
    return CommandSetup(
        executable=tuple(name for name in modes if name == program or may_run(modes[name])),
        private=tuple(name for name in modes if is_private(modes[name])),
        empty_folders=tuple(filter(is_utf8, folder.empty_folders)),
        env=dict(sorted(env.items())),
        environment=environment,
        labels=names_of(options.get("on", ())),
        **given(options, "cpus", "memory_bytes", "gpus"),
    )


def _requirements(
    script: Content | None, project: Path | None, options: CommandOptions, with_dev_group: bool
) -> "JobRequirements":
    from askmesh.client.requirements import read_requirements

    if isinstance(script, str | bytes):
        with tempfile.NamedTemporaryFile(suffix=".py") as copy:
            copy.write(script.encode() if isinstance(script, str) else script)
            copy.flush()
            return _requirements(Path(copy.name), project, options, with_dev_group)
    packages = names_of(options.get("packages", ()))
    return read_requirements(
        packages,
        script=script,
        project=project,
        python=options.get("python"),
        with_dev_group=with_dev_group,
    )
