"""The standard normal distribution over arrays. Importing scipy for it would double the time of a plan."""

import math

import numpy as np


def density(z: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))


def below(z: np.ndarray) -> np.ndarray:
    """The cumulative distribution, to 1e-5 (Abramowitz and Stegun 26.2.16)."""
    t = 1 / (1 + 0.33267 * np.abs(z))
    tail = density(z) * t * (0.4361836 + t * (-0.1201676 + t * 0.9372980))
    return np.where(z < 0, tail, 1 - tail)
