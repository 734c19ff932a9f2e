"""All measurements of a search, with the one ranking of layouts and the one budget of trials."""

import math
import statistics
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from raytuner.core.candidate import Candidate, identity
from raytuner.results.batch_check import checked, counted_samples, right_batch
from raytuner.results.measurement import DISAGREEMENT, KINDS_FROM_ELSEWHERE, LONG_KINDS, Kind, Measurement, measure
from raytuner.results.metric import Metric
from raytuner.results.training_check import TrainingCheck

_LISTED = (Kind.SEARCH, Kind.REPEAT, *LONG_KINDS, Kind.REPLICA, Kind.TWIN)
_SLOWER_FOR_A_MICRO_BATCH = 0.25
_FASTER_FOR_A_STEP = -0.03


@dataclass(frozen=True)
class Projection:
    """A value to rank by in place of the metric, where each trial only stands in for a larger training."""

    name: str
    of: Callable[[Measurement], float | None]


@dataclass(frozen=True)
class Objective:
    """What makes one layout better than another."""

    metric: Metric
    memory_limit_mib: float | None = None
    """The most that the winner may use."""
    projection: Projection | None = None
    numerics_allowed: Collection[str] = ()
    """The settings that may change the training."""


@dataclass(frozen=True)
class Standing:
    """A layout with its measurements."""

    measurements: list[Measurement]
    """Those that give its metric. They have short steps only if it has no others."""
    overruled: tuple[Measurement, ...] = ()
    refusal: str | None = None
    """Why it may not win although it ran: its settings change the training."""

    @property
    def runs(self) -> list[Measurement]:
        return sorted([*self.overruled, *self.measurements], key=lambda each: each.trial.number)

    @property
    def first(self) -> Measurement:
        return self.runs[0]

    @property
    def is_measured(self) -> bool:
        """Whether it has run with the user's own batch. Otherwise its metric is scaled up from short steps."""
        return any(each.trial.short_step is None for each in self.measurements)

    @property
    def longest_run_steps(self) -> int:
        return max(each.outcome.steps for each in self.measurements)

    @property
    def error(self) -> float | None:
        """The standard error of the metric as a share of it, going by the logged values within each run."""
        errors = [each.outcome.noise for each in self.measurements if each.outcome.noise is not None]
        return math.hypot(*errors) / len(errors) if errors else None

    @property
    def deciding(self) -> Measurement:
        """The first failure, as a layout that failed even once cannot win. Without one, the first measurement."""
        return next((each for each in self.measurements if each.status != "ok"), self.measurements[0])

    @property
    def layout(self) -> Candidate:
        return self.deciding.layout

    @property
    def status(self) -> str:
        return "error" if self.refusal else self.deciding.status

    @property
    def metrics(self) -> list[float]:
        return [each.metric for each in self.measurements if each.metric is not None]

    @property
    def metric(self) -> float | None:
        """The mean over the measurements."""
        if self.status != "ok":
            return None
        metrics = self.metrics
        return metrics[0] if len(metrics) == 1 else float(f"{statistics.fmean(metrics):.10g}")

    @property
    def peak_memory_mib(self) -> float | None:
        return max(each.outcome.peak_memory_mib or 0 for each in self.runs) or None


