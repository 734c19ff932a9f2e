"""How far the winner is ahead, and how far it can be trusted."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from raytuner.core.candidate import layout_label
from raytuner.job.settings import Limits
from raytuner.report import formatting
from raytuner.results.batch_check import counted_samples
from raytuner.results.history import History, Objective, Standing, counted_unit
from raytuner.results.measurement import LONG_KINDS, Kind, Measurement, Outcome, StopReason
from raytuner.store.entries import RunEntry

CURRENT_LAYOUT = "your current layout"

_FEWEST_READINGS = 3
_MOST_TRIALS_NAMED = 5
_LONG_WAIT_FOR_DATA = 0.1


class Margin(NamedTuple):
    rival: str
    lead: str
    rival_label: str
    gain: float | None = None
    """The lead as a share, if both have a speed."""
    is_the_winner: bool = False


def margins(history: History, run: RunEntry) -> list[Margin]:
    """Over the runner-up, and over the user's current layout."""
    if not (ranked := history.contenders()):
        return []
    others = [each for each in history.ranking() if each != ranked[0] and history.is_within_limit(each)]
    rivals = {"the runner-up": others[0]} if others else {}
    for standing in history.standings():
        if standing.layout.as_dict() == run.current_layout:
            rivals[CURRENT_LAYOUT] = standing
    return [_margin(name, history.objective, ranked[0], rival) for name, rival in rivals.items()]


def _margin(name: str, objective: Objective, winner: Standing, rival: Standing) -> Margin:
    label = layout_label(rival.layout)
    if rival == winner:
        return Margin(name, "it is the winner", label, 0.0, is_the_winner=True)
    if rival.metric is None or winner.metric is None:
        return Margin(name, "it ran out of memory" if rival.status == "oom" else f"it failed: {rival.status}", label)
    ours, theirs = winner.metric, rival.metric
    if objective.projection:
        ours, theirs = (objective.projection.of(each.deciding) or 0 for each in (winner, rival))
    if min(ours, theirs) <= 0:
        return Margin(name, f"{formatting.metric(ours)} against {formatting.metric(theirs)}", label)
    gain = (ours / theirs if objective.metric.maximize else theirs / ours) - 1
    lead = f"{gain:+.1%}" if rival.is_measured else f"about {gain:+.1%}, going by its short steps"
    return Margin(name, lead, label, gain)


def caveats(history: History, winner: Standing, limits: Limits, is_to_be_confirmed: bool) -> list[str]:
    # A result from elsewhere does not say how well it was measured.
    ran = [each for each in history.ranking() if _last(each).settled_readings is not None]
    found = []
    if brief := [each for each in ran if all(map(_is_too_brief, each.measurements))]:
        found.append(
            f"{_named(brief, winner)} gave too few logged values after the warm-up for the ranking to be trusted. "
            "Have the trainer log every step and run longer, raise max_time_per_task, or lower warmup_steps"
        )
    # A rival that was getting slower cannot overtake the winner.
    if moving := [each for each in ran if _last(each).is_moving and (each == winner or _last(each).trend < 0)]:
        found.append(
            f"the metric of {_named(moving, winner)} was still moving when the trial ended, so the ranking cannot be "
            "trusted yet. Set warmup_steps to where the speed settles, or raise confirm_steps"
        )
    found += [_set_aside(each, winner, history) for each in history.contenders()[:2] if _has_doubtful_repeat(each)]
    steps = limits.confirm_steps and min(
        limits.steps_of_long_run(winner.deciding.seconds_per_step), limits.confirm_steps
    )
    # The length of a long run follows from an estimate of its steps, which may have been a little off.
    if is_to_be_confirmed and winner in ran and winner.longest_run_steps < steps * (1 - _has_run_long(winner) / 3):
        found.append(_unconfirmed(winner, limits, steps))
    if disturbed := ", ".join(f"#{number}" for number in sorted(history.disturbed or ())):
        found.append(
            f"a straggler or other work on the machines seems to have slowed {disturbed}, which the ranking allows "
            "for. If other work does share them, search again without it"
        )
    if growth_mib := _last(winner).memory_growth_mib:
        found.append(
            f"the winner's memory was still growing by {growth_mib:,.1f} MiB a step when its run ended, so it may run "
            "out later. Raise confirm_steps to see whether it levels off"
        )
    found += [*_of_observed_steps(winner), *_of_unchanged_accumulation(ran)]
    metric = history.objective.metric
    accumulations = {each.layout.gradient_accumulation_steps for each in history.ranking()}
    if metric.is_per_in_doubt and len(accumulations) > 1 and counted_unit(history) is None:
        found.append(
            f"the trials do not show whether {metric.name!r} counts optimizer steps or micro-batches. It was taken to "
            "count steps; if it does not, set metric_cfg.per to micro_batch and run the same command again"
        )
    return found


