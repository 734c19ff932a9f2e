"""One order over candidates: which must need at least as much memory as which.

Each function compares many candidates with one, or one with many; the arrays broadcast.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from raytuner.core.axis import Memory
from raytuner.core.axis_table import AXES
from raytuner.job.settings import AxisSettings
from raytuner.space.columns import Columns

_AXES_WITH = {memory: [axis for axis in AXES if axis.memory is memory] for memory in Memory}


def needs_at_least_as_much_memory(a: Columns, b: Columns) -> np.ndarray:
    # Trading mp for pp leaves the weights per GPU alone, but the first stage then holds more activations.
    trades_mp_for_pp = (a.mp < b.mp) & (a.recompute_level == 0) & (b.vpp == 1)
    holds = _same_surroundings(a, b) & ((a.mp == b.mp) | trades_mp_for_pp) & _keeps_at_least_as_much(a, b)
    for axis in _AXES_WITH[Memory.LEAST_WHEN_NEUTRAL]:
        theirs = b.by_axis[axis.name]
        holds &= (a.by_axis[axis.name] == theirs) | (theirs == axis.number(axis.neutral))
    return np.asarray(holds & (a.custom == b.custom).all(axis=1))


def may_be_slower(axes: AxisSettings, a: Columns, b: Columns) -> np.ndarray:
    """The guess that whatever saves memory costs speed. Paddle always makes it, but it is often wrong."""
    is_ordered = np.array([axis.is_fastest_first for axis in axes.custom.values()], dtype=bool)
    listed_later = np.where(is_ordered, a.custom >= b.custom, a.custom == b.custom).all(axis=1)
    same_split = _compare(a, np.equal, b, Memory.SPLITS_LAYERS) & _compare(a, np.equal, b, Memory.LEAST_WHEN_NEUTRAL)
    return np.asarray(_same_surroundings(a, b) & same_split & listed_later & _keeps_at_least_as_much(b, a))


def _compare(a: Columns, relation: Callable[..., np.ndarray], b: Columns, memory: Memory) -> np.ndarray:
    """Whether the relation holds on every axis that affects memory in this way."""
    return reduce(np.logical_and, (relation(a.by_axis[axis.name], b.by_axis[axis.name]) for axis in _AXES_WITH[memory]))


def _same_surroundings(a: Columns, b: Columns) -> np.ndarray:
    """Both give each GPU the same share of the weights, and agree on all whose effect on memory is unknown."""
    ours, theirs = (
        reduce(np.multiply, (c.by_axis[axis.name] for axis in _AXES_WITH[Memory.SPLITS_LAYERS])) for c in (a, b)
    )
    same_trial = (a.overlap == b.overlap) & (a.batch == b.batch)
    return np.asarray(_compare(a, np.equal, b, Memory.UNKNOWN) & same_trial & (ours == theirs))


def _keeps_at_least_as_much(a: Columns, b: Columns) -> np.ndarray:
    """Along the axes that trade memory for speed."""
    exempts_more = (a.recompute_level == 0) | (a.refined >= b.refined).all(axis=1)
    in_order = _compare(a, np.greater_equal, b, Memory.GROWS) & _compare(a, np.less_equal, b, Memory.SHRINKS)
    return np.asarray(in_order & exempts_more)
