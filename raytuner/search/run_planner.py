"""The default search's next run: a layout and a length, chosen for what the posterior says it is worth per second.

A repeat is no special rule. A layout that has run may still be the best because its steps were short, noisy or
disturbed, and another run of it then competes with the untried layouts.
"""

import math
import re
from collections import Counter
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.special import ndtr, ndtri

from raytuner.core.candidate import Candidate
from raytuner.estimate.speed_posterior import SHORT_STEP_DOUBT_WIDTH, SHORT_STEP_WIDTH, SpeedForecast
from raytuner.job.settings import Limits
from raytuner.logs.verdict import NOT_FINITE
from raytuner.results.history import Standing, apart_from_micro_batch, counted_unit
from raytuner.results.measurement import DISAGREEMENT, Ending, Kind, ShortStep, StopReason
from raytuner.results.training_check import is_same_layout
from raytuner.search.acquisition import Acquisition, weigh
from raytuner.search.budget import Budget
from raytuner.search.engine import SearchEngine
from raytuner.search.orders import Plan
from raytuner.search.run_costs import Pace, ShortSteps, startup_s
from raytuner.search.setting_offers import Crashes
from raytuner.search.setting_runs import SettingRuns
from raytuner.search.strategies import EXHAUSTED
from raytuner.search.study_strategy import StudyStrategy

_CHANCE_WORTH_A_NEW_LAYOUT, _CHANCE_WORTH_A_REPEAT, _UNIT_OF_COST_S = 0.01, 0.003, 100
"""Of a better winner, for each unit of cost. They are low, as a missed winner costs weeks of training, and the second
is lower, as the posterior is surer of a layout's physics than a layout that has run deserves.
"""
_TIMES_FOR_A_VARIANT = 4
"""A layout has many variants, so the chance of the best of them overstates what another run is worth."""
_RUN_NOISE = 0.015
_CHANCE_THAT_A_CRASH_PASSES = 0.25
_CRASHES_THAT_MAKE_A_PATTERN = 3
_MOST_CONFIRMATIONS = 5
_TIE_GAP, _TIE_CHANCE = 0.01, 0.25
"""A layout is tied with the leader if it is expected to be less behind than the first, and has this chance to lead."""
_GAIN_WORTH_A_CHECK = 0.1
_SHORT, _FULL = 0, 1


class _Options(NamedTuple):
    """[length, layout]"""

    cost_s: np.ndarray
    value: np.ndarray
    chance: np.ndarray
    """Of finding a layout that is better by a worthwhile gain."""


