"""A floor for the gateway: a chat call as two signed, encrypted events, and nothing more.

    bare_trade buyer HOME RELAY SELLER      serves chat completions
    bare_trade seller HOME RELAY MODEL_URL  answers them

It uses askmesh's own formats and relay client. It has no market, budget, ledger, routing, meter
or audit log, and it checks no receipt. Each save is one row, and saves share commits.
"""

import asyncio
import gc
import secrets
import sqlite3
import sys
import time
from functools import partial

import aiohttp
import uvloop
from aiohttp import web
from pydantic_core import to_json

from askmesh.dialects.completions.request_reader import read_request
from askmesh.dialects.completions.request_writer import Completions
from askmesh.dialects.request_writer import ModelRequest
from askmesh.home import Home
from askmesh.planes.relay.pool import RelayPool
from askmesh.protocol.asks import Ask, sign_ask
from askmesh.protocol.bodies import Body
from askmesh.protocol.chat import LlmTask, Usage
from askmesh.protocol.jobs import Job
from askmesh.protocol.messages import Accept, read_messages, sign_messages
from askmesh.protocol.nostr.events import Kind
from askmesh.protocol.receipts import Receipt, Report, read_receipt, sign_receipt
from askmesh.protocol.wire import sha256
from askmesh.web_server import running


class Side:
    def __init__(self, keys, relay, kind):
        self.keys, self.relay = keys, relay
        self._db, self._commit = sqlite3.connect("states.db"), None
        self._db.executescript(
            """PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            PRAGMA wal_autocheckpoint = 4000;
            CREATE TABLE states (trade UNIQUE, state)"""
        )
        mail = {"kinds": [int(kind)], "#p": [keys.public], "limit": 1}
        relay.subscribe("mail", [mail], self.on_event)

    def save(self, trade, state):
        query = "INSERT INTO states VALUES (?1, ?2) ON CONFLICT DO UPDATE SET state = ?2"
        self._db.execute(query, (trade, state))
        if self._commit is None:
            self._commit = (loop := asyncio.get_running_loop()).create_future()
            loop.call_soon(loop.call_soon, self._end_commit)
        return self._commit

    def _end_commit(self):
        self._db.commit()
        self._commit.set_result(None)
        self._commit = None


class Buyer(Side):
    def __init__(self, keys, relay, seller):
        super().__init__(keys, relay, Kind.RECEIPT)
        self._seller, self._unsent, self._waiting = seller, [], {}

    def on_event(self, event):
        delivery = read_receipt(self.keys, event)
        self._waiting.pop(delivery.receipt.trade).set_result(delivery)

    async def complete(self, request):
        asked, loop = read_request(await request.read()), asyncio.get_running_loop()
        accept = self._accept(asked.task)
        await self.save(accept.trade, accept.job)
        if not self._unsent:
            loop.call_soon(self._send)
        self._unsent.append(accept)
        delivery = await self._waiting.setdefault(accept.trade, loop.create_future())
        await self.save(accept.trade, delivery.text)
        report = Report.decode(delivery.receipt.report.data)
        whole = asked.new_writer().finish(with_text(report.reply, report.output.data.decode()))
        return web.Response(body=to_json(whole), content_type="application/json")

    def _accept(self, task):
        now, terms = int(time.time()), {"executor": "llm", "fuel_max": 1}
        names = {"id": secrets.token_hex(16), "nonce": secrets.token_hex(32)}
        limits = {"budget_msat": 1, "timeout_s": 60, "max_depth": 0}
        job = Job(task=Body.inline(task.encode()), **names, **terms, **limits)
        trade, text = f"{job.id}.1", job.encode()
        terms |= {"bid": 1, "deadline": now, "verify": "none", "pay": job.pay, "sellers": []}
        ask = sign_ask(self.keys, Ask(trade=trade, commit=sha256(text), **terms), now)
        hold = {"rate": 1, "hold_msat": 1, "time_left_s": 60, "patient": True}
        return Accept(trade=trade, ask=ask, job=text.decode(), **hold)

    def _send(self):
        unsent, self._unsent = self._unsent, []
        for event in sign_messages(self.keys, self._seller, unsent, int(time.time())):
            self.relay.send(event)


class Seller(Side):
    def __init__(self, keys, relay, post, tasks):
        super().__init__(keys, relay, Kind.MESSAGE)
        self._post, self._tasks, self._dialect = post, tasks, Completions("mock")

    def on_event(self, event):
        for accept in read_messages(self.keys, event):
            self._tasks.create_task(self._answer(accept))

    async def _answer(self, accept):
        task = LlmTask.decode_whole(Job.decode_whole(accept.job).task.data)
        self.save(accept.trade, accept.job)  # the call does not wait for it
        request = ModelRequest(task.turns, verbatim=True)
        prompt = self._dialect.prompt(request)
        arriving = self._dialect.new_reply(request, prompt)
        async with self._post(data=b'{"model":"mock",%b}' % prompt.members) as response:
            arriving.read(await response.read(), whole=True)
        reply = arriving.finished(Usage())
        output = Body.inline(reply.turn.content.encode())
        report = Body.inline(Report(output=output, reply=with_text(reply, "")).encode())
        names = {"trade": accept.trade, "ask": accept.ask.id, "job": accept.ask.tag("commit")}
        ending = {"status": "completed", "error": None, "output_sha256": output.sha256}
        bill = {"fuel_used": 1, "rate": 1, "cost_msat": 1, "profile": reply.model}
        receipt = Receipt(blind=secrets.token_hex(32), report=report, **names, **ending, **bill)
        await self.save(accept.trade, text := receipt.encode().decode())
        buyer, now = accept.ask.pubkey, int(time.time())
        self.relay.send(sign_receipt(self.keys, buyer, accept.trade, text, now))


def with_text(reply, text):
    return reply.model_copy(update={"turn": reply.turn.model_copy(update={"content": text})})


async def main(role, home, relay_url, other):
    keys, online, app = Home(home).keys, asyncio.Event(), web.Application()
    async with (
        RelayPool([relay_url], keys) as relay,
        aiohttp.ClientSession() as http,
        asyncio.TaskGroup() as tasks,
    ):
        relay.on_online(online.set)
        if role == "buyer":
            app.router.add_post("/v1/chat/completions", Buyer(keys, relay, other).complete)
        else:
            Seller(keys, relay, partial(http.post, f"{other}/chat/completions"), tasks)
        async with running(app) as runner:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            await online.wait()
            gc.freeze()
            gc.set_threshold(10_000)  # as in askmesh's own commands
            print(runner.addresses[0][1], flush=True)
            await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
