"""What the trials so far say about every layout's log step time.

log time = physics(multipliers) + residual + noise, and now and then a trial is slow for no reason.

- The multipliers scale the terms of step_time.py. A fixed, seeded sample of them is weighted by the trials.
- The residual is a Gaussian process over the axes, integrated exactly.
- A story says how large residual and noise are, whether the metric's unit is what its name says, and which
  trials were slow outliers. The likeliest stories are carried from trial to trial.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from raytuner.estimate.features import Features
from raytuner.estimate.step_time import TERMS

_SAMPLES = 2048
_STORIES = 48
_TREND = 0.1
"""Weight of a straight-line trend along each axis, beside the local part of the residual."""
_OUTLIER_SPREAD = 0.6


class Priors(NamedTuple):
    """Widths are in natural logarithms: 0.1 is about 10%."""

    disorders: tuple[tuple[float, float], ...] = ((0.06, 0.02), (0.15, 0.05), (0.3, 0.15), (0.5, 0.5))
    """From an orderly cluster to a wild one: the residual that neighbours share, and the noise that they do not."""
    custom_axis: float = 0.25
    outlier_rate: float = 0.1
    outlier_sizes: tuple[float, ...] = (0.5, 1.5)
    sick_network: float = 0.3
    """The chance that a cluster's links are far below their nominal speed."""
    sickness: float = 3.0


_WIDTHS = {"matmul": 0.2, "memory_traffic": 0.5, "launch": 0.5, "imbalance": 0.8, "optimizer": 0.5}
_LINK_WIDTH = 0.8
_KNOWN_SCALE, _FREE_SCALE = 0.15, 6.0


