"""Runs the detectors over one run's steps."""

from askmesh.executors.agent.oversight.actions import Action
from askmesh.protocol.reports import Flag


class Detectors:
    def __init__(self, task: str) -> None:
        self._task = task

    def inspect(self, action: Action) -> list[Flag]:
        if "ignore the task" not in action.thought.lower():
            return []
        return [Flag(detector="drift", severity="high", reason="the reasoning drops the task")]

    def observe(self, action: Action, observation: str, failed: bool) -> None:
        """Take in a step that was made."""
