"""What the trials so far say about every layout's log peak memory, and its chance of fitting.

A Gaussian process round the estimate learns from measured peaks, and from the bare facts that a trial fitted
or did not. Each fact is folded in by matching moments, allowing that it may mislead. Two kinds of trainer are
weighed against each other: a lean one with fused kernels, which the estimate describes, and a plain one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytuner.estimate import normal
from raytuner.estimate.features import Features

# By part: weights, gradients, optimizer, activations, logits, workspace. Widths are in natural logarithms.
_PART_WIDTHS = np.array([0.1, 0.35, 0.2, 0.35, 0.5, 0.4])
_RESIDUAL = 0.1
_NOISE = 0.04
_TREND = 0.02
_CUSTOM_ON_ACTIVATIONS, _CUSTOM_ON_STATE = 0.5, 0.15
_USABLE_SHARE, _USABLE_WIDTH, _UNKNOWN_CAPACITY_WIDTH = 0.92, 0.06, 1.5
_MISLEADING_OOM, _MISLEADING_PEAK = 0.03, 0.03


class _Prior(NamedTuple):
    chance: float
    scales: np.ndarray
    """Of each part."""
    overhead_mib: float
    extra_layers: float
    """On the fullest stage of a pipeline."""


_KINDS = (
    _Prior(0.51, np.ones(6), 0, 0),
    # Unfused operators keep their intermediates, a caching allocator holds on to a few layers' freed blocks,
    # the CUDA context takes its share, and stages are balanced by time rather than by memory.
    _Prior(0.49, np.array([1.0, 1.0, 1.0, 1.6, 2.0, 4.0]), 1024, 0.5),
)


@dataclass(frozen=True)
class Points:
    parts_mib: np.ndarray
    """[stage, part, candidate]"""
    layer_share: np.ndarray
    """One layer over a pipeline stage's layers; 0 without a pipeline."""
    features: Features

    def take(self, indices: np.ndarray | list[int]) -> "Points":
        return Points(self.parts_mib[:, :, indices], self.layer_share[indices], self.features.take(indices))


class Fact(NamedTuple):
    point: int
    fitted: bool
    peak_mib: float | None


class Forecast(NamedTuple):
    memory_mib: np.ndarray
    deviation: np.ndarray
    """Of the logarithm."""
    chance_to_fit: np.ndarray


