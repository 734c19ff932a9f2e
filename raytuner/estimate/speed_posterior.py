"""The posterior of every layout's log step time, given the runs so far.

    a layout's log time = physics(multipliers) + residual + its own quirk, which now and then is a large slowdown
                          + what its changed settings gain, which is much the same in every layout
    a run's log time    = its layout's + the error of short steps + noise + a disturbance of the machines

- The multipliers scale the terms of step_time.py. A fixed, seeded sample of them is weighted by the runs.
- The residual is a Gaussian process over the axes. It is integrated exactly, with all else that is Gaussian.
- A hypothesis says how large the residual, the quirks and the noise are, whether the metric's unit is what its name
  says, which layouts are outliers and which runs were disturbed. A disturbance lasts for one run, as with a straggler,
  or for several in a row, as with other work on the machines. Each run splits every hypothesis, and a sample is kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from raytuner.estimate.features import Features
from raytuner.estimate.step_time import COMMON_TERMS, HIDDEN_TERMS, RARE_TERMS, log_step_time

_SAMPLES = 2048
_HYPOTHESES_KEPT = 160
TREND_WEIGHT = 0.1
"""Of a straight-line trend along each axis, beside the local part of the residual."""
OUTLIER_SPREAD = 0.6
"""The standard deviation of an outlier's slowdown, as a share of its expected size."""
UNKNOWN_SCALE_WIDTH = 6.0
_KNOWN_SCALE_WIDTH = 0.15
_MULTIPLIER_WIDTHS = {"matmul": 0.2, "memory_traffic": 0.5, "launch": 0.5, "imbalance": 0.8, "optimizer": 0.5}
_LINK_MULTIPLIER_WIDTH = 0.8
SHORT_STEP_WIDTH, SHORT_STEP_DOUBT_WIDTH = 0.02, 0.5
"""A short step misleads by the first, and by the second's share of its once-per-step work: alone, and with all."""
_SETTING_SCALES = {1.0: 0.8, 3.0: 0.14, 8.0: 0.06}
"""Of the doubt about what settings gain, each with its chance. Now and then one is worth a multiple."""
_SETTING_BY_LAYOUT, _SETTINGS_TOGETHER = 0.2, 0.04
"""As shares of that doubt: how much a gain differs between unlike layouts, and how far gains fail to multiply."""
_CHANCE_THAT_A_DISTURBANCE_LASTS = (0.4, 0.7)
"""After its first run, and after later ones."""


class SpeedPriors(NamedTuple):
    """A width is a standard deviation in natural logarithms, so 0.1 is about 10%."""

    residual_and_noise_widths: tuple[tuple[float, float], ...] = ((0.06, 0.02), (0.15, 0.05), (0.3, 0.15), (0.5, 0.5))
    """From a predictable cluster to an erratic one. Similar layouts share their residual, but not their quirk."""
    run_widths: tuple[tuple[float, float], ...] = ((0.007, 0.5), (0.025, 0.4), (0.08, 0.1))
    """How much two runs of one layout differ beyond their standard errors, each with its chance."""
    disturbance_rate: float = 0.08
    disturbances: tuple[tuple[float, float, float], ...] = ((0.1, 0.06, 0.25), (0.35, 0.14, 0.6), (0.9, 0.4, 0.15))
    """The mean and the width of each kind's slowdown, and its share of all disturbances."""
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
    positions: np.ndarray | None = None
    """In the search's space. Runs are of one layout if they have the same, whatever their settings."""

    def take(self, indices: np.ndarray | list[int]) -> "SpeedInputs":
        positions = None if self.positions is None else self.positions[indices]
        return SpeedInputs(self.terms_s[:, indices], self.features.take(indices), positions)


class Timing(NamedTuple):
    log_time: float
    """Of a step with the full batch."""
    error: float | None = None
    """The run's standard error. None for a result that is taken as the exact truth."""
    short_batch: int = 0
    short_doubt: float = 0.0
    """For short steps: their global batch, and how much of the scaling rests on once-per-step work."""
    is_contradicted: bool = False
    """Another run of its layout was much faster. This keeps the sample from losing the only explanation."""


