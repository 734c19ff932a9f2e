"""What each untried layout promises, given the estimates."""

from typing import NamedTuple

import numpy as np

from raytuner.estimate import normal
from raytuner.estimate.estimator import Estimator, Layouts
from raytuner.search.crashes import chance_to_run
from raytuner.search.ledger import Ledger

WORTHWHILE_GAIN = 0.02
_POOL_PART, _SIZE_BANDS = 3000, 30
_SHORTLIST = 1500
_FIRST_TRIAL_SLACK = 0.3
"""With no result to beat, a layout is compared with one that is this much slower than the likely best."""


class Prospects(NamedTuple):
    indices: np.ndarray
    promise: np.ndarray
    """Expected improvement, times the chance of running."""
    chance_of_gain: np.ndarray
    """Of running, and of beating the best by more than WORTHWHILE_GAIN."""


def can_hold_weights(estimator: Estimator) -> np.ndarray:
    """The one thing for which an estimate rules a layout out."""
    weights_mib = estimator.layouts.memory.parts_mib[:, 0].max(axis=0)
    capacity_mib = estimator.hardware.memory_mib
    return np.asarray(weights_mib <= (np.inf if capacity_mib is None or estimator.shape.missing else capacity_mib))


def rank_by_estimate(ledger: Ledger, estimator: Estimator, count: int) -> list[int]:
    """By speed times the chance of fitting."""
    chance = estimator.forecast_memory(estimator.layouts)
    is_sized = estimator.hardware.memory_mib is not None
    penalty = -np.log(chance.chance_to_fit + 1e-12) + 1e-6 * np.log(chance.memory_mib) if is_sized else 0
    cost = estimator.typical_log_time(estimator.layouts) + penalty
    # Overlap twins only serve to measure; they cannot win.
    eligible = np.flatnonzero(ledger.is_distinct & (ledger.columns.overlap < 0))
    return eligible[np.argsort(cost[eligible], kind="stable")[:count]].tolist()


def weigh(ledger: Ledger, estimator: Estimator, eligible: np.ndarray) -> Prospects:
    indices = _pool(ledger, estimator, np.flatnonzero(eligible))
    layouts = estimator.layouts.take(indices)
    chance = estimator.forecast_memory(layouts).chance_to_fit * chance_to_run(ledger)[indices] + 1e-12
    if len(indices) > _SHORTLIST:
        rough = _weigh(ledger, estimator, layouts, chance, draws=3)[0]
        kept = np.sort(np.argpartition(-rough, _SHORTLIST)[:_SHORTLIST])
        indices, layouts, chance = indices[kept], layouts.take(kept), chance[kept]
    return Prospects(indices, *_weigh(ledger, estimator, layouts, chance, draws=127))


def _pool(ledger: Ledger, estimator: Estimator, indices: np.ndarray) -> np.ndarray:
    """Of a huge space: the fastest of each size by the calibrated physics, the best's neighbours, and a sample."""
    if len(indices) <= 3 * _POOL_PART:
        return indices
    layouts = estimator.layouts
    by_size = indices[np.argsort(layouts.memory.parts_mib.sum(axis=1).max(axis=0)[indices])]
    log_time = estimator.physical_log_time(layouts)
    parts = [
        band[np.argsort(log_time[band])[: _POOL_PART // _SIZE_BANDS]] for band in np.array_split(by_size, _SIZE_BANDS)
    ]
    if (best := ledger.best()) and best.index is not None:
        features = layouts.speed.features
        nearness = features.take([best.index]).nearness(features)[0, indices]
        parts.append(indices[np.argpartition(-nearness, _POOL_PART)[:_POOL_PART]])
    rng = np.random.default_rng([ledger.job.search_algo.seed, len(ledger.observations)])
    return np.unique(np.concatenate([*parts, rng.choice(indices, _POOL_PART, replace=False)]))


def _weigh(
    ledger: Ledger, estimator: Estimator, layouts: Layouts, chance: np.ndarray, draws: int
) -> tuple[np.ndarray, np.ndarray]:
    mean, deviation = estimator.forecast_speed(layouts, draws)
    best = ledger.best()
    if best is not None and best.metric is not None:
        to_beat = np.full((draws, 1), estimator.log_time(best.metric))
    else:
        to_beat = (mean - np.log(chance)).min(axis=1, keepdims=True) + _FIRST_TRIAL_SLACK
    chance_of_gain = chance * normal.below((to_beat - WORTHWHILE_GAIN - mean) / deviation).mean(axis=0)
    z = (to_beat - mean) / deviation
    # The floor keeps an order among layouts that are all but certainly slower.
    promise = chance * (deviation * np.maximum(z * normal.below(z) + normal.density(z), 1e-9 / (1 + z * z))).mean(
        axis=0
    )
    if ledger.pending:
        # A pending trial will tell about its neighbours too, so look elsewhere meanwhile.
        pending = estimator.layouts.take(ledger.pending[-32:]).speed.features
        promise = promise * (1 - 0.8 * pending.nearness(layouts.speed.features).max(axis=0))
    return promise, chance_of_gain
