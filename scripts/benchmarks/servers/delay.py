"""A TCP proxy that delays both ways. Arguments: a port on loopback, and the delay in seconds."""

import asyncio
import sys
import time
from contextlib import closing, suppress
from functools import partial

import uvloop

CHUNK_BYTES = 2**18
MAX_CHUNKS = 1024


async def carry(reader, writer, delay_s):
    """It reads on while earlier bytes wait, as a long wire does."""
    wire = asyncio.Queue(MAX_CHUNKS)

    async def enter():
        with suppress(ConnectionError):
            while data := await reader.read(CHUNK_BYTES):
                await wire.put((time.monotonic() + delay_s, data))
        await wire.put(None)

    async def leave():
        with closing(writer), suppress(ConnectionError):
            while waiting := await wire.get():
                due, data = waiting
                await asyncio.sleep(due - time.monotonic())
                if not writer.is_closing():
                    writer.write(data)
                    await writer.drain()

    await asyncio.gather(enter(), leave())


async def attend(port, delay_s, near_reader, near_writer):
    await asyncio.sleep(2 * delay_s)  # TCP's own handshake
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(
        carry(near_reader, far_writer, delay_s), carry(far_reader, near_writer, delay_s)
    )


async def main(port, delay_s):
    server = await asyncio.start_server(partial(attend, int(port), float(delay_s)), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
