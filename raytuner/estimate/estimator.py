"""The physics of a space's layouts, corrected by the measurements so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from raytuner.core.candidate import Candidate
from raytuner.core.speed_setting import Option, Setting
from raytuner.estimate.hardware import hardware_of
from raytuner.estimate.memory import MEMORY_PARTS
from raytuner.estimate.memory_posterior import (
    UNKNOWN_MODEL_PRIORS,
    MemoryForecast,
    MemoryInputs,
    MemoryObservation,
    MemoryPosterior,
    sharding_priors,
    trainer_priors,
)
from raytuner.estimate.physics import CommandPhysics, Physics, TraitsOf, begins_with
from raytuner.estimate.speed_calibration import SpeedCalibration
from raytuner.estimate.speed_posterior import SpeedForecast, SpeedPriors, Timing, draw_multipliers
from raytuner.estimate.stand_in import is_unknown, model_to_go_by
from raytuner.estimate.step_time import log_step_time, peak_flop_s, time_parts_s
from raytuner.estimate.timings import timings_of
from raytuner.results.history import Objective
from raytuner.results.measurement import KINDS_FROM_ELSEWHERE, Kind, Measurement, Trial
from raytuner.space.columns import Columns
from raytuner.space.space import Space

MOST_RESULTS = 80
"""Of more results than this, the posteriors use the fastest and the latest."""
_DRAWS = 63
_KNOWN_TRAINER_WIDTH, _UNKNOWN_TRAINER_WIDTH, _WIDTH_PER_DOUBLING = 0.2, 0.5, 0.15
"""How far a log step time may be off before any trial on this cluster, beyond the doubt about the multipliers."""

_CHANCE_OF_OWN_LAYOUT = 0.97
_SAME_SIZE = 0.05
"""NVML gives a GPU's memory as a little less than its name does."""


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

    def __init__(
        self,
        space: Space,
        columns: Columns,
        objective: Objective,
        seed: int,
        traits_of: TraitsOf | None,
        taken_to_fit: Candidate | None = None,
    ) -> None:
        """`taken_to_fit` is the user's own layout, of a trainer that may hold its state in any way."""
        self._taken_to_fit, self._is_fit_assumed = taken_to_fit, taken_to_fit is not None
        settings = space.settings
        self._objective, self._gpus = objective, settings.cluster.gpus
        self._physics_of_commands = CommandPhysics(settings.axes, traits_of)
        self.model, self.hardware = model_to_go_by(settings), hardware_of(settings.cluster)
        self._space, count = space, len(space.candidates)
        physics = self._physics_of_commands.of(
            self.model, self.hardware, space.candidates, columns.take(np.arange(count))
        )
        self.physics = replace(physics, speed=replace(physics.speed, positions=np.arange(count)))
        """Of all the space's candidates, and then of its variants."""
        self._unit_is_known = objective.metric.at_one_second(Candidate(), self.model) is not None
        rng = np.random.default_rng(seed)
        multipliers = draw_multipliers(rng, self.priors, has_network=columns.nodes.max() > 1)
        is_trusted = self._unit_is_known and self.hardware.is_known and not self.model.missing
        centre = self.physics.speed.features.position.mean(axis=0)
        self.speeds = SpeedCalibration(
            multipliers, self.priors, is_trusted, centre, seed, bool(settings.axes.speed_settings)
        )
        self._typical_mib = float(np.median(self.physics.peak_mib))
        self._physics_of_trials: dict[tuple[object, ...], Physics] = {}
        self._sized: list[tuple[Physics, MemoryObservation]] = []
        self._memory: MemoryPosterior | None = None
        self._timed_runs: list[Measurement] = []
        self._linear_scale: float | None = None
        """Set once a metric is not positive, and so has no logarithm."""
        self.take_new_variants()

    def take_new_variants(self) -> None:
        space, positions = self._space, self.physics.speed.positions
        assert positions is not None
        if new := space.variants[len(positions) - len(space.candidates) :]:
            physics = Physics.joined([self.physics, self._physics_of_commands.of(self.model, self.hardware, new)])
            positions = np.concatenate([positions, np.array([*map(space.layout_index_of, new)])])
            self.physics = replace(physics, speed=replace(physics.speed, positions=positions))

    def effect_of(self, layout: Candidate, setting: Setting, option: Option) -> tuple[float, float]:
        """Before any trial: how many times as fast the option should make the layout, and the MiB that it frees."""
        under = self._physics_of_commands.under
        before, after = (
            under(self.model, self.hardware, layout, setting, each) for each in (setting.reference, option)
        )
        gain = self.physical_log_time(before)[0] - self.physical_log_time(after)[0]
        return math.exp(gain), float(before.peak_mib[0] - after.peak_mib[0])

    def learn(self, measurements: Sequence[Measurement]) -> None:
        """Takes all that is known. Only what differs from the last call costs any work."""
        self._learn_speeds(measurements)
        observed = [(each.trial, memory_observation(each, self.hardware.memory_mib)) for each in measurements]
        telling = [(trial, seen) for trial, seen in observed if seen][-MOST_RESULTS:]
        sized = [(self.physics_of(trial), seen) for trial, seen in telling]
        if own := self._taken_to_fit:
            self._is_fit_assumed = not any(each.layout == own and each.status == "oom" for each in measurements)
            assumed = self.physics_of(Trial(own, self.model, self._space.settings.cluster, Kind.SEARCH))
            sized[:0] = [(assumed, MemoryObservation(True, None))] * self._is_fit_assumed
        if not begins_with(sized, self._sized) or len(sized) != len(self._sized):
            self._sized, self._memory = sized, None

    def log_time(self, measurement: Measurement) -> float:
        """A result on the scale of the speed forecasts: lower is better, and 0.02 is 2%."""
        sign, metric = -1 if self._objective.metric.maximize else 1, measurement.metric or 0.0
        if self._linear_scale:
            return sign * metric / self._linear_scale
        return math.log(measurement.seconds_per_step) if measurement.seconds_per_step else sign * math.log(metric)

    def forecast_speed(self, physics: Physics, draws: int = _DRAWS) -> SpeedForecast:
        return self.speeds.posterior.forecast(physics.speed, draws)

    def forecast_memory(self, physics: Physics) -> MemoryForecast:
        if self._memory is None:
            seen = MemoryInputs.joined([each.memory for each, _ in self._sized] or [self.physics.memory.take([0])])
            is_stand_in, priors = is_unknown(self.model), trainer_priors(self.model)
            capacity_mib = None if self.model.missing and not is_stand_in else self.hardware.memory_mib
            if is_stand_in:
                priors = [*UNKNOWN_MODEL_PRIORS]
            elif self._taken_to_fit and not self._taken_to_fit.is_sharded:
                priors = sharding_priors(priors, self._taken_to_fit.dp_degree)
            observations = [observation for _, observation in self._sized]
            self._memory = MemoryPosterior(seen, observations, capacity_mib, 2 * self._typical_mib, priors)
        forecast = self._memory.forecast(physics.memory, self._objective.memory_limit_mib)
        if not (self._taken_to_fit and self._is_fit_assumed) or self._objective.memory_limit_mib:
            return forecast
        is_no_larger = physics.peak_mib <= self._physics_here(self._taken_to_fit).peak_mib * (1 + 1e-9)
        return forecast._replace(chance_to_fit=np.maximum(forecast.chance_to_fit, is_no_larger * _CHANCE_OF_OWN_LAYOUT))

    def memory_shares(self, indices: np.ndarray) -> np.ndarray:
        """For each position, its expected memory over that of its layout under the reference settings."""
        own, shares = self.physics.take(indices), np.ones(len(indices))
        layouts = np.asarray(own.speed.positions)
        if len(rows := np.flatnonzero(layouts != indices)):
            with_settings, without = (
                self.forecast_memory(self.physics.take(each[rows])) for each in (indices, layouts)
            )
            shares[rows] = with_settings.memory_mib / without.memory_mib
        return shares

    def physical_log_time(self, physics: Physics) -> np.ndarray:
        """The physics alone, with what has been learned of its terms."""
        return np.asarray(log_step_time(self.speeds.typical_multipliers()[None], physics.speed.terms_s)[0])

    def typical_log_time(self, physics: Physics) -> np.ndarray:
        if not self.speeds.has_results:
            return self.physical_log_time(physics)
        return self.speeds.posterior.typical_log_time(physics.speed)

    def estimate(self, candidate: Candidate) -> Estimate:
        physics = self._physics_here(candidate)
        memory, speed = self.forecast_memory(physics), self.forecast_speed(physics)
        stages = physics.memory.parts_mib[:, :, 0]
        parts_mib = stages[np.argmax(stages.sum(axis=1))]
        log_time = float(self.typical_log_time(physics)[0])
        step_time_s = math.exp(log_time if self.knows_seconds else log_time - self._common_offset())
        time_parts = time_parts_s(
            self.speeds.typical_multipliers() * physics.speed.terms_s[:, 0], physics.bubble_share[0]
        )
        spread = np.subtract(*np.quantile(speed.mean, [0.84, 0.16])) / 2
        deviation = speed.deviation.mean() if self.speeds.timed else self._deviation_without_trials(physics)
        return Estimate(
            memory_mib=float(memory.memory_mib[0]),
            memory_parts_mib=_scaled(dict(zip(MEMORY_PARTS, parts_mib)), float(memory.memory_mib[0])),
            memory_uncertainty=float(memory.deviation[0]),
            chance_to_fit=float(memory.chance_to_fit[0]),
            step_time_s=step_time_s,
            step_time_parts_s=_scaled(time_parts, step_time_s),
            step_time_uncertainty=float(np.hypot(spread, deviation)),
            metric=self.metric_at(log_time, candidate),
            parameters=round(self.model.parameters),
            active_parameters=round(self.model.active_parameters),
            mfu=self.mfu(candidate, step_time_s),
        )

    def step_time_factors(self, candidate: Candidate) -> tuple[float, float]:
        """Four times in five, the true step time should lie between these multiples of the estimate.

        They are not symmetric, as a slow link can cost more than a fast one gains. Before any result, they allow
        for no network that is far below its nominal speed, as that could cost any amount.
        """
        physics = self._physics_here(candidate)
        speed = self.forecast_speed(physics, draws=255)
        deviation = speed.deviation.mean() if self.speeds.timed else self._deviation_without_trials(physics)
        log_times = speed.mean[:, 0]
        if not self.speeds.has_results:
            healthy = draw_multipliers(np.random.default_rng(0), self.priors._replace(low_bandwidth_chance=0), True)
            log_times = log_step_time(healthy[: len(log_times)], physics.speed.terms_s)[:, 0]
        offsets = log_times - self.typical_log_time(physics)[0]
        normal = ndtri((np.arange(len(offsets)) + 0.5) / len(offsets))
        shortest, longest = np.exp(np.quantile(offsets[:, None] + deviation * normal, [0.1, 0.9]))
        return float(min(shortest, 1)), float(max(longest, 1))

    def mfu(self, candidate: Candidate, step_time_s: float) -> float:
        work_flop = self.model.training_flop * self.model.tokens * candidate.global_batch_size
        return work_flop / (step_time_s * candidate.num_gpus * peak_flop_s(self.model, self.hardware))

    def physics_of(self, trial: Trial) -> Physics:
        """In the trial's own context, which need not be this search's."""
        key = (trial.layout, trial.model, trial.cluster)
        if key not in self._physics_of_trials:
            model, hardware = (
                self.model if is_unknown(self.model) else trial.model or self.model,
                hardware_of(trial.cluster),
            )
            self._physics_of_trials[key] = (
                self._physics_of_commands.of(model, hardware, [trial.layout])
                if trial.kind in KINDS_FROM_ELSEWHERE
                else self._physics_here(trial.layout)
            )
        return self._physics_of_trials[key]

    def disturbed_runs(self) -> list[Measurement]:
        """Those that the machines more likely slowed than not."""
        chances = self.speeds.posterior.chances_of_disturbance
        return [run for run, chance in zip(self._timed_runs, chances) if chance > 0.5]

    def metric_at(self, log_time: float, layout: Candidate) -> float | None:
        """The reverse of `log_time`. None while the metric's scale is unknown."""
        if self._linear_scale or not (self._unit_is_known or self.speeds.timed):
            return None
        at_one_second = self._objective.metric.at_one_second(layout, self.model) or 1
        return at_one_second * math.exp(-log_time if self._objective.metric.maximize else log_time)

    @property
    def knows_seconds(self) -> bool:
        """Whether the forecasts are of seconds, and not only of ratios."""
        return self._unit_is_known and self._linear_scale is None

    def physics_here(self, *layouts: Candidate) -> Physics:
        """Of layouts on this cluster that the space may lack."""
        return self._physics_of_commands.of(self.model, self.hardware, layouts)

    def _physics_here(self, layout: Candidate) -> Physics:
        index = self._space.index_of(layout)
        if index is None or self._space.at(index) != layout:
            return self.physics_here(layout)
        return self.physics.take([index])

    def _learn_speeds(self, measurements: Sequence[Measurement]) -> None:
        own = [each for each in measurements if each.metric is not None and each.trial.kind not in KINDS_FROM_ELSEWHERE]
        metrics = [each.metric or 0.0 for each in own]
        self._linear_scale = (max(map(abs, metrics)) or 1) if min(metrics, default=1) <= 0 else None
        self._learn_earlier_speeds(measurements)
        usable = own
        if len(usable) > MOST_RESULTS:
            # The selection changes only now and then, so that most results extend the posterior without rebuilding it.
            settled = len(usable) - len(usable) % (MOST_RESULTS // 2)
            usable = sorted(usable[:settled], key=self.log_time)[: MOST_RESULTS // 2] + usable[settled:]
        self._timed_runs, timings = usable, timings_of(usable, [*map(self.log_time, usable)])
        self.speeds.learn([(self.physics_of(each.trial), timing) for each, timing in zip(usable, timings)])

    def _learn_earlier_speeds(self, measurements: Sequence[Measurement]) -> None:
        # A metric from another cluster or batch size can be compared with ours only as seconds per step.
        usable = [each for each in measurements if each.trial.kind == Kind.EARLIER and each.seconds_per_step]
        usable.sort(key=lambda each: (abs(math.log(each.layout.num_gpus / self._gpus)), each.seconds_per_step))
        usable = [] if self._linear_scale else usable[:MOST_RESULTS]
        earlier = [(self.physics_of(each.trial), Timing(math.log(each.seconds_per_step or 1))) for each in usable]
        self.speeds.learn_earlier(earlier, abs(math.log2(usable[0].layout.num_gpus / self._gpus)) if usable else 0)

    def _deviation_without_trials(self, physics: Physics) -> float:
        """The prior itself will not do, as it leaves the scale wide open in case the metric's name misleads."""
        if inheritance := self.speeds.inheritance:
            there = inheritance.earlier.forecast(physics.speed, _DRAWS).deviation.mean()
            return float(min(np.hypot(there, _WIDTH_PER_DOUBLING * self.speeds.doublings), _UNKNOWN_TRAINER_WIDTH))
        is_known = self.model.trainer.is_known and self.hardware.is_known and not self.model.unmodelled
        return _KNOWN_TRAINER_WIDTH if is_known else _UNKNOWN_TRAINER_WIDTH

    def _common_offset(self) -> float:
        """With a metric of unknown unit only the ratios are learned, so the level stays that of the physics."""
        if not self.speeds.timed:
            return 0.0
        terms_s = np.hstack([physics.speed.terms_s for physics, _ in self.speeds.timed])
        physical = log_step_time(self.speeds.typical_multipliers()[None], terms_s)[0]
        return float(np.median([timing.log_time for _, timing in self.speeds.timed] - physical))


def _scaled(parts: dict[str, float], total: float) -> dict[str, float]:
    return {name: float(value * total / sum(parts.values())) for name, value in parts.items()}


def memory_observation(measurement: Measurement, own_mib: float | None) -> MemoryObservation | None:
    """`own_mib` is the size of this search's GPUs."""
    fitted, kind = measurement.status == "ok", measurement.trial.kind
    if not fitted and measurement.status != "oom":
        return None
    if kind == Kind.REHEARSAL and measurement.gpu_peak_mib:
        # A rank that runs alone has no buffers for its peers, so only its peak counts, and not that it fitted.
        return MemoryObservation(None, measurement.gpu_peak_mib, is_certain=True)
    peak_mib = measurement.gpu_peak_mib if fitted else None
    if kind not in KINDS_FROM_ELSEWHERE or _carries(fitted, hardware_of(measurement.trial.cluster).memory_mib, own_mib):
        return MemoryObservation(fitted, peak_mib)
    return MemoryObservation(None, peak_mib) if peak_mib else None


def _carries(fitted: bool, their_mib: float | None, own_mib: float | None) -> bool:
    """A fit carries to a GPU that is no smaller, and an overflow to one that is no larger."""
    if their_mib and own_mib and abs(math.log(their_mib / own_mib)) > _SAME_SIZE:
        return (their_mib < own_mib) == fitted
    return bool(their_mib) == bool(own_mib)
