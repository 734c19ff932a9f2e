"""The posterior of every layout's log peak memory, and its chance of fitting, given the trials so far.

A Gaussian process round the estimate learns from measured peaks, and from the bare fact that a trial fitted or did
not. Each observation is folded in by matching moments, allowing that it may mislead. Two hypotheses are weighed
against each other: a trainer as the estimate describes it, and a wasteful one. A known framework, whose own ways are
in the estimate already, starts out nearly sure to be the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from raytuner.estimate.features import Features
from raytuner.model.description import Model

# A width is a standard deviation in natural logarithms. The parts are those of memory.MEMORY_PARTS.
_PART_WIDTHS = np.array([0.1, 0.35, 0.2, 0.35, 0.5, 0.4])
RESIDUAL_WIDTH = 0.1
NOISE_WIDTH = 0.04
_TREND_WIDTH = 0.02
_CUSTOM_ON_ACTIVATIONS, _CUSTOM_ON_STATE, _SETTING_ON_ACTIVATIONS = 0.5, 0.15, 0.12
_USABLE_SHARE, _USABLE_WIDTH, _UNKNOWN_CAPACITY_WIDTH = 0.92, 0.06, 1.5
MISLEADING_OOM_CHANCE, MISLEADING_PEAK_CHANCE = 0.03, 0.03
_CHANCE_OF_WASTE_IN_KNOWN_TRAINER = 0.1
_KNOWN_TRAINER_WIDTH_SCALE, _UNMODELLED_WIDTH_SCALE = 0.6, 2.0
_ROOT_TWO_PI = np.sqrt(2 * np.pi)


@dataclass(frozen=True)
class MemoryInputs:
    parts_mib: np.ndarray
    """[stage, part, candidate], at the fullest moment of a step."""
    largest_parts_mib: np.ndarray
    """The same with each part at its own largest, as an allocator holds them if it cannot reuse their blocks."""
    layer_share: np.ndarray
    """One layer over a pipeline stage's layers; 0 without a pipeline."""
    features: Features

    @classmethod
    def joined(cls, all_inputs: Sequence["MemoryInputs"]) -> "MemoryInputs":
        return cls(
            np.concatenate([each.parts_mib for each in all_inputs], axis=2),
            np.concatenate([each.largest_parts_mib for each in all_inputs], axis=2),
            np.concatenate([each.layer_share for each in all_inputs]),
            Features.joined([each.features for each in all_inputs]),
        )

    def take(self, indices: np.ndarray | list[int]) -> "MemoryInputs":
        return MemoryInputs(
            self.parts_mib[:, :, indices],
            self.largest_parts_mib[:, :, indices],
            self.layer_share[indices],
            self.features.take(indices),
        )


class MemoryObservation(NamedTuple):
    fitted: bool | None
    """None if that says nothing of this cluster's GPUs."""
    peak_mib: float | None
    is_certain: bool = False
    """The peak counts tensors, so it cannot be another process's, however far it is from the estimate."""


class MemoryForecast(NamedTuple):
    memory_mib: np.ndarray
    deviation: np.ndarray
    """Of the logarithm."""
    chance_to_fit: np.ndarray


class Capacity(NamedTuple):
    """The prior of the memory that a trainer can use."""

    log_mib: float
    width: float


class TrainerPrior(NamedTuple):
    chance: float
    part_scales: np.ndarray
    overhead_mib: float
    extra_layers: float
    """On the fullest stage of a pipeline."""
    reuses_blocks: bool = True
    width_scale: float = 1.0
    level_width: float = 0.05
    """Of a factor on all parts."""

    def mean_and_loadings(self, layouts: MemoryInputs) -> tuple[np.ndarray, np.ndarray]:
        """The log estimate, and how far it moves with each standard normal unknown, as [candidate, unknown]."""
        stages = layouts.parts_mib if self.reuses_blocks else layouts.largest_parts_mib
        fullest = np.einsum("p,spc->sc", self.part_scales, stages).argmax(axis=0)
        parts = np.take_along_axis(stages, fullest[None, None], axis=0)[0] * self.part_scales[:, None]
        parts[:4] *= 1 + self.extra_layers * layouts.layer_share
        total = parts.sum(axis=0) + self.overhead_mib
        shares = (parts / total).T
        state = shares[:, :3].sum(axis=1, keepdims=True)
        custom = layouts.features.custom
        loadings = (
            shares * _PART_WIDTHS * self.width_scale,
            np.full((len(total), 1), self.level_width),
            (self.overhead_mib / total)[:, None],
            layouts.features.position * _TREND_WIDTH,
            self.extra_layers * layouts.layer_share[:, None] / 2,
            # A custom axis may be a kernel, which changes the activations, or an offload, which changes the state.
            custom * (1 - state) * _CUSTOM_ON_ACTIVATIONS,
            custom * state * _CUSTOM_ON_STATE,
            (layouts.features.settings > 0) * (1 - state) * _SETTING_ON_ACTIVATIONS,
        )
        return np.log(total), np.hstack(loadings)


