"""One order over candidates: which must need at least as much memory as which.

Each function compares many candidates with one, or one with many; the arrays broadcast.
"""

import numpy as np

from raytuner.config.schema import Job
from raytuner.space.columns import Columns


def _same_surroundings(a: Columns, b: Columns) -> np.ndarray:
    return (
        (a.dp == b.dp)
        & (a.sharding == b.sharding)
        & (a.cp == b.cp)
        & (a.ep == b.ep)
        & (a.sequence_parallel == b.sequence_parallel)
        & (a.overlap == b.overlap)
        & (a.batch == b.batch)
        & (a.mp * a.pp == b.mp * b.pp)
    )


def _keeps_at_least_as_much(a: Columns, b: Columns) -> np.ndarray:
    """Along the axes that trade memory for speed."""
    recomputes_less = (a.recompute_level <= b.recompute_level) & (a.refined >= b.refined).all(axis=1)
    return (a.mbs >= b.mbs) & (a.stage <= b.stage) & ((a.recompute_level == 0) | recomputes_less)


def needs_at_least_as_much_memory(a: Columns, b: Columns) -> np.ndarray:
    # Trading mp for pp leaves the weights per GPU alone, but the first stage then holds more activations.
    splits_less = (a.mp == b.mp) | ((a.mp < b.mp) & (a.recompute_level == 0) & (b.vpp == 1))
    # Interleaving holds more than none does, but how much more falls again as vpp grows.
    interleaves = (a.vpp == b.vpp) | (b.vpp == 1)
    same_custom = (a.custom == b.custom).all(axis=1)
    return _same_surroundings(a, b) & same_custom & splits_less & interleaves & _keeps_at_least_as_much(a, b)


def may_be_slower(job: Job, a: Columns, b: Columns) -> np.ndarray:
    """Paddle's guess that whatever saves memory costs speed. It is often wrong."""
    ordered = np.array([axis.prune for axis in job.custom_search_dim.values()], dtype=bool)
    listed_later = np.where(ordered, a.custom >= b.custom, a.custom == b.custom).all(axis=1)
    same_split = (a.mp == b.mp) & (a.vpp == b.vpp)
    return _same_surroundings(a, b) & same_split & listed_later & _keeps_at_least_as_much(b, a)
