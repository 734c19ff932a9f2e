"""What each layout promises, given the estimates: its rank, expected improvement and chance of a gain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from raytuner.estimate.estimator import Estimator
from raytuner.estimate.speed_posterior import SpeedForecast
from raytuner.space.columns import Columns

WORTHWHILE_GAIN = 0.02
_POOL_PART, _SIZE_BANDS = 3000, 30
_SHORTLIST = 1500
_COST_OF_DOUBT = 0.2
"""A layout that is as likely to overflow as to fit then has to be 15% faster than a safe one."""
_FIRST_TRIAL_SLACK = 0.3
"""With no result to beat, a layout is compared with one that is this much slower than the likely best."""

_MOST_LOOKED_AT = 20_000


class Situation(NamedTuple):
    """Where a search stands, apart from what its estimator has learned. Layouts are positions in the space."""

    eligible: np.ndarray
    """For each layout, whether it may be chosen."""
    chance_to_run: np.ndarray
    """For each layout, the chance that it does not crash for a reason other than memory."""
    pending: list[int]
    best: int | None
    seed: list[int]
    tried: Sequence[int] = ()
    """Eligible layouts that have run already, and so are known to fit."""


class Acquisition(NamedTuple):
    """The best so far, if there is one, comes last."""

    indices: np.ndarray
    promise: np.ndarray
    """Expected improvement, times the chance of running."""
    chance_of_gain: np.ndarray
    """Of running, and of beating the best by more than WORTHWHILE_GAIN."""
    forecast: SpeedForecast
    chance_of_no_gain: float
    """That none of them does. This takes them as independent, and so errs on the low side."""


def expected_improvement(z: np.ndarray) -> np.ndarray:
    """The mean of max(z - x, 0) for a standard normal x."""
    return np.asarray(z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))


def can_hold_weights(estimator: Estimator) -> np.ndarray:
    """An estimate rules a layout out only if its weights alone exceed the GPU's memory, and there is no doubt of it."""
    model, memory, capacity_mib = estimator.model, estimator.physics.memory, estimator.hardware.memory_mib
    # A custom axis may switch on quantisation or offload.
    is_understood = model.trainer.follows_the_job and not (
        model.missing or model.unmodelled or memory.features.custom.size
    )
    return np.asarray(
        memory.parts_mib[:, 0].max(axis=0) <= (capacity_mib if capacity_mib and is_understood else np.inf)
    )


def rank_by_estimate(estimator: Estimator, eligible: np.ndarray) -> list[int]:
    """Best first."""
    cost, indices = estimated_cost(estimator), np.flatnonzero(eligible)
    return indices[np.argsort(cost[indices], kind="stable")].tolist()


def estimated_cost(estimator: Estimator) -> np.ndarray:
    """Each layout's log step time, with a penalty that is mild until it is more likely to overflow than to fit."""
    log_time = estimator.typical_log_time(estimator.physics)
    if estimator.hardware.memory_mib is None:
        return log_time
    memory = estimator.forecast_memory(estimator.physics)
    chance = memory.chance_to_fit + 1e-12
    penalty = -_COST_OF_DOUBT * np.log(chance) - np.log(np.minimum(2 * chance, 1))
    return np.asarray(log_time + penalty + 1e-6 * np.log(memory.memory_mib))


def weigh(estimator: Estimator, situation: Situation) -> Acquisition:
    best = [] if situation.best is None else [situation.best]
    tried, untried = [*(index for index in situation.tried if index not in best), *best], _pool(estimator, situation)
    indices = np.concatenate([untried[~np.isin(untried, tried)], tried]).astype(int)
    chance = estimator.forecast_memory(estimator.physics.take(indices)).chance_to_fit
    chance[(count := len(indices) - len(tried)) :] = 1
    chance = chance * situation.chance_to_run[indices] + 1e-12
    if count > _SHORTLIST:
        rough_promise = _weigh(estimator, situation, indices, chance, draws=3).promise[:count]
        kept = [*np.sort(np.argpartition(-rough_promise, _SHORTLIST)[:_SHORTLIST]), *range(count, len(indices))]
        indices, chance = indices[kept], chance[kept]
    return _weigh(estimator, situation, indices, chance, draws=255)