DESCRIBED_TRAINER = TrainerPrior(0.55, np.ones(6), 0, 0)
WASTEFUL_TRAINER = TrainerPrior(0.45, np.array([1.0, 1.0, 1.0, 1.6, 2.0, 4.0]), 1024, 0.5, reuses_blocks=False)
"""Its unfused operators keep their intermediates, its caching allocator holds on to a few layers' freed blocks,
the CUDA context takes its share, and its pipeline stages are balanced by time rather than by memory."""


UNKNOWN_MODEL_PRIORS = tuple(
    TrainerPrior(chance, np.array([state, state, state, 2 / state, 1, 1 / state]), 0, 0, level_width=0.8)
    for state, chance in ((0.25, 0.3), (1, 0.4), (2.5, 0.3))
)
"""For a stand-in: from a model whose memory is nearly all activations, to one that is mostly weights and state."""


def sharding_priors(priors: list[TrainerPrior], ranks: int) -> list[TrainerPrior]:
    """A trainer of which nothing is known may shard its state over these ranks unasked, or train little of it."""
    scales = ([1 / ranks] * 3 + [1] * 3, [1, 0.01, 0.01, 1, 1, 1], [0.5 / ranks] * 3 + [0.3] * 3)
    return [*priors, *(DESCRIBED_TRAINER._replace(chance=0.1, part_scales=np.array(each)) for each in scales)]


def trainer_priors(model: Model) -> list[TrainerPrior]:
    # A fused loss shows that the trainer's kernels are the lean ones.
    is_known = model.trainer.is_known or model.has_fused_loss
    waste = _CHANCE_OF_WASTE_IN_KNOWN_TRAINER if is_known else WASTEFUL_TRAINER.chance
    scale = _KNOWN_TRAINER_WIDTH_SCALE if model.trainer.is_known else 1.0
    scale = _UNMODELLED_WIDTH_SCALE if model.unmodelled else scale
    return [
        DESCRIBED_TRAINER._replace(chance=1 - waste, width_scale=scale),
        WASTEFUL_TRAINER._replace(chance=waste, width_scale=max(scale, 1)),
    ]


class TrainerPosterior:
    """The Gaussian process under one hypothesis about the trainer. `seen` holds the layout of each observation."""

    def __init__(
        self, prior: TrainerPrior, capacity: Capacity, seen: MemoryInputs, observations: Sequence[MemoryObservation]
    ) -> None:
        self._prior, self._capacity, self._seen = prior, capacity, seen
        mean, self._loadings = prior.mean_and_loadings(seen)
        # An observation gives up to two updates: its peak, and the sign of the layout's memory less the capacity.
        # The peaks come first, as they are the nearest to Gaussian.
        updates = [(trial, False) for trial, each in enumerate(observations) if each.peak_mib]
        updates += [(trial, True) for trial, each in enumerate(observations) if each.fitted is not None]
        self._trials = np.array([trial for trial, _ in updates], dtype=int)
        self._involves_capacity = np.array([is_fit for _, is_fit in updates], dtype=float)
        covariance = self._covariance(seen, self._loadings)[:, self._trials]
        covariance += capacity.width**2 * np.outer(self._involves_capacity, self._involves_capacity)
        # For a covariance k with the updates, the mean moves by weights @ k and the variance by -k @ shrinkage @ k.
        self._weights, self._shrinkage = np.zeros(len(updates)), np.zeros((len(updates), len(updates)))
        self.log_evidence = 0.0
        for update, (trial, is_fit) in enumerate(updates):
            direction = -self._shrinkage @ covariance[update]
            direction[update] += 1
            expected = mean[trial] + self._weights @ covariance[update]
            variance = direction @ covariance[update] + NOISE_WIDTH**2
            fitted, peak_mib, is_certain = observations[trial]
            if is_fit:
                likelihood, slope, curvature = _fit_moments(capacity.log_mib - expected, variance, bool(fitted))
            else:
                likelihood, slope, curvature = _peak_moments(np.log(peak_mib or 1) - expected, variance, is_certain)
            self._weights += slope * direction
            self._shrinkage += max(curvature, 0) * np.outer(direction, direction)
            self.log_evidence += np.log(likelihood)

    def forecast(self, layouts: MemoryInputs, limit_mib: float | None = None) -> MemoryForecast:
        mean, loadings = self._prior.mean_and_loadings(layouts)
        covariance = self._covariance(layouts, loadings)
        shrunk = self._shrinkage @ covariance
        mean = mean + self._weights @ covariance
        variance = (loadings**2).sum(axis=1) + RESIDUAL_WIDTH**2 + NOISE_WIDTH**2
        variance -= np.einsum("ij,ij->j", covariance, shrunk)
        deviation = np.sqrt(np.maximum(variance, 1e-6))
        # The room that a layout leaves is the capacity less its memory, and the trials have taught us about both.
        of_capacity = self._capacity.width**2 * self._involves_capacity
        room = self._capacity.log_mib - mean - self._weights @ of_capacity
        room_variance = variance + self._capacity.width**2 - 2 * of_capacity @ shrunk
        room_variance -= of_capacity @ self._shrinkage @ of_capacity
        margin = room / np.sqrt(np.maximum(room_variance, 1e-6))
        if limit_mib:
            margin = np.minimum(margin, (np.log(limit_mib) - mean) / deviation)
        return MemoryForecast(np.exp(mean), deviation, ndtr(margin))

    def _covariance(self, layouts: MemoryInputs, loadings: np.ndarray) -> np.ndarray:
        """[update, candidate]"""
        nearness = self._seen.features.nearness(layouts.features)
        return np.asarray((self._loadings @ loadings.T + RESIDUAL_WIDTH**2 * nearness)[self._trials])


