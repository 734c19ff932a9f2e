"""The one trial loop. It numbers the runs that it is to start, says when each may stop, and retries after a fault."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from raytuner.core.candidate import Candidate, trial_name
from raytuner.core.errors import InputError
from raytuner.job.settings import Limits
from raytuner.results.batch_check import misread_batch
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
from raytuner.search.budget import Budget
from raytuner.search.close_leaders import next_to_remeasure
from raytuner.search.early_stop import has_run_long_enough, reason_to_stop
from raytuner.search.engine import SearchEngine
from raytuner.search.failures import SUSPICIOUS_FAILURES, alike_failures, reason_to_give_up
from raytuner.search.orders import Plan, TrialOrders, TrialProgress
from raytuner.search.run_costs import Pace, startup_s
from raytuner.search.setting_offers import dropped_settings
from raytuner.search.setting_runs import SettingRuns

if TYPE_CHECKING:
    from raytuner.search.run_planner import RunPlanner

_STEPS_WHILE_COMPILING = 8
"""A setting that compiles or captures graphs may go on with that for some steps, so none of them ends its trial."""
_SLOWEST_STARTUP = 5
"""A trial's limits allow for this many times the usual time of compiling."""
_ERRORS_OF_THE_JOB = (StopReason.REFUSED_WRITE, StopReason.UNOBSERVED)


