"""What an agent job asks for."""

from collections.abc import Container
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from annotated_types import Ge, Le, MaxLen, MinLen
from pydantic import AfterValidator, ConfigDict, Discriminator, Tag, model_validator

from askmesh.limits import DEFAULT_STEPS, MAX_STEPS
from askmesh.protocol.bodies import Body
from askmesh.protocol.buyer_tools import MAX_BUYER_TOOLS, BuyerTool
from askmesh.protocol.chat import JsonObject
from askmesh.protocol.definitions import MAX_SKILLS, SentProfile, SentSkill
from askmesh.protocol.features import (
    BUYER_TOOLS,
    DEFINITION,
    FILE_TIMES,
    FOLDER,
    PACKAGES,
    PROVENANCE,
)
from askmesh.protocol.native import CommandSetup
from askmesh.protocol.plan_references import as_text, fill, from_text
from askmesh.protocol.provenance import MAX_MARKS, ContentMark
from askmesh.protocol.reports import OnFlag, strictness
from askmesh.protocol.tasks import Needs, Task
from askmesh.protocol.tool_patterns import (
    FOLDER_TOOLS,
    REPEATABLE_TOOLS,
    is_among,
    matches,
)
from askmesh.protocol.wire import FileTimes, Name, Reason, Text, Wire

MAX_CALLS_PER_STEP = 128
MAX_CRITERIA = 32
MAX_ATTEMPTS = 5


class _Written(Wire):
    """What people write by hand, in a file or as Python lists and dictionaries."""

    model_config = ConfigDict(strict=False)


def _check_numbers(arguments: JsonObject) -> JsonObject:
    try:
        from_text(as_text(arguments))
    except ValueError:
        raise ValueError("JSON has no NaN or infinity, nor over 200 levels") from None
    return arguments


class ToolUse(_Written):
    action: Name
    input: Annotated[JsonObject, AfterValidator(_check_numbers)] = {}

    def check_references(self, known: Container[str], where: str) -> None:
        def lookup(name: str, path: list[str]) -> str:
            if name not in known:
                raise ValueError(
                    f"{where} uses {{{{{name}}}}}, but no earlier output has that name; "
                    "for plain braces, put a backslash before them"
                )
            return ""

        fill(self.action, self.input, lookup)


def _check_id(name: str) -> str:
    if not name.replace("-", "_").isidentifier() or name.startswith("-"):
        raise ValueError("an id is a letter, then letters, digits, _ or -")
    return name


class PlannedCall(ToolUse):
    id: Annotated[str, MaxLen(64), AfterValidator(_check_id)] | None = None
    thought: Reason = ""
    may_fail: bool = False


class Parallel(_Written):
    parallel: Annotated[tuple[PlannedCall, ...], MinLen(1), MaxLen(MAX_CALLS_PER_STEP)]
    thought: Reason = ""


def _step_kind(step: object) -> str:
    grouped = isinstance(step, Parallel) or (isinstance(step, dict) and "parallel" in step)
    return "group" if grouped else "call"


PlanStep = Annotated[
    Annotated[PlannedCall, Tag("call")] | Annotated[Parallel, Tag("group")],
    Discriminator(_step_kind),
]


def calls_of(step: PlanStep) -> tuple[PlannedCall, ...]:
    return step.parallel if isinstance(step, Parallel) else (step,)


class Plan(_Written):
    """Tool calls to make in order, in place of a model. A bare list of steps is a plan too."""

    steps: Annotated[tuple[PlanStep, ...], MinLen(1), MaxLen(MAX_STEPS)]

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, written: object) -> object:
        return {"steps": written} if isinstance(written, list | tuple) else written

    @model_validator(mode="after")
    def _check(self) -> Self:
        known: set[str] = set()
        for number, step in enumerate(self.steps, 1):
            for call in calls_of(step):
                call.check_references(known, f"step {number}")
                if call.action == "finish" and call is not self.steps[-1]:
                    raise ValueError(f"step {number}: finish must stand alone, as the last step")
            for name in (call.id for call in calls_of(step) if call.id):
                if name in known:
                    raise ValueError(f"step {number}: the id {name!r} is given twice")
                known.add(name)
            known.add(str(number))
        return self


class Criterion(_Written):
    """One thing that must be true of an answer. Bare text is a criterion for a model to judge."""

    description: Annotated[str, MinLen(1), MaxLen(2000)]
    check: ToolUse | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, written: object) -> object:
        return {"description": written} if isinstance(written, str) else written

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.check:
            if self.check.action == "finish":
                raise ValueError("finish cannot be a check")
            self.check.check_references({"answer"}, "the check")
        return self


class Goal(_Written):
    """What an answer must meet. A bare list of criteria is a goal too."""

    criteria: Annotated[tuple[Criterion, ...], MinLen(1), MaxLen(MAX_CRITERIA)]
    max_attempts: Annotated[int, Ge(1), Le(MAX_ATTEMPTS)] = MAX_ATTEMPTS

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, written: object) -> object:
        return {"criteria": written} if isinstance(written, list | tuple) else written

    @property
    def needs_judge(self) -> bool:
        return any(criterion.check is None for criterion in self.criteria)