def _of_observed_steps(winner: Standing) -> Iterator[str]:
    seen, batch = _last(winner).observed or {}, winner.layout.global_batch_size
    if (share := seen.get("data_wait_share") or 0) >= _LONG_WAIT_FOR_DATA:
        yield (
            f"{share:.0%} of each step waits for data, which no layout can mend. Give the DataLoader more workers, or "
            "prepare the data beforehand. On a GPU this is an upper bound, as queued work goes on meanwhile"
        )
    samples, distinct = seen.get("samples_per_step"), seen.get("distinct_samples_per_step")
    if counted_samples(winner.measurements[-1]) and batch not in (samples, distinct):
        yield (
            f"the winner reads {samples:,} samples in each step, but model_cfg.global_batch_size is {batch:,}. Packing "
            "can cause that; if it is not the reason, correct the job or its command"
        )


def _of_unchanged_accumulation(ran: list[Standing]) -> Iterator[str]:
    """The same backward passes under different accumulations show that the trainer never saw the layouts."""
    runs = [each.measurements[-1] for each in ran if each.layout.vpp_degree == 1]
    passes = {(run.outcome.observed or {}).get("micro_batches") for run in runs}
    asked = {run.trial.launched_layout.gradient_accumulation_steps for run in runs}
    if len(passes) == 1 < len(asked) and (count := passes.pop()):
        yield (
            f"the layouts differ in their accumulation, but the trainer accumulated {count} in every one, "
            "so it seems to ignore the micro batch that it is given. Check a trial's command.txt"
        )


def _is_too_brief(run: Measurement) -> bool:
    """A run that the search chose to end has shown enough, however long its steps are."""
    was_enough = run.outcome.stopped in (StopReason.SLOW, StopReason.STEADY, StopReason.ENOUGH)
    return (run.outcome.settled_readings or 0) < (1 if was_enough else _FEWEST_READINGS)


def _last(standing: Standing) -> Outcome:
    return standing.measurements[-1].outcome


def _has_doubtful_repeat(standing: Standing) -> bool:
    """One was too slow to count, and no later run has borne the layout's metric out."""
    latest = standing.runs[-1]
    return latest.trial.kind == Kind.REPEAT and any(latest is each for each in standing.overruled)


def _set_aside(standing: Standing, winner: Standing, history: History) -> str:
    repeat = standing.runs[-1]
    slowdown = history.objective.metric.slowdown(repeat.metric or 0, standing.metric or 0)
    return (
        f"#{repeat.trial.number} repeated {_named([standing], winner)} at only {math.exp(-slowdown):.0%} of its speed. "
        "It was taken for a straggler and does not count. If other work disturbs the machines, search again without it"
    )


def _has_run_long(standing: Standing) -> bool:
    return any(each.trial.kind in LONG_KINDS for each in standing.runs)


def _unconfirmed(winner: Standing, limits: Limits, steps: int) -> str:
    problem = f"the winner has run for only {winner.longest_run_steps} steps, so it may still fade or run out of memory"
    ending, has_run_long = _last(winner).stopped, _has_run_long(winner)
    if ending == StopReason.TIME_LIMIT:
        return f"{problem}. Raise max_time_per_task for it to reach confirm_steps = {steps}"
    if has_run_long or (ending in (None, StopReason.HUNG_AT_EXIT) and not limits.is_length_set):
        return f"{problem}. Let the trainer run for {steps} steps; trial_args can pass it {{trial_steps}}"
    return (
        f"{problem}. To confirm it, raise task_limit, max_search_time or max_gpu_hours, and run the same command again"
    )


def _named(standings: list[Standing], winner: Standing) -> str:
    names = ["the winner" if each == winner else f"#{each.first.trial.number}" for each in standings]
    if len(names) > _MOST_TRIALS_NAMED:
        names[_MOST_TRIALS_NAMED:] = [f"{len(names) - _MOST_TRIALS_NAMED} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
