"""Paying a provider by the call, as Routstr takes it: a token goes out, and change comes back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Protocol

from askmesh.errors import AskmeshError
from askmesh.executors.models.faults import Fault

logger = logging.getLogger(__name__)

HEADER = "X-Cashu"
RECOVERY_WAITS_S = (0, 0.5, 2, 8, 30, 60, 120, 300, 600, 1800)
CLOSING_WAIT_S = 10

AskForChange = Callable[[str], Awaitable[str | None]]
"""Given a token that was paid, fetch its change. None if there is none; `Fault` if not yet."""


class Purse(Protocol):
    async def send(self, amount_msat: int, mint: str) -> str:
        """Take a Cashu token of this worth out of the wallet."""

    async def receive(self, token: str) -> int:
        """Redeem a token, and return the msat gained."""


class Till:
    """Money moves in tasks of its own here, so that a cancelled job cannot drop any."""

    def __init__(self, purse: Purse, mint: str, amount_msat: int, ask: AskForChange) -> None:
        self._purse = purse
        self._mint = mint
        self._amount_msat = amount_msat
        self._ask = ask
        self._errands: set[asyncio.Task[None]] = set()

    async def pay(self) -> str:
        sending = asyncio.create_task(self._purse.send(self._amount_msat, self._mint))
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            self._start(self._put_back(sending))
            raise
        except AskmeshError as error:
            logger.warning("cannot pay a model's provider: %s", error.message)
            raise Fault("the node cannot pay its provider", passing=False) from None

    async def keep(self, change: str) -> None:
        """Bank the change before the next call needs it, or else keep trying."""
        await asyncio.shield(self._start(self._keep(change)))

    def recover(self, token: str) -> None:
        """For a call that failed without change: take back the token, or what is left of it."""
        self._start(self._recover(token, is_change=False))

    async def close(self) -> None:
        try:
            async with asyncio.timeout(CLOSING_WAIT_S):
                while self._errands:
                    await asyncio.gather(*self._errands, return_exceptions=True)
        except TimeoutError:
            logger.warning("stopped before a model's provider had returned all change")

    def _start(self, errand: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)
        return task

    async def _put_back(self, sending: Awaitable[str]) -> None:
        with suppress(AskmeshError):
            await self._keep(await sending)

    async def _keep(self, change: str) -> None:
        if not await self._redeem(change):
            self._start(self._recover(change, is_change=True))

    async def _recover(self, token: str, *, is_change: bool) -> None:
        for wait_s in RECOVERY_WAITS_S:
            await asyncio.sleep(wait_s)
            if await self._redeem(token):
                return
            if is_change:
                continue
            with suppress(Fault):
                if change := await self._ask(token):
                    await self._keep(change)
                return
        logger.warning("gave up on up to %d msat of a model's change", self._amount_msat)

    async def _redeem(self, token: str) -> bool:
        try:
            await self._purse.receive(token)
        except AskmeshError:
            return False
        return True
