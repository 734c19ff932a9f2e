"""The posterior of every layout's log step time, given the trials so far.

    log time = physics(multipliers) + residual + noise, and now and then a trial is a slow outlier

- The multipliers scale the terms of step_time.py. A fixed, seeded sample of them is weighted by the trials.
- The residual is a Gaussian process over the axes, which is integrated exactly.
- A hypothesis says how large the residual and the noise are, whether the metric's unit is what its name says, and
  which trials were outliers. Each trial splits every hypothesis by whether it was one, and the likeliest are kept.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from raytuner.estimate.features import Features
from raytuner.estimate.step_time import COMMON_TERMS, HIDDEN_TERMS, RARE_TERMS, log_step_time

_SAMPLES = 2048
_HYPOTHESES_KEPT = 48
TREND_WEIGHT = 0.1
"""Of a straight-line trend along each axis, beside the local part of the residual."""
OUTLIER_SPREAD = 0.6
"""The standard deviation of an outlier's slowdown, as a share of its expected size."""
UNKNOWN_SCALE_WIDTH = 6.0
_KNOWN_SCALE_WIDTH = 0.15
_MULTIPLIER_WIDTHS = {"matmul": 0.2, "memory_traffic": 0.5, "launch": 0.5, "imbalance": 0.8, "optimizer": 0.5}
_LINK_MULTIPLIER_WIDTH = 0.8


class SpeedPriors(NamedTuple):
    """A width is a standard deviation in natural logarithms, so 0.1 is about 10%."""

    residual_and_noise_widths: tuple[tuple[float, float], ...] = ((0.06, 0.02), (0.15, 0.05), (0.3, 0.15), (0.5, 0.5))
    """From a predictable cluster to an erratic one. Similar layouts share their residual, but not their noise."""
    custom_axis_width: float = 0.25
    outlier_rate: float = 0.1
    outlier_sizes: tuple[float, ...] = (0.5, 1.5)
    low_bandwidth_chance: float = 0.3
    """That some of a cluster's links are far below their nominal speed."""
    low_bandwidth_width: float = 3.0
    failed_overlap_chance: float = 0.3
    """That traffic which should run beside the computation does not."""


@dataclass(frozen=True)
class SpeedInputs:
    terms_s: np.ndarray
    """[term, candidate]"""
    features: Features

    def take(self, indices: np.ndarray | list[int]) -> "SpeedInputs":
        return SpeedInputs(self.terms_s[:, indices], self.features.take(indices))


class SpeedForecast(NamedTuple):
    """[draw, candidate]: equally likely normal distributions of the log time of a trial that is no outlier."""

    mean: np.ndarray
    deviation: np.ndarray


class Inheritance(NamedTuple):
    """What results from another cluster or batch size leave to the prior of this one."""

    multipliers: np.ndarray
    earlier: "SpeedPosterior"
    trust: np.ndarray
    """For each sample of multipliers, the share of the earlier residual that holds here too."""
    priors: SpeedPriors


@dataclass
class _Hypothesis:
    residual_width: float
    noise_width: float
    scale_width: float
    """How far all times may be off together."""
    log_weights: np.ndarray
    """Of each sample of multipliers, with this hypothesis's prior and likelihood."""
    slowdowns: tuple[float, ...] = ()
    """For each trial, its expected slowdown if it is taken for an outlier, and otherwise 0."""
    whitener: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """The inverse Cholesky factor of the trials' covariance."""


