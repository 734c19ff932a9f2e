"""How far the speeds that were measured on another cluster, or with another batch, carry over to this search.

The earlier results calibrate a posterior of their own. It becomes part of this search's prior: what it learned of the
computation carries, what it learned of the links carries less, and in some samples nothing does. The trials here then
weigh those samples against each other.
"""

import numpy as np

from raytuner.estimate.speed_posterior import Inheritance, SpeedPosterior, SpeedPriors
from raytuner.estimate.step_time import TERMS

_COMPUTE_TERMS = ("matmul", "memory_traffic", "launch", "imbalance", "optimizer")
_MISLEADING_CHANCE = 0.1
_LINK_CHANGES_CHANCE = 0.3
"""That one kind of link behaves quite differently, for each doubling of the GPUs."""
_COMPUTE_WIDTH, _LINK_WIDTH = 0.1, 0.3
"""How far a multiplier that carries over may still move, in natural logarithms."""
_TRUST_RANGE = (0.5, 1.0)
_UNEXPLAINED_SHARE = 0.6
"""Of the usual residual and noise. The rest is taken to be what the earlier results have shown."""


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
    is_fresh = misleads[:, None] | ~is_compute & (
        rng.random((samples, terms)) < 1 - (1 - _LINK_CHANGES_CHANCE) ** max(doublings, 1)
    )
    trust = ~misleads * rng.uniform(*_TRUST_RANGE, samples)
    widths = tuple(
        (residual * _UNEXPLAINED_SHARE, noise * _UNEXPLAINED_SHARE)
        for residual, noise in priors.residual_and_noise_widths
    )
    priors = priors._replace(residual_and_noise_widths=widths)
    return Inheritance(np.where(is_fresh, fresh_multipliers, learned), earlier, np.asarray(trust), priors)
