"""Hands the results that running trials report to whoever shows them."""

from typing import Any

from ray import tune

from raytuner.search.trial_queue import TrialProgress, TrialQueue
from raytuner.tune.layout_trial import outcome_of


class LiveResults(tune.Callback):
    def __init__(self, queue: TrialQueue) -> None:
        self._queue = queue

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        name, readings = trial.config["trial"]["name"], result.get("recent_readings") or [None]
        for attempt in self._queue.running.values():
            if attempt.trial.name == name and "silent_s" in result:
                progress = TrialProgress(outcome_of(result), readings[-1], result["silent_s"], result["last_line"])
                self._queue.listener.advanced(attempt.trial, progress)

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its settings for Tuner.restore, which the journal replaces.
        return {}