def draw_multipliers(rng: np.random.Generator, priors: SpeedPriors, has_network: bool) -> np.ndarray:
    """[sample, term]. Mirrored pairs keep the sample's centre at the nominal figures."""
    half = rng.standard_normal((_SAMPLES // 2, len(COMMON_TERMS)))
    logs = np.vstack([half, -half]) * [_MULTIPLIER_WIDTHS.get(term, _LINK_MULTIPLIER_WIDTH) for term in COMMON_TERMS]
    has_slow_links = rng.random((_SAMPLES, 1)) < priors.low_bandwidth_chance * (1 if has_network else 0.3)

    def slowness(terms: int) -> np.ndarray:
        is_slow = has_slow_links * (rng.random((_SAMPLES, terms)) < 0.5)
        return np.asarray(is_slow * np.abs(rng.standard_normal(is_slow.shape)) * priors.low_bandwidth_width)

    logs += slowness(len(COMMON_TERMS)) * [term not in _MULTIPLIER_WIDTHS for term in COMMON_TERMS]
    half = rng.standard_normal((_SAMPLES // 2, len(RARE_TERMS) + len(HIDDEN_TERMS)))
    others = np.exp(np.vstack([half, -half]) * _LINK_MULTIPLIER_WIDTH + slowness(half.shape[1]))
    others[:, len(RARE_TERMS) :] *= rng.random((_SAMPLES, len(HIDDEN_TERMS))) < priors.failed_overlap_chance
    return np.hstack([np.exp(logs), others])


class SpeedPosterior:
    def __init__(
        self,
        multipliers: np.ndarray,
        priors: SpeedPriors,
        unit_is_known: bool,
        centre: np.ndarray,
        inheritance: Inheritance | None = None,
    ) -> None:
        """`centre` is the position in the features at which the residual's trend is 0."""
        self._inheritance = inheritance
        self._multipliers = inheritance.multipliers if inheritance else multipliers
        self._priors = priors = inheritance.priors if inheritance else priors
        self._centre = centre
        scales = {_KNOWN_SCALE_WIDTH: 0.8, UNKNOWN_SCALE_WIDTH: 0.2} if unit_is_known else {UNKNOWN_SCALE_WIDTH: 1.0}
        self._hypotheses = [
            _Hypothesis(residual, noise, scale, np.full(len(multipliers), np.log(chance)))
            for residual, noise in priors.residual_and_noise_widths
            for scale, chance in scales.items()
        ]
        self._errors = np.zeros((0, len(multipliers)))
        """[trial, sample]: the measured log time less that of the physics."""
        self._seen: Features | None = None

    def add(self, trial: SpeedInputs, log_time: float) -> None:
        self._seen = Features.joined([self._seen, trial.features]) if self._seen else trial.features
        self._errors = np.vstack([self._errors, log_time - self._expected(slice(None), trial).T])
        shape, custom = (kernel[:, 0] for kernel in self._kernels(trial.features))
        branches = [branch for hypothesis in self._hypotheses for branch in self._split(hypothesis, shape, custom)]
        evidence = logsumexp([branch.log_weights for branch in branches], axis=1)
        self._hypotheses = [branches[index] for index in np.argsort(-evidence, kind="stable")[:_HYPOTHESES_KEPT]]

    def forecast(self, layouts: SpeedInputs, draws: int) -> SpeedForecast:
        drawn_hypotheses, samples = self._draw(draws)
        mean = self._expected(samples, layouts)
        deviation = np.empty_like(mean)
        own_shape, own_custom = self._own_variances(layouts.features)
        shape, custom = self._kernels(layouts.features) if self._seen else (None, None)
        for index in np.unique(drawn_hypotheses):
            h, rows = self._hypotheses[index], drawn_hypotheses == index
            variance = h.residual_width**2 * own_shape + h.noise_width**2 + own_custom
            if shape is not None:
                projected = h.whitener @ (h.scale_width**2 + h.residual_width**2 * shape + custom)
                errors = self._errors[:, samples[rows]] - np.array(h.slowdowns)[:, None]
                mean[rows] += (h.whitener @ errors).T @ projected
                variance = variance + h.scale_width**2 - np.einsum("ij,ij->j", projected, projected)
            deviation[rows] = np.sqrt(np.maximum(variance, 1e-8))
        return SpeedForecast(mean, deviation)

    @property
    def log_evidence(self) -> float:
        """How well this prior foretold the trials, up to a constant."""
        return float(logsumexp([hypothesis.log_weights for hypothesis in self._hypotheses]))

    def typical_multipliers(self) -> np.ndarray:
        return np.asarray(np.median(self.likely_multipliers(255), axis=0))

    def likely_multipliers(self, count: int) -> np.ndarray:
        return np.asarray(self._multipliers[self._draw(count)[1]])

    def residual(self, layouts: SpeedInputs, draws: int = 15) -> np.ndarray:
        """What the trials add to the calibrated physics, for each layout."""
        physical = self._expected(self._draw(draws)[1], layouts)
        return np.asarray((self.forecast(layouts, draws).mean - physical).mean(axis=0))

    def typical_log_time(self, layouts: SpeedInputs, draws: int = 63) -> np.ndarray:
        return np.asarray(np.median(self.forecast(layouts, draws).mean, axis=0))

    def _expected(self, samples: np.ndarray | slice, layouts: SpeedInputs) -> np.ndarray:
        """[sample, candidate], before the residual of this cluster."""
        mean = log_step_time(self._multipliers[samples], layouts.terms_s)
        if self._inheritance:
            mean += self._inheritance.trust[samples, None] * self._inheritance.earlier.residual(layouts)
        return mean

    def _split(self, h: _Hypothesis, shape: np.ndarray, custom: np.ndarray) -> list[_Hypothesis]:
        """The hypothesis extended by the newest trial: once as an ordinary result, and once as each size of outlier."""
        covariance = h.scale_width**2 + h.residual_width**2 * shape + custom
        projected = h.whitener @ covariance[:-1]
        variance = covariance[-1] - projected @ projected + h.noise_width**2
        row = np.append(-projected @ h.whitener, 1)
        surprise = row @ self._errors - row[:-1] @ np.array(h.slowdowns)
        # The outlier rate starts at its prior, which weighs as much as five trials.
        rate = (np.count_nonzero(h.slowdowns) + 5 * self._priors.outlier_rate) / (len(h.slowdowns) + 5)
        sizes, branches = self._priors.outlier_sizes, []
        for size, chance in ((0.0, 1 - rate), *((size, rate / len(sizes)) for size in sizes)):
            total = variance + (OUTLIER_SPREAD * size) ** 2
            log_weights = h.log_weights - (surprise - size) ** 2 / (2 * total) + (np.log(chance) - np.log(total) / 2)
            whitener = np.zeros((len(row), len(row)))
            whitener[:-1, :-1], whitener[-1] = h.whitener, row / np.sqrt(total)
            branches.append(replace(h, log_weights=log_weights, slowdowns=(*h.slowdowns, size), whitener=whitener))
        return branches

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Hypotheses and samples, evenly spaced through their joint weights, so that no random state is needed."""
        log_weights = np.concatenate([hypothesis.log_weights for hypothesis in self._hypotheses])
        cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
        chosen = np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])
        return np.divmod(chosen, len(self._multipliers))

    def _kernels(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """[trial, candidate]: the residual's covariance at a width of 1, and the covariance of the custom axes."""
        assert self._seen is not None
        trend = (self._seen.position - self._centre) @ (features.position - self._centre).T
        custom = self._priors.custom_axis_width**2 * self._seen.custom @ features.custom.T
        return self._seen.nearness(features) + TREND_WEIGHT * trend, custom

    def _own_variances(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        trend = ((features.position - self._centre) ** 2).sum(axis=1)
        return 1 + TREND_WEIGHT * trend, self._priors.custom_axis_width**2 * (features.custom**2).sum(axis=1)
