"""Turns what a job produced into its receipt."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from askmesh.errors import AskmeshError
from askmesh.limits import MAX_DOCUMENT_BYTES, MAX_INLINE_BYTES, MAX_STDERR_BYTES
from askmesh.market.buyer.orders import Ending
from askmesh.market.buyer.state import Purchase
from askmesh.market.seller.machine import Finished, Sale
from askmesh.ports import Blobs, Outcome, Trade
from askmesh.protocol.features import CHAT
from askmesh.protocol.jobs import bill_msat, cost_msat
from askmesh.protocol.receipts import Proof, Receipt, Report, seal
from askmesh.protocol.reports import Failure
from askmesh.trading.driver_services import Services


async def bill(
    services: Services,
    blobs: Blobs,
    sale: Sale,
    outcome: Outcome,
    error: Failure | None,
    fuel_used: int,
    children: Sequence[Purchase],
) -> Finished:
    """If the result cannot be stored, the receipt says so instead, as the node's own fault."""
    if CHAT not in sale.readable:
        outcome = _without_usage_details(outcome)
        error = error and Failure(code=error.code, message=error.message)
    children_msat = sum(child.paid_msat for child in children)
    proven = [child.ending for child in children if child.ending and child.ending.proof]

    async def write(outcome: Outcome, error: Failure | None, proven: list[Ending]) -> Finished:
        report = await _report(blobs, outcome, tuple(one.proof for one in proven if one.proof))
        if len(text := report.encode()) > MAX_DOCUMENT_BYTES - 64:
            raise AskmeshError(f"its report is over {MAX_DOCUMENT_BYTES} bytes")
        cost = bill_msat(sale.job, error, cost_msat(fuel_used, sale.rate), children_msat)
        unproven_msat = children_msat - sum(ending.cost_msat for ending in proven)
        trade = Trade(sale.trade, sale.buyer, services.keys.public)
        key = services.settlement(sale.job.pay).key(trade) if cost else None
        is_cancelled = error is not None and error.code == "cancelled"
        receipt = Receipt(
            blind=secrets.token_hex(32),
            trade=sale.trade,
            ask=sale.ask_id,
            job=sale.commit,
            status="cancelled" if is_cancelled else "failed" if error else "completed",
            error=error,
            output_sha256=report.output.sha256,
            fuel_used=fuel_used,
            rate=sale.rate,
            fees_msat=unproven_msat if sale.job.payment.has_fees else 0,
            cost_msat=cost,
            profile=outcome.profile,
            report=await blobs.put(seal(text, key) if key else text),
            sealed=key is not None,
        )
        shown = await _publish(blobs, outcome) if sale.job.public else None
        return Finished(receipt.encode().decode(), receipt.status, fuel_used, cost, shown)

    try:
        return await write(outcome, error, proven)
    except AskmeshError as trouble:
        message = f"the result cannot be stored: {trouble}"[:2000]
        return await write(Outcome(), Failure(code="node", message=message), [])


def _without_usage_details(outcome: Outcome) -> Outcome:
    usage, reply = outcome.usage, outcome.reply
    reply = reply and reply.model_copy(update={"usage": reply.usage.totals()})
    return replace(outcome, usage=usage and usage.totals(), reply=reply)


async def _report(blobs: Blobs, outcome: Outcome, children: tuple[Proof, ...]) -> Report:
    return Report(
        output=await blobs.put(outcome.output),
        stderr=outcome.stderr[-MAX_STDERR_BYTES:],
        exit_code=outcome.exit_code,
        files=await blobs.put(outcome.files) if outcome.files else None,
        stats=outcome.stats,
        trace=tuple(outcome.trace),
        verdicts=tuple(outcome.verdicts),
        usage=outcome.usage,
        reply=outcome.reply,
        pins=outcome.pins,
        changes=outcome.changes,
        conversation=await blobs.put(outcome.conversation) if outcome.conversation else None,
        children=children,
    )


async def _publish(blobs: Blobs, outcome: Outcome) -> str | None:
    """Upload the output in the clear. Gives its text, if that is short enough to quote."""
    output = outcome.output
    if output:
        await blobs.put_public(output)
    if isinstance(output, Path) or len(output) > MAX_INLINE_BYTES // 2:
        return None
    try:
        return output.decode()
    except UnicodeDecodeError:
        return None