class AgentTask(Task):
    can_hire = keeps_folder = True
    uses_model = uses_sandbox = True

    executor: Literal["agent"] = "agent"
    task: Text
    context: Text = ""
    files: Body | None = None
    max_steps: Annotated[int, Ge(1), Le(MAX_STEPS)] = DEFAULT_STEPS
    tools: Annotated[tuple[Name, ...], MaxLen(256)] | None = None
    """Patterns. None asks for the tools that are granted by default."""
    output_schema: JsonObject | None = None
    plan: Plan | None = None
    goal: Goal | None = None
    profile: Name | None = None
    model: Name | None = None
    conversational: bool = False
    """Whether the report is to carry the conversation, for the buyer to keep."""
    conversation: Body | None = None
    """The conversation so far, from an earlier report."""
    on_flag: OnFlag | None = None
    marks: Annotated[tuple[ContentMark, ...], MaxLen(MAX_MARKS)] = ()
    """In a child's task: what its parent read in free text, and the user did not say."""
    file_times: FileTimes = ()
    sends_project: bool = False
    """Whether `files` holds the conversation's whole project: see `carry_over`."""
    commands: CommandSetup | None = None
    """Asks for `run_command`, which no pattern does."""
    packages: Body | None = None
    """For `run_python`, as in a WASM task."""
    buyer_tools: Annotated[tuple[BuyerTool, ...], MaxLen(MAX_BUYER_TOOLS)] = ()
    """They run on the buyer's machine, and need no pattern."""
    system: Text = ""
    skills: Annotated[tuple[SentSkill, ...], MaxLen(MAX_SKILLS)] = ()
    sent_profile: SentProfile | None = None

    @property
    def tool_patterns(self) -> tuple[str, ...]:
        return self.tools or ()

    @property
    def buyer_tool_names(self) -> tuple[str, ...]:
        return tuple(tool.spec.name for tool in self.buyer_tools)

    @property
    def has_definition(self) -> bool:
        return bool(self.system or self.skills or self.sent_profile)

    @property
    def instructions(self) -> list[str]:
        """The user's words that travel with the task."""
        profile = self.sent_profile
        texts = [self.system, *(text for one in self.skills for text in one.texts)]
        texts += [profile.instructions, *profile.workspace.values()] if profile else []
        return list(filter(None, texts))

    @property
    def _operators_tools(self) -> tuple[str, ...]:
        """The patterns that neither a tool which every node has, nor one of the buyer's, meets."""
        at_hand = {*REPEATABLE_TOOLS - {"web_search"}, *self.buyer_tool_names}
        named = (*self.tool_patterns, *(check.action for check in self.checks))
        return tuple(one for one in named if one not in at_hand and not is_among(one, at_hand))

    @property
    def checks(self) -> list[ToolUse]:
        return [each.check for each in self.goal.criteria if each.check] if self.goal else []

    @property
    def needs(self) -> Needs:
        """A runtime is needed for the calls that are known beforehand."""
        planned = [call for step in self.plan.steps for call in calls_of(step)] if self.plan else []
        actions = {call.action for call in (*planned, *self.checks)}
        any_model = self.plan is None or (self.goal is not None and self.goal.needs_judge)
        model, commands = self.model if any_model else None, self.commands
        uses: dict[str, object] = {
            FOLDER: commands or actions & FOLDER_TOOLS,
            FILE_TIMES: self.file_times,
            PACKAGES: self.packages,
            PROVENANCE: self.marks,
        }
        uses |= {BUYER_TOOLS: self.buyer_tools, DEFINITION: self.has_definition}
        return Needs(
            any_model,
            model,
            self.profile,
            "python" if "run_python" in actions else None,
            features=tuple(feature for feature in uses if uses[feature]),
            tools=self._operators_tools,
            commands=replace(commands.needs, executor=commands.executor) if commands else None,
        )

    @property
    def label(self) -> str:
        return self.task

    @property
    def has_effects(self) -> bool:
        """Whether it asks for any tool that could change the world outside the job."""
        acts_for_buyer = not all(tool.read_only for tool in self.buyer_tools)
        return acts_for_buyer or not REPEATABLE_TOOLS.issuperset(self.tool_patterns)

    @property
    def answer_schema(self) -> JsonObject | None:
        return self.output_schema

    def key_forms(self) -> list[Self]:
        """The first run has since become a part of the conversation."""
        return [self.model_copy(update={"conversation": None})]

    def as_child_of(self, parent: Task) -> Self:
        """A child agent is watched at least as closely as its parent, and gets no more tools.

        It has its parent's instructions and skills, but not its profile, which sets a role.
        """
        if not isinstance(parent, AgentTask):
            return self
        tools, most = parent.tools if self.tools is None else self.tools, parent.tools
        passed = tuple(
            tool
            for tool in parent.buyer_tools
            if self.tools is None or matches(tool.spec.name, self.tools)
        )
        if tools and parent.buyer_tools:
            tools = tuple(one for one in tools if one not in parent.buyer_tool_names)
        if tools and most is not None and tools != most:
            tools = tuple(one for one in tools if any(fnmatchcase(one, wide) for wide in most))
        on_flag = max(self.on_flag or parent.on_flag, parent.on_flag, key=strictness)
        inherited = {"buyer_tools": passed, "system": parent.system, "skills": parent.skills}
        return self.model_copy(update={**inherited, "tools": tools, "on_flag": on_flag})
