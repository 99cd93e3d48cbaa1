"""What every kind of task says of itself. Nothing else asks which kind a task is."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import JsonValue

from askmesh.limits import DEFAULT_TIMEOUT_S
from askmesh.protocol.bodies import Body
from askmesh.protocol.features import FILE_TIMES
from askmesh.protocol.wire import Wire
from askmesh.structs import Struct

if TYPE_CHECKING:
    from askmesh.protocol.offers import Offer


class Needs(Struct):
    """What a seller's offer must list for it to run a task."""

    any_model: bool = False
    model: str | None = None
    profile: str | None = None
    runtime: str | None = None
    memory_bytes: int = 0
    features: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    """Patterns of the operator's tools, which only a quote lists."""
    cpus: int = 0
    """A task that reserves cores takes no slot."""
    gpus: int = 0
    labels: tuple[str, ...] = ()
    architecture: str | None = None
    network: bool = False
    commands: "Needs | None" = None
    """What each native command of an agent takes, for as long as it runs."""
    executor: str | None = None
    """For such commands: the executor that runs them."""
    embedding_model: str | None = None
    """By its identity."""
    wants_vision: bool = False
    """Only where some node has it. A model call says so by its prompt."""


class Task(Wire):
    executor: str
    """A subclass gives its name as the default."""

    ample_fuel: ClassVar[int] = 10**6
    """More than most jobs burn. It caps nothing, and sizes the shares of jobs with no fuel cap."""
    default_rate: ClassVar[int] = 10**9
    """In msat per 10^9 fuel."""
    default_timeout_s: ClassVar[float] = DEFAULT_TIMEOUT_S
    is_for_members: ClassVar[bool] = False
    """Whether it is never sold to a stranger, nor bought from one."""
    reserves_cores: ClassVar[bool] = False
    can_hire: ClassVar[bool] = False
    """Whether it may have children. It then keeps a journal, and waits without a slot."""
    only_hires: ClassVar[bool] = False
    """Whether its children do all of its work, so that it takes no room on its node."""
    keeps_folder: ClassVar[bool] = False
    """Whether its result says how it changed the files that it was given."""
    is_isolated: ClassVar[bool] = False
    """Whether no task of this kind can act outside its job, or cost its node more than time."""
    uses_sandbox: ClassVar[bool] = False
    """Whether it may run a program in the node's WASM sandbox."""
    can_be_replayed: ClassVar[bool] = False
    """Whether every node gives the same bytes for it, and burns the same fuel."""
    uses_model: ClassVar[bool] = False
    """Whether its output is, as a rule, a model's words."""
    needs_model: ClassVar[bool] = False
    """Whether no task of this kind can do without one. It takes a slot of the model's server."""
    is_chat_call: ClassVar[bool] = False
    """Whether it is one call of a chat model, and so an `LlmTask`."""
    streams_output: ClassVar[bool] = False
    """Whether its `output` events are the start of its output."""

    @classmethod
    def lacks_model(cls, offer: "Offer") -> bool:
        """Whether a node has no model for any task of this kind, though it may have a rate."""
        return False

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def label(self) -> str:
        return self.executor

    def gist(self, most_chars: int) -> str:
        """What tells a child from its siblings."""
        return "" if self.label == self.executor else self.label[:most_chars]

    @property
    def has_effects(self) -> bool:
        """Whether a second run could repeat what the first has done."""
        return False

    @property
    def tool_patterns(self) -> tuple[str, ...]:
        """The node's tools that it asks for outright. Only an `AgentTask` has any."""
        return ()

    @property
    def buyer_tool_names(self) -> tuple[str, ...]:
        """The tools on its buyer's side that it may call."""
        return ()

    @property
    def is_batch(self) -> bool:
        return False

    @property
    def answer_schema(self) -> dict[str, JsonValue] | None:
        return None

    @property
    def offers_tools(self) -> bool:
        """Whether a model may reply with calls of the buyer's tools, in place of an answer."""
        return False

    @property
    def streams_reply(self) -> bool:
        """Whether its buyer gets a model's words as they come, and cannot take them back."""
        return False

    @property
    def bodies(self) -> list[Body]:
        return [value for _, value in self if isinstance(value, Body)]

    @property
    def early_body(self) -> Body | None:
        """What a node fetches while the job queues, so that no core waits for it later."""
        return None

    def key_forms(self) -> list[Self]:
        """What a key hashes. A new job is saved under the first, and an earlier one under any."""
        return [self]

    def for_older_nodes(self) -> Self:
        """Without its files' times, if they alone would keep it from such a node."""
        only_times = self.needs.features == (FILE_TIMES,)
        return self.model_copy(update={"file_times": ()}) if only_times else self

    def as_child_of(self, parent: "Task") -> Self:
        return self

    def dated(self, made_at: int | None) -> Self:
        """As it is run, for a job that was made at this time."""
        return self
