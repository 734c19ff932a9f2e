"""Tune schedulers that end trials early."""

import time
from typing import Any

from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from raytuner.api import Search, queue_of
from raytuner.results.measurement import StopReason
from raytuner.search.orders import TrialOrders
from raytuner.search.trial_queue import TrialQueue
from raytuner.tune.layout_trial import outcome_of

_SHORTEST_MEASUREMENT_S = 2.0
"""No trial is ended sooner after its first logged value. Waiting this long is cheap, and may still show a failure."""


class Unpickled:
    """Tune pickles its settings for Tuner.restore, which the journal replaces."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class OutOfMemoryScheduler(FIFOScheduler):
    """Stops a trial as soon as any rank logs that it ran out of memory, even while the others hang."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self._stop(trial) if result.get("status") == "oom" else str(TrialScheduler.CONTINUE)

    def debug_string(self) -> str:
        return f"Using {type(self).__name__}."

    @staticmethod
    def _stop(trial: Any) -> str:
        # Without this, the trainer would hold its GPUs until Tune gives the actor its next trial.
        actor = getattr(getattr(trial, "temporary_state", None), "ray_actor", None)
        if hasattr(actor, "halt"):
            actor.halt.remote()  # type: ignore[union-attr]
        return str(TrialScheduler.STOP)


class EarlyStopScheduler(Unpickled, OutOfMemoryScheduler):
    def __init__(self, queue: TrialQueue) -> None:
        super().__init__()
        self._queue = queue
        self._first_reading_at: dict[str, float] = {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if result.get("status") == "ok" and (reason := self._reason_to_stop(trial, result)):
            self._queue.early_stops[trial.trial_id] = reason
            return self._stop(trial)
        return super().on_trial_result(tune_controller, trial, result)

    def _reason_to_stop(self, trial: Any, result: dict[str, Any]) -> StopReason | None:
        measured_s = time.monotonic() - self._first_reading_at.setdefault(trial.trial_id, time.monotonic())
        orders = TrialOrders.from_config(trial.config, self._queue.engine.space.settings, self._queue.limits)
        return self._queue.reason_to_stop(orders, outcome_of(result)) if measured_s >= _SHORTEST_MEASUREMENT_S else None


class ShortTrialScheduler(EarlyStopScheduler):
    """Also stops a trial as soon as its place in the search's ranking is clear. Its result is kept."""

    def __init__(self, search: Search) -> None:
        super().__init__(queue_of(search))
