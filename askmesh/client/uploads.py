"""Uploads what a caller hands in, in a form that any of the mesh's nodes can read."""

import logging
from collections.abc import Callable
from pathlib import Path

from askmesh.backoff import wait_at_most
from askmesh.limits import MIB
from askmesh.ports import Data
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import PARTS
from askmesh.trading.trader import Trader
from askmesh.trading.transfers import watch

log = logging.getLogger(__name__)

_OFFERS_WAIT_S = 5.0


class Uploads:
    def __init__(self, trader: Trader) -> None:
        self._trader = trader
        self._unchanging: dict[tuple[Path, int], Body] = {}
        self.on_slow: Callable[[str], None] = log.info
        """Hears how far a slow upload has come."""

    async def put(self, data: Data) -> Body:
        services = self._trader.services
        size = len(data) if isinstance(data, bytes) else data.stat().st_size
        in_parts = size > MIB and await self.all_nodes_have(PARTS)
        on_progress = watch(
            services.clock, "uploading the input", lambda text, _: self.on_slow(text)
        )
        return await services.blobs.put(data, in_parts=in_parts, on_progress=on_progress)

    async def put_unchanging(self, path: Path) -> Body:
        """For a file that many jobs bring. It is read only once."""
        key = path, path.stat().st_ino
        if key not in self._unchanging:
            self._unchanging[key] = await self.put(path)
        return self._unchanging[key]

    async def all_nodes_have(self, feature: str, *, strangers_too: bool = False) -> bool:
        await wait_for_offers(trader := self._trader)
        if strangers_too:
            await trader.meet_strangers()
        stamp = trader.services.clock.stamp()
        return trader.directory.all_have(feature, stamp, strangers_too=strangers_too)


async def wait_for_offers(trader: Trader) -> None:
    """Wait a moment for the roster and the offers to be read."""
    await wait_at_most(trader.online, _OFFERS_WAIT_S)
