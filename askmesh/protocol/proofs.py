"""Turns a proof into a result, checking every signature, hash, depth and sum in its tree."""

import stat
from collections.abc import Awaitable, Callable, Iterator
from itertools import starmap
from typing import NamedTuple

from askmesh.errors import Invalid
from askmesh.limits import MAX_BODY_BYTES, MAX_DOCUMENT_BYTES, MAX_OUTPUT_BYTES, MAX_TREE_JOBS
from askmesh.protocol.asks import Ask, job_of, read_ask
from askmesh.protocol.bodies import Body
from askmesh.protocol.file_modes import FileStat
from askmesh.protocol.jobs import Job, Parent, bill_msat, cost_msat
from askmesh.protocol.nostr.events import Kind
from askmesh.protocol.packs import unpack_files
from askmesh.protocol.receipts import Proof, Receipt, Report, unseal
from askmesh.protocol.results import Result
from askmesh.protocol.wire import sha256

Load = Callable[[Body], Awaitable[bytes]]
"""Gives the bytes of a body that is not inline, checked against its hash."""

Rules = Iterator[tuple[bool, str]]


class ParsedProof(NamedTuple):
    """A proof whose documents are parsed, and agree with each other."""

    proof: Proof
    ask: Ask
    job: Job
    receipt: Receipt

    @property
    def buyer(self) -> str:
        return self.proof.ask.pubkey

    @property
    def seller(self) -> str:
        return self.proof.event.pubkey


def parse_proof(proof: Proof, own_job: Job | None = None) -> ParsedProof:
    """A buyer that wrote the proof's job itself need not read it back."""
    job = own_job or Job.decode(proof.job)
    parsed = ParsedProof(proof, read_ask(proof.ask), job, Receipt.decode(proof.receipt))
    _enforce(parsed, _proof_rules(parsed))
    return parsed


def lineage(job: Job, commit: str, buyer: str) -> Parent:
    """What each child of this job must name as its parent."""
    if job.parent:
        return job.parent.model_copy(update={"commit": commit})
    return Parent(commit=commit, root_id=job.id, root_buyer=buyer)