def _pool(estimator: Estimator, situation: Situation) -> np.ndarray:
    """Of a huge space: the fastest of each size by the calibrated physics, the best's neighbours, and a sample."""
    indices, physics = np.flatnonzero(situation.eligible), estimator.physics
    if len(indices) <= 3 * _POOL_PART:
        return indices
    by_size = indices[np.argsort(physics.peak_mib[indices])]
    log_time = estimator.physical_log_time(physics)
    parts = [
        band[np.argsort(log_time[band])[: _POOL_PART // _SIZE_BANDS]] for band in np.array_split(by_size, _SIZE_BANDS)
    ]
    if situation.best is not None:
        features = physics.speed.features
        nearness = features.take([situation.best]).nearness(features)[0, indices]
        parts.append(indices[np.argpartition(-nearness, _POOL_PART)[:_POOL_PART]])
    sample = np.random.default_rng(situation.seed).choice(indices, _POOL_PART, replace=False)
    return np.unique(np.concatenate([*parts, sample]))


def _weigh(
    estimator: Estimator, situation: Situation, indices: np.ndarray, chance: np.ndarray, draws: int
) -> Acquisition:
    physics = estimator.physics.take(indices)
    forecast = estimator.forecast_speed(physics, draws)
    if situation.best is None:
        to_beat = (forecast.mean - np.log(chance)).min(axis=1, keepdims=True) + _FIRST_TRIAL_SLACK
        behind, deviation = forecast.mean - to_beat, forecast.deviation
    else:
        (behind, deviation), chance = forecast.against_last(), chance * (indices != situation.best)
    gains, z = chance * ndtr((-WORTHWHILE_GAIN - behind) / deviation), -behind / deviation
    # The floor keeps an order among layouts that are all but certainly slower.
    promise = chance * (deviation * np.maximum(expected_improvement(z), 1e-9 / (1 + z * z))).mean(axis=0)
    if situation.pending:
        # A pending trial will tell about its neighbours too, so look elsewhere meanwhile.
        pending = estimator.physics.speed.features.take(situation.pending[-32:])
        promise = promise * (1 - 0.8 * pending.nearness(physics.speed.features).max(axis=0))
    # The variants of one layout are far from independent, so only the most promising of them counts.
    by_layout = np.zeros((len(indices), len(gains)))
    np.maximum.at(by_layout, np.unique(np.asarray(physics.speed.positions), return_inverse=True)[1], gains.T)
    return Acquisition(indices, promise, gains.mean(axis=0), forecast, float((1 - by_layout).prod(axis=0).mean()))


def different_leaders(estimator: Estimator, c: Columns, ranked: list[int], count: int) -> list[int]:
    """The best layout of each split of the model. Where splits are few, the best of the others fill the list."""
    order = np.array(ranked, dtype=int)
    chance = estimator.forecast_memory(estimator.physics).chance_to_fit[order]
    # Variety is no reason to show a layout that will not fit, while some may.
    is_hopeful = chance >= min(0.1, chance[:1].sum())
    chosen: list[int] = []
    # Layouts of one split differ only in tuning: the micro batch, vpp, ep, or how much is recomputed.
    splits = (c.mp, c.pp, c.cp, c.stage >= 2), (c.mp, c.pp, c.cp, c.stage, c.ep, c.recompute_level, c.offload)
    for split in splits:
        hopeful = np.flatnonzero(is_hopeful)[:_MOST_LOOKED_AT]
        firsts = np.unique(np.column_stack(split)[order[hopeful]], axis=0, return_index=True)[1]
        chosen += hopeful[np.sort(firsts)].tolist()
    places = [*dict.fromkeys([*chosen, *range(min(count, len(order)))])][:count]
    return [ranked[place] for place in sorted(places)]
