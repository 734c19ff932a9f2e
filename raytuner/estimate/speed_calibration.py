"""Keeps the posterior of the speeds up to date, with and without what earlier results leave to it.

Results from another cluster or batch size calibrate a posterior of their own, which becomes part of this search's
prior. What it learned of the computation carries over, what it learned of the links carries less, and in some samples
nothing does. The trials here then weigh those samples against each other.
"""

import math

import numpy as np

from raytuner.estimate.physics import Physics, begins_with
from raytuner.estimate.speed_posterior import Inheritance, SpeedPosterior, SpeedPriors, Timing
from raytuner.estimate.step_time import NOMINAL_MULTIPLIERS, TERMS

_FEWEST_TO_COMPARE = 3
_FORETOLD_WITHIN, _MISLEADING_FROM = 0.15, 0.25
_MISLEADING_ODDS = 20
"""How many times likelier the trials have to be without the earlier speeds, for those to be set aside."""

Timed = list[tuple[Physics, Timing]]

_COMPUTE_TERMS = ("matmul", "memory_traffic", "launch", "imbalance", "optimizer")
_MISLEADING_CHANCE = 0.1
_LINK_CHANGES_CHANCE = 0.3
"""That one kind of link behaves quite differently, for each doubling of the GPUs."""
_LEAST_CHANCE_TO_HOLD = 0.25
_COMPUTE_WIDTH, _LINK_WIDTH = 0.1, 0.3
"""How far a multiplier that carries over may still move, in natural logarithms."""
_TRUST_RANGE = (0.5, 1.0)
_UNEXPLAINED_SHARE = 0.6
"""Of the usual residual and noise. The rest is taken to be what the earlier results have shown."""


class SpeedCalibration:
    def __init__(
        self,
        multipliers: np.ndarray,
        priors: SpeedPriors,
        is_unit_known: bool,
        centre: np.ndarray,
        seed: int,
        has_settings: bool = False,
    ) -> None:
        self._multipliers, self._priors, self._seed = multipliers, priors, seed
        self._is_unit_known, self._centre, self._has_settings = is_unit_known, centre, has_settings
        self.timed: Timed = []
        self.inheritance: Inheritance | None = None
        self.doublings = 0.0
        """How far the nearest earlier result is from this number of GPUs."""
        self._earlier: Timed = []
        self.posterior = self._fresh = self._prior(None)
        """The one that forecasts, and the one that knows only this search's results."""
        self._heir: SpeedPosterior | None = None
        """The one that starts from the earlier results."""

    @property
    def has_results(self) -> bool:
        return bool(self.timed or self._earlier)

    def learn_earlier(self, earlier: Timed, doublings: float) -> None:
        """To be followed by `learn`."""
        if len(earlier) != len(self._earlier) or not begins_with(earlier, self._earlier):
            there = _taught(self._prior(None), earlier)
            self.inheritance = (
                inherit(there, self._multipliers, self._priors, doublings, self._seed) if earlier else None
            )
            self._earlier, self.doublings = earlier, doublings
            self._start_afresh()

    def learn(self, timed: Timed) -> None:
        if not begins_with(timed, self.timed):
            self._start_afresh()
        for posterior in filter(None, (self._fresh, self._heir)):
            _taught(posterior, timed[len(self.timed) :])
        self.timed = timed
        self.posterior = self._heir if self._heir and not self._is_better_without_earlier() else self._fresh

    def typical_multipliers(self) -> np.ndarray:
        return self.posterior.typical_multipliers() if self.has_results else NOMINAL_MULTIPLIERS

    @property
    def earlier_results_hold(self) -> bool:
        """Far from their size, layouts that they never met may lead, and a few trials that agree do not show that."""
        error, is_near = self._error_of_earlier(), _chance_of_same_links(self.doublings) > _LEAST_CHANCE_TO_HOLD
        return is_near and error is not None and error < _FORETOLD_WITHIN and self.posterior is self._heir

    @property
    def earlier_results_mislead(self) -> bool:
        return (self._error_of_earlier() or 0) > _MISLEADING_FROM or self._is_better_without_earlier()

    def _error_of_earlier(self) -> float | None:
        """How far the trials scatter round what the earlier results foretold, apart from a common factor."""
        if self.inheritance is None or len(self.timed) < _FEWEST_TO_COMPARE:
            return None
        foretell = self.inheritance.earlier.typical_log_time
        return float(np.std([run.log_time - foretell(physics.speed)[0] for physics, run in self.timed], ddof=1))

    def _is_better_without_earlier(self) -> bool:
        if self._heir is None or len(self.timed) < _FEWEST_TO_COMPARE:
            return False
        return self._fresh.log_evidence - self._heir.log_evidence > math.log(_MISLEADING_ODDS)

    def _start_afresh(self) -> None:
        self.timed, self._fresh = [], self._prior(None)
        self._heir = self._prior(self.inheritance) if self.inheritance else None

    def _prior(self, inheritance: Inheritance | None) -> SpeedPosterior:
        return SpeedPosterior(
            self._multipliers, self._priors, self._is_unit_known, self._centre, inheritance, self._has_settings
        )


def _taught(posterior: SpeedPosterior, results: Timed) -> SpeedPosterior:
    for physics, timing in results:
        posterior.add(physics.speed, timing)
    return posterior


def _chance_of_same_links(doublings: float) -> float:
    return float((1 - _LINK_CHANGES_CHANCE) ** max(doublings, 1))


def inherit(
    earlier: SpeedPosterior, fresh_multipliers: np.ndarray, priors: SpeedPriors, doublings: float, seed: int
) -> Inheritance:
    """`doublings` is how far the nearest earlier result is from this number of GPUs."""
    rng, (samples, terms) = np.random.default_rng([seed, 1]), fresh_multipliers.shape
    is_compute = np.isin(TERMS, _COMPUTE_TERMS)
    learned = rng.permutation(earlier.likely_multipliers(samples))
    learned = learned * np.exp(
        rng.standard_normal((samples, terms)) * np.where(is_compute, _COMPUTE_WIDTH, _LINK_WIDTH)
    )
    misleads = np.asarray(rng.random(samples) < _MISLEADING_CHANCE)
    is_fresh = misleads[:, None] | ~is_compute & (rng.random((samples, terms)) < 1 - _chance_of_same_links(doublings))
    trust = ~misleads * rng.uniform(*_TRUST_RANGE, samples)
    # What they explain fades with the distance, as their links do.
    unexplained = 1 - (1 - _UNEXPLAINED_SHARE) * _chance_of_same_links(doublings) / _chance_of_same_links(1)
    widths = tuple(
        (residual * unexplained, noise * unexplained) for residual, noise in priors.residual_and_noise_widths
    )
    priors = priors._replace(residual_and_noise_widths=widths)
    return Inheritance(np.where(is_fresh, fresh_multipliers, learned), earlier, np.asarray(trust), priors)
