"""A mesh of real traders in one thread: their homes, their processes, and what can befall them."""

import asyncio
import contextvars
import logging
import random
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache

from askmesh.errors import StorageError
from askmesh.limits import MAX_MEMORY_BYTES
from askmesh.market.buyer.orders import PromptFacts, order_for
from askmesh.planes.settlement.tab import Tab
from askmesh.protocol.bodies import Body
from askmesh.protocol.jobs import Job
from askmesh.protocol.nostr.keys import Keys
from askmesh.protocol.offers import ModelOffer, Offer
from askmesh.protocol.roster import Roster
from askmesh.settings.file import Settings
from askmesh.settings.mesh import NodeSettings
from askmesh.storage.database import connect
from askmesh.trading.buyer.watcher import Watcher
from askmesh.trading.members import Members
from askmesh.trading.store.purchases import Purchases
from askmesh.trading.trader import Trader
from tests.sim.blobs import BlobLink, BlobServer, body_of
from tests.sim.loop import PROCESS, VirtualLoop
from tests.sim.mint import Purse
from tests.sim.network import EPOCH, Link, Network
from tests.sim.scripts import Referee, Scripted

_MODEL = ModelOffer(name="default", model="scripted", family="scripted", context_tokens=1, slots=2)
_SETTINGS = Settings()


class World(logging.Handler):
    """It hears the traders' log, in which an unexpected exception counts as a fault."""

    def __init__(self, seed=0, keys=Keys):
        super().__init__()
        self.seed, self.rng = seed, random.Random(seed)
        self.loop = VirtualLoop()
        self.context = contextvars.Context()
        self.network = Network(self.loop, self.rng)
        self.blob_server = BlobServer(self.rng)
        self.unknown_terms = set()  # the jobs that ask for what no node knows
        self.make_keys = keys
        self.homes = []
        self.roster = Roster(members={})
        self.holds = {}
        self.history = []
        self.runs = Counter()  # how often an executor has begun each job
        self.endings = []  # as each follower was told them

    def add_home(self, name, *, skew_s=0.0, is_member=True, **node):
        home = Home(self, name, skew_s, NodeSettings(**node))
        self.homes.append(home)
        if is_member:
            self.roster.members[home.keys.public] = name
        return home

    def run(self, scenario):
        logger = logging.getLogger("askmesh")
        level, logger.propagate = logger.level, False
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        try:
            return self.loop.run(self._play(scenario))
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
            logger.propagate = True
            for home in self.homes:
                home.db.close()

    async def _play(self, scenario):
        try:
            return await scenario
        finally:
            for process in self.processes:
                process.kill()
            await asyncio.sleep(1)

    @property
    def processes(self):
        return [process for home in self.homes for process in home.processes.values()]

    def note(self, who, what):
        self.history.append((self.loop.time(), who, what))

    def emit(self, record):
        process = PROCESS.get()
        if process and process.is_alive:
            self.note(process.token, record.getMessage())
            if record.exc_info:
                self.loop.errors.append(record.exc_info[1])

    def set_relay(self, *, is_up, noticed_in_s=0.0):
        self.note("relay", "is up" if is_up else "is down")
        self.network.is_up = is_up
        self.network.changed(noticed_in_s=noticed_in_s)


