"""Tune schedulers that end trials early."""

import time
from typing import Any

from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from raytuner.api import Search, engine_of
from raytuner.results.measurement import Kind, Trial, measure
from raytuner.search.early_stop import reason_to_stop
from raytuner.search.engine import SearchEngine
from raytuner.space.given_layouts import candidate_from_values
from raytuner.tune.layout_trial import outcome_of

_SHORTEST_MEASUREMENT_S = 2.0
"""No trial is ended sooner after its first reading. Waiting this long is cheap, and may still show a failure."""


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


class EarlyStopScheduler(OutOfMemoryScheduler):
    def __init__(self, engine: SearchEngine, early_stops: dict[str, str]) -> None:
        """For each trial that it ends early, it writes the reason to `early_stops` under Tune's id of the trial."""
        super().__init__()
        self._engine, self._early_stops = engine, early_stops
        self._first_reading_at: dict[str, float] = {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if result.get("status") == "ok" and (reason := self._reason_to_stop(trial, result)):
            self._early_stops[trial.trial_id] = reason
            return self._stop(trial)
        return super().on_trial_result(tune_controller, trial, result)

    def _reason_to_stop(self, trial: Any, result: dict[str, Any]) -> str | None:
        measured_s = time.monotonic() - self._first_reading_at.setdefault(trial.trial_id, time.monotonic())
        if measured_s < _SHORTEST_MEASUREMENT_S or trial.config.get("trial", {}).get("long_run_steps"):
            return None
        history, settings = self._engine.history, self._engine.space.settings
        layout = candidate_from_values(settings, trial.config)
        so_far = measure(
            Trial(layout, settings.model, settings.cluster, Kind.SEARCH), outcome_of(result), history.objective.metric
        )
        # Probes and replicas differ in size, so their metrics cannot be compared as they are.
        best = history.best() if layout.role == "layout" else None
        return reason_to_stop(so_far, best, history.objective)

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its settings for Tuner.restore, which the journal replaces.
        return {}


class ShortTrialScheduler(EarlyStopScheduler):
    """Also stops a trial as soon as its place in the search's ranking is clear. Its reading is kept."""

    def __init__(self, search: Search) -> None:
        super().__init__(engine_of(search), {})
