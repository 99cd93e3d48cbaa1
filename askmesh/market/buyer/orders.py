"""What a buyer wants, and how that ended."""

from dataclasses import replace

from askmesh.protocol.chat import JsonObject
from askmesh.protocol.features import PARTS
from askmesh.protocol.folders import Origin
from askmesh.protocol.jobs import Job
from askmesh.protocol.receipts import Proof
from askmesh.protocol.reports import Failure, Status
from askmesh.protocol.results import Result
from askmesh.protocol.tasks import Needs, Task
from askmesh.structs import Struct

_LABEL_CHARS = 120


class PromptFacts(Struct):
    """What the choice of a chat call's node depends on."""

    name: str
    """The hash by which the conversation's next turn finds this one."""
    tokens: int
    held_tokens: int = 0
    """Those of them that the preferred seller has read before."""
    max_tokens: int | None = None
    capabilities: tuple[str, ...] = ()
    is_relayed: bool = False
    """Whether its words are passed on as they come, so that they cannot be taken back."""
    backlog: int = 0
    """The calls of its batch that are still to be made."""


class Order(Struct):
    job: Job
    needs: Needs
    label: str
    schema: JsonObject | None = None
    conversation: str | None = None
    """The name under which the buyer keeps the conversation that comes back."""
    part_of: str | None = None
    """The sale whose child this is, or the job that it checks."""
    withheld: bool = False
    """Whether this is one run of a verified job, to be paid only after a ruling."""
    avoid: tuple[str, ...] = ()
    prefer: str | None = None
    """The seller to ask first, while it answers."""
    is_batch: bool = False
    has_effects: bool = False
    """Whether a second run could repeat what the first has done."""
    offers_tools: bool = False
    """Whether a model may reply with calls of the buyer's tools, in place of an answer."""
    buyer_tools: tuple[str, ...] = ()
    """The tools on this side that its seller may call."""
    made_at: int | None = None
    """When it was bought. The runs of a verified job share the job's."""
    readable: tuple[str, ...] = ()
    """The features that its result may use. For a child, those that its parent's may."""
    prompt: PromptFacts | None = None
    batch: str | None = None
    """The batch whose inputs it runs."""
    origin: Origin | None = None

    @property
    def has_caller_waiting(self) -> bool:
        return self.prompt.is_relayed if self.prompt else self.needs.embedding_model is not None

    def binding_schema(self, result: Result) -> JsonObject | None:
        """The schema that this result must meet, if any."""
        is_calling = self.offers_tools and result.reply and result.reply.turn.calls
        return self.schema if result.status == "completed" and not is_calling else None


class Ending(Struct):
    status: Status
    error: Failure | None = None
    seller: str | None = None
    fuel_used: int = 0
    cost_msat: int = 0
    output_sha256: str | None = None
    proof: Proof | None = None
    runs: tuple[str, ...] = ()
    """The runs of a verified job."""
    warning: str | None = None


def order_for(job: Job, task: Task, label: str = "", part_of: str | None = None) -> Order:
    needs = task.needs
    if any(body.is_in_parts for body in (job.task, *task.bodies)):
        needs = replace(needs, features=(*needs.features, PARTS))
    return Order(
        job,
        needs,
        (label or task.label)[:_LABEL_CHARS],
        task.answer_schema,
        part_of=part_of,
        is_batch=task.is_batch,
        has_effects=task.has_effects,
        offers_tools=task.offers_tools,
        buyer_tools=task.buyer_tool_names,
    )
