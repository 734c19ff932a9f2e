"""The physics of a space's layouts, corrected by the measurements so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from raytuner.core.candidate import Candidate
from raytuner.core.history import Objective
from raytuner.core.measurement import Kind, Measurement, Trial
from raytuner.estimate.hardware import hardware_of
from raytuner.estimate.memory import MEMORY_PARTS
from raytuner.estimate.memory_posterior import (
    MemoryForecast,
    MemoryInputs,
    MemoryObservation,
    MemoryPosterior,
    trainer_priors,
)
from raytuner.estimate.physics import Physics
from raytuner.estimate.speed_posterior import SpeedForecast, SpeedPosterior, SpeedPriors, draw_multipliers
from raytuner.estimate.step_time import NOMINAL_MULTIPLIERS, log_step_time, peak_flop_s, time_parts_s
from raytuner.job.settings import SpaceSettings
from raytuner.space.columns import Columns

MOST_RESULTS = 80
"""Of more results than this, the posteriors use the fastest and the latest."""
_DRAWS = 63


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
    parameters: int = 0
    """Of the whole language model, without a vision tower or multi-token prediction."""
    active_parameters: int = 0
    """Those that one token passes through."""
    mfu: float = 0.0
    """The model's own work, without recompute, as a share of the GPUs' peak in the precision of the training."""


class Estimator:
    """Every forecast rests on the measurements that `learn` was last given."""

    priors = SpeedPriors()

    def __init__(self, settings: SpaceSettings, columns: Columns, objective: Objective, seed: int) -> None:
        self._axes, self._objective = settings.axes, objective
        self.model, self.hardware = settings.model, hardware_of(settings.cluster)
        self.physics = Physics.of(self.model, self.hardware, self._axes, columns)
        """Of all the space's candidates."""
        self._unit_is_known = objective.metric.at_one_second(Candidate(), self.model) is not None
        rng = np.random.default_rng(seed)
        self._multipliers = draw_multipliers(rng, self.priors, has_network=columns.nodes.max() > 1)
        self._typical_mib = float(np.median(self.physics.peak_mib))
        self._physics_of_trials: dict[tuple[object, ...], Physics] = {}
        self._timed: list[tuple[Physics, float]] = []
        self._speed = self._speed_prior()
        self._sized: list[tuple[Physics, MemoryObservation]] = []
        self._memory: MemoryPosterior | None = None
        self._linear_scale: float | None = None
        """Set once a metric is not positive, and so has no logarithm."""

    def learn(self, measurements: Sequence[Measurement]) -> None:
        """Takes all that is known. Only what differs from the last call costs any work."""
        self._learn_speeds(measurements)
        ended = [each for each in measurements if each.status in ("ok", "oom")][-MOST_RESULTS:]
        sized = [(self.physics_of(each.trial), _memory_observation(each)) for each in ended]
        if not _begins_with(sized, self._sized) or len(sized) != len(self._sized):
            self._sized, self._memory = sized, None

    def log_time(self, measurement: Measurement) -> float:
        """A result on the scale of the speed forecasts: lower is better, and 0.02 is 2%."""
        sign, metric = -1 if self._objective.metric.maximize else 1, measurement.metric or 0.0
        if self._linear_scale:
            return sign * metric / self._linear_scale
        return math.log(measurement.seconds_per_step) if measurement.seconds_per_step else sign * math.log(metric)

    def forecast_speed(self, physics: Physics, draws: int = _DRAWS) -> SpeedForecast:
        return self._speed.forecast(physics.speed, draws)

    def forecast_memory(self, physics: Physics) -> MemoryForecast:
        if self._memory is None:
            seen = MemoryInputs.joined([each.memory for each, _ in self._sized] or [self.physics.memory.take([0])])
            capacity_mib = None if self.model.missing else self.hardware.memory_mib
            observations = [observation for _, observation in self._sized]
            self._memory = MemoryPosterior(
                seen, observations, capacity_mib, 2 * self._typical_mib, trainer_priors(self.model)
            )
        return self._memory.forecast(physics.memory, self._objective.memory_limit_mib)

    def chance_to_be_faster(self, trial: Trial, log_times: Sequence[float]) -> list[float]:
        """That the trial's layout beats each of these times, going only by the results of the other layouts."""
        physics, posterior = self.physics_of(trial), self._speed
        if any(timed is physics for timed, _ in self._timed):
            posterior = self._speed_prior()
            for timed, log_time in self._timed:
                if timed is not physics:
                    posterior.add(timed.speed, log_time)
        mean, deviation = posterior.forecast(physics.speed, 127)
        return [float(ndtr((log_time - mean) / deviation).mean()) for log_time in log_times]

    def physical_log_time(self, physics: Physics) -> np.ndarray:
        """The physics alone, with what has been learned of its terms."""
        return np.asarray(log_step_time(self._typical_multipliers()[None], physics.speed.terms_s)[0])

    def typical_log_time(self, physics: Physics) -> np.ndarray:
        if not self._timed:
            return self.physical_log_time(physics)
        return np.asarray(np.median(self.forecast_speed(physics).mean, axis=0))

    def estimate(self, candidate: Candidate) -> Estimate:
        physics = Physics.of(self.model, self.hardware, self._axes, Columns.of(self._axes, [candidate]))
        memory, speed = self.forecast_memory(physics), self.forecast_speed(physics)
        stages = physics.memory.parts_mib[:, :, 0]
        parts_mib = stages[np.argmax(stages.sum(axis=1))]
        log_time = float(self.typical_log_time(physics)[0])
        is_logarithmic = self._linear_scale is None
        metric = None
        if is_logarithmic and (self._unit_is_known or self._timed):
            at_one_second = self._objective.metric.at_one_second(candidate, self.model) or 1
            metric = at_one_second * math.exp(-log_time if self._objective.metric.maximize else log_time)
        step_time_s = math.exp(log_time if self._unit_is_known and is_logarithmic else log_time - self._common_offset())
        time_parts = time_parts_s(self._typical_multipliers() * physics.speed.terms_s[:, 0], physics.bubble_share[0])
        spread = np.subtract(*np.quantile(speed.mean, [0.84, 0.16])) / 2
        # Before any result, the prior leaves the scale of a metric of unknown unit wide open.
        deviation = speed.deviation.mean() if self._timed else min(speed.deviation.mean(), 0.5)
        return Estimate(
            memory_mib=float(memory.memory_mib[0]),
            memory_parts_mib=_scaled(dict(zip(MEMORY_PARTS, parts_mib)), float(memory.memory_mib[0])),
            memory_uncertainty=float(memory.deviation[0]),
            chance_to_fit=float(memory.chance_to_fit[0]),
            step_time_s=step_time_s,
            step_time_parts_s=_scaled(time_parts, step_time_s),
            step_time_uncertainty=float(np.hypot(spread, deviation)),
            metric=metric,
            parameters=round(self.model.parameters),
            active_parameters=round(self.model.active_parameters),
            mfu=self.mfu(candidate, step_time_s),
        )

    def mfu(self, candidate: Candidate, step_time_s: float) -> float:
        work_flop = self.model.training_flop * self.model.tokens * candidate.global_batch_size
        return work_flop / (step_time_s * candidate.num_gpus * peak_flop_s(self.model, self.hardware))

    def physics_of(self, trial: Trial) -> Physics:
        """In the trial's own context, which need not be this search's."""
        key = (trial.layout, trial.model, trial.cluster)
        if key not in self._physics_of_trials:
            columns = Columns.of(self._axes, [trial.layout])
            model, hardware = trial.model or self.model, hardware_of(trial.cluster)
            self._physics_of_trials[key] = Physics.of(model, hardware, self._axes, columns)
        return self._physics_of_trials[key]

    def _learn_speeds(self, measurements: Sequence[Measurement]) -> None:
        own = [each for each in measurements if each.metric is not None and each.trial.kind != Kind.EARLIER]
        metrics = [each.metric or 0.0 for each in own]
        self._linear_scale = (max(map(abs, metrics)) or 1) if min(metrics, default=1) <= 0 else None
        # A figure from another cluster or batch size can be compared with ours only as seconds per step.
        earlier = [each for each in measurements if each.trial.kind == Kind.EARLIER and each.seconds_per_step]
        usable = [*earlier, *own] if self._unit_is_known and not self._linear_scale else own
        if len(usable) > MOST_RESULTS:
            # The selection changes only now and then, so that most results extend the posterior without rebuilding it.
            settled = len(usable) - len(usable) % (MOST_RESULTS // 2)
            usable = sorted(usable[:settled], key=self.log_time)[: MOST_RESULTS // 2] + usable[settled:]
        timed = [(self.physics_of(each.trial), self.log_time(each)) for each in usable]
        if not _begins_with(timed, self._timed):
            self._timed, self._speed = [], self._speed_prior()
        for physics, log_time in timed[len(self._timed) :]:
            self._speed.add(physics.speed, log_time)
        self._timed = timed

    def _speed_prior(self) -> SpeedPosterior:
        is_trusted = self._unit_is_known and self.hardware.is_known and not self.model.missing
        centre = self.physics.speed.features.position.mean(axis=0)
        return SpeedPosterior(self._multipliers, self.priors, is_trusted, centre)

    def _typical_multipliers(self) -> np.ndarray:
        return self._speed.typical_multipliers() if self._timed else NOMINAL_MULTIPLIERS

    def _common_offset(self) -> float:
        """With a metric of unknown unit only the ratios are learned, so the level stays that of the physics."""
        if not self._timed:
            return 0.0
        terms_s = np.hstack([physics.speed.terms_s for physics, _ in self._timed])
        physical = log_step_time(self._typical_multipliers()[None], terms_s)[0]
        return float(np.median([log_time for _, log_time in self._timed] - physical))


def _memory_observation(measurement: Measurement) -> MemoryObservation:
    fitted = measurement.status == "ok"
    return MemoryObservation(fitted, measurement.gpu_peak_mib if fitted else None)


def _begins_with(results: Sequence[tuple[Physics, object]], start: Sequence[tuple[Physics, object]]) -> bool:
    return len(results) >= len(start) and all(a[0] is b[0] and a[1] == b[1] for a, b in zip(results, start))


def _scaled(parts: dict[str, float], total: float) -> dict[str, float]:
    return {name: float(value * total / sum(parts.values())) for name, value in parts.items()}
