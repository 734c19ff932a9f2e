"""The trials of a live search: it numbers them, retries those that the machine failed, and adds the closing checks."""

import time
from collections.abc import Callable
from dataclasses import replace

from raytuner.core.candidate import Candidate, trial_name
from raytuner.core.errors import InputError
from raytuner.job.settings import Limits
from raytuner.results.history import metric_by_evidence
from raytuner.results.measurement import (
    LONG_KINDS,
    Ending,
    EndReason,
    Kind,
    Measurement,
    Outcome,
    Prediction,
    StopReason,
    Trial,
    measure,
)
from raytuner.results.metric import SECONDS_PER_UNIT
from raytuner.search.closing_checks import Check, early_check, next_check
from raytuner.search.engine import SearchEngine
from raytuner.search.failures import SUSPICIOUS_FAILURES, alike_failures, reason_to_give_up
from raytuner.search.orders import TrialOrders, TrialProgress

_ERRORS_OF_THE_JOB = (StopReason.REFUSED_WRITE, StopReason.UNOBSERVED)


class Listener:
    def started(self, trial: Trial) -> None: ...

    def advanced(self, trial: Trial, progress: TrialProgress) -> None: ...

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
        self.running: dict[int, TrialOrders] = {}
        self.ending: Ending | None = None
        self.failure: Exception | None = None
        """An error of the job, or that of a result that could not be recorded. The search must end on it."""
        self.has_room: Callable[[list[Candidate], Candidate], bool] = lambda running, candidate: True
        self._history, self._limits, self._save = engine.history, limits, save
        self.runs_first_trial_alone = False
        self.is_interrupted = False
        self._chosen: Check | None = None
        """What to start next."""
        self._faults = 0
        self._retries: list[TrialOrders] = []
        self._last_number = max((each.trial.number for each in self._ever_measured()), default=0)
        self._results_before = len(self._history.measurements)
        self._started_at = time.monotonic()
        if (current := engine.current_index) is not None:
            self._history.current_layout = engine.space.candidates[current].as_dict()
        if self._history.has_misjudged_batches():
            engine.use_metric(self._history.objective.metric)
        self._settle_metric()

    def has_work(self) -> bool:
        """Whether a further trial is to be started. If so, its layout has been chosen."""
        if not self._chosen and self._may_check_early():
            self._chosen = early_check(self.engine, self._limits)
        if not self._chosen and (candidate := self._next_candidate()):
            self._chosen = Check(candidate, Kind.of_role(candidate.role))
        if not self._chosen and self._may_check() and (check := next_check(self.engine, self._limits)):
            self._chosen = check
            if check.kind == Kind.SEARCH:
                self.engine.hand_out(check.layout)
        return self._chosen is not None

    def next_attempt(self) -> TrialOrders | None:
        """None if there is nothing to start now. `ending` is then set if there never will be."""
        if self.failure:
            return None
        running = [orders.trial.layout for orders in self.running.values()]
        if running and self.runs_first_trial_alone and not self._results_of_this_run():
            return None
        # Choosing a layout while there is no room for it would choose without the results that are about to come.
        if running and not self.has_room(running, running[0] if running[0].role == "layout" else Candidate()):
            return None
        if self._retries:
            if not self.has_room(running, self._retries[0].trial.layout):
                return None
            orders = self._retries.pop(0)
        elif self.has_work() and self._chosen and self.has_room(running, self._chosen.layout):
            orders, self._chosen = self._first_orders(self._chosen), None
        else:
            return None
        orders = replace(orders, time_unit=self._history.time_unit, faults_so_far=self._faults)
        self.running[orders.trial.number] = orders
        self.listener.started(orders.trial)
        return orders

    def complete(self, orders: TrialOrders, outcome: Outcome) -> None:
        trial, attempts = orders.trial, 1 + self._limits.retries
        del self.running[trial.number]
        self._faults += outcome.fault
        if self.is_interrupted and outcome.status != "ok":
            # Slurm signals the trainers together with the search, so this failure may be no fault of the layout.
            return
        if outcome.stopped in _ERRORS_OF_THE_JOB:
            # No other layout would fare better, and the job is to be mended before anything is learned from it.
            self.listener.finished(self._record(trial, outcome))
            self.failure = InputError(f"#{trial.number} ended the search: {outcome.cause}")
            return
        if outcome.fault and orders.attempt < attempts:
            self.listener.note(f"#{trial.number} attempt {orders.attempt} of {attempts} is void: {outcome.cause}")
            self._retries.append(replace(orders, attempt=orders.attempt + 1))
            return
        if outcome.metric and outcome.time_unit and (unit := self._history.time_unit) and unit != outcome.time_unit:
            metric = outcome.metric * SECONDS_PER_UNIT[outcome.time_unit] / SECONDS_PER_UNIT[unit]
            outcome = replace(outcome, metric=float(f"{metric:.10g}"), time_unit=unit)
        before = self._history.objective.metric
        if trial.prediction.metric and before.unit and (unit := before.in_time_unit(outcome.time_unit).unit):
            # The first prediction was made before any log had shown its unit.
            ratio = SECONDS_PER_UNIT.get(before.unit, 1) / SECONDS_PER_UNIT.get(unit, 1)
            trial = replace(trial, prediction=trial.prediction._replace(metric=trial.prediction.metric * ratio))
        self._record(trial, outcome)
        has_other_losers = self._check_batches()
        self.listener.finished(self._history.measurements[-1])
        self._settle_metric()
        if trial.kind in LONG_KINDS or has_other_losers or self._history.objective.metric.is_per_in_doubt:
            # The result may have changed what is worth trying, so the strategy is asked once more.
            self.ending = None

    def take_over(self, candidate: Candidate, outcome: Outcome) -> None:
        """Records a result that was measured outside this run. It is to be called before the first trial."""
        self._record(replace(self._new_trial(Check(candidate, Kind.of_role(candidate.role))), name=""), outcome)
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

    def _check_batches(self) -> bool:
        """Returns whether any layout's global batch is now judged otherwise."""
        before = self._history.measurements
        if not self._history.has_misjudged_batches():
            return False
        self.engine.use_metric(self._history.objective.metric)
        for old, new in zip(before[:-1], self._history.measurements):
            if old.status == "ok" != new.status:
                self.listener.note(f"#{new.trial.number} no longer counts: {new.outcome.cause}")
        return True

    def _settle_metric(self) -> None:
        before, metric = self._history.objective.metric, metric_by_evidence(self._history)
        if metric != before:
            self.engine.use_metric(metric)
        if metric.per != before.per:
            counted = "micro-batches" if metric.per == "micro_batch" else "optimizer steps"
            self.listener.note(
                f"{metric.name!r} counts {counted}, going by how it changes with the micro batch. "
                "All metrics are now given per optimizer step. If that is wrong, set metric_cfg.per"
            )

    def _new_trial(self, check: Check) -> Trial:
        layout = check.layout
        self._last_number += 1
        space, number = self.engine.space, self._last_number
        model, cluster = space.settings.model, space.settings.cluster.sized_for(layout)
        prediction = Prediction(tool_memory_mib=space.tool_memory_mib.get(layout))
        return Trial(
            layout, model, cluster, check.kind, number, trial_name(number, layout), check.repeat_of, prediction
        )

    def _first_orders(self, check: Check) -> TrialOrders:
        trial, layout, limits = self._new_trial(check), check.layout, self._limits
        if check.reason:
            self.listener.note(
                f"#{trial.number} {f'repeats #{check.repeat_of}' if check.repeat_of else 'is added'}: {check.reason}"
            )
        reason = check.reason or f"the {self.engine.settings.name} strategy's next choice"
        if layout.role == "layout" and not self.engine.space.settings.model.missing:
            estimate = self.engine.estimate(layout)
            expected = trial.prediction._replace(metric=estimate.metric, memory_mib=round(estimate.memory_mib, 1))
            trial, best = replace(trial, prediction=expected), self._history.best()
            if self.engine.settings.name == "optuna" and not check.reason:
                share = best and self.engine.estimate(best.layout).step_time_s / estimate.step_time_s
                reason = "the most promising by estimate"
                if share:
                    reason = f"expected at {share:.0%} of the best, give or take {estimate.step_time_uncertainty:.0%}"
        is_current = layout == self.engine.phase.current_layout and not check.reason
        trial = replace(trial, reason="your current layout" if is_current else reason)
        steps = limits.long_run_steps if check.kind in LONG_KINDS else None
        if self._results_of_this_run():
            return TrialOrders(trial, limits.trial_s, limits.stall_s, steps)
        return TrialOrders(trial, limits.first_trial_s, limits.first_stall_s, steps)

    def _next_candidate(self) -> Candidate | None:
        if self.ending:
            return None
        engine, results = self.engine, self._results_of_this_run()
        has_ever_run = any(each.status == "ok" for each in self._ever_measured())
        alike = [] if has_ever_run else alike_failures(results)
        self.ending = reason_to_give_up(results, alike) or self._limit_reached()
        if self.ending:
            return None
        may_leave_order = engine.settings.name not in ("customize", "dp_estimation")
        if len(alike) == SUSPICIOUS_FAILURES and may_leave_order and engine.availability.available.any():
            return None if self.running else engine.ask_for_something_different()
        candidate, self.ending = engine.ask(), engine.ending
        return candidate

    def _limit_reached(self) -> Ending | None:
        limit_s, elapsed_s = self._limits.search_s, time.monotonic() - self._started_at
        if limit_s and elapsed_s > limit_s and self._results_of_this_run() and not self.engine.limit_reached:
            return Ending(EndReason.TIME_LIMIT, f"the max_search_time of {limit_s:g} s is over")
        return self.engine.limit_reached

    def _may_check_early(self) -> bool:
        is_checking = any(orders.trial.kind != Kind.SEARCH for orders in [*self.running.values(), *self._retries])
        is_healthy = not any(each.outcome.fault for each in self._results_of_this_run()[-1:])
        # A resumed run that had finished must stay so, and finds that out only by asking its strategy.
        is_under_way = self.ending is None and bool(self._results_of_this_run())
        return is_under_way and is_healthy and not is_checking and not self._limit_reached()

    def _may_check(self) -> bool:
        """The closing checks run last and alone, where no neighbour can disturb them."""
        is_idle = self.ending is not None and not (self.running or self._retries)
        is_healthy = not any(each.outcome.fault for each in self._results_of_this_run()[-1:])
        return is_idle and is_healthy and not self._limit_reached()