class SpeedForecast(NamedTuple):
    """[draw, candidate]: equally likely normal distributions of the log time. An untried layout is no outlier."""

    mean: np.ndarray
    deviation: np.ndarray
    covariance_with_last: np.ndarray

    def against_last(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of how much slower each layout is than the last one."""
        variance = self.deviation**2 + self.deviation[:, -1:] ** 2 - 2 * self.covariance_with_last
        return self.mean - self.mean[:, -1:], np.sqrt(np.maximum(variance, 1e-8))


class Inheritance(NamedTuple):
    """What results from another cluster or batch size leave to the prior of this one."""

    multipliers: np.ndarray
    earlier: "SpeedPosterior"
    trust: np.ndarray
    """For each sample of multipliers, the share of the earlier residual that holds here too."""
    priors: SpeedPriors


class _Hypotheses(NamedTuple):
    """The first index of each array is the hypothesis."""

    variances: np.ndarray
    """Of the scale by which all times may be off together, of the residual, of a quirk, of a run and of settings."""
    log_weights: np.ndarray
    """Of each sample of multipliers, with the hypothesis's prior and likelihood."""
    outliers: np.ndarray
    """For each run, its layout's expected slowdown if that is taken for an outlier, and otherwise 0."""
    disturbances: np.ndarray
    """For each run, the mean and the width of its disturbance, and the first run that it hit. All 0 without one."""
    whitener: np.ndarray
    """The inverse Cholesky factor of the runs' covariance."""

    def take(self, rows: np.ndarray) -> "_Hypotheses":
        return _Hypotheses(*(array[rows] for array in self))

    @property
    def slowdowns(self) -> np.ndarray:
        return np.asarray(self.outliers + self.disturbances[:, :, 0])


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
        has_settings: bool = False,
    ) -> None:
        """`centre` is the position in the features at which the residual's trend is 0."""
        self._inheritance = inheritance
        self._multipliers = inheritance.multipliers if inheritance else multipliers
        self._priors = priors = inheritance.priors if inheritance else priors
        self._centre = centre
        scales = {_KNOWN_SCALE_WIDTH: 0.8, UNKNOWN_SCALE_WIDTH: 0.2} if unit_is_known else {UNKNOWN_SCALE_WIDTH: 1.0}
        cases = np.array([
            (scale, *widths, run, setting_scale, chance * run_chance * setting_chance)
            for widths in priors.residual_and_noise_widths
            for run, run_chance in priors.run_widths
            for scale, chance in scales.items()
            for setting_scale, setting_chance in (_SETTING_SCALES if has_settings else {1.0: 1.0}).items()
        ])  # fmt: skip
        log_weights = np.tile(np.log(cases[:, -1:], dtype=np.float32), len(multipliers))
        no_runs = (np.zeros((len(cases), 0, *more)) for more in ((), (3,), (0,)))
        self._hypotheses = _Hypotheses(cases[:, :-1] ** 2, log_weights, *no_runs)
        self._errors = np.zeros((0, len(multipliers)))
        """[run, sample]: the measured log time less that of the physics."""
        self._seen: Features | None = None
        self._positions: list[int] = []
        self._timings: list[Timing] = []
        self._cumulative_weights: np.ndarray | None = None

    def add(self, layout: SpeedInputs, timing: Timing) -> None:
        self._seen = Features.joined([self._seen, layout.features]) if self._seen else layout.features
        self._positions.append(-1 - len(self._positions) if layout.positions is None else int(layout.positions[0]))
        self._timings.append(timing)
        self._errors = np.vstack([self._errors, timing.log_time - self._expected(slice(None), layout).T])
        self._cumulative_weights, is_same = None, np.equal(self._positions, self._positions[-1])
        parents, outlier, disturbance, chances = map(np.concatenate, zip(*self._explanations(is_same, timing)))
        h, (shape, custom, settings) = (
            self._hypotheses.take(parents),
            (each[:, 0] for each in self._kernels(layout.features)),
        )
        outliers = np.column_stack([h.outliers, outlier])
        disturbances = np.concatenate([h.disturbances, disturbance[:, None]], axis=1)
        scale, residual, quirk, run, of_settings = h.variances.T[:, :, None]
        covariance = (
            scale + residual * shape + custom + of_settings * settings + self._covariance_of_short_steps(is_same)
        )
        covariance += (quirk + (OUTLIER_SPREAD * outlier[:, None]) ** 2) * is_same
        covariance += disturbance[:, 1:2] ** 2 * (disturbances[:, :, 2] == disturbance[:, 2:])
        noise = 0 if timing.error is None else run[:, 0] + timing.error**2
        projected = (h.whitener @ covariance[:, :-1, None])[:, :, 0]
        deviation = np.sqrt(covariance[:, -1] + noise - (projected**2).sum(axis=1))[:, None]
        row = np.column_stack([-(projected[:, None] @ h.whitener)[:, 0], np.ones(len(parents))]) / deviation
        expected = (row * (outliers + disturbances[:, :, 0])).sum(axis=1, keepdims=True)
        # Single precision halves the time of the largest arrays.
        surprise = row.astype(np.float32) @ self._errors.astype(np.float32) - expected.astype(np.float32)
        log_weights = h.log_weights - surprise**2 / 2 + np.log(chances[:, None] / deviation, dtype=np.float32)
        whitener = np.concatenate([np.pad(h.whitener, ((0, 0), (0, 0), (0, 1))), row[:, None]], axis=1)
        self._hypotheses = _thinned(_Hypotheses(h.variances, log_weights, outliers, disturbances, whitener))

    def forecast(self, layouts: SpeedInputs, draws: int) -> SpeedForecast:
        drawn_hypotheses, samples = self._draw(draws)
        mean, h, features = self._expected(samples, layouts), self._hypotheses, layouts.features
        # [2, candidate]: with itself, and with the last.
        covariances = np.empty((draws, 2, mean.shape[1]))
        own_shape, own_custom, own_settings = self._own_kernels(features)
        positions = np.arange(mean.shape[1]) + 10**9 if layouts.positions is None else layouts.positions
        is_same, own_same = (
            np.equal.outer(self._positions, positions),
            np.vstack([positions >= 0, positions == positions[-1]]),
        )
        shape, custom, settings = self._kernels(features) if self._seen else (None, 0, 0)
        runs, tried, slowdowns = *np.nonzero(is_same), h.slowdowns
        for index in np.unique(drawn_hypotheses):
            rows, (scale, residual, quirk, _, of_settings) = drawn_hypotheses == index, h.variances[index]
            outlier = np.zeros(len(positions))
            outlier[tried] = h.outliers[index, runs]
            quirks = quirk + (OUTLIER_SPREAD * outlier) ** 2
            own = residual * own_shape + own_custom + of_settings * own_settings + quirks * own_same
            if shape is not None:
                shared = scale + residual * shape + custom + of_settings * settings
                projected = h.whitener[index] @ (shared + quirks * is_same)
                errors = self._errors[:, samples[rows]] - slowdowns[index, :, None]
                mean[rows] += (h.whitener[index] @ errors).T @ projected + outlier
                own += scale - np.array([np.einsum("ij,ij->j", projected, projected), projected[:, -1] @ projected])
            covariances[rows] = own
        return SpeedForecast(mean, np.sqrt(np.maximum(covariances[:, 0], 1e-8)), covariances[:, 1])

    @property
    def chances_of_disturbance(self) -> np.ndarray:
        """For each run, that the machines slowed it."""
        h = self._hypotheses
        return np.asarray(softmax(logsumexp(h.log_weights, axis=1)) @ (h.disturbances[:, :, 0] > 0))

    @property
    def log_evidence(self) -> float:
        """How well this prior foretold the runs, up to a constant."""
        return float(logsumexp(self._hypotheses.log_weights))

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

    def _explanations(self, is_same: np.ndarray, timing: Timing) -> Iterator[tuple[np.ndarray, ...]]:
        """Of the newest run. Each is the hypotheses that allow it, with its outlier, its disturbance and its chance."""
        h, priors = self._hypotheses, self._priors
        count, (firsts, numbers) = (
            len(h.variances),
            (np.unique(self._positions[:-1], return_index=True)[1], len(is_same)),
        )
        # Each rate starts at its prior, which weighs as much as five layouts or ten runs.
        rate = (np.count_nonzero(h.outliers[:, firsts], axis=1) + 5 * priors.outlier_rate) / (len(firsts) + 5)
        outliers: list[Any] = [
            (0, 1 - rate),
            *((size, rate / len(priors.outlier_sizes)) for size in priors.outlier_sizes),
        ]
        outliers = [(h.outliers[:, is_same.argmax()], 1)] if is_same[:-1].any() else outliers
        disturbances: list[Any] = [((0, 0, 0), np.ones(count), False)]
        if timing.error is not None:
            latest = h.disturbances[:, -1] if numbers > 1 else np.zeros((count, 3))
            lasts = np.where(latest[:, 2] == numbers - 1, *_CHANCE_THAT_A_DISTURBANCE_LASTS) * (latest[:, 2] > 0)
            starts = (h.disturbances[:, :, 2] == np.arange(1, numbers)).sum(axis=1)
            rate = (starts + 10 * priors.disturbance_rate) / (numbers + 9)
            disturbances = [
                ((0, 0, 0), (1 - lasts) * (1 - rate) * (not timing.is_contradicted), False),
                (latest, lasts, False),
            ]
            disturbances += [
                ((*size, numbers), (1 - lasts) * rate * share, True) for *size, share in priors.disturbances
            ]
        for place, (outlier, outlier_chance) in enumerate(outliers):
            for disturbance, chance, is_new in disturbances:
                # Two rare events at once are left out, unless one of them is certain.
                rows = np.flatnonzero(chance * (timing.is_contradicted or not (place and is_new)))
                sizes = np.broadcast_to(outlier, count)[rows], np.broadcast_to(disturbance, (count, 3))[rows]
                yield rows, *sizes, (chance * outlier_chance)[rows]

    def _covariance_of_short_steps(self, is_same: np.ndarray) -> np.ndarray:
        """Of the newest run with each run."""
        batches, doubts = np.array([(each.short_batch, each.short_doubt) for each in self._timings]).T
        doubts, is_twin = SHORT_STEP_DOUBT_WIDTH * doubts, is_same & (batches == batches[-1]) & (batches > 0)
        return np.asarray(doubts * doubts[-1] + is_twin * (SHORT_STEP_WIDTH**2 + doubts[-1] ** 2))

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Hypotheses and samples, evenly spaced through their joint weights, so that no random state is needed."""
        if self._cumulative_weights is None:
            log_weights = self._hypotheses.log_weights
            self._cumulative_weights = np.cumsum(np.exp(log_weights - log_weights.max()), dtype=float)
        places = (np.arange(count) + 0.5) / count * self._cumulative_weights[-1]
        return np.divmod(np.searchsorted(self._cumulative_weights, places), len(self._multipliers))

    def _kernels(self, features: Features) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[trial, candidate]: the covariances of the residual at a width of 1, of custom axes and of settings."""
        seen = self._seen
        assert seen is not None
        trend, nearness = (seen.position - self._centre) @ (features.position - self._centre).T, seen.nearness(features)
        custom = self._priors.custom_axis_width**2 * seen.custom @ features.custom.T
        ours, theirs = ((each.settings**2).sum(axis=1) for each in (seen, features))
        settings = _settings_kernel(seen.settings @ features.settings.T, ours[:, None] + theirs, nearness)
        return nearness + TREND_WEIGHT * trend, custom, settings

    def _own_kernels(self, features: Features) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same three of each candidate with itself, and with the last."""
        nearness = np.array([np.ones(len(features.position)), features.take([-1]).nearness(features)[0]])
        parts = (features.position - self._centre, features.custom, features.settings)
        trend, custom, products = (np.array([(each**2).sum(axis=1), each @ each[-1]]) for each in parts)
        settings = _settings_kernel(
            products, products[0] + np.array([products[0], 0 * products[0] + products[0, -1]]), nearness
        )
        return nearness + TREND_WEIGHT * trend, self._priors.custom_axis_width**2 * custom, settings


def _settings_kernel(products: np.ndarray, squares: np.ndarray, nearness: np.ndarray) -> np.ndarray:
    """From the dot products of pairs of candidates' settings, and the sums of their squared lengths."""
    are_equal = squares - 2 * products < 1e-12
    return np.asarray(products * (1 + _SETTING_BY_LAYOUT**2 * nearness + _SETTINGS_TOGETHER**2 * are_equal))


def _thinned(h: _Hypotheses) -> _Hypotheses:
    """The likely ones, and a fair sample of the others, as after Fearnhead and Clifford (2003).

    Keeping only the likeliest would forget that a slow run may have been disturbed.
    """
    if len(h.log_weights) <= _HYPOTHESES_KEPT:
        return h
    weights = np.exp(np.maximum(h.log_weights - h.log_weights.max(), -60)).sum(axis=1, dtype=float)
    order = np.argsort(-weights, kind="stable")
    rest = np.cumsum(weights[order][::-1])[::-1][:_HYPOTHESES_KEPT]
    spacings = rest / np.arange(_HYPOTHESES_KEPT, 0, -1)
    sure = int(np.argmax(weights[order[:_HYPOTHESES_KEPT]] <= spacings * (1 + 1e-9)))
    others, spacing = np.sort(order[sure:]), spacings[sure]
    sampled = np.searchsorted(np.cumsum(weights[others]), (np.arange(_HYPOTHESES_KEPT - sure) + 0.5) * spacing)
    kept = h.take(rows := np.concatenate([order[:sure], others[sampled]]))
    kept.log_weights[sure:] += np.log(spacing / weights[rows[sure:], None])
    return kept