class Home:
    """A key, a database and a clock, shared by a node and a client."""

    def __init__(self, world, name, skew_s, node):
        self.world, self.name, self.skew_s = world, name, skew_s
        self.keys = world.make_keys(world.rng.randbytes(32))
        self.settings = _SETTINGS.model_copy(update={"node": node})
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        self.db.deserialize(_empty_database())
        self.purchases = Purchases(self.db)
        self.processes = {}
        self.blob_cache = {}
        self.is_later = False
        """Whether it has a later askmesh than the others."""
        self.had_wrong_clock = False
        self.is_cut_off = False
        self.is_server_down = False
        self.has_paid_model = False
        self.unsubscribed = ()
        self.write_failures = 0.0
        """The share of transactions that find the disk full."""
        self.row_failures = 0.0
        """The share of single writes that fail, while the disk takes the others."""
        self.is_locked = False
        """Whether some other program holds the write lock."""

    def start(self, role):
        """Start the `node` or the `client`, unless it runs."""
        return self.processes.get(role) or Process(self, role)

    def set_cut_off(self, is_cut_off, *, noticed_in_s=0.0):
        self.world.note(self.name, "is cut off" if is_cut_off else "is in reach")
        self.is_cut_off = is_cut_off
        self.world.network.changed(noticed_in_s=noticed_in_s)

    def set_write_failures(self, share):
        self.world.note(self.name, f"fails {share:.0%} of its writes")
        self.write_failures = share

    def set_row_failures(self, share):
        self.world.note(self.name, f"fails {share:.0%} of its single writes")
        self.row_failures = share

    def set_locked(self, is_locked):
        self.world.note(self.name, "has its database locked" if is_locked else "has it unlocked")
        self.is_locked = is_locked

    @property
    def has_disk_trouble(self):
        return bool(self.write_failures or self.row_failures or self.is_locked)

    def now(self):
        return EPOCH + self.skew_s + self.world.loop.time()

    def stamp(self):
        return int(self.now())

    def restart(self, **changes):
        """Kill its processes, change it, and start them again."""
        self.world.note(self.name, f"restarts with {changes}")
        roles = list(self.processes)
        for role in roles:
            self.processes[role].kill()
        vars(self).update(changes)
        for role in roles:
            self.start(role)

    def order(self, script, **terms):
        files = None
        if script.has_input:
            files = body_of(script.input)
            self.blob_cache[files.sha256] = script.input
            self.world.blob_server.held.setdefault(files.sha256, script.input)
        task, rng = script.task(files), self.world.rng
        usual = {"budget_msat": 100_000, "timeout_s": 600, "fuel_max": task.ample_fuel}
        usual |= {"id": rng.randbytes(16).hex(), "max_depth": 3 if script.steps else 0}
        usual |= {"task": Body.inline(task.encode()), "nonce": rng.randbytes(32).hex()}
        order = order_for(Job(executor=task.executor, **usual | terms), task)
        prompt = PromptFacts(order.job.id, 1, is_relayed=True)
        return replace(order, prompt=prompt) if script.is_call else order