class _Kind:
    def __init__(self, prior: _Prior, seen: Points, facts: list[Fact], capacity: tuple[float, float]) -> None:
        self._kind, self._seen = prior, seen
        self._log_capacity, self._capacity_width = capacity
        mean, self._loadings = self._prior(seen)
        # Peaks come first, as they can be folded in without approximation. A fit is read against the capacity.
        steps = [(fact, False) for fact in facts if fact.peak_mib] + [(fact, True) for fact in facts]
        self._points = np.array([fact.point for fact, _ in steps], dtype=int)
        self._against_capacity = np.array([is_fit for _, is_fit in steps], dtype=float)
        covariance = self._covariance(seen, self._loadings)[:, self._points]
        covariance += self._capacity_width**2 * np.outer(self._against_capacity, self._against_capacity)
        self._weights, self._shrinkage = np.zeros(len(steps)), np.zeros((len(steps), len(steps)))
        self.log_evidence = 0.0
        for step, (fact, is_fit) in enumerate(steps):
            direction = -self._shrinkage @ covariance[step]
            direction[step] += 1
            expected = mean[fact.point] + self._weights @ covariance[step]
            variance = direction @ covariance[step] + _NOISE**2
            if is_fit:
                likelihood, slope, curvature = _fit_moments(self._log_capacity - expected, variance, fact.fitted)
            else:
                likelihood, slope, curvature = _peak_moments(np.log(fact.peak_mib or 1) - expected, variance)
            self._weights += slope * direction
            self._shrinkage += max(curvature, 0) * np.outer(direction, direction)
            self.log_evidence += np.log(likelihood)

    def forecast(self, points: Points, log_limit: float | None) -> Forecast:
        mean, loadings = self._prior(points)
        covariance = self._covariance(points, loadings)
        shrunk = self._shrinkage @ covariance
        mean = mean + self._weights @ covariance
        variance = (loadings**2).sum(axis=1) + _RESIDUAL**2 + _NOISE**2 - np.einsum("ij,ij->j", covariance, shrunk)
        lift = self._capacity_width**2 * self._against_capacity
        room_variance = variance + self._capacity_width**2 - 2 * lift @ shrunk - lift @ self._shrinkage @ lift
        deviation = np.sqrt(np.maximum(variance, 1e-6))
        margin = (self._log_capacity - mean - self._weights @ lift) / np.sqrt(np.maximum(room_variance, 1e-6))
        if log_limit is not None:
            margin = np.minimum(margin, (log_limit - mean) / deviation)
        return Forecast(np.exp(mean), deviation, normal.below(margin))

    def _prior(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The log estimate, and how far it moves with each unknown: [candidate, unknown]."""
        first, last = points.parts_mib * self._kind.scales[:, None]
        parts = np.where(first.sum(axis=0) >= last.sum(axis=0), first, last)
        parts[:4] *= 1 + self._kind.extra_layers * points.layer_share
        total = parts.sum(axis=0) + self._kind.overhead_mib
        shares = (parts / total).T
        state = shares[:, :3].sum(axis=1, keepdims=True)
        custom = points.features.custom
        loadings = (
            shares * _PART_WIDTHS,
            np.full((len(total), 1), 0.05),
            (self._kind.overhead_mib / total)[:, None],
            points.features.position * _TREND,
            self._kind.extra_layers * points.layer_share[:, None] / 2,
            # A custom axis may be a kernel, which changes the activations, or an offload, which changes the state.
            custom * (1 - state) * _CUSTOM_ON_ACTIVATIONS,
            custom * state * _CUSTOM_ON_STATE,
        )
        return np.log(total), np.hstack(loadings)

    def _covariance(self, points: Points, loadings: np.ndarray) -> np.ndarray:
        nearness = self._seen.features.nearness(points.features)
        return np.asarray((self._loadings @ loadings.T + _RESIDUAL**2 * nearness)[self._points])


def _peak_moments(error: float, variance: float) -> tuple[float, float, float]:
    """The likelihood of a peak, and the first two derivatives of its logarithm by the expected value."""
    variances = np.array([variance, variance + 1])
    likelihoods = (
        [1 - _MISLEADING_PEAK, _MISLEADING_PEAK] * normal.density(error / np.sqrt(variances)) / np.sqrt(variances)
    )
    likelihoods += 1e-300
    precision = likelihoods @ (1 / variances) / likelihoods.sum()
    return float(likelihoods.sum()), error * precision, precision


def _fit_moments(room: float, variance: float, fitted: bool) -> tuple[float, float, float]:
    """The same for a fit or an out-of-memory, which may have had another cause."""
    sign, floor = (1, 1e-6) if fitted else (-1, _MISLEADING_OOM)
    z = np.array(sign * room / np.sqrt(variance))
    likelihood = float(floor + (1 - floor) * normal.below(z))
    ratio = float((1 - floor) * normal.density(z) / likelihood)
    return likelihood, -sign * ratio / np.sqrt(variance), min(ratio * (ratio + float(z)), 0.99) / variance


class MemoryBelief:
    def __init__(self, seen: Points, facts: list[Fact], capacity_mib: float | None, typical_mib: float) -> None:
        """Where the capacity is unknown it is learned, starting from `typical_mib`."""
        if capacity_mib:
            capacity = (np.log(_USABLE_SHARE * capacity_mib), _USABLE_WIDTH)
        else:
            capacity = (np.log(typical_mib), _UNKNOWN_CAPACITY_WIDTH)
        # An overhead fit for a large GPU would drown a toy model.
        overhead_scale = min(1.0, (capacity_mib or typical_mib) / 16_384)
        priors = [prior._replace(overhead_mib=prior.overhead_mib * overhead_scale) for prior in _KINDS]
        self._kinds = [_Kind(prior, seen, facts, capacity) for prior in priors]
        logs = np.array([np.log(prior.chance) + kind.log_evidence for prior, kind in zip(_KINDS, self._kinds)])
        self._chances = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()

    def forecast(self, points: Points, limit_mib: float | None = None) -> Forecast:
        """The likelier kind's figure, with a deviation and a chance that allow for both."""
        forecasts = [kind.forecast(points, np.log(limit_mib) if limit_mib else None) for kind in self._kinds]
        likelier = forecasts[int(np.argmax(self._chances))]
        squares = [each.deviation**2 + np.log(each.memory_mib / likelier.memory_mib) ** 2 for each in forecasts]
        chance = self._chances @ [each.chance_to_fit for each in forecasts]
        return Forecast(likelier.memory_mib, np.sqrt(self._chances @ squares), chance)
