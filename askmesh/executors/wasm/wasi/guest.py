"""One run of a program as the host sees it: its memory, fuel, clock and open files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from struct import Struct

from askmesh.errors import JobFailed, fixed_limit
from askmesh.executors.wasm import profile
from askmesh.executors.wasm.wasi import abi
from askmesh.executors.wasm.wasi.abi import Errno, WasiError
from askmesh.executors.wasm.wasi.filesystem import Directory, File, FileSystem, Inode, Place, Tree
from askmesh.limits import MAX_OUTPUT_BYTES, MAX_PATH_BYTES, MAX_STDERR_BYTES, MIB

OnWrite = Callable[[str, memoryview], None]
_NAMES = {"stdout": "standard output", "stderr": "standard error"}


@dataclass(frozen=True, slots=True)
class Setup:
    """What the runs of a batch share: all that a program is given but its input and its seed."""

    args: Sequence[bytes]
    env: Sequence[bytes]
    mounts: Mapping[str, Tree]
    fingerprint: bytes
    """A digest of the job, which its random bytes follow from."""
    memory_bytes: int
    start_ns: int = profile.EPOCH_NS
    files: Mapping[str, memoryview] = field(default_factory=dict)
    """What the job's folder holds at the start, by path."""
    modified_ns: Mapping[int, int] = field(default_factory=dict)
    """The times of those files, by the identity of their contents. Any other has `start_ns`."""
    on_write: OnWrite | None = None
    """Hears what goes to `stdout` and `stderr`."""
    image_fd: int | None = None
    """An open file that holds the memory to start from."""
    reports_changes: bool = False
    """Whether the folder outlasts the run. `files` then holds those of /out too."""


class Sink(Inode):
    """Standard output or error, of which the last `kept_bytes` are kept."""

    def __init__(self, inode: int, name: str, kept_bytes: int, on_write: OnWrite | None) -> None:
        super().__init__(inode)
        self._name = name
        self._kept_bytes = kept_bytes
        self._on_write = on_write
        self._size = 0
        self.tail = bytearray()

    def write(self, data: memoryview) -> None:
        self._size += len(data)
        if self._size > MAX_OUTPUT_BYTES:
            self.tail.clear()
            limit = MAX_OUTPUT_BYTES // MIB
            raise fixed_limit(f"the program wrote more than {limit} MiB to {_NAMES[self._name]}")
        self.tail += data[-self._kept_bytes :]
        del self.tail[: -self._kept_bytes]
        if self._on_write:
            self._on_write(self._name, data)


@dataclass(slots=True)
class Descriptor:
    node: Inode
    rights: int
    flags: int = 0
    position: int = 0
    mounted_at: bytes | None = None
    listing: Sequence[str] = ()
    """A directory's names when reading began, so that changes do not shift the reader's place."""


class FuelCounter:
    """A run's fuel. It starts with one to spare, because wasmtime stops a guest at zero."""

    def __init__(self, fuel: int) -> None:
        self.limit = fuel
        self.left = fuel + 1

    @property
    def used(self) -> int:
        return min(self.limit, self.limit + 1 - self.left)

    def burn(self, fuel: int) -> None:
        self.left -= fuel
        if self.left <= 0:
            message = f"the program burnt all of its {self.limit:,} fuel; --fuel raises it"
            raise JobFailed("out_of_fuel", message)


class Guest:
    def __init__(self, setup: Setup, stdin: memoryview, fuel: int, seed: str = "0") -> None:
        self.setup = setup
        self.seed = seed
        self.stdin = stdin
        self.memory = memoryview(b"")
        self.fuel_counter = FuelCounter(fuel)
        self.burn = self.fuel_counter.burn
        self.slept_ns = 0
        self.random_state = b""
        self.disk = disk = FileSystem(self.burn, setup.mounts.get("/", {}), setup.modified_ns)
        self.stdout = Sink(disk.new_inode(), "stdout", MAX_OUTPUT_BYTES, setup.on_write)
        self.stderr = Sink(disk.new_inode(), "stderr", MAX_STDERR_BYTES, setup.on_write)
        opened = [
            Descriptor(File(disk.new_inode(), stdin), abi.INPUT_RIGHTS),
            Descriptor(self.stdout, abi.RIGHT_WRITE | abi.RIGHT_POLL),
            Descriptor(self.stderr, abi.RIGHT_WRITE | abi.RIGHT_POLL),
        ]
        for path, tree in setup.mounts.items():
            root = disk.root if path == "/" else disk.mount(tree)
            opened.append(Descriptor(root, abi.DIRECTORY_RIGHTS, mounted_at=path.encode()))
        self.descriptors = dict(enumerate(opened))

    def now_ns(self, clock: int = abi.CLOCK_REALTIME) -> int:
        """Time passes at a nanosecond a fuel, and in sleep."""
        if clock > abi.LAST_CLOCK:
            raise WasiError(Errno.INVAL)
        start_ns = self.setup.start_ns if clock == abi.CLOCK_REALTIME else 0
        is_cpu_clock = clock > abi.CLOCK_REALTIME + 1
        return start_ns + self.fuel_counter.used + (0 if is_cpu_clock else self.slept_ns)

    def view(self, address: int, size: int) -> memoryview:
        if address + size > len(self.memory):
            raise JobFailed(
                "trap", f"the program gave a WASI call a pointer outside its memory ({address:#x})"
            )
        return self.memory[address : address + size]

    def put(self, address: int, layout: Struct, *values: int) -> None:
        layout.pack_into(self.view(address, layout.size), 0, *values)

    def put_bytes(self, address: int, data: bytes | bytearray) -> None:
        self.burn(len(data))
        self.view(address, len(data))[:] = data

    def records(self, address: int, count: int, layout: Struct) -> list[tuple[int, ...]]:
        if count > profile.MAX_VECTOR:
            raise WasiError(Errno.INVAL)
        self.burn(count * profile.STEP_FUEL)
        return list(layout.iter_unpack(self.view(address, count * layout.size)))

    def buffers(self, address: int, count: int) -> list[memoryview]:
        return [self.view(*buffer) for buffer in self.records(address, count, abi.IOVEC)]

    def path(self, address: int, size: int) -> str:
        data = self.view(address, size)
        if size > 2 * MAX_PATH_BYTES:  # leaves room for the folder that a job's files lie in
            raise WasiError(Errno.NAMETOOLONG)
        self.burn(size)
        try:
            path = str(data, "utf-8")
        except UnicodeDecodeError:
            raise WasiError(Errno.ILSEQ) from None
        if "\0" in path:
            raise WasiError(Errno.INVAL)
        return path

    def place(self, fd: int, address: int, size: int, lookup: int = 0) -> Place:
        path = self.path(address, size)
        return self.disk.resolve(self.directory(fd), path, bool(lookup & abi.FOLLOW_LINKS))

    def descriptor(self, fd: int, right: int = 0) -> Descriptor:
        descriptor = self.descriptors.get(fd)
        if descriptor is None or descriptor.rights & right != right:
            raise WasiError(Errno.BADF)
        return descriptor

    def directory(self, fd: int) -> Directory:
        node = self.descriptor(fd).node
        if not isinstance(node, Directory):
            raise WasiError(Errno.NOTDIR)
        return node

    def free_fd(self) -> int:
        self.burn(16 * len(self.descriptors))
        for fd in range(3, profile.MAX_OPEN_FILES):
            if fd not in self.descriptors:
                return fd
        raise WasiError(Errno.MFILE)