def _peak_moments(error: float, variance: float, is_certain: bool) -> tuple[float, float, float]:
    """The likelihood of a measured peak, and the slope and curvature of its logarithm by the expected value."""
    variances = np.array([variance, variance + (not is_certain)])
    densities = np.exp(-(error**2) / (2 * variances)) / (_ROOT_TWO_PI * np.sqrt(variances))
    likelihoods = np.array([1 - MISLEADING_PEAK_CHANCE, MISLEADING_PEAK_CHANCE]) * densities + 1e-300
    precision = likelihoods @ (1 / variances) / likelihoods.sum()
    return float(likelihoods.sum()), error * precision, precision


def _fit_moments(room: float, variance: float, fitted: bool) -> tuple[float, float, float]:
    """The same for the fact that a trial fitted, or that it ran out of memory, which may have had another cause."""
    sign, floor = (1, 1e-6) if fitted else (-1, MISLEADING_OOM_CHANCE)
    z = sign * room / np.sqrt(variance)
    likelihood = float(floor + (1 - floor) * ndtr(z))
    ratio = float((1 - floor) * np.exp(-z * z / 2) / _ROOT_TWO_PI / likelihood)
    return likelihood, -sign * ratio / np.sqrt(variance), min(ratio * (ratio + z), 0.99) / variance


class MemoryPosterior:
    def __init__(
        self,
        seen: MemoryInputs,
        observations: Sequence[MemoryObservation],
        capacity_mib: float | None,
        typical_mib: float,
        priors: Sequence[TrainerPrior] = (DESCRIBED_TRAINER, WASTEFUL_TRAINER),
    ) -> None:
        """Where the capacity is unknown it is learned, starting from `typical_mib`."""
        if capacity_mib:
            capacity = Capacity(np.log(_USABLE_SHARE * capacity_mib), _USABLE_WIDTH)
        else:
            capacity = Capacity(np.log(typical_mib), _UNKNOWN_CAPACITY_WIDTH)
        # The overhead is that of a large GPU. It is scaled down where it would outweigh a toy model.
        overhead_scale = min(1.0, (capacity_mib or typical_mib) / 16_384)
        priors = [p._replace(overhead_mib=p.overhead_mib * overhead_scale) for p in priors]
        self._trainers = [TrainerPosterior(prior, capacity, seen, observations) for prior in priors]
        self._chances = softmax([np.log(p.chance) + each.log_evidence for p, each in zip(priors, self._trainers)])

    def forecast(self, layouts: MemoryInputs, limit_mib: float | None = None) -> MemoryForecast:
        """The likelier hypothesis's figure, with a deviation and a chance that allow for both."""
        forecasts = [trainer.forecast(layouts, limit_mib) for trainer in self._trainers]
        likelier = forecasts[int(np.argmax(self._chances))]
        squares = [each.deviation**2 + np.log(each.memory_mib / likelier.memory_mib) ** 2 for each in forecasts]
        chance = self._chances @ [each.chance_to_fit for each in forecasts]
        return MemoryForecast(likelier.memory_mib, np.sqrt(self._chances @ squares), chance)
