"""The trials of a live search: it numbers them, retries those that the machine failed, and repeats close leaders."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from raytuner.core.candidate import Candidate
from raytuner.core.labels import trial_name
from raytuner.core.measurement import SECONDS_PER_UNIT, Kind, Measurement, Outcome, Prediction, Trial, measure
from raytuner.job.settings import Limits
from raytuner.search.close_leaders import next_to_remeasure
from raytuner.search.engine import SearchEngine
from raytuner.search.giving_up import SUSPICIOUS_FAILURES, alike_failures, reason_to_give_up


@dataclass(frozen=True)
class Attempt:
    trial: Trial
    time_limit_s: float
    count: int = 1
    """How many times the trial has been started, with this one."""


class Listener:
    def started(self, trial: Trial) -> None: ...

    def finished(self, measurement: Measurement) -> None: ...

    def note(self, message: str) -> None: ...


class TrialQueue:
    """It knows nothing of Ray. Whoever runs the trials calls `next_attempt` and `complete`."""

    def __init__(
        self,
        engine: SearchEngine,
        limits: Limits,
        save: Callable[[Measurement], None] = lambda measurement: None,
        listener: Listener | None = None,
    ) -> None:
        """`save` is given each result before anything else is done with it."""
        self.engine = engine
        self.listener = listener or Listener()
        self.running: dict[int, Attempt] = {}
        self.stop_reason: str | None = None
        self.failure: Exception | None = None
        """Set by whoever could not record a result. The search must end on it."""
        self.has_room: Callable[[list[Candidate], Candidate], bool] = lambda running, candidate: True
        self._history, self._limits, self._save = engine.history, limits, save
        self._chosen: tuple[Candidate, int | None] | None = None
        """The layout to start next, with the number of the trial that it repeats."""
        self._retries: list[Attempt] = []
        self._last_number = max((each.trial.number for each in self._ever_measured()), default=0)
        self._results_before = len(self._history.measurements)
        self._started_at = time.monotonic()

    @property
    def time_unit(self) -> str | None:
        """A trainer may print one layout's step as 950ms and another's as 1.05s. The first unit serves for all."""
        units = [
            (each.trial.number, each.outcome.time_unit) for each in self._ever_measured() if each.outcome.time_unit
        ]
        return min(units)[1] if units else None

    def has_work(self) -> bool:
        """Whether a further trial is to be started. If so, its layout has been chosen."""
        if not self._chosen and (candidate := self._next_candidate()):
            self._chosen = candidate, None
        if not self._chosen and self._may_repeat():
            self._chosen = self._next_repeat()
        return self._chosen is not None

    def next_attempt(self) -> Attempt | None:
        """None if there is nothing to start now. `stop_reason` is then set if there never will be."""
        running = [attempt.trial.layout for attempt in self.running.values()]
        # Choosing a layout while there is no room for it would choose without the results that are about to come.
        if running and not self.has_room(running, running[0] if running[0].role == "layout" else Candidate()):
            return None
        if self._retries:
            if not self.has_room(running, self._retries[0].trial.layout):
                return None
            attempt = self._retries.pop(0)
        elif self.has_work() and self._chosen and self.has_room(running, self._chosen[0]):
            attempt, self._chosen = self._first_attempt(*self._chosen), None
        else:
            return None
        self.running[attempt.trial.number] = attempt
        self.listener.started(attempt.trial)
        return attempt

    def complete(self, attempt: Attempt, outcome: Outcome) -> None:
        trial, attempts = attempt.trial, 1 + self._limits.retries
        del self.running[trial.number]
        if outcome.fault and attempt.count < attempts:
            self.listener.note(f"#{trial.number} attempt {attempt.count} of {attempts} is void: {outcome.cause}")
            self._retries.append(replace(attempt, count=attempt.count + 1))
            return
        if outcome.metric and outcome.time_unit and (unit := self.time_unit) and unit != outcome.time_unit:
            metric = outcome.metric * SECONDS_PER_UNIT[outcome.time_unit] / SECONDS_PER_UNIT[unit]
            outcome = replace(outcome, metric=float(f"{metric:.10g}"), time_unit=unit)
        self.listener.finished(self._record(trial, outcome))

    def take_over(self, candidate: Candidate, outcome: Outcome) -> None:
        """Records a result that was measured outside this run. It is to be called before the first trial."""
        self._record(replace(self._new_trial(candidate, None), name=""), outcome)
        self._results_before += 1

    def _ever_measured(self) -> list[Measurement]:
        return [*self._history.set_aside, *self._history.measurements]

    def _results_of_this_run(self) -> list[Measurement]:
        return self._history.measurements[self._results_before :]

    def _record(self, trial: Trial, outcome: Outcome) -> Measurement:
        measurement = measure(trial, outcome, self._history.objective.metric)
        self._save(measurement)
        self.engine.record(measurement)
        return measurement

    def _new_trial(self, layout: Candidate, repeat_of: int | None) -> Trial:
        self._last_number += 1
        space, number = self.engine.space, self._last_number
        model, cluster = space.settings.model, space.settings.cluster.sized_for(layout)
        kind = Kind.of_role(layout.role) if repeat_of is None else Kind.REPEAT
        prediction = Prediction(tool_memory_mib=space.tool_memory_mib.get(layout))
        return Trial(layout, model, cluster, kind, number, trial_name(number, layout), repeat_of, prediction)

    def _first_attempt(self, layout: Candidate, repeat_of: int | None) -> Attempt:
        trial = self._new_trial(layout, repeat_of)
        if layout.role == "layout" and not self.engine.space.settings.model.missing:
            estimate = self.engine.estimate(layout)
            expected = trial.prediction._replace(metric=estimate.metric, memory_mib=round(estimate.memory_mib, 1))
            trial = replace(trial, prediction=expected)
        return Attempt(trial, self._limits.trial_s if self._results_of_this_run() else self._limits.first_trial_s)

    def _next_candidate(self) -> Candidate | None:
        if self.stop_reason:
            return None
        engine, results = self.engine, self._results_of_this_run()
        has_ever_run = any(each.status == "ok" for each in self._ever_measured())
        alike = [] if has_ever_run else alike_failures(results)
        self.stop_reason = reason_to_give_up(results, alike) or self._limit_reached()
        if self.stop_reason:
            return None
        may_leave_order = engine.settings.name not in ("customize", "dp_estimation")
        if len(alike) == SUSPICIOUS_FAILURES and may_leave_order and engine.availability.available.any():
            return None if self.running else engine.ask_for_something_different()
        candidate, self.stop_reason = engine.ask(), engine.stop_reason
        return candidate

    def _limit_reached(self) -> str | None:
        limit_s, elapsed_s = self._limits.search_s, time.monotonic() - self._started_at
        if limit_s and elapsed_s > limit_s and self._results_of_this_run() and not self.engine.limit_reached:
            return f"the max_search_time of {limit_s:g} s is over"
        return self.engine.limit_reached

    def _may_repeat(self) -> bool:
        """Repeats run last and alone, where no neighbour can disturb them."""
        is_idle = self.stop_reason is not None and not (self.running or self._retries)
        is_healthy = not any(each.outcome.fault for each in self._results_of_this_run()[-1:])
        return is_idle and is_healthy and not self._limit_reached() and self.engine.settings.name != "dp_estimation"

    def _next_repeat(self) -> tuple[Candidate, int] | None:
        # The other strategies promise a list of trials, so they repeat only on evidence of noise.
        unknown_noise = 0.01 if self.engine.settings.name == "optuna" else 0
        # A result that the user told has no readings to judge its noise by, and no trial to repeat.
        contenders = [each for each in self._history.contenders() if each.deciding.trial.number]
        leader = next_to_remeasure(contenders, self._limits.repeats, unknown_noise)
        return (leader.layout, leader.deciding.trial.number) if leader else None
