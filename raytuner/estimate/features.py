"""How alike two layouts are, for learning what the physics gets wrong."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from raytuner.config.schema import Job
from raytuner.space.columns import Columns

_MOST_LEVELS = 32
_DOUBLINGS_PER_UNIT = 1.2


@dataclass(frozen=True)
class Features:
    position: np.ndarray
    """[candidate, axis]: a distance of 1 is about as far as a lesson carries."""
    custom: np.ndarray
    """[candidate, column]: a dot product of 1 for each custom axis on which two layouts agree."""

    @classmethod
    def of(cls, job: Job, c: Columns) -> Self:
        degrees = [np.log2(degree) / _DOUBLINGS_PER_UNIT for degree in (c.mp, c.pp, c.mbs, c.vpp, c.cp, c.ep)]
        exempt = c.refined.sum(axis=1) * c.pp / job.model_cfg.num_layers / max(c.refined.shape[1], 1)
        sharded = np.log2(c.sharding) / np.maximum(np.log2(c.sharding * c.dp), 1)
        switches = [
            sharded,
            np.maximum(c.stage - 1, 0) / 2,
            c.recompute_level / 3,
            exempt / 2,
            c.sequence_parallel * (c.mp > 1),
        ]
        custom = [_encode(axis.value, column) for axis, column in zip(job.custom_search_dim.values(), c.custom.T)]
        return cls(np.column_stack([*degrees, *switches]), np.column_stack([np.zeros((len(c), 0)), *custom]))

    def take(self, indices: np.ndarray | list[int] | slice) -> Self:
        return type(self)(self.position[indices], self.custom[indices])

    def nearness(self, other: Self) -> np.ndarray:
        """[self, other]: 1 for the same layout, falling to 0."""
        mine, theirs = (np.hstack([each.position, each.custom / 2]) for each in (self, other))
        exponent = mine @ theirs.T
        exponent -= (mine**2).sum(axis=1)[:, None] / 2
        exponent -= (theirs**2).sum(axis=1) / 2
        return np.exp(exponent, out=exponent)


def _encode(values: tuple[object, ...], positions: np.ndarray) -> np.ndarray:
    """Unit rows. Words are unrelated to each other; numbers resemble their neighbours in size."""
    if len(values) > 2 and all(isinstance(v, int | float) and not isinstance(v, bool) for v in values):
        rank = np.argsort(np.argsort(np.array(values, dtype=float))) / (len(values) - 1)
        knots = np.linspace(0, 1, min(len(values), 6))
        table = np.exp(-(((rank[:, None] - knots) / 0.25) ** 2))
        table /= np.linalg.norm(table, axis=1, keepdims=True)
    else:
        table = np.eye(min(len(values), _MOST_LEVELS))[np.arange(len(values)) % _MOST_LEVELS]
    return np.asarray(table[positions])