class History:
    def __init__(
        self, objective: Objective, measurements: Iterable[Measurement] = (), task_limit: int = sys.maxsize
    ) -> None:
        self.objective = objective
        self.current_layout: dict[str, Any] | None = None
        """The user's. It shows which global batch is the right one."""
        self.disturbed: Collection[int] | None = None
        """The numbers of the runs that the machines slowed. None unless the posterior has judged them."""
        self.winner: Candidate | None = None
        """The posterior's choice. Without one, the best metric wins."""
        self.void_gpu_hours = 0.0
        """Of this run's attempts that met a fault and were made again."""
        self.task_limit = task_limit
        self.trials_left = task_limit
        """The budget. Batch-size probes and results from other clusters use none of it."""
        self.measurements: list[Measurement] = []
        """In the order in which they ended."""
        self.from_elsewhere: list[Measurement] = []
        """Earlier results and rehearsals. They inform the estimates, and are in no table of this search."""
        self.set_aside: list[Measurement] = []
        """Stored results that no longer count, such as those of layouts that the job has stopped allowing."""
        self._training_check: TrainingCheck | None = None
        for measurement in measurements:
            self.add(measurement)

    def add(self, measurement: Measurement) -> None:
        if measurement.trial.kind in KINDS_FROM_ELSEWHERE:
            self.from_elsewhere.append(measurement)
        else:
            self.measurements.append(measurement)
            self.winner = self._training_check = None
            self.trials_left -= measurement.trial.kind != Kind.PROBE

    def use_metric(self, metric: Metric) -> None:
        """Reads all the measurements again, as when it turns out that the printed metric counts micro-batches."""
        self.objective = replace(self.objective, metric=metric)
        right = right_batch(self.measurements, self.current_layout)
        self.measurements = [checked(measure(each.trial, each.as_run, metric), right) for each in self.measurements]
        self._training_check = None

    @property
    def training_check(self) -> TrainingCheck:
        self._training_check = self._training_check or TrainingCheck(self.measurements, self.objective.numerics_allowed)
        return self._training_check

    @property
    def real_tokens_per_sample(self) -> float | None:
        """Without padding, in the runs whose settings leave the batches alone. None if that was not observed."""
        check = self.training_check
        plain = (run for run in self.measurements if not check.reference_of(run.layout).changed_settings)
        counts = [count for run in plain if (count := (run.outcome.observed or {}).get("real_tokens_per_sample"))]
        return statistics.fmean(counts) if counts else None

    def has_misjudged_batches(self) -> bool:
        """Whether `use_metric` would now take other layouts to have the wrong global batch."""
        right = right_batch(self.measurements, self.current_layout)
        counted = [each for each in self.measurements if counted_samples(each)]
        as_run = (replace(each, outcome=each.as_run, overruled_outcome=None) for each in counted)
        return any(checked(new, right).status != old.status for new, old in zip(as_run, counted))

    @property
    def time_unit(self) -> str | None:
        """A trainer may print one layout's step as 950ms and another's as 1.05s. The first unit serves for all."""
        outcomes = [(each.trial.number, each.outcome) for each in (*self.set_aside, *self.measurements)]
        return min(((n, each.time_unit) for n, each in outcomes if each.time_unit), default=(0, None))[1]

    def of_kind(self, *kinds: Kind) -> list[Measurement]:
        return [each for each in (*self.from_elsewhere, *self.measurements) if each.trial.kind in kinds]

    def standings(self) -> list[Standing]:
        """Every layout of the search, as tables list them: by metric, and then the failures as they happened."""
        standings = [self._standing(runs) for runs in self._runs_by_layout()]
        sign, winner = -1 if self.objective.metric.maximize else 1, self.winner and identity(self.winner)
        return sorted(
            standings, key=lambda s: (s.metric is None, s.first.layout_identity != winner, sign * (s.metric or 0))
        )

    def superseded(self) -> set[int]:
        """The identities, by `id`, of the runs of which a later run has shown more."""
        return {id(run) for runs in self._runs_by_layout() for run in _superseded(runs)}

    @property
    def gpu_hours(self) -> float:
        runs = (*self.set_aside, *self.measurements)
        return self.void_gpu_hours + sum(each.outcome.duration_s * each.layout.num_gpus for each in runs) / 3600

    def ranking(self) -> list[Standing]:
        """The layouts that ran, best first."""
        ran = [each for each in self.standings() if each.status == "ok" and each.deciding.trial.kind != Kind.TWIN]
        if (projection := self.objective.projection) is None:
            return ran
        by_speed_per_gpu = sorted(ran, key=lambda each: -(each.metric or 0) / each.layout.num_gpus)
        return sorted(by_speed_per_gpu, key=lambda each: -(projection.of(each.deciding) or 0))

    def is_within_limit(self, standing: Standing) -> bool:
        limit_mib = self.objective.memory_limit_mib
        return limit_mib is None or (standing.peak_memory_mib or 0) <= limit_mib

    def best(self) -> Standing | None:
        """The first layout of the ranking that keeps within the memory limit."""
        return next(filter(self.is_within_limit, self.ranking()), None)

    def contenders(self) -> list[Standing]:
        """The layouts that may win, best first. If all are over the memory limit, the one that is least so."""
        ran = [each for each in self.ranking() if each.is_measured]
        return [*filter(self.is_within_limit, ran)] or sorted(ran, key=lambda each: each.peak_memory_mib or 0)[:1]

    def _runs_by_layout(self) -> Iterable[list[Measurement]]:
        by_layout: dict[tuple[Any, ...], list[Measurement]] = {}
        for each in self.of_kind(*_LISTED):
            by_layout.setdefault(each.layout_identity, []).append(each)
        # A fault of the machine is shown only while there is nothing else to show for the layout.
        return ([each for each in runs if not each.outcome.fault] or runs for runs in by_layout.values())

    def _standing(self, runs: list[Measurement]) -> Standing:
        counting = _without(runs, _superseded(runs))
        if self.disturbed is None:
            counting = _without(counting, _contradicted(counting, self.objective.metric))
        counting = [each for each in counting if each.status != "ok" or not each.trial.short_step] or counting
        counting = [each for each in counting if each.trial.number not in (self.disturbed or ())] or counting
        found = self.training_check.refusal_of(runs[0].layout) if all(r.status == "ok" for r in counting) else None
        return Standing(
            counting, tuple(_without(runs, counting)), found and f"its settings change the training: {found}"
        )


def _without(runs: list[Measurement], others: list[Measurement]) -> list[Measurement]:
    return [run for run in runs if not any(run is other for other in others)]


def _superseded(runs: list[Measurement]) -> list[Measurement]:
    """A run that went well makes up for a crash, but never for running out of memory. And if its speed changed as it
    went on, the runs that ended sooner did not see the settled speed.
    """
    found = []
    for place, later in enumerate(runs):
        if later.trial.kind in LONG_KINDS and later.status == "ok":
            steps = later.outcome.steps * bool(later.outcome.trend or later.outcome.has_recurring_pause)
            found += [r for r in runs[:place] if (r.outcome.steps < steps if r.status == "ok" else r.status != "oom")]
    return found


def _contradicted(runs: list[Measurement], metric: Metric) -> list[Measurement]:
    """Without the posterior's word: the runs that a longer one disagrees with, and the repeats that straggled."""
    found: list[Measurement] = []
    for place, run in enumerate(runs):
        if run.metric is not None and (earlier := [r for r in _without(runs[:place], found) if r.metric is not None]):
            slowdown = metric.slowdown(run.metric, statistics.fmean(each.metric or 0 for each in earlier))
            found += earlier if run.trial.kind in LONG_KINDS and abs(slowdown) > DISAGREEMENT else []
            found += [run] if run.trial.kind == Kind.REPEAT and slowdown > 2 * DISAGREEMENT else []
    return found


def counted_unit(history: History) -> str | None:
    """Whether a metric such as `it/s` counts each `step` or each `micro_batch`. None if the trials do not tell.

    Without a pipeline, a larger micro batch hardly ever makes a step much slower. It does make a micro-batch slower.
    """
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