def _always_room(running: list[Candidate], candidate: Candidate) -> bool:
    """A Search can be pickled, and a lambda cannot."""
    return True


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
        save: Callable[[Measurement], None] | None = None,
        listener: Listener | None = None,
        may_shorten: bool = False,
    ) -> None:
        """`save` is given each result before anything else is done with it. `may_shorten` if whoever runs the trials
        will give the trainer the batch of `launched_layout`.
        """
        self.engine = engine
        self.listener = listener or Listener()
        self.running: dict[int, TrialOrders] = {}
        self.ending: Ending | None = None
        self.failure: Exception | None = None
        """An error of the job, or that of a result that could not be recorded. The search must end on it."""
        self.has_room: Callable[[list[Candidate], Candidate], bool] = _always_room
        self.early_stops: dict[str, StopReason] = {}
        """By Tune's id of a trial, why a scheduler ended it."""
        self._history, self.limits, self._save = engine.history, limits, save
        self.may_shorten = may_shorten and limits.allows_short_steps
        self.runs_first_trial_alone = False
        self.is_interrupted = False
        self._chosen: Plan | None = None
        """What to start next."""
        self._faults, self._dropped = 0, {*dropped_settings(engine.history)}
        self._waits_for_a_result = False
        self._reported_clock_s, self._reported_starts_s = 0.0, dict[int, float]()
        """The time by the trials' own durations, which a simulation has in place of a clock."""
        self._retries: list[TrialOrders] = []
        self._last_number = max((each.trial.number for each in self._ever_measured()), default=0)
        self._results_before = len(self._history.measurements)
        self._started_at = time.monotonic()
        if (current := engine.current_index) is not None:
            self._history.current_layout = engine.space.candidates[current].as_dict()
        if self._history.has_misjudged_batches():
            engine.use_metric(self._history.objective.metric)
        self._settle_metric()
        self._judge()

    @property
    def planner(self) -> "RunPlanner | None":
        """Only the default search has one, and only if it may repeat a layout."""
        engine = self.engine
        if engine.settings.name != "optuna" or engine.phase.strategy or not self.limits.repeats:
            return None
        from raytuner.search.run_planner import RunPlanner

        return RunPlanner(engine, self.limits, self.may_shorten)

    def has_work(self) -> bool:
        """Whether a further trial is to be started. If so, its layout has been chosen."""
        if not (self._chosen or self._waits_for_a_result):
            self._chosen = self._choose()
            self._waits_for_a_result = not self._chosen and bool(self.running)
        return self._chosen is not None

    def reason_to_stop(self, orders: TrialOrders, so_far: Outcome) -> StopReason | None:
        """For a trial that is going well. `so_far` is its outcome if it ended now."""
        if orders.long_run_steps:
            cycle_steps = self.engine.space.settings.model_keys.generation_cycle_steps or 1
            return StopReason.ENOUGH if has_run_long_enough(so_far, orders.long_run_steps, cycle_steps) else None
        if so_far.steps < _STEPS_WHILE_COMPILING and startup_s(self.engine.space, orders.trial.layout):
            return None
        objective, so_far = self._history.objective, self._in_real_tokens(orders.trial, so_far)
        # Probes and replicas differ in size, so their metrics cannot be compared as they are.
        best = self._history.best() if orders.trial.layout.role == "layout" else None
        measured = measure(orders.trial, so_far, objective.metric)
        return reason_to_stop(measured, best, objective, Pace.of(self._history).patience_s)

    def next_attempt(self) -> TrialOrders | None:
        """None if there is nothing to start now. `ending` is then set if there never will be."""
        if self.failure:
            return None
        running = [orders.trial.layout for orders in self.running.values()]
        if running and (self.runs_first_trial_alone or self.limits.ambiguous_batch) and not self._results_of_this_run():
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
        self._reported_starts_s[orders.trial.number] = self._reported_clock_s
        self.listener.started(orders.trial)
        return orders

    def complete(self, orders: TrialOrders, outcome: Outcome) -> None:
        trial, attempts = orders.trial, 1 + self.limits.retries
        del self.running[trial.number]
        self._faults, self._waits_for_a_result = self._faults + outcome.fault, False
        self._reported_clock_s = max(self._reported_clock_s, self._reported_starts_s[trial.number] + outcome.duration_s)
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
            self._history.void_gpu_hours += outcome.duration_s * trial.layout.num_gpus / 3600
            return
        name = self.limits.ambiguous_batch
        if name and not self._history.ranking() and (advice := misread_batch(name, trial, outcome)):
            # Its result is that of another job, so it is not recorded.
            self.failure = InputError(f"#{trial.number} ended the search: {advice}")
            return
        if trial.short_step and _ignored_its_batch(trial, outcome):
            self.listener.note(f"#{trial.number} made full steps, though it was given a smaller batch, so all will")
            trial, self.may_shorten = replace(trial, short_step=None), False
            if outcome.measured_by == "observer" and outcome.metric and self._history.objective.metric.maximize:
                factor = trial.layout.global_batch_size / orders.trial.launched_layout.global_batch_size
                outcome = replace(outcome, metric=outcome.metric * factor)
        if outcome.metric and outcome.time_unit and (unit := self._history.time_unit) and unit != outcome.time_unit:
            metric = outcome.metric * SECONDS_PER_UNIT[outcome.time_unit] / SECONDS_PER_UNIT[unit]
            outcome = replace(outcome, metric=float(f"{metric:.10g}"), time_unit=unit)
        before = self._history.objective.metric
        if trial.prediction.metric and before.unit and (unit := before.in_time_unit(outcome.time_unit).unit):
            # The first prediction was made before any log had shown its unit.
            ratio = SECONDS_PER_UNIT.get(before.unit, 1) / SECONDS_PER_UNIT.get(unit, 1)
            trial = replace(trial, prediction=trial.prediction._replace(metric=trial.prediction.metric * ratio))
        outcome = replace(outcome, planned_steps=orders.long_run_steps or self.limits.trial_steps)
        self._record(trial, self._in_real_tokens(trial, outcome))
        has_other_losers = self._check_batches()
        self.listener.finished(self._history.measurements[-1])
        has_other_losers |= self._note_dropped_settings()
        self._settle_metric()
        self._judge()
        if trial.kind in LONG_KINDS or has_other_losers or self._history.objective.metric.is_per_in_doubt:
            # The result may have changed what is worth trying, so the strategy is asked once more.
            self.ending = None

    def take_over(self, candidate: Candidate, outcome: Outcome) -> None:
        """Records a result that was measured outside this run. It is to be called before the first trial."""
        self._record(replace(self._new_trial(Plan(candidate, Kind.of_role(candidate.role))), name=""), outcome)
        self._results_before += 1

    def _ever_measured(self) -> list[Measurement]:
        return [*self._history.set_aside, *self._history.measurements]

    def _results_of_this_run(self) -> list[Measurement]:
        return self._history.measurements[self._results_before :]

    def _record(self, trial: Trial, outcome: Outcome) -> Measurement:
        measurement = measure(trial, outcome, self._history.objective.metric)
        if self._save:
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

    def _note_dropped_settings(self) -> bool:
        """Returns whether there are new ones. A set of suspects is named only once no run could narrow it."""
        if not self.engine.space.settings.axes.speed_settings or self._setting_runs().to_find_a_culprit():
            return False
        new = {name: cause for name, cause in dropped_settings(self._history).items() if name not in self._dropped}
        for name, cause in new.items():
            self.listener.note(f"{name} is dropped for all layouts, as {cause}")
        self._dropped |= new.keys()
        return bool(new)

    def _setting_runs(self) -> SettingRuns:
        return SettingRuns(self.engine, self.limits.trial_steps)

    def _in_real_tokens(self, trial: Trial, outcome: Outcome) -> Outcome:
        """Packing puts more into a step, so its metric is scaled to that of the steps which would do the same work."""
        changed = dict(trial.layout.changed_settings)
        settings = (each for each in self.engine.space.settings.axes.speed_settings if each.name in changed)
        if not (outcome.metric and any(each.option(changed[each.name]).repacks_samples for each in settings)):
            return outcome
        own, plain = (outcome.observed or {}).get("real_tokens_per_sample"), self._history.real_tokens_per_sample
        if not (own and plain):
            return replace(outcome, status="no_metric", metric=None, cause="its real tokens could not be counted")
        return replace(outcome, metric=self._history.objective.metric.scaled(outcome.metric, 1, plain / own))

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

    def _new_trial(self, plan: Plan) -> Trial:
        layout = plan.layout
        self._last_number += 1
        space, number = self.engine.space, self._last_number
        model, cluster = space.settings.model, space.settings.cluster.sized_for(layout)
        prediction = Prediction(tool_memory_mib=space.tool_memory_mib.get(layout))
        trial = Trial(layout, model, cluster, plan.kind, number, trial_name(number, layout), plan.repeat_of)
        return replace(trial, prediction=prediction, short_step=plan.short_step)

    def _first_orders(self, plan: Plan) -> TrialOrders:
        trial, layout, limits = self._new_trial(plan), plan.layout, self.limits
        if plan.reason and plan.kind == Kind.SEARCH:
            self.engine.hand_out(layout)
        if plan.reason:
            self.listener.note(
                f"#{trial.number} {f'repeats #{plan.repeat_of}' if plan.repeat_of else 'is added'}: {plan.reason}"
            )
        reason = plan.reason or f"the {self.engine.settings.name} strategy's next choice"
        if layout.role == "layout" and not self.engine.space.settings.model.missing:
            estimate = self.engine.estimate(layout)
            expected = trial.prediction._replace(metric=estimate.metric, memory_mib=round(estimate.memory_mib, 1))
            trial, best = replace(trial, prediction=expected), self._history.best()
            if self.engine.settings.name == "optuna" and not plan.reason:
                share = best and self.engine.estimate(best.layout).step_time_s / estimate.step_time_s
                reason = "the most promising by estimate"
                if share:
                    reason = f"expected at {share:.0%} of the best, give or take {estimate.step_time_uncertainty:.0%}"
        is_current = layout == self.engine.phase.current_layout and not plan.reason
        trial = replace(trial, reason="your current layout" if is_current else reason)
        is_first, compiling_s = not self._results_of_this_run(), _SLOWEST_STARTUP * startup_s(self.engine.space, layout)
        time_limit_s, stall_s = (
            (limits.first_trial_s, limits.first_stall_s) if is_first else (limits.trial_s, limits.stall_s)
        )
        return TrialOrders(trial, time_limit_s + compiling_s, stall_s + compiling_s, plan.long_run_steps)

    def _judge(self) -> None:
        if self._history.ranking() and (planner := self.planner):
            planner.judge()

    def _choose(self) -> Plan | None:
        engine, results, planner = self.engine, self._results_of_this_run(), self.planner
        alike = [] if any(each.status == "ok" for each in self._ever_measured()) else alike_failures(results)
        self.ending = reason_to_give_up(results, alike) or self.ending
        if self.ending and self.ending.reason == EndReason.FAILURES:
            return None
        budget, is_idle = self._budget(), not (self.running or self._retries)
        if is_idle and not budget.limit_on(0) and (plan := self._first_trial_again()):
            return plan
        may_blame = self._history.training_check.refusals and not budget.limit_on(0, reserve_trials=1)
        if may_blame and (plan := self._setting_runs().to_find_a_culprit()):
            return plan if is_idle else None
        if planner and self._history.ranking():
            plan = planner.next_run(budget, is_idle, is_over=self.ending is not None)
            self.ending = self.ending or (planner.ending if is_idle and not plan else None)
            return plan
        if candidate := self._next_candidate(alike, budget):
            return planner.first_run(candidate) if planner else Plan(candidate, Kind.of_role(candidate.role))
        if not (self.ending and is_idle) or budget.limit_on(0) or engine.settings.name == "dp_estimation":
            return None
        for best in (each for each in self._history.contenders()[:1] if each.layout.changed_settings):
            runs = self._setting_runs()
            if plan := runs.to_compare(best) or runs.to_weigh(best):
                return plan
        # A result that the user told has no trial to repeat.
        leader = next_to_remeasure([s for s in self._history.contenders() if s.first.trial.number], self.limits.repeats)
        return Plan.again(leader, Kind.REPEAT) if leader else None

    def _next_candidate(self, alike: list[Measurement], budget: Budget) -> Candidate | None:
        engine, limit = self.engine, budget.limit_on(0)
        self.ending = self.ending or engine.limit_reached or (None if engine.is_probing else limit)
        if self.ending:
            return None
        may_leave_order = engine.settings.name not in ("customize", "dp_estimation")
        if len(alike) == SUSPICIOUS_FAILURES and may_leave_order and engine.availability.available.any():
            return None if self.running else engine.ask_for_something_different()
        candidate, self.ending = engine.ask(), engine.ending
        return candidate

    def _first_trial_again(self) -> Plan | None:
        first = next((each for each in self._history.standings() if each.first.trial.number == 1), None)
        if not (first and self.limits.repeats and self._history.ranking()) or len(first.runs) > 1:
            return None
        if first.status != "timeout" or first.first.outcome.settled_readings is None or first.first.outcome.readings:
            return None
        return Plan.again(first, Kind.RECHECK, "as the first trial, it may have paid for building or downloading")

    def _budget(self) -> Budget:
        history, results, gpus = self._history, self._results_of_this_run(), self.engine.space.settings.cluster.gpus
        elapsed_s = max(time.monotonic() - self._started_at, self._reported_clock_s) if results else 0
        # The running trials, and one more of a strategy that does not plan, should each cost what the others did.
        unseen = len(self.running) + (self.planner is None)
        gpu_hours = history.gpu_hours * (1 + unseen / max(len(history.measurements), 1))
        return Budget.left(
            self.limits, history.trials_left - len(self.running) - len(self._retries), elapsed_s, gpu_hours, gpus
        )


def _ignored_its_batch(trial: Trial, outcome: Outcome) -> bool:
    seen, layout = outcome.observed or {}, trial.layout
    has_all_passes = seen.get("micro_batches") == layout.gradient_accumulation_steps * layout.vpp_degree
    return has_all_passes and seen.get("samples_per_step") != trial.launched_layout.global_batch_size