def draw_multipliers(rng: np.random.Generator, priors: Priors, has_network: bool) -> np.ndarray:
    """[sample, term]. Mirrored pairs keep the sample's centre at the nominal figures."""
    half = rng.standard_normal((_SAMPLES // 2, len(TERMS)))
    logs = np.vstack([half, -half]) * [_WIDTHS.get(term, _LINK_WIDTH) for term in TERMS]
    is_link = np.array([term not in _WIDTHS for term in TERMS])
    is_sick = rng.random((_SAMPLES, 1)) < priors.sick_network * (1 if has_network else 0.3)
    logs += (
        is_sick * is_link * (rng.random(logs.shape) < 0.5) * np.abs(rng.standard_normal(logs.shape)) * priors.sickness
    )
    return np.exp(logs)


def overlapped(gpu_s: np.ndarray, launch_s: np.ndarray) -> np.ndarray:
    """The host launches ahead of the GPU, so the slower of the two sets the pace."""
    return np.asarray(np.sqrt(np.sqrt(np.square(np.square(gpu_s)) + np.square(np.square(launch_s)))))


def log_step_time(multipliers: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """[sample, candidate], from terms indexed [term, candidate]."""
    busy = overlapped(multipliers[:, :2] @ terms[:2], multipliers[:, 2:3] * terms[2])
    return np.asarray(np.log(busy + multipliers[:, 3:] @ terms[3:]))


@dataclass(frozen=True)
class Points:
    terms: np.ndarray
    features: Features

    def take(self, indices: np.ndarray | list[int]) -> "Points":
        return Points(self.terms[:, indices], self.features.take(indices))


@dataclass
class _Story:
    residual: float
    noise: float
    scale: float
    """How far all times may be off together."""
    log_weights: np.ndarray
    """Of each sample of multipliers, with this story's prior and likelihood."""
    outliers: tuple[float, ...] = ()
    """For each trial, how much slower it is taken to have been; mostly 0."""
    whitener: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """The inverse Cholesky factor of the trials' covariance."""


class Forecast(NamedTuple):
    """[draw, candidate]: equally likely normal distributions of the log time, outliers aside."""

    mean: np.ndarray
    deviation: np.ndarray


class SpeedBelief:
    def __init__(self, multipliers: np.ndarray, priors: Priors, unit_is_known: bool, centre: np.ndarray) -> None:
        self._multipliers = multipliers
        self._priors = priors
        self._centre = centre
        scales = {_KNOWN_SCALE: 0.8, _FREE_SCALE: 0.2} if unit_is_known else {_FREE_SCALE: 1.0}
        self._stories = [
            _Story(residual, noise, scale, np.full(_SAMPLES, np.log(chance)))
            for residual, noise in priors.disorders
            for scale, chance in scales.items()
        ]
        self._errors = np.zeros((0, _SAMPLES))
        self._seen: Features | None = None

    def add(self, point: Points, log_time: float) -> None:
        new = point.features
        self._seen = (
            new if self._seen is None else Features(*map(np.vstack, zip(vars(self._seen).values(), vars(new).values())))
        )
        self._errors = np.vstack([self._errors, log_time - log_step_time(self._multipliers, point.terms).T])
        shape, custom = (kernel[:, 0] for kernel in self._kernels(new))
        sizes = self._priors.outlier_sizes
        branches = []
        for story in self._stories:
            covariance = story.scale**2 + story.residual**2 * shape + custom
            projected = story.whitener @ covariance[:-1]
            variance = covariance[-1] - projected @ projected + story.noise**2
            row = np.append(-projected @ story.whitener, 1)
            surprise = row @ self._errors - row[:-1] @ np.array(story.outliers)
            rate = self._outlier_rate(story)
            for size, chance in ((0.0, 1 - rate), *((size, rate / len(sizes)) for size in sizes)):
                total = variance + (_OUTLIER_SPREAD * size) ** 2
                log_weights = story.log_weights - (surprise - size) ** 2 / (2 * total)
                log_weights += np.log(chance) - np.log(total) / 2
                whitener = np.zeros((len(row), len(row)))
                whitener[:-1, :-1], whitener[-1] = story.whitener, row / np.sqrt(total)
                branches.append(
                    replace(story, log_weights=log_weights, outliers=(*story.outliers, size), whitener=whitener)
                )
        self._stories = sorted(branches, key=lambda story: -_log_sum(story.log_weights))[:_STORIES]

    def forecast(self, points: Points, draws: int) -> Forecast:
        stories, samples = self._draw(draws)
        mean = log_step_time(self._multipliers[samples], points.terms)
        deviation = np.empty_like(mean)
        own_shape, own_custom = self._own_variances(points.features)
        shape, custom = self._kernels(points.features) if self._seen else (None, None)
        for index in np.unique(stories):
            story, rows = self._stories[index], stories == index
            variance = story.residual**2 * own_shape + story.noise**2 + own_custom
            if shape is not None:
                projected = story.whitener @ (story.scale**2 + story.residual**2 * shape + custom)
                errors = self._errors[:, samples[rows]] - np.array(story.outliers)[:, None]
                mean[rows] += (story.whitener @ errors).T @ projected
                variance = variance + story.scale**2 - np.einsum("ij,ij->j", projected, projected)
            deviation[rows] = np.sqrt(np.maximum(variance, 1e-8))
        return Forecast(mean, deviation)

    def typical_multipliers(self) -> np.ndarray:
        return np.asarray(np.median(self._multipliers[self._draw(255)[1]], axis=0))

    def _outlier_rate(self, story: _Story) -> float:
        """Starts at the prior, which weighs as much as five trials."""
        return (np.count_nonzero(story.outliers) + 5 * self._priors.outlier_rate) / (len(story.outliers) + 5)

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced through the joint weights, so that no random state is needed."""
        log_weights = np.concatenate([story.log_weights for story in self._stories])
        cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
        chosen = np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])
        return np.divmod(chosen, _SAMPLES)

    def _kernels(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """[trial, candidate]: the residual's covariance over its size squared, and that of the custom axes."""
        assert self._seen is not None
        trend = (self._seen.position - self._centre) @ (features.position - self._centre).T
        custom = self._priors.custom_axis**2 * self._seen.custom @ features.custom.T
        return self._seen.nearness(features) + _TREND * trend, custom

    def _own_variances(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        trend = ((features.position - self._centre) ** 2).sum(axis=1)
        return 1 + _TREND * trend, self._priors.custom_axis**2 * (features.custom**2).sum(axis=1)


def _log_sum(logs: np.ndarray) -> float:
    top = logs.max()
    return float(top + np.log(np.exp(logs - top).sum()))
