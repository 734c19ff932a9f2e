"""A trial that the user's own code runs, and tells of each step."""

import math
import time
from dataclasses import replace

from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.logs.averaging import Averaging, summarise
from raytuner.logs.series import Series
from raytuner.logs.training_health import not_finite_health
from raytuner.logs.verdict import NOT_FINITE, with_summary
from raytuner.results.measurement import FIRST_STEPS_KEPT, Outcome, StopReason
from raytuner.search.orders import TrialOrders
from raytuner.search.trial_queue import TrialQueue

_STEPS_KEPT = 500


class RunningTrial:
    """Get one from `Search.next_trial`, and hand it back to `Search.finish`."""

    def __init__(self, queue: TrialQueue, orders: TrialOrders, averaging: Averaging) -> None:
        self._queue, self._orders, self._averaging = queue, orders, averaging
        self.layout: Candidate = orders.trial.launched_layout
        """Its `gradient_accumulation_steps` are those of `global_batch_size`."""
        self.global_batch_size = self.layout.global_batch_size
        """The batch to run with: the job's, or fewer micro-batches of it."""
        self.steps = orders.long_run_steps or queue.limits.trial_steps
        """The most optimizer steps that it may need."""
        self._started_at, self._steps_s = time.monotonic(), 0.0
        self._values: dict[int, float] = {}
        self._first_steps: list[tuple[float | None, float | None, None]] = []
        self._reports = self._bad_losses = self._bad_norms = 0

    def report(
        self,
        step_time_s: float | None = None,
        *,
        metric: float | None = None,
        loss: float | None = None,
        grad_norm: float | None = None,
    ) -> None:
        """Call it after each optimizer step, warm-up included. The job's `metric` may stand in for the time."""
        if (step_time_s is None) == (metric is None) or not (step_time_s is None or 0 < step_time_s < math.inf):
            raise InputError(f"report needs either a step_time_s above 0 or a metric, got {step_time_s} and {metric}")
        self._reports, self._steps_s = self._reports + 1, self._steps_s + (step_time_s or 0)
        self._bad_losses = 0 if math.isfinite(loss or 0) else self._bad_losses + 1
        self._bad_norms = 0 if math.isfinite(grad_norm or 0) else self._bad_norms + 1
        if (loss, grad_norm) != (None, None) and self._reports <= FIRST_STEPS_KEPT:
            loss, grad_norm = (
                None if each is None or not math.isfinite(each) else float(each) for each in (loss, grad_norm)
            )
            self._first_steps.append((loss, grad_norm, None))
        value = self._as_metric(float(step_time_s)) if step_time_s else float(metric or 0)
        if value and math.isfinite(value) and not (self._bad_losses or self._bad_norms):
            self._values[self._reports] = value

    def should_stop(self) -> bool:
        """Whether the steps so far are enough."""
        return self._outcome().stopped is not None

    def _as_metric(self, step_time_s: float) -> float:
        engine, model = self._queue.engine, self._orders.trial.model
        metric = engine.history.objective.metric
        if metric.at_one_second(self.layout, model) is None and not engine.history.ranking():
            # The metric's name gives no unit, so the step times decide it.
            engine.use_metric(metric := replace(metric, unit="samples/s" if metric.maximize else "s"))
        if (at_one_second := metric.at_one_second(self.layout, model)) is None:
            raise InputError(f"a step time cannot be compared with the earlier values of {metric.name!r}; give metric=")
        if metric.is_per_in_doubt:
            engine.use_metric(replace(metric, is_per_in_doubt=False, per="step"))
        value = at_one_second / step_time_s if metric.maximize else at_one_second * step_time_s
        return value / (engine.history.objective.metric.per_optimizer_step(1, self.layout) or 1)

    def _outcome(self) -> Outcome:
        steps, values = tuple(self._values)[-_STEPS_KEPT:], tuple(self._values.values())[-_STEPS_KEPT:]
        elapsed_s = max(time.monotonic() - self._started_at, self._steps_s)
        outcome = Outcome(
            "ok", readings=len(self._values), steps=self._reports, duration_s=elapsed_s, settled_readings=0
        )
        outcome = replace(outcome, first_steps=tuple(self._first_steps))
        health = not_finite_health(self._bad_losses, self._bad_norms, f"at step {self._reports}")
        summary = summarise(Series(len(self._values), values, steps, steps[0] - 1 if steps else 0), self._averaging)
        if health.not_finite_line:
            outcome = replace(outcome, status="error", cause=f"{NOT_FINITE}: {health.not_finite_line}")
        else:
            outcome = with_summary(outcome, summary) if summary else replace(outcome, status="no_metric")
        if health.is_hopeless or self._reports >= self.steps:
            return replace(outcome, stopped=StopReason.NOT_FINITE if health.is_hopeless else StopReason.ENOUGH)
        if elapsed_s >= self._orders.time_limit_s:
            return replace(outcome, stopped=StopReason.TIME_LIMIT)
        may_stop = outcome.status == "ok" and self._queue.limits.stops_trials_early
        return replace(outcome, stopped=self._queue.reason_to_stop(self._orders, outcome)) if may_stop else outcome


def finish(
    queue: TrialQueue, trial: RunningTrial, status: str, peak_mib: float | None, duration_s: float | None
) -> None:
    """This is a function, as a method would become part of the public surface."""
    if not (isinstance(trial, RunningTrial) and any(each is trial._orders for each in queue.running.values())):
        raise InputError("finish needs a trial from this search's next_trial that has not been finished yet")
    orders, outcome = trial._orders, trial._outcome()
    if status != "ok":
        is_fault = status == "fault"
        outcome = replace(outcome, status="error" if is_fault else status, metric=None, fault=is_fault, stopped=None)
        outcome = replace(outcome, cause=f"#{orders.trial.number} was reported as {status}" if is_fault else None)
    queue.complete(orders, replace(outcome, peak_memory_mib=peak_mib, duration_s=duration_s or outcome.duration_s))
