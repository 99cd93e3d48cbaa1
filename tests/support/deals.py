"""Signed proofs made by hand, so that a test can have a peer sign something wrong."""

import secrets

from askmesh.protocol.asks import Ask, sign_ask
from askmesh.protocol.bodies import Body
from askmesh.protocol.jobs import Job
from askmesh.protocol.receipts import Proof, Receipt, Report, sign_receipt
from askmesh.protocol.wire import sha256

NOW = 1_800_000_000


def make_job(**changes):
    fields = {
        "id": secrets.token_hex(16),
        "nonce": secrets.token_hex(32),
        "executor": "agent",
        "task": Body.inline(b"{}"),
        "budget_msat": 1000,
        "fuel_max": 500,
        "timeout_s": 60,
        "max_depth": 1,
    }
    return Job(**fields | changes)


def make_ask(buyer, job, sellers=()):
    ask = Ask(
        trade=f"{job.id}.1",
        commit=sha256(job.encode()),
        executor=job.executor,
        bid=10**9,
        deadline=NOW + 60,
        fuel_max=job.fuel_max,
        verify="none",
        pay=job.pay,
        sellers=list(sellers),
    )
    return sign_ask(buyer, ask, NOW)


def make_proof(buyer, seller, job, children=(), **changes):
    """100 fuel at 1 msat each, and as much again for each child."""
    ask, output = make_ask(buyer, job), Body.inline(b"answer")
    fields = {
        "blind": secrets.token_hex(32),
        "trade": f"{job.id}.1",
        "ask": ask.id,
        "job": sha256(job.encode()),
        "status": "completed",
        "error": None,
        "output_sha256": output.sha256,
        "fuel_used": 100,
        "rate": 10**9,
        "cost_msat": 100 + 100 * len(children),
        "profile": "",
        "report": Body.inline(Report(output=output, children=tuple(children)).encode()),
    }
    text = Receipt(**fields | changes).encode().decode()
    event = sign_receipt(seller, buyer.public, f"{job.id}.1", text, NOW)
    return Proof(ask=ask, job=job.encode().decode(), event=event, receipt=text)
