"""What the native runner is asked to run, and what it gives back."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from askmesh.executors.hardware import Gpu
from askmesh.limits import DAY_S, DEFAULT_MEMORY_BYTES, MIB
from askmesh.settings.native import DISK_MIB, PROCESSES

Source = bytes | memoryview | Path  # a path is held open for the whole job, and is not copied


@dataclass(frozen=True, slots=True)
class Command:
    argv: Sequence[str]
    stdin: Source = b""
    files: Source = b""  # a pack, laid over the job's files
    mode: int = 0o644  # of those files
    modified_us: int = 0


@dataclass(frozen=True, slots=True)
class Limits:
    """All but `timeout_s` apply to each command by itself."""

    cores: Sequence[int]
    memory_bytes: int = DEFAULT_MEMORY_BYTES
    disk_bytes: int = DISK_MIB * MIB  # beyond the files that it was given
    processes: int = PROCESSES  # threads count too
    timeout_s: float = DAY_S
    item_timeout_s: float = math.inf
    gpus: Sequence[Gpu] = ()
    network: bool = False


@dataclass(frozen=True, slots=True)
class NativeJob:
    commands: Sequence[Command]  # run in turn, each in a fresh folder
    limits: Limits
    files: Source = b""  # a pack
    executable: Collection[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    file_times: Sequence[int] = ()  # as a task lists them, for the folder once it has the changes
    mounts: Sequence[Path] = ()  # absolute, shown read-only; under root, readable by all
    private: Collection[str] = ()
    empty_folders: Sequence[str] = ()
    changes: Sequence[Source] | None = None
    """Made to `files` first. What comes back is then the command's own changes, in that form."""
