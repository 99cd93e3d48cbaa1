"""A job's ending, as its buyer sees it."""

from collections.abc import Iterator
from dataclasses import field
from typing import Any

from askmesh.protocol.chat import Reply, Usage
from askmesh.protocol.file_modes import FileStat
from askmesh.protocol.folders import FolderChanges
from askmesh.protocol.reports import Failure, Status, Step, Verdict
from askmesh.protocol.wire import sha256
from askmesh.structs import Struct


class Result(Struct):
    id: str
    executor: str
    status: Status
    seller: str | None = None
    depth: int = 0
    error: Failure | None = None
    output: bytes = b""
    fuel_used: int = 0
    """The job's own."""
    cost_msat: int = 0
    """With that of its children and checks."""
    fees_msat: int = 0
    """The part of the cost that went on paying for children in ecash."""
    paid_msat: int | None = None
    """What left this home's wallet, with the mint's rounding and fees. None on a tab."""
    at_risk_msat: int = 0
    """Ecash that was still locked to a seller that was given up. It returns unless it is taken."""
    trace: tuple[Step, ...] = ()
    children: tuple["Result", ...] = ()
    checks: tuple["Result", ...] = ()
    """The other runs of a job that was verified."""
    stderr: bytes = b""
    exit_code: int | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    stats: dict[str, FileStat] = field(default_factory=dict, repr=False)
    """The `mode` and `modified_us` of those `files` for which the node told them."""
    empty_folders: tuple[str, ...] = ()
    """Those that a command made."""
    profile: str = ""
    verdicts: tuple[Verdict, ...] = ()
    usage: Usage | None = None
    reply: Reply | None = None
    conversation: bytes | None = field(default=None, repr=False)
    reused: bool = field(default=False, compare=False)
    """In a batch with a key: whether an earlier run paid for it."""
    warning: str | None = None
    """What was asked for besides the result, and was not done."""
    value: Any = None
    """The output, parsed under the job's schema."""
    pins: tuple[str, ...] = ()
    """The exact packages of a native job's environment, each as `name==version`."""
    changes: FolderChanges | None = field(default=None, repr=False)
    """What an agent changed in its folder, with what it deleted."""

    @property
    def output_sha256(self) -> str:
        return sha256(self.output)

    @property
    def outlay_msat(self) -> int:
        """The most that the job can turn out to have taken from its buyer."""
        return self.cost_msat if self.paid_msat is None else self.paid_msat + self.at_risk_msat

    @property
    def is_cut(self) -> bool:
        """Whether a model's reply stopped at a token limit, and not at its own end."""
        return self.reply is not None and self.reply.stop == "length"

    def walk(self) -> Iterator["Result"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def to_json(self, *, for_bundle: bool = False) -> dict[str, Any]:
        try:
            output = self.output.decode()
        except UnicodeDecodeError:
            output = None
        return {
            "id": self.id,
            "executor": self.executor,
            "seller": self.seller,
            "depth": self.depth,
            "status": self.status,
            "error": self.error and self.error.model_dump(),
            # Version 0.1.0 refuses a bundle whose result has any field that it does not know.
            **({"warning": self.warning} if self.warning else {}),
            **({"pins": list(self.pins)} if self.pins else {}),
            **(
                {"modes": {path: one.mode for path, one in self.stats.items()}}
                if self.stats
                else {}
            ),
            **({"empty_folders": list(self.empty_folders)} if self.empty_folders else {}),
            **({"is_cut": True} if self.is_cut and not for_bundle else {}),
            "output": output,
            "output_sha256": self.output_sha256,
            "fuel_used": self.fuel_used,
            "cost_msat": self.cost_msat,
            "fees_msat": self.fees_msat,
            "paid_msat": self.paid_msat,
            "at_risk_msat": self.at_risk_msat,
            "stderr": self.stderr.decode(errors="replace"),
            "exit_code": self.exit_code,
            "files": {path: sha256(data) for path, data in self.files.items()},
            "profile": self.profile,
            "usage": self.usage and self.usage.model_dump(),
            "verdicts": [verdict.model_dump() for verdict in self.verdicts],
            "trace": [step.model_dump(mode="json") for step in self.trace],
            "checks": [check.to_json(for_bundle=for_bundle) for check in self.checks],
            "children": [child.to_json(for_bundle=for_bundle) for child in self.children],
        }
