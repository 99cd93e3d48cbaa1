"""One run, once its tools are granted: its planner, overseer and loop, and what it leaves."""

import asyncio
from collections.abc import Callable

from askmesh.executors.agent.dispatch import StepDispatcher
from askmesh.executors.agent.fixed_planner import FixedPlanner
from askmesh.executors.agent.goals import GoalChecker
from askmesh.executors.agent.history import Conversation, TurnHistory
from askmesh.executors.agent.kept_folder import keep_folder
from askmesh.executors.agent.loop import Loop
from askmesh.executors.agent.model_planner import ModelPlanner
from askmesh.executors.agent.oversight.overseer import Overseer
from askmesh.executors.agent.profiles import Profile
from askmesh.executors.agent.run_state import RunState
from askmesh.executors.agent.steps import Planner, clip
from askmesh.executors.models.registry import Models
from askmesh.protocol.chat import Turn
from askmesh.protocol.features import FOLDER
from askmesh.settings.oversight import OversightSettings


async def run_agent(
    state: RunState,
    profile: Profile,
    earlier: Conversation,
    history: TurnHistory,
    models: Models,
    oversight: Callable[[], OversightSettings],
) -> None:
    task, context = state.task, state.context
    planner: Planner = (
        ModelPlanner(state, state.model, profile, history) if state.model else FixedPlanner(state)
    )
    overseer = Overseer(oversight, models, context, task, state.grant.granted())
    await overseer.recall(earlier)
    overseer.instruct(profile.settings.instructions, *profile.workspace.values())
    dispatcher = StepDispatcher(state, overseer)
    checker = GoalChecker(state, task.goal, dispatcher, models) if task.goal else None
    loop = Loop(state.schema, planner, dispatcher, checker)
    answer = await loop.run(min(task.max_steps, profile.settings.max_steps))
    context.outcome.output = answer.encode()
    if task.conversational:
        if task.plan:
            history.add(Turn(role="assistant", content=clip(answer, state.page_chars)))
        folder = state.files.folder
        kept = await keep_folder(folder, context.blobs) if FOLDER in context.readable else None
        context.outcome.conversation = await asyncio.to_thread(
            lambda: overseer.with_provenance(history.conversation(state.notes, kept)).encode()
        )
