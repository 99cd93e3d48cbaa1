"""Runs the detectors over one run's steps."""

import logging
from collections.abc import Callable

from askmesh.executors.agent.oversight.actions import Action
from askmesh.executors.agent.oversight.drift import Drift
from askmesh.executors.agent.oversight.hedging import hedging
from askmesh.executors.agent.oversight.mismatch import mismatch
from askmesh.executors.agent.oversight.reading import Past, Reading
from askmesh.protocol.reports import Flag

log = logging.getLogger(__name__)

Detector = Callable[[Reading, Past], Flag | None]


class Detectors:
    def __init__(self, task: str) -> None:
        self._past = Past(task)
        self._drift = Drift(self._past)
        self.each: dict[str, Detector] = {
            "drift": self._drift,
            "hedging": hedging,
            "mismatch": mismatch,
        }
        self._latest: Reading | None = None

    def inspect(self, action: Action) -> list[Flag]:
        step = self._latest = Reading(action)
        flags = (self._run(name, detector, step) for name, detector in self.each.items())
        return [flag for flag in flags if flag]

    def observe(self, action: Action, observation: str) -> None:
        """Take in a step that was made."""
        step = self._latest if self._latest and self._latest.action is action else Reading(action)
        self._drift.observe(step, observation)
        self._past.add(step, observation)

    def _run(self, name: str, detector: Detector, step: Reading) -> Flag | None:
        try:
            return detector(step, self._past)
        except Exception as error:
            # Only the type: an exception's text could quote the job.
            log.error("the %s detector failed with %s", name, type(error).__name__)
            reason = "the detector failed, so it has not checked this step"
            return Flag(
                detector=name, severity="medium", reason=reason, evidence=type(error).__name__
            )
