"""Both Gaussian processes against posteriors that are worked out here in the textbook way, all at once."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

from raytuner.estimate import memory_posterior as memory
from raytuner.estimate import speed_posterior as speed
from raytuner.estimate.features import Features
from raytuner.estimate.step_time import TERMS, log_step_time
from raytuner.search.acquisition import expected_improvement

RANDOM = np.random.default_rng(0)
LAYOUTS = 9
FEATURES = Features(
    RANDOM.uniform(0, 2, (LAYOUTS, 3)), np.eye(2)[RANDOM.integers(0, 2, LAYOUTS)], np.zeros((LAYOUTS, 0))
)
SPEED_INPUTS = speed.SpeedInputs(RANDOM.uniform(0.01, 0.2, (len(TERMS), LAYOUTS)), FEATURES)
PARTS_MIB = RANDOM.uniform(3000, 12_000, (2, 6, LAYOUTS))
MEMORY_INPUTS = memory.MemoryInputs(PARTS_MIB, PARTS_MIB, np.zeros(LAYOUTS), FEATURES)
MULTIPLIERS = RANDOM.lognormal(0, 0.5, (4, len(TERMS)))
CENTRE = np.ones(3)


def nearness():
    points = np.hstack([FEATURES.position, FEATURES.custom / 2])
    return np.exp(-((points[:, None] - points) ** 2).sum(axis=2) / 2)


def conditioned(mean, covariance, values, noise_variances):
    """Mean and variance of all layouts, given noisy values of the first few, and the density of those values."""
    seen = len(values)
    observed = covariance[:seen, :seen] + np.diag(noise_variances)
    gain = np.linalg.solve(observed, covariance[:seen]).T
    density = stats.multivariate_normal(mean[:seen], observed).pdf(values)
    return mean + gain @ (values - mean[:seen]), np.diag(covariance - gain @ covariance[:seen]), density


def speed_covariance(priors, residual):
    offsets = FEATURES.position - CENTRE
    shape = nearness() + speed.TREND_WEIGHT * offsets @ offsets.T
    custom = priors.custom_axis_width**2 * FEATURES.custom @ FEATURES.custom.T
    return speed.UNKNOWN_SCALE_WIDTH**2 + residual**2 * shape + custom


def speed_forecast(multipliers, priors, log_times, draws):
    posterior = speed.SpeedPosterior(multipliers, priors, unit_is_known=False, centre=CENTRE)
    for index, log_time in enumerate(log_times):
        posterior.add(SPEED_INPUTS.take([index]), speed.Timing(log_time))
    return posterior.forecast(SPEED_INPUTS, draws)


def test_speed_under_one_hypothesis_is_the_exact_gaussian_process():
    priors = speed.SpeedPriors(residual_and_noise_widths=((0.2, 0.05),), outlier_sizes=())
    log_times = np.array([0.9, 0.4, 0.7, 1.3, 0.6, 0.8])
    physics = log_step_time(MULTIPLIERS[:1], SPEED_INPUTS.terms_s)[0]
    mean, variance, _ = conditioned(physics, speed_covariance(priors, 0.2), log_times, [0.05**2] * 6)
    forecast = speed_forecast(MULTIPLIERS[:1], priors, log_times, draws=1)
    assert forecast.mean[0] == pytest.approx(mean, abs=1e-9)
    assert forecast.deviation[0] ** 2 == pytest.approx(variance + 0.05**2, abs=1e-9)


def test_speed_over_noise_levels_multipliers_and_outliers_is_the_exact_mixture():
    priors = speed.SpeedPriors(residual_and_noise_widths=((0.05, 0.02), (0.3, 0.1)), outlier_sizes=(1.0,))
    log_times, parts = np.array([0.5, 1.6, 0.6, 0.45]), []
    # The outlier rate has a beta prior that weighs as much as five trials.
    rate_prior = stats.betabinom(4, 5 * priors.outlier_rate, 5 * (1 - priors.outlier_rate))
    for (residual, noise), physics, is_outlier in itertools.product(
        priors.residual_and_noise_widths,
        log_step_time(MULTIPLIERS, SPEED_INPUTS.terms_s),
        map(np.array, itertools.product((0, 1), repeat=4)),
    ):
        noises = noise**2 + is_outlier * speed.OUTLIER_SPREAD**2
        mean, variance, density = conditioned(
            physics, speed_covariance(priors, residual), log_times - is_outlier, noises
        )
        chance = rate_prior.pmf(is_outlier.sum()) / math.comb(4, is_outlier.sum())
        parts.append((chance * density, mean, variance + noise**2 + mean**2))
    weights, means, squares = map(np.array, zip(*parts))
    mean, square = (np.average(values, axis=0, weights=weights) for values in (means, squares))
    forecast = speed_forecast(MULTIPLIERS, priors, log_times, draws=50_000)
    assert forecast.mean.mean(axis=0) == pytest.approx(mean, abs=3e-4)
    assert (forecast.deviation**2 + forecast.mean**2).mean(axis=0) == pytest.approx(square, abs=3e-4)


def test_repeats_short_steps_and_disturbances_are_the_exact_mixture():
    (size, width, _), lasts = (0.4, 0.1, 1.0), (0.4, 0.7)
    priors = speed.SpeedPriors(
        ((0.2, 0.05),), ((0.02, 1.0),), 0.1, ((size, width, 1.0),), outlier_sizes=(), outlier_rate=0
    )
    inputs, layouts = replace(SPEED_INPUTS, positions=np.arange(LAYOUTS)), [0, 1, 0]
    timings = [speed.Timing(1.0, 0.01, 8, 0.1), speed.Timing(0.9, 0.03, 8, 0.06), speed.Timing(0.7, 0.02)]
    posterior = speed.SpeedPosterior(MULTIPLIERS[:1], priors, unit_is_known=False, centre=CENTRE)
    for layout, timing in zip(layouts, timings):
        posterior.add(inputs.take([layout]), timing)
    rows = [*layouts, *range(LAYOUTS)]
    physics = log_step_time(MULTIPLIERS[:1], inputs.terms_s)[0, rows]
    doubts, parts = np.array([0.05, 0.03, *[0] * (1 + LAYOUTS)]), []
    noises = 0.02**2 + np.array([0.01, 0.03, 0.02]) ** 2 + [0.02**2 + 0.05**2, 0.02**2 + 0.03**2, 0]
    # Each run is calm, begins a disturbance, or goes on with that of the run before.
    for states in itertools.product("cbg", repeat=3):
        chance, spells = 1.0, np.zeros(len(rows))
        for run, state in enumerate(states):
            goes_on = 0 if not run or states[run - 1] == "c" else lasts[states[run - 1] == "g"]
            rate = (states[:run].count("b") + 1) / (run + 10)
            chance *= {"g": goes_on, "b": (1 - goes_on) * rate, "c": (1 - goes_on) * (1 - rate)}[state]
            spells[run] = {"c": 0, "b": run + 1, "g": spells[run - 1]}[state]
        covariance = (speed_covariance(priors, 0.2) + 0.05**2 * np.eye(LAYOUTS))[np.ix_(rows, rows)]
        covariance += np.outer(doubts, doubts) + width**2 * np.equal.outer(spells, spells) * (spells > 0)
        mean, variance, density = conditioned(
            physics + size * (spells > 0), covariance, np.array([1, 0.9, 0.7]), noises
        )
        parts.append((chance * density, mean[3:], (variance + mean**2)[3:], spells[:3] > 0))
    weights, *values = map(np.array, zip(*parts))
    mean, square, disturbed = (np.average(each, axis=0, weights=weights) for each in values)
    forecast = posterior.forecast(inputs, 50_000)
    assert forecast.mean.mean(axis=0) == pytest.approx(mean, abs=3e-4)
    assert (forecast.deviation**2 + forecast.mean**2).mean(axis=0) == pytest.approx(square, abs=3e-4)
    assert posterior.chances_of_disturbance == pytest.approx(disturbed, abs=1e-3)


def memory_prior():
    mean, loadings = memory.DESCRIBED_TRAINER.mean_and_loadings(MEMORY_INPUTS)
    return mean, loadings @ loadings.T + memory.RESIDUAL_WIDTH**2 * nearness()


def memory_forecast(capacity, observations):
    seen = MEMORY_INPUTS.take([*range(len(observations))])
    return memory.TrainerPosterior(memory.DESCRIBED_TRAINER, capacity, seen, observations).forecast(MEMORY_INPUTS)


def test_memory_from_measured_peaks_is_the_exact_gaussian_process(monkeypatch):
    monkeypatch.setattr(memory, "MISLEADING_PEAK_CHANCE", 0)
    peaks_mib = np.array([52_000, 61_000, 47_000, 58_000, 66_000])
    mean, variance, _ = conditioned(*memory_prior(), np.log(peaks_mib), [memory.NOISE_WIDTH**2] * 5)
    # With so much room, the fact that a trial fitted says nothing.
    forecast = memory_forecast(memory.Capacity(50, 0.06), [memory.MemoryObservation(True, p) for p in peaks_mib])
    assert np.log(forecast.memory_mib) == pytest.approx(mean, abs=1e-9)
    assert forecast.deviation**2 == pytest.approx(variance + memory.NOISE_WIDTH**2, abs=1e-9)


@pytest.mark.parametrize(
    ("fits", "tolerance"),
    [([True], 0.002), ([False], 0.002), ([True, False, True, False], 0.07)],
    ids=["one fit is exact", "one failure is exact", "several are folded in one by one, which is only close"],
)
def test_memory_from_bare_fits_and_failures_matches_the_sampled_posterior(fits, tolerance):
    mean, covariance = memory_prior()
    capacity, random = memory.Capacity(float(mean.mean()), 0.06), np.random.default_rng(1)
    log_peaks = random.multivariate_normal(mean, covariance, 400_000)
    room = random.normal(capacity.log_mib, capacity.width, (len(log_peaks), 1)) - log_peaks
    chance_to_fit = stats.norm.cdf(room / memory.NOISE_WIDTH)
    likelihoods = np.where(
        fits, chance_to_fit[:, : len(fits)], 1 - (1 - memory.MISLEADING_OOM_CHANCE) * chance_to_fit[:, : len(fits)]
    )

    def expected(values):
        return np.average(values, axis=0, weights=likelihoods.prod(axis=1))

    forecast = memory_forecast(capacity, [memory.MemoryObservation(fitted, None) for fitted in fits])
    variance = expected(log_peaks**2) - expected(log_peaks) ** 2 + memory.NOISE_WIDTH**2
    assert np.log(forecast.memory_mib) == pytest.approx(expected(log_peaks), abs=tolerance)
    assert forecast.deviation == pytest.approx(np.sqrt(variance), abs=tolerance)
    if len(fits) == 1:
        # The posterior is not normal, so the chance that comes from its two moments is only close.
        assert forecast.chance_to_fit == pytest.approx(expected(chance_to_fit), abs=0.1)


@pytest.mark.parametrize("z", [-8, -5, -1, 0, 3])
def test_expected_improvement_is_right_far_into_the_tail(z):
    exact, _ = integrate.quad(lambda x: (z - x) * stats.norm.pdf(x), z - 15, z, epsabs=0)
    assert expected_improvement(np.array(float(z))) == pytest.approx(exact, rel=1e-6, abs=0)
