"""Joins a home to its mesh: the real planes, plugged into a trader."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from askmesh.errors import UsageError
from askmesh.home import NO_MESH_ADVICE, Home, Presence
from askmesh.planes.blobs.store import BlobStore
from askmesh.planes.clock import SystemClock
from askmesh.planes.relay.pool import RelayPool
from askmesh.planes.settlement.tab import Tab
from askmesh.ports import Sandbox, Settlement
from askmesh.protocol.payment import ECASH, TAB, Pay
from askmesh.settings.file import Settings
from askmesh.storage.database import connect
from askmesh.trading.members import Members
from askmesh.trading.store import ledger
from askmesh.trading.trader import Trader

if TYPE_CHECKING:
    from askmesh.planes.settlement.cashu.wallet import Wallet


@asynccontextmanager
async def open_members(home: Home, settings: Settings) -> AsyncIterator[Members]:
    keys = home.keys
    if settings.mesh.founder is None:
        raise UsageError(f"the home {home.path} is in no mesh yet", NO_MESH_ADVICE)
    with closing(connect(home.database)) as db:
        yield Members(db, keys, settings.mesh.founder, SystemClock())


class Session:
    """Whoever opens a session starts its trader."""

    trader: Trader
    presence: Presence

    def __init__(self, home: Home, settings: Settings, stack: AsyncExitStack) -> None:
        self.home = home
        self.settings = settings
        self._stack = stack
        self._money = AsyncExitStack()
        self._cashu = cache(self._open_cashu)

    async def open(self, members: Members, local_sandbox: Sandbox) -> Trader:
        """Everything closes with the stack."""
        home, settings, stack = self.home, self.settings, self._stack
        mesh, folder = settings.mesh, home.path / "blobs"
        if not mesh.relays:
            raise UsageError(f"{home.config} names no relay", "Set mesh.relays.")
        self.presence = stack.enter_context(closing(Presence(home)))
        relay = await stack.enter_async_context(RelayPool(mesh.relays, home.keys))
        blobs = BlobStore(mesh.blossom, home.keys, folder, cache_bytes=settings.storage.cache_bytes)
        await stack.enter_async_context(blobs)
        await stack.enter_async_context(self._money)
        settlements: dict[Pay, Callable[[], Settlement]] = {TAB.name: Tab, ECASH.name: self._cashu}
        self.trader = Trader(
            settings=settings,
            members=members,
            presence=self.presence,
            relay=relay,
            blobs=blobs,
            settlement=lambda pay: settlements[pay](),
            local_sandbox=local_sandbox,
        )
        for supervisor in (relay.supervisor, blobs.supervisor):
            supervisor.listeners.append(self.trader.services.supervisor.fail)
        stack.push_async_callback(self.trader.close)
        return self.trader

    @cached_property
    def wallet(self) -> "Wallet":
        from askmesh.planes.settlement.cashu.wallet import Wallet

        wallet = Wallet(self.home.database, self.home.keys, self.settings.payments)
        return self._money.push_async_exit(wallet)

    def _open_cashu(self) -> Settlement:
        from askmesh.planes.settlement.cashu.settlement import Cashu
        from askmesh.trading.buyer.abandoned_holds import book_hold

        services = self.trader.services
        cashu = Cashu(self.wallet, services.clock, partial(book_hold, self.trader.buyer_driver))
        services.spawn(cashu.tend(), "the upkeep of the wallet")
        return cashu

    def tend_ecash(self) -> None:
        """Have interrupted payments finished and old holds refunded, if this home has any."""
        if self.settings.payments.mints or ledger.has_wallet(self.trader.services.store.db):
            self._cashu()