class RunPlanner:
    def __init__(self, engine: SearchEngine, limits: Limits, may_shorten: bool) -> None:
        self._engine, self._history, self._limits, self.may_shorten = engine, engine.history, limits, may_shorten
        self.ending: Ending | None = None
        """Why `next_run` last found nothing more to explore."""

    def first_run(self, layout: Candidate) -> Plan:
        """For an untried layout, with short steps if they pay."""
        return Plan(layout, Kind.SEARCH, short_step=self._short_steps(np.array([self._index(layout)])).at(0))

    def judge(self) -> None:
        """Tells the history which runs were disturbed, and which layout wins if the search ends now."""
        self._history.disturbed = {run.trial.number for run in self._engine.estimator().disturbed_runs()} - {0}
        measured = self._history.contenders()
        confirmed = [each for each in measured if self._is_confirmed(each)]
        self._history.winner = self._tied_leaders(confirmed or measured)[0].layout if measured else None

    def next_run(self, budget: Budget, is_idle: bool, is_over: bool) -> Plan | None:
        """Some layout must have run. Repeats run alone, where no neighbour can disturb them."""
        ran = self._history.ranking()
        leader = self._tied_leaders([*filter(self._history.is_within_limit, ran)] or self._history.contenders() or ran)[
            0
        ]
        if is_over and any(map(self._is_confirmed, self._history.contenders())):
            return None
        if not is_over and (plan := self._exploration(leader, budget)):
            return plan if is_idle or plan.kind == Kind.SEARCH else None
        if not is_idle:
            return None
        return (
            self._for_gain(leader, budget) or self._for_settings(leader, budget) or self._confirmation(leader, budget)
        )

    def confidence(self) -> dict[str, Any]:
        """What best.json says of how sure the winner is. The intervals hold nine times in ten."""
        winner, ran = self._history.contenders()[0], [*filter(self._history.is_within_limit, self._history.ranking())]
        estimator, acquisition = self._engine.estimator(), self._acquisition(winner)
        forecast, layout = acquisition.forecast, winner.layout
        ends = [
            estimator.metric_at(each, layout) for each in _interval(forecast.mean[:, -1], forecast.deviation[:, -1])
        ]
        tied = self._tied_leaders(ran or [winner])
        found: dict[str, Any] = {
            "chance_within_2_percent": round(acquisition.chance_of_no_gain, 3),
            "metric_interval": sorted(float(f"{each:.4g}") for each in ends if each) or None,
            "tied_with": [each.first.trial.number for each in tied if each.layout != layout] if winner in tied else [],
            "disturbed_trials": sorted(self._history.disturbed or ()),
        }
        for each in ran:
            if each.layout.as_dict() == self._history.current_layout and each != winner and ends[0]:
                behind, deviation = self._forecast([each, winner]).against_last()
                found["gain_interval"] = [round(math.expm1(end), 3) for end in _interval(behind[:, 0], deviation[:, 0])]
        return found

    def _exploration(self, leader: Standing, budget: Budget) -> Plan | None:
        engine, strategy, acquisition = self._engine, self._strategy, self._acquisition(leader)
        indices, standings = acquisition.indices, {self._index(each.layout): each for each in self._history.standings()}
        is_untried = ~np.isin(indices, [*standings])
        step_s = np.exp(np.median(acquisition.forecast.mean, axis=0)) * engine.estimator().knows_seconds
        short = self._short_steps(indices, step_s)
        options = self._options(acquisition, is_untried, step_s, short)
        is_open = np.array([short.batch > 0, np.ones(len(indices), dtype=bool)])
        is_open &= [new or self._may_repeat(standings[index]) for index, new in zip(indices, is_untried)]
        units = np.maximum(options.cost_s / max(_UNIT_OF_COST_S, Pace.of(self._history).launch_s / 2), 1)
        foretold = 1 + 2 * engine.estimator().speeds.earlier_results_hold
        least_chance = np.where(is_untried, _CHANCE_WORTH_A_NEW_LAYOUT * foretold, _CHANCE_WORTH_A_REPEAT)
        least_chance *= np.where(indices < len(engine.space.candidates), 1, _TIMES_FOR_A_VARIANT)
        is_wanted = is_open & (options.chance > least_chance * units)
        comparison = self._other_micro_batch(indices) & is_untried
        is_wanted[_FULL] |= comparison
        is_wanted |= is_open & is_untried & (not strategy.may_stop or engine.current_index in indices[is_untried])
        converged = strategy.note_chance_of_gain(float(acquisition.chance_of_gain[is_untried].max(initial=0)))
        reserve_s = self._confirming_s(leader) + options.cost_s[:, -1].min() * self._checks_kept(leader)
        limit = budget.limit_on(
            options.cost_s[is_wanted].min(initial=math.inf),
            reserve_s,
            self._runs_kept(leader) + self._checks_kept(leader),
        )
        self.ending = (limit if is_wanted.any() else None) or (converged if is_untried.any() else EXHAUSTED)
        if limit or not is_wanted.any():
            return None
        worth = np.where(is_wanted & budget.has_time_for(options.cost_s, reserve_s), options.value / options.cost_s, -1)
        length, row = np.unravel_index(np.argmax(worth), worth.shape)
        if is_untried[row]:
            short_step = (
                self._as_before(engine.space.at(indices[row]), short.at(int(row))) if length == _SHORT else None
            )
            return self._new_layout(int(indices[row]), short_step)
        standing, chance = standings[indices[row]], f"{max(acquisition.chance_of_gain[row], 0.01):.0%}"
        reason = (
            f"it has a {chance} chance to be over 2% faster than the leader"
            if standing.status == "ok"
            else "it crashed, but could still be the best"
        )
        plan = Plan.again(standing, Kind.RECHECK, "its lead is in doubt" if standing == leader else reason)
        if length == _SHORT or (standing == leader and not self._limits.confirm_steps):
            return plan._replace(short_step=short.at(int(row)) if length == _SHORT else None)
        return plan._replace(long_run_steps=self._limits.steps_of_long_run(step_s[row], confirms=False))

    def _for_settings(self, leader: Standing, budget: Budget) -> Plan | None:
        if not leader.layout.changed_settings:
            return None
        runs, step_s = SettingRuns(self._engine, self._limits.trial_steps), leader.deciding.seconds_per_step
        # The check of the training comes before the confirmation in worth, so nothing is kept back from it.
        cost_s = float(Pace.of(self._history).trial_s(np.array(leader.first.launched_step_s or 0)))
        plan = None if budget.limit_on(cost_s, 0, not self._history.contenders()) else runs.to_compare(leader)
        if not plan and not budget.limit_on(cost_s, self._confirming_s(leader), self._runs_kept(leader)):
            plan = runs.to_weigh(leader)
        if plan or self._is_confirmed(leader) or budget.limit_on(2 * self._confirming_s(leader), reserve_trials=1):
            return plan
        steps = self._limits.steps_of_long_run(step_s) if self._limits.confirm_steps else None
        reason = "confirming the leader without the changes that gain nothing"
        return Plan(plainer, Kind.SEARCH, None, reason, None, steps) if (plainer := runs.plainer(leader)) else None

    def _for_gain(self, leader: Standing, budget: Budget) -> Plan | None:
        """A gain must not rest on the very first run alone. A second also shows if the early trials were all slowed."""
        history, log_time = self._history, self._engine.estimator().log_time
        own = next((each for each in history.ranking() if each.layout.as_dict() == history.current_layout), None)
        if own is None or len(own.runs) > 1 or not self._may_repeat(own):
            return None
        cost_s = float(Pace.of(history).trial_s(np.array(own.first.launched_step_s or 0)))
        reserve_s = self._confirming_s(leader) + cost_s * self._checks_kept(leader)
        is_limited = budget.limit_on(cost_s, reserve_s, self._runs_kept(leader) + self._checks_kept(leader))
        if is_limited or log_time(own.first) - log_time(leader.deciding) < _GAIN_WORTH_A_CHECK:
            return None
        plan = Plan.again(own, Kind.RECHECK, "the gain is measured against it")
        return plan._replace(short_step=own.first.trial.short_step)

    def _as_before(self, layout: Candidate, short_step: ShortStep | None) -> ShortStep | None:
        """Variants of one layout get the same short steps, so that their speeds and their losses can be compared."""
        earlier = (run.trial.short_step for run in self._history.measurements if is_same_layout(run, layout))
        return next(filter(None, earlier), short_step)

    def _confirming_s(self, leader: Standing) -> float:
        long_s = Pace.of(self._history).long_run_s(self._limits, leader.deciding.seconds_per_step or 0)
        return long_s * self._needs_confirming_at_all(leader)

    def _checks_kept(self, leader: Standing) -> int:
        """A run of the reference settings, which a leader with changed ones may still need."""
        return int(bool(leader.layout.changed_settings) and self._limits.trials > 3)

    def _new_layout(self, index: int, short_step: ShortStep | None) -> Plan | None:
        """The study is asked, as an enqueued trial or a sampler of the user's may put another layout in its place."""
        self._strategy.physics.planned = index
        try:
            layout = self._engine.ask()
        finally:
            self._strategy.physics.planned = None
        if layout is None:
            self.ending = self._engine.ending or self.ending
            return None
        return (
            Plan(layout, Kind.SEARCH, short_step=short_step) if self._index(layout) == index else self.first_run(layout)
        )

    def _options(
        self, acquisition: Acquisition, is_untried: np.ndarray, step_s: np.ndarray, short: ShortSteps
    ) -> _Options:
        """A run is worth as much of a layout's promise as it removes of the doubt between that and the leader."""
        forecast, pace = acquisition.forecast, Pace.of(self._history)
        variance = forecast.mean.var(axis=0) + (forecast.deviation**2).mean(axis=0)
        of_short_steps = SHORT_STEP_WIDTH**2 + (SHORT_STEP_DOUBT_WIDTH * short.doubt) ** 2
        visible = np.array([np.where(is_untried, variance, np.maximum(variance - of_short_steps, 0)), variance])
        removed = visible**2 / (visible + _RUN_NOISE**2 + np.array([of_short_steps * is_untried, 0 * variance]))
        between = variance + variance[-1] * ~is_untried
        shares = [each * removed / between for each in (acquisition.promise, acquisition.chance_of_gain)]
        for share, of_rivals in zip(shares, (acquisition.promise, acquisition.chance_of_gain)):
            share[:, -1] = removed[:, -1] * (of_rivals / between)[~is_untried].max()
        long_s = [pace.long_run_s(self._limits, each, confirms=False) for each in step_s]
        cost_s = [pace.trial_s(step_s / short.time_factor), np.where(is_untried, pace.trial_s(step_s), long_s)]
        space = self._engine.space
        compiling_s = [startup_s(space, space.at(index)) for index in acquisition.indices] if space.free_settings else 0
        return _Options(np.array(cost_s) + compiling_s, *shares)

    def _acquisition(self, leader: Standing) -> Acquisition:
        self._engine.offer_variants()
        estimator, strategy, standings = self._engine.estimator(), self._strategy, self._history.standings()
        proven = Crashes(self._history).proven
        standings = [each for each in standings if not each.refusal and {*each.layout.changed_settings} <= proven]
        situation = strategy.physics.situation(self._engine.evidence, strategy.eligible)
        crashed = [
            each for each in standings if each.status in ("error", "timeout") and not each.deciding.outcome.fault
        ]
        causes = [re.sub(r"\d+", "", each.deciding.outcome.cause or "") for each in crashed]
        # A crash that came back, or that several layouts share, is no accident. Neither is a loss that diverges.
        accidents = [
            self._index(each.layout)
            for each, cause in zip(crashed, causes)
            if Counter(causes)[cause] < _CRASHES_THAT_MAKE_A_PATTERN and NOT_FINITE not in cause
            if sum(run.status != "ok" for run in each.runs) == 1 and not each.deciding.overruled_outcome
        ]
        ran = [self._index(each.layout) for each in self._history.ranking() if self._history.is_within_limit(each)]
        situation.chance_to_run[ran], situation.chance_to_run[accidents] = 1, _CHANCE_THAT_A_CRASH_PASSES
        return weigh(estimator, situation._replace(best=self._index(leader.layout), tried=[*accidents, *ran]))

    def _confirmation(self, leader: Standing, budget: Budget) -> Plan | None:
        has_winner, limits = bool(self._history.contenders()), self._limits
        if self._is_confirmed(leader) or (
            has_winner and len(self._history.of_kind(Kind.CONFIRM)) >= _MOST_CONFIRMATIONS
        ):
            return None
        steps = limits.steps_of_long_run(step_s := leader.deciding.seconds_per_step)
        # Without a run of the user's own batch there is no answer at all, so only the limit on trials prevents that.
        limit = budget.limit_on(Pace.of(self._history).long_run_s(limits, step_s or 0))
        if limit and (has_winner or not budget.trials):
            self.ending = limit
            return None
        if not limits.confirm_steps:
            return Plan.again(leader, Kind.CONFIRM, "measuring the winner with your own batch")
        return Plan.again(leader, Kind.CONFIRM, f"confirming the winner over {steps} steps")._replace(
            long_run_steps=steps
        )

    def _is_confirmed(self, standing: Standing) -> bool:
        """Whether it has made a long, undisturbed run with the user's own batch, or another would be no better."""
        limits, latest = self._limits, standing.measurements[-1]
        if not standing.is_measured or (
            latest.trial.number in (self._history.disturbed or ()) and self._may_repeat(standing)
        ):
            return False
        kinds = {each.trial.kind for each in standing.measurements}
        # The length of a repeat followed from an estimate of its steps, which may have been a little off.
        share = 2 / 3 if Kind.RECHECK in kinds and not limits.is_confirm_length_given else 1
        has_steps = standing.longest_run_steps >= share * limits.steps_of_long_run(latest.seconds_per_step)
        return has_steps or Kind.CONFIRM in kinds or not self._needs_confirming_at_all(standing)

    def _needs_confirming_at_all(self, standing: Standing) -> bool:
        """Not if it was told, or if its trainer cannot be made to run any longer."""
        outcome = standing.measurements[-1].outcome
        has_ended_itself = outcome.stopped in (None, StopReason.HUNG_AT_EXIT) and not self._limits.is_length_set
        is_at_its_longest = (
            outcome.settled_readings is None or outcome.stopped == StopReason.TIME_LIMIT or has_ended_itself
        )
        return not standing.is_measured or bool(self._limits.confirm_steps and not is_at_its_longest)

    def _runs_kept(self, leader: Standing) -> int:
        """For confirming. While nothing has run with the user's own batch, a second is kept in case the first fails."""
        return self._needs_confirming_at_all(leader) * (self._limits.trials > 2) + (not self._history.contenders())

    def _may_repeat(self, standing: Standing) -> bool:
        is_told = not standing.first.trial.number or standing.first.outcome.settled_readings is None
        return not is_told and len(standing.runs) <= self._limits.repeats + bool(standing.first.trial.short_step)

    def _tied_leaders(self, standings: list[Standing]) -> list[Standing]:
        """Those that cannot be told from the best: the user's own first, then the least changed, then the smallest."""
        log_time = self._engine.estimator().log_time
        # No layout leads on a speed that it has never come near, however sure it seems that its runs were disturbed.
        shown = np.array([min(log_time(run) for run in each.runs if run.status == "ok") for each in standings])
        expected = np.maximum(self._forecast(standings).mean.mean(axis=0), shown - DISAGREEMENT)
        leader = standings[int(expected.argmin())]
        behind, deviation = self._forecast([*standings, leader]).against_last()
        is_tied = (expected - expected.min() < _TIE_GAP) & (ndtr(-behind / deviation).mean(axis=0)[:-1] > _TIE_CHANCE)
        tied = [each for each, is_in in zip(standings, is_tied) if is_in]
        current = self._history.current_layout

        def preference(s: Standing) -> tuple[float, ...]:
            changes = len(s.layout.changed_settings)
            return s.layout.as_dict() != current, changes, s.peak_memory_mib or math.inf, s != leader

        return sorted(tied, key=preference)

    def _other_micro_batch(self, indices: np.ndarray) -> np.ndarray:
        """The layouts whose trial would show whether a metric such as `it/s` counts micro-batches, if none has yet."""
        history, space = self._history, self._engine.space
        ran = Counter(apart_from_micro_batch(each.layout) for each in history.ranking() if each.layout.pp_degree == 1)
        if not history.objective.metric.is_per_in_doubt or counted_unit(history) or max(ran.values(), default=2) > 1:
            return np.zeros(len(indices), dtype=bool)
        return np.array([apart_from_micro_batch(space.at(index)) in ran for index in indices])

    def _short_steps(self, indices: np.ndarray, step_s: np.ndarray | None = None) -> ShortSteps:
        estimator, metric = self._engine.estimator(), self._history.objective.metric
        physics = estimator.physics.take(indices)
        is_known = bool(estimator.speeds.timed) or (estimator.hardware.is_known and not estimator.model.missing)
        step_s = np.exp(estimator.typical_log_time(physics)) if step_s is None else step_s
        # A metric can be scaled up only if its unit is certain, and a trial must be left to run the winner in full.
        is_allowed = self.may_shorten and is_known and estimator.knows_seconds and not metric.is_per_in_doubt
        is_allowed &= self._history.trials_left > (1 if self._history.contenders() else 3)
        columns = self._engine.availability.columns.take(indices)
        return ShortSteps.of(columns, physics.speed.terms_s, step_s * is_allowed, Pace.of(self._history))

    def _forecast(self, standings: list[Standing]) -> SpeedForecast:
        estimator = self._engine.estimator()
        return estimator.forecast_speed(estimator.physics.take([self._index(each.layout) for each in standings]))

    def _index(self, layout: Candidate) -> int:
        return cast(int, self._engine.space.index_of(layout))

    @property
    def _strategy(self) -> StudyStrategy:
        return cast(StudyStrategy, self._engine.strategy())


def _interval(means: np.ndarray, deviations: np.ndarray) -> list[float]:
    normal = ndtri((np.arange(50) + 0.5) / 50)
    return [*map(float, np.quantile(means[:, None] + deviations[:, None] * normal, [0.05, 0.95]))]
