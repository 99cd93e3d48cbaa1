"""Runs programs in a real pool, with bodies kept in files instead of on a blob server."""

from pathlib import Path

import askmesh
from askmesh.limits import MAX_INLINE_BYTES
from askmesh.protocol.bodies import BlobRef, Body
from askmesh.protocol.packs import pack, unpack, unpack_files
from askmesh.protocol.wasm import Item, WasmTask
from askmesh.protocol.wire import sha256

EXAMPLES = Path(askmesh.__file__).parent / "examples"
ECHO = (EXAMPLES / "echo.wat").read_bytes()
COUNT = (EXAMPLES / "count.wat").read_bytes()


class LocalBlobs:
    def __init__(self, folder):
        self.folder = folder

    def body(self, data):
        if len(data) <= MAX_INLINE_BYTES:
            return Body.inline(data)
        digest = sha256(data)
        (self.folder / digest).write_bytes(data)
        blob = BlobRef(sha256=digest, size=len(data), key=digest, servers=())
        return Body(sha256=digest, size=len(data), blob=blob)

    async def get(self, body):
        return self.folder / body.sha256 if body.data is None else body.data


class Runner:
    def __init__(self, pool, folder):
        self.pool = pool
        self.blobs = LocalBlobs(folder)

    def task(self, program, input=b"", files=None, **options):
        return WasmTask(
            program=self.blobs.body(program.encode() if isinstance(program, str) else program),
            input=self.blobs.body(input),
            files=self.blobs.body(pack(files.items())) if files else None,
            **options,
        )

    async def __call__(self, program, input=b"", *, fuel=10**12, **options):
        return await self.pool.run(self.task(program, input, **options), self.blobs, fuel)

    async def batch(self, program, inputs, *, item_fuel=10**12, **options):
        run = await self(program, pack(("", x) for x in inputs), item_fuel=item_fuel, **options)
        return run, [(Item.decode(name), bytes(out)) for name, out in unpack(run.outcome.output)]


def files_of(run):
    return {path: bytes(data) for path, data in unpack_files(run.outcome.files or b"").items()}
