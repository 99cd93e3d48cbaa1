"""One client's connection to the hub's relay."""

import asyncio
import logging
import secrets

from aiohttp import WSMsgType, web
from websockets.frames import Frame, Opcode

from askmesh.limits import MIB
from askmesh.protocol import frames

MAX_BACKLOG_BYTES = 16 * MIB
MAX_STRANGER_BACKLOG_BYTES = MIB

log = logging.getLogger(__name__)


class Peer:
    def __init__(
        self, socket: web.WebSocketResponse, transport: asyncio.Transport, hosts: set[str]
    ) -> None:
        self.hosts = hosts
        self.challenge = secrets.token_hex(16)
        self.keys: list[str] = []
        self.faults = 0
        self.max_backlog_bytes = MAX_STRANGER_BACKLOG_BYTES
        self._socket = socket
        self._transport = transport

    def say(self, *parts: object) -> None:
        self.write(frames.encode(*parts))

    def write(self, frame: bytes) -> None:
        """Never waits, so that a slow reader holds up nobody else. One that is too slow is cut."""
        if self._socket.closed or self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > self.max_backlog_bytes:
            log.warning("dropped a connection that does not read its events")
            self.drop()
        else:
            self._transport.write(Frame(Opcode.TEXT, frame).serialize(mask=False))

    async def write_patiently(self, frame: bytes) -> None:
        await self._socket.send_frame(frame, WSMsgType.TEXT)

    def drop(self) -> None:
        self._transport.abort()

    def hang_up(self) -> None:
        """Close once what was written has gone out."""
        if self._transport.get_write_buffer_size() > MAX_STRANGER_BACKLOG_BYTES:
            self.drop()
        else:
            self._transport.close()
