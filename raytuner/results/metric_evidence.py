"""Whether a figure such as `it/s` counts optimizer steps or micro-batches, going by the trials themselves.

A larger micro batch does the same work per step in fewer passes, so without a pipeline it hardly ever makes a step
much slower. It does make a micro-batch slower.
"""

from dataclasses import replace
from itertools import combinations

from raytuner.core.candidate import Candidate, identity
from raytuner.results.history import History, Standing
from raytuner.results.metric import Metric

_SLOWER_FOR_A_MICRO_BATCH = 0.25
_FASTER_FOR_A_STEP = -0.03


def counted_unit(history: History) -> str | None:
    """`step` or `micro_batch`, or None if the trials do not tell."""
    alike: dict[object, list[Standing]] = {}
    for standing in history.ranking():
        if standing.layout.pp_degree == 1:
            alike.setdefault(apart_from_micro_batch(standing.layout), []).append(standing)
    votes = 0
    for standings in alike.values():
        for small, large in combinations(sorted(standings, key=lambda each: each.layout.micro_batch_size), 2):
            printed = (standing.measurements[-1].outcome.metric or 0 for standing in (large, small))
            slowdown = history.objective.metric.slowdown(*printed)
            votes += (slowdown > _SLOWER_FOR_A_MICRO_BATCH) - (slowdown < _FASTER_FOR_A_STEP)
    return None if votes == 0 else "micro_batch" if votes > 0 else "step"


def apart_from_micro_batch(layout: Candidate) -> object:
    return identity(replace(layout, micro_batch_size=1))


def metric_by_evidence(history: History) -> Metric:
    """The history's metric in the log's own unit of time, with what it counts settled if the job left that open."""
    metric = history.objective.metric.in_time_unit(history.time_unit)
    return replace(metric, per=counted_unit(history) or "step") if metric.is_per_in_doubt else metric
