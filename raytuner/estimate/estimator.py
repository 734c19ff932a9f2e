"""The physics and both beliefs, kept in step with a search's results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from raytuner.config.schema import Job
from raytuner.config.settings import winner_memory_limit_mib
from raytuner.estimate import memory_belief, speed_belief
from raytuner.estimate.features import Features
from raytuner.estimate.hardware import hardware_of
from raytuner.estimate.memory import MEMORY_PARTS, memory_parts_mib
from raytuner.estimate.memory_belief import Fact, MemoryBelief
from raytuner.estimate.shape import shape_of
from raytuner.estimate.speed_belief import Priors, SpeedBelief, draw_multipliers, log_step_time, overlapped
from raytuner.estimate.step_time import TERMS, time_terms_s
from raytuner.estimate.units import metric_at_one_second
from raytuner.space.candidate import Candidate
from raytuner.space.columns import Columns

MOST_RESULTS = 80
"""Of more results than this, the beliefs use the fastest and the latest."""
_DRAWS = 63


class Result(Protocol):
    @property
    def candidate(self) -> Candidate: ...
    @property
    def status(self) -> str: ...
    @property
    def metric(self) -> float | None: ...
    @property
    def peak_memory_mib(self) -> float | None: ...


@dataclass(frozen=True)
class Estimate:
    """What a layout is expected to need and take. Uncertainties are one standard deviation, as shares."""

    memory_mib: float
    """Peak on the fullest GPU."""
    memory_parts_mib: dict[str, float]
    memory_uncertainty: float
    chance_to_fit: float
    step_time_s: float
    step_time_parts_s: dict[str, float]
    step_time_uncertainty: float
    metric: float | None
    """In the job's own unit, once that is known from the metric's name or from a result."""


@dataclass(frozen=True)
class Layouts:
    """Candidates with their physics worked out."""

    speed: speed_belief.Points
    memory: memory_belief.Points
    bubble_share: np.ndarray

    def take(self, indices: np.ndarray | list[int]) -> "Layouts":
        return Layouts(self.speed.take(indices), self.memory.take(indices), self.bubble_share[indices])


class Estimator:
    priors = Priors()

    def __init__(self, job: Job, columns: Columns, results: Sequence[Result]) -> None:
        """`results` may grow; every forecast takes in what is new."""
        self._job = job
        self._results = results
        self.shape, self.hardware = shape_of(job), hardware_of(job)
        self.layouts = self.describe(columns)
        self._unit = (
            metric_at_one_second(job, int(columns.batch[0])) if columns.batch.min() == columns.batch.max() else None
        )
        rng = np.random.default_rng(job.search_algo.seed)
        self._multipliers = draw_multipliers(rng, self.priors, has_network=columns.nodes.max() > 1)
        self._typical_mib = float(np.median(self.layouts.memory.parts_mib.sum(axis=1).max(axis=0)))
        self._timed: list[tuple[Candidate, float]] = []
        self._speed = self._blank_speed_belief()
        self._memory: MemoryBelief | None = None
        self._linear_scale: float | None = None
        """Set once a metric is not positive, and so has no logarithm."""
        self._speed_results = self._memory_results = 0

    def describe(self, columns: Columns) -> Layouts:
        terms, features = time_terms_s(self.shape, self.hardware, columns), Features.of(self._job, columns)
        speed = speed_belief.Points(np.stack([terms[name] for name in TERMS]), features)
        layer_share = (columns.pp > 1) / self.shape.stage_layers(columns)
        memory = memory_belief.Points(memory_parts_mib(self.shape, columns), layer_share, features)
        return Layouts(speed, memory, terms["bubble"])

    def log_time(self, metric: float) -> float:
        """A result on the scale of the speed forecasts: lower is better, and 0.02 is 2%."""
        sign = -1 if self._job.metric_cfg.maximize else 1
        if self._linear_scale:
            return sign * metric / self._linear_scale
        return sign * (math.log(metric) - math.log(self._unit or 1))

    def forecast_speed(self, layouts: Layouts, draws: int = _DRAWS) -> speed_belief.Forecast:
        self.learn_speeds()
        return self._speed.forecast(layouts.speed, draws)

    def forecast_memory(self, layouts: Layouts) -> memory_belief.Forecast:
        if self._memory is None or self._memory_results != len(self._results):
            self._memory, self._memory_results = self._learn_memory(), len(self._results)
        return self._memory.forecast(layouts.memory, winner_memory_limit_mib(self._job))

    def physical_log_time(self, layouts: Layouts) -> np.ndarray:
        """The physics alone, with what has been learned of its terms."""
        return np.asarray(log_step_time(self._typical_multipliers()[None], layouts.speed.terms)[0])

    def typical_log_time(self, layouts: Layouts) -> np.ndarray:
        self.learn_speeds()
        if not self._timed:
            return self.physical_log_time(layouts)
        return np.asarray(np.median(self.forecast_speed(layouts).mean, axis=0))

    def estimate(self, candidate: Candidate) -> Estimate:
        layout = self.describe(Columns.of(self._job, [candidate]))
        memory, speed = self.forecast_memory(layout), self.forecast_speed(layout)
        stages = layout.memory.parts_mib[:, :, 0]
        parts_mib = stages[np.argmax(stages.sum(axis=1))]
        learned = float(self.typical_log_time(layout)[0])
        is_logarithmic = self._linear_scale is None
        metric = None
        if is_logarithmic and (self._unit or self._timed):
            metric = (self._unit or 1) * math.exp(-learned if self._job.metric_cfg.maximize else learned)
        step_time_s = math.exp(learned if self._unit and is_logarithmic else learned - self._common_offset())
        spread = np.subtract(*np.quantile(speed.mean, [0.84, 0.16])) / 2
        # Before any result, the belief leaves the scale of a metric of unknown unit wide open.
        deviation = speed.deviation.mean() if self._timed else min(speed.deviation.mean(), 0.5)
        return Estimate(
            memory_mib=float(memory.memory_mib[0]),
            memory_parts_mib=_scaled(dict(zip(MEMORY_PARTS, parts_mib)), float(memory.memory_mib[0])),
            memory_uncertainty=float(memory.deviation[0]),
            chance_to_fit=float(memory.chance_to_fit[0]),
            step_time_s=step_time_s,
            step_time_parts_s=_scaled(_time_parts(layout, self._typical_multipliers()), step_time_s),
            step_time_uncertainty=float(np.hypot(spread, deviation)),
            metric=metric,
        )

    def _typical_multipliers(self) -> np.ndarray:
        self.learn_speeds()
        return self._speed.typical_multipliers() if self._timed else np.ones(len(TERMS))

    def _common_offset(self) -> float:
        """With a metric of unknown unit only the ratios are learned; the level stays that of the physics."""
        if not self._timed:
            return 0.0
        timed = self.describe(Columns.of(self._job, [candidate for candidate, _ in self._timed]))
        physical = self.physical_log_time(timed)
        return float(np.median([log_time for _, log_time in self._timed] - physical))

    def _blank_speed_belief(self) -> SpeedBelief:
        is_trusted = bool(self._unit) and self.hardware.is_known and not self.shape.missing
        centre = self.layouts.speed.features.position.mean(axis=0)
        return SpeedBelief(self._multipliers, self.priors, is_trusted, centre)

    def learn_speeds(self) -> None:
        if self._speed_results == len(self._results):
            return
        self._speed_results = len(self._results)
        metrics = [result.metric for result in self._results if result.metric is not None]
        self._linear_scale = (max(map(abs, metrics)) or 1) if min(metrics, default=1) <= 0 else None
        timed = [(r.candidate, self.log_time(r.metric)) for r in self._results if r.metric is not None]
        if len(timed) > MOST_RESULTS:
            # In steps, so that most new results extend the belief instead of rebuilding it.
            settled = len(timed) - len(timed) % (MOST_RESULTS // 2)
            timed = sorted(timed[:settled], key=lambda pair: pair[1])[: MOST_RESULTS // 2] + timed[settled:]
        if timed[: len(self._timed)] != self._timed:
            self._timed, self._speed = [], self._blank_speed_belief()
        for candidate, log_time in timed[len(self._timed) :]:
            self._speed.add(self.describe(Columns.of(self._job, [candidate])).speed, log_time)
        self._timed = timed

    def _learn_memory(self) -> MemoryBelief:
        sized = [result for result in self._results if result.status in ("ok", "oom")][-MOST_RESULTS:]
        facts = [
            Fact(i, r.status == "ok", r.peak_memory_mib if r.status == "ok" else None) for i, r in enumerate(sized)
        ]
        seen = self.describe(Columns.of(self._job, [r.candidate for r in sized])) if sized else self.layouts.take([0])
        capacity_mib = None if self.shape.missing else self.hardware.memory_mib
        return MemoryBelief(seen.memory, facts, capacity_mib, 2 * self._typical_mib)


def _scaled(parts: dict[str, float], total: float) -> dict[str, float]:
    return {name: float(value * total / sum(parts.values())) for name, value in parts.items()}


def _time_parts(layout: Layouts, multipliers: np.ndarray) -> dict[str, float]:
    term = dict(zip(TERMS, multipliers * layout.speed.terms[:, 0]))
    per_micro_batch = {
        "compute": term["matmul"],
        "small_shapes": overlapped(term["matmul"] + term["memory_traffic"], term["launch"]) - term["matmul"],
        "tensor_parallel": term["tensor_intra"] + term["tensor_inter"] + term["tensor_waits"],
        "pipeline": term["pipeline_intra"] + term["pipeline_inter"] + term["pipeline_waits"],
    }
    idle = layout.bubble_share[0]
    return {name: seconds * (1 - idle) for name, seconds in per_micro_batch.items()} | {
        "bubble": idle * sum(per_micro_batch.values()) + term["imbalance"] + term["pipeline_ramp"],
        "data_parallel": sum(seconds for name, seconds in term.items() if name.startswith(("replica", "shard"))),
        "optimizer": term["optimizer"],
    }
