"""The trials that are added to the search proper, so that no single bad trial decides the winner."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.job.settings import Limits
from raytuner.logs.verdict import NOT_FINITE
from raytuner.results.history import History, Standing, apart_from_micro_batch, counted_unit
from raytuner.results.measurement import DISAGREEMENT, LONG_KINDS, Kind
from raytuner.search.close_leaders import next_to_remeasure
from raytuner.search.engine import SearchEngine

_MOST_CONFIRMATIONS = 5
_MOST_SUSPECTS_WEIGHED = 6
_CHANCE_TO_BE_BEST = 0.03
_STRAGGLE, _CHANCE_THAT_IT_STRAGGLED = 0.15, 0.6
_NEAR_THE_BEST, _CHANCE_TO_BE_NEAR = 0.05, 0.12
"""A straggler also makes similar layouts look slow, so it need not itself be the best to hide the best."""
_WORST_STRAGGLE = math.log(2.5)
"""A layout that takes 2.5 times as long as the best is simply slow, and a long run of it would be dear."""
_EARLY_RESULT_COUNTS = range(3, 7)
_FAILURES_THAT_MAKE_A_PATTERN = 3


class Check(NamedTuple):
    layout: Candidate
    kind: Kind
    repeat_of: int | None = None
    reason: str | None = None
    """For the user."""


def next_check(engine: SearchEngine, limits: Limits) -> Check | None:
    """It depends only on the history, so a resumed run goes on with the same checks, and a finished one has none."""
    history = engine.history
    if not limits.repeats or not history.contenders() or engine.settings.name == "dp_estimation":
        return None
    # A result that the user told has no readings to judge it by, and no trial to repeat.
    standings = [each for each in history.standings() if each.first.trial.number]
    leaders = [each for each in history.contenders() if each.first.trial.number]
    # Results that were all imported, or stored without these figures, are taken as final.
    has_own_trials = any(each.outcome.settled_readings is not None for each in history.measurements)
    if has_own_trials and (check := _first_trial_again(standings)):
        return check
    # The other strategies promise a list of trials, so they repeat a layout only on evidence of noise.
    if engine.settings.name != "optuna":
        return _close_leader(leaders, limits, unknown_noise=0)
    if not has_own_trials:
        return _close_leader(leaders, limits, unknown_noise=0.01)
    # The last trial that the budget allows goes to the check that matters most.
    last_chance = _confirmation(engine, standings, limits) if history.trials_left == 1 else None
    return (
        _other_micro_batch(engine)
        or last_chance
        or _crash_again(engine, standings, limits)
        or _straggler_again(engine, standings, most_rechecks=limits.repeats + 1)
        or _larger_micro_batch_again(engine.history, standings)
        or _improving_again(history, standings, most_rechecks=limits.repeats)
        or _close_leader(leaders, limits, unknown_noise=0.01)
        or _confirmation(engine, standings, limits)
    )


def early_check(engine: SearchEngine, limits: Limits) -> Check | None:
    """A straggler among the first results would lead the rest of the search astray, so it is run again at once."""
    if not limits.repeats or engine.settings.name != "optuna":
        return None
    standings = [each for each in engine.history.ranking() if each.first.outcome.settled_readings is not None]
    return _straggler_again(engine, standings, most_rechecks=1) if len(standings) in _EARLY_RESULT_COUNTS else None


def _again(standing: Standing, kind: Kind, reason: str | None = None) -> Check:
    return Check(standing.layout, kind, standing.first.trial.number, reason)


def _was_rechecked(standing: Standing) -> bool:
    return any(each.trial.kind == Kind.RECHECK for each in standing.runs)


def _first_trial_again(standings: list[Standing]) -> Check | None:
    for standing in standings:
        first, is_alone = standing.first, len(standing.runs) == 1
        if is_alone and first.trial.number == 1 and first.status == "timeout" and not first.outcome.readings:
            return _again(standing, Kind.RECHECK, "as the first trial, it may have paid for building or downloading")
    return None


def _other_micro_batch(engine: SearchEngine) -> Check | None:
    history = engine.history
    if not history.objective.metric.is_per_in_doubt or counted_unit(history):
        return None
    ran = [standing.layout for standing in history.ranking() if standing.layout.pp_degree == 1]
    surroundings = Counter(map(apart_from_micro_batch, ran))
    if not ran or max(surroundings.values()) > 1:
        return None
    wanted, available = apart_from_micro_batch(ran[0]), engine.availability.available
    others = [
        c for c, is_open in zip(engine.space.candidates, available) if is_open and apart_from_micro_batch(c) == wanted
    ]
    nearest = min(others, key=lambda c: abs(np.log(c.micro_batch_size / ran[0].micro_batch_size)), default=None)
    return Check(nearest, Kind.SEARCH, reason="another micro batch shows what the metric counts") if nearest else None


def _crash_again(engine: SearchEngine, standings: list[Standing], limits: Limits) -> Check | None:
    def pattern(standing: Standing) -> str:
        return re.sub(r"\d+", "", standing.deciding.outcome.cause or "")

    best = engine.history.best()
    second_tries = sum(_was_rechecked(each) and any(m.status != "ok" for m in each.runs) for each in standings)
    if best is None or second_tries >= limits.repeats:
        return None
    crashed = [each for each in standings if each.status in ("error", "timeout") and not each.deciding.outcome.fault]
    crashed = [each for each in crashed if each.deciding.overruled_outcome is None]
    # A crash that came back, or that several layouts share, is no accident. Neither is a loss that diverges.
    counts = Counter(
        pattern(each) for each in crashed for _ in range(_FAILURES_THAT_MAKE_A_PATTERN if _was_rechecked(each) else 1)
    )
    unexplained = [
        each
        for each in crashed
        if counts[pattern(each)] < _FAILURES_THAT_MAKE_A_PATTERN and NOT_FINITE not in pattern(each)
    ]
    estimator = engine.estimator()
    to_beat = estimator.log_time(best.measurements[-1])

    def chance_to_be_best(standing: Standing) -> float:
        if ran := [each for each in standing.runs if each.status == "ok"]:
            return float(estimator.log_time(ran[-1]) < to_beat)
        return estimator.chance_to_be_faster(standing.first.trial, [to_beat])[0]

    chances = [(chance_to_be_best(each), -each.first.trial.number, each) for each in unexplained]
    if chances and (likeliest := max(chances, key=lambda entry: entry[:2]))[0] > _CHANCE_TO_BE_BEST:
        return _again(likeliest[2], Kind.RECHECK, "it crashed, but could still be the best")
    return None


def _straggler_again(engine: SearchEngine, standings: list[Standing], most_rechecks: int) -> Check | None:
    history, metric = engine.history, engine.history.objective.metric
    best, ran = history.best(), [each for each in standings if each.status == "ok" and history.is_within_limit(each)]
    if best is None or sum(map(_was_rechecked, ran)) >= most_rechecks:
        return None
    estimator = engine.estimator()
    near_best = estimator.log_time(best.measurements[-1]) + _NEAR_THE_BEST
    behind = [
        each
        for each in ran
        if len(each.runs) == 1
        and _STRAGGLE < metric.slowdown(each.metric or 0, best.metric or 0) < _WORST_STRAGGLE
        and not _has_only_larger_micro_batches(best.layout, each.layout)
    ]
    # Leaving a trial out means fitting all the others again, so that is done only for those that physics favours.
    behind.sort(key=lambda each: estimator.physical_log_time(estimator.physics_of(each.first.trial))[0])
    suspects = []
    for standing in behind[:_MOST_SUSPECTS_WEIGHED]:
        clearly_faster = estimator.log_time(standing.first) - _STRAGGLE
        straggled, is_near = estimator.chance_to_be_faster(standing.first.trial, [clearly_faster, near_best])
        if straggled > _CHANCE_THAT_IT_STRAGGLED and is_near > _CHANCE_TO_BE_NEAR:
            suspects.append((is_near, standing))
    if not suspects:
        return None
    suspect = max(suspects, key=lambda entry: entry[0])[1]
    return _again(suspect, Kind.RECHECK, "it came out well below what the other trials imply")


def _larger_micro_batch_again(history: History, standings: list[Standing]) -> Check | None:
    """Without a pipeline, a larger micro batch is hardly ever much slower, unless it has not got going yet."""
    if (best := history.best()) is None:
        return None
    larger = [each for each in standings if _has_only_larger_micro_batches(each.layout, best.layout)]
    slower = [
        each
        for each in larger
        if each.metric is not None
        and history.is_within_limit(each)
        and DISAGREEMENT < history.objective.metric.slowdown(each.metric, best.metric or 0) < _WORST_STRAGGLE
    ]
    if not slower or any(len(each.runs) > 1 for each in slower):
        return None
    largest = max(slower, key=lambda each: each.layout.micro_batch_size)
    return _again(largest, Kind.RECHECK, "it came out slower than a smaller micro batch")


def _improving_again(history: History, standings: list[Standing], most_rechecks: int) -> Check | None:
    """A layout that sped up during its trial may do so again, as under a batch size that ramps up."""
    if (best := history.best()) is None:
        return None
    improved = [each for each in standings if each.first.outcome.trend < -DISAGREEMENT and each.metric is not None]
    if sum(map(_was_rechecked, improved)) >= most_rechecks:
        return None
    for standing in improved:
        behind = history.objective.metric.slowdown(standing.metric or 0, best.metric or 0)
        if len(standing.runs) == 1 and 0 < behind < -standing.first.outcome.trend and history.is_within_limit(standing):
            return _again(standing, Kind.RECHECK, "it sped up during its trial, and would lead if it did so again")
    return None


def _has_only_larger_micro_batches(layout: Candidate, other: Candidate) -> bool:
    is_alike = layout.pp_degree == 1 and apart_from_micro_batch(layout) == apart_from_micro_batch(other)
    return is_alike and layout.micro_batch_size > other.micro_batch_size


def _close_leader(leaders: list[Standing], limits: Limits, unknown_noise: float) -> Check | None:
    leader = next_to_remeasure(leaders, limits.repeats, unknown_noise)
    return _again(leader, Kind.REPEAT) if leader else None


def _confirmation(engine: SearchEngine, standings: list[Standing], limits: Limits) -> Check | None:
    history, metric = engine.history, engine.history.objective.metric
    winner = history.contenders()[0]
    if not limits.confirm_steps or len(history.of_kind(Kind.CONFIRM)) >= _MOST_CONFIRMATIONS:
        return None
    for standing in standings:
        long_runs = [each for each in standing.runs if each.trial.kind in LONG_KINDS]
        # A long run that was slow from its first step may itself have straggled, so it does not unseat a layout alone.
        if standing.status == "ok" and len(long_runs) == 1 and standing.measurements == long_runs:
            earlier = standing.first.metric
            would_win = earlier is not None and metric.slowdown(earlier, winner.metric or 0) < 0
            if standing != winner and would_win and not long_runs[0].outcome.trend:
                return _again(standing, Kind.CONFIRM, "its longer run disagrees with its first")
    has_run_long = any(each.trial.kind in LONG_KINDS for each in winner.runs)
    if has_run_long or not winner.first.trial.number or winner.longest_run_steps >= limits.confirm_steps:
        return None
    ending = winner.runs[-1].outcome.stopped
    if ending == "time_limit" or (ending in (None, "hung_at_exit") and not limits.is_length_set):
        # Another run would be no longer than this one.
        return None
    return _again(winner, Kind.CONFIRM, f"confirming the winner over {limits.confirm_steps} steps")