class TreeChecker:
    """Reads one tree. Afterwards `proofs` holds each of its jobs, parents first."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._bytes_left = MAX_BODY_BYTES
        self.proofs: dict[str, ParsedProof] = {}

    async def result(self, parsed: ParsedProof) -> Result:
        job, receipt = parsed.job, parsed.receipt
        if job.id in self.proofs or len(self.proofs) == MAX_TREE_JOBS:
            raise Invalid(f"job {job.id[:8]}: it is repeated, or the tree is too large")
        self.proofs[job.id] = parsed
        report = await self._report(parsed)
        children = [parse_proof(proof) for proof in report.children]
        for child in children:
            _enforce(child, _child_rules(child, parsed))
        _enforce(parsed, _report_rules(parsed, report, children))
        files = unpack_files(await self._bytes(report.files)) if report.files else {}
        may_run = report.changes.executable if report.changes else {}
        stats = dict.fromkeys(filter(may_run.get, may_run), FileStat(0o755))
        if not job.task_type.can_be_replayed:  # a rerun does not check them
            stats.update(zip(files, starmap(FileStat, report.stats), strict=False))
        folders = [path for path, one in stats.items() if one.mode & stat.S_IFDIR]
        for path in folders:
            del files[path]
        return Result(
            id=job.id,
            executor=job.executor,
            status=receipt.status,
            seller=parsed.seller,
            depth=job.depth,
            error=receipt.error,
            output=await self._bytes(report.output),
            fuel_used=receipt.fuel_used,
            cost_msat=receipt.cost_msat,
            fees_msat=receipt.fees_msat,
            trace=report.trace,
            children=tuple([await self.result(child) for child in children]),
            stderr=report.stderr,
            exit_code=report.exit_code,
            files={path: bytes(content) for path, content in files.items()},
            stats={path: one for path, one in stats.items() if path in files},
            empty_folders=tuple(folders),
            profile=receipt.profile,
            verdicts=report.verdicts,
            usage=report.usage,
            reply=report.reply,
            pins=report.pins,
            changes=report.changes,
            conversation=await self._bytes(report.conversation) if report.conversation else None,
        )

    async def _report(self, parsed: ParsedProof) -> Report:
        body, key = parsed.receipt.report, parsed.proof.key
        if body.size > MAX_DOCUMENT_BYTES:
            raise Invalid(f"job {parsed.job.id[:8]}: the report is over {MAX_DOCUMENT_BYTES} bytes")
        if parsed.receipt.sealed != (key is not None):
            raise Invalid(
                f"job {parsed.job.id[:8]}: only a sealed report has a key, and it needs one"
            )
        data = await self._bytes(body)
        return Report.decode(unseal(data, bytes.fromhex(key)) if key else data)

    async def _bytes(self, body: Body) -> bytes:
        self._bytes_left -= body.size
        if self._bytes_left < 0:
            raise Invalid(f"the tree's results are over {MAX_BODY_BYTES} bytes")
        return body.data if body.data is not None else await self._load(body)


def _enforce(parsed: ParsedProof, rules: Rules) -> None:
    for holds, otherwise in rules:
        if not holds:
            raise Invalid(f"job {job_of(parsed.ask.trade)[:8]}: {otherwise}")


def _proof_rules(parsed: ParsedProof) -> Rules:
    proof, ask, job, receipt = parsed.proof, parsed.ask, parsed.job, parsed.receipt
    yield ask.commit == sha256(proof.job.encode()), "the job is not the one that the buyer signed"
    yield (
        proof.event.kind == Kind.RECEIPT
        and proof.event.tag("commit") == sha256(proof.receipt.encode()),
        "the receipt is not the one that the seller signed",
    )
    yield (
        (receipt.ask, receipt.trade, receipt.job) == (proof.ask.id, ask.trade, ask.commit),
        "the receipt answers another ask",
    )
    yield proof.event.tag("p") == parsed.buyer, "the receipt is made out to another buyer"
    yield matches(ask, job), "the ask's terms are not the job's"
    yield job.to in (None, parsed.seller), "the seller was not allowed"
    yield job.depth <= job.max_depth, "the job is deeper than its tree allows"
    yield (job.depth == 0) == (job.parent is None), "only a root job has no parent"
    yield (receipt.status == "completed") == (receipt.error is None), "status and error disagree"
    yield receipt.rate <= ask.bid, "the rate is above the bid"
    yield receipt.fuel_used <= job.fuel_max, "more fuel was billed than the job allows"
    yield receipt.cost_msat <= job.budget_msat, "the cost is over the budget"
    has_fees = job.payment.has_fees and not job.is_leaf
    yield has_fees or receipt.fees_msat == 0, "a job that buys no child in ecash has no fees"


def matches(ask: Ask, job: Job) -> bool:
    terms = (job_of(ask.trade), ask.executor, ask.fuel_max, ask.pay)
    return terms == (job.id, job.executor, job.fuel_max, job.pay)


def _child_rules(child: ParsedProof, parent: ParsedProof) -> Rules:
    job, above = child.job, parent.job
    yield child.buyer == parent.seller, "the child was not bought by its parent's seller"
    yield job.parent == lineage(above, parent.ask.commit, parent.buyer), "it is another job's child"
    yield job.depth == above.depth + 1, "the child is not one level below its parent"
    yield job.max_depth <= above.max_depth, "the child may go deeper than its parent"
    yield job.budget_msat <= above.budget_msat, "the child's budget is above its parent's"
    yield job.timeout_s <= above.timeout_s, "the child has more time than its parent"
    yield (
        above.to in (None, job.to) and job.open <= above.open and job.public <= above.public,
        "the child is open to more people than its parent",
    )


def _report_rules(parsed: ParsedProof, report: Report, children: list[ParsedProof]) -> Rules:
    receipt = parsed.receipt
    sizes = (
        (report.output, MAX_OUTPUT_BYTES),
        (report.files, 2 * MAX_OUTPUT_BYTES),  # with their names
        (report.conversation, MAX_DOCUMENT_BYTES),
    )
    yield all(not body or body.size <= most for body, most in sizes), "the result is too large"
    yield report.output.sha256 == receipt.output_sha256, "the output does not match its hash"
    children_msat = receipt.fees_msat + sum(child.receipt.cost_msat for child in children)
    due = bill_msat(
        parsed.job, receipt.error, cost_msat(receipt.fuel_used, receipt.rate), children_msat
    )
    yield receipt.cost_msat == due, f"it bills {receipt.cost_msat} msat, but its parts make {due}"