class Process:
    """Also the `Presence` port. A killed process unwinds, but can no longer save or send."""

    def __init__(self, home, role):
        self.home, self.world, self.clock, self.role = home, home.world, home, role
        self.token = f"{home.name}/{role}#{next(self.world.loop.numbers)}"
        self.is_alive = True
        self.held_back = None
        self.effects_left = None
        """Set it, and the process dies after this many more commits and sends."""
        self.context = contextvars.Context()
        self.context.run(PROCESS.set, self)
        home.processes[role] = self
        self.world.note(self.token, "starts")
        self.call(self._boot)

    def call(self, function, *arguments):
        return self.context.copy().run(function, *arguments)

    def _boot(self):
        home, network, db = self.home, self.world.network, Disk(self)
        members = Members(db, home.keys, self.world.homes[0].keys.public, home)
        members.roster = self.world.roster
        self.link = Link(network, self)
        self.trader = Trader(
            settings=home.settings,
            members=members,
            presence=Presence(self),
            relay=self.link,
            blobs=BlobLink(self.world.blob_server, self.link, home.blob_cache),
            settlement={"tab": Tab(), "cashu": Purse(self)}.get,
            local_sandbox=Referee(),
        )
        self.buyer_driver = self.trader.buyer_driver
        self._overhear(self.trader.services.sender)
        self.trader.start()
        if self.role == "node":
            executors = dict.fromkeys(("wasm", "agent"), Scripted(self))
            executors["llm"] = Scripted(self, costs_only_time=not self.home.has_paid_model)
            self.trader.sell(executors, self._offer())
        self.idle_tasks = len(self.trader.services.supervisor.tasks)
        if self.role == "client":
            for purchase in self.buyer_driver.adopt_all(roots_only=True):
                self.follow(purchase.order.job.id)

    def _offer(self):
        node = self.home.settings.node
        return Offer(
            name=self.home.name,
            rates=node.rates_offered,
            slots=node.slots,
            max_depth=node.max_depth,
            max_memory_bytes=MAX_MEMORY_BYTES,
            models=(_MODEL,),
            embedding_models=(_MODEL,),
            mints=("mint",),
            open=node.open,
            free=node.open,
        )

    def _overhear(self, sender):
        send = sender.send

        def noted(to, message, **how):
            if self.is_alive:
                self.world.note(self.token, message)
            send(to, message, **how)

        sender.send = noted

    def buy(self, order):
        """Gives a future of the result, or of None if this process cannot see the job out."""
        self.world.note(self.token, f"buys {order.job.id}")
        self.call(self.buyer_driver.start, order)
        return self.follow(order.job.id)

    def follow(self, job_id):
        told = self.world.loop.create_future()

        async def follow():
            result = None
            try:
                with suppress(StorageError), Watcher(self.buyer_driver, job_id) as following:
                    _, result = await following.outcome()
                if result and self.is_alive:
                    self.world.note(self.token, f"is told that {job_id} is {result.status}")
                    self.world.endings.append((self.home, result))
            finally:
                if not told.done():
                    told.set_result(result)

        self.call(self.trader.services.spawn, follow())
        return told

    def cancel(self, job_id):
        self.world.note(self.token, f"cancels {job_id}")
        self.call(self.buyer_driver.cancel, job_id)

    def began(self, job):
        self.world.runs[job.id] += self.is_alive

    def survives_effect(self):
        if self.effects_left is not None:
            self.effects_left -= 1
            if self.effects_left < 0:
                self.kill()
        return self.is_alive

    def kill(self):
        if self.is_alive:
            self.world.note(self.token, "dies")
            self.is_alive = False
            del self.home.processes[self.role]
            self.link.close()
            self.thaw()
            self.world.loop.create_task(self.trader.close(), context=self.context.copy())

    def leave(self):
        """Stop as on SIGTERM, or as a client does that detaches."""

        async def close():
            if self.trader.seller_driver:
                self.trader.offer_publisher.withdraw()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.home.settings.node.drain_s):
                        await self.trader.seller_driver.drain()
            await self.trader.close()
            self.kill()

        self.world.note(self.token, "is asked to stop")
        return self.world.loop.create_task(close(), context=self.context.copy())

    def freeze(self):
        self.world.note(self.token, "hangs")
        self.held_back = self.held_back or []

    def thaw(self):
        held_back, self.held_back = self.held_back, None
        self.world.loop.release(held_back or ())


class Presence:
    def __init__(self, process):
        self.token, self._home = process.token, process.home

    def is_alive(self, token):
        return any(process.token == token for process in self._home.processes.values())


class Disk:
    """One process's connection to its home's database."""

    def __init__(self, process):
        self._process, self._db = process, process.home.db

    @property
    def in_transaction(self):
        return self._db.in_transaction

    def execute(self, statement, values=()):
        self._risk(statement)
        return self._db.execute(statement, values)

    def executemany(self, statement, rows):
        self._risk(statement)
        return self._db.executemany(statement, rows)

    def _risk(self, statement):
        home = self._process.home
        if home.is_locked and statement == "BEGIN IMMEDIATE":
            error = sqlite3.OperationalError("database is locked")
            error.sqlite_errorname = "SQLITE_BUSY"
            raise error
        is_write = statement.startswith(("INSERT", "UPDATE", "DELETE"))
        if is_write and home.row_failures and home.world.rng.random() < home.row_failures:
            raise sqlite3.OperationalError("disk I/O error")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        process, share = self._process, self._process.home.write_failures
        is_full = share and process.world.rng.random() < share
        if kind is None and process.survives_effect() and not is_full:
            self._db.commit()
            return
        self._db.rollback()
        if kind is None:
            raise sqlite3.OperationalError("database or disk is full")


@cache
def _empty_database():
    with closing(connect(":memory:")) as db:
        return db.serialize()
