"""Keeps a node's offer on the relays."""

import asyncio
from contextlib import suppress

from askmesh.errors import StorageError
from askmesh.protocol.events import Event
from askmesh.protocol.offers import Offer, sign_offer
from askmesh.storage.shelf import Shelf
from askmesh.trading.selling import Selling

RENEW_S = 30.0


class Offering:
    def __init__(self, selling: Selling) -> None:
        self._selling = selling
        self._desk = selling.desk
        self._shelf = Shelf(self._desk.store.db, "offer", int)
        self._created_at = self._shelf.get("created_at") or 0
        self._changed = asyncio.Event()
        self._is_withdrawn = False

    def change(self, offer: Offer) -> None:
        if offer != self._selling.offer:
            self._selling.offer = offer
            self.renew()

    def renew(self) -> None:
        self._changed.set()

    async def keep_up(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RENEW_S):
                    await self._changed.wait()
            self._changed.clear()
            if self._desk.relay.online and not self._is_withdrawn:
                offer = self.signed()
                with suppress(StorageError):
                    await self._desk.store.saved()
                self._desk.relay.send(offer)

    def withdraw(self) -> None:
        self._is_withdrawn = True
        self._desk.relay.send(self.signed())

    def signed(self) -> Event:
        """Each offer is dated after the last, also across a restart, so that the later one wins."""
        desk = self._desk
        created_at = self._created_at = max(desk.clock.stamp(), self._created_at + 1)
        desk.store.stage(lambda: self._shelf.put("created_at", created_at))
        load = {"slots": 0} if self._is_withdrawn else {"busy": self._selling.shop.slots.busy}
        offer = self._selling.offer.model_copy(update=load)
        return sign_offer(desk.keys, offer, desk.members.founder, created_at)
