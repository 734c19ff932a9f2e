"""How alike two layouts are, for learning what the physics gets wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from raytuner.core.axis_table import AXES
from raytuner.core.speed_setting import Setting
from raytuner.job.settings import AxisSettings
from raytuner.model.description import Model
from raytuner.space.columns import Columns
from raytuner.space.space import are_numbers

_MOST_LEVELS = 32


@dataclass(frozen=True)
class Features:
    position: np.ndarray
    """[candidate, axis]: where each layout lies. Layouts much more than 1 apart teach each other little."""
    custom: np.ndarray
    """[candidate, column]: a dot product of 1 for each custom axis on which two layouts agree."""
    settings: np.ndarray
    """[candidate, column]: a dot product that is the covariance of what two candidates' changed settings gain."""

    @classmethod
    def of(cls, axes: AxisSettings, model: Model, c: Columns) -> Self:
        exempt_share = c.refined.sum(axis=1) * c.pp / model.layer_count / max(c.refined.shape[1], 1)
        position = [*(axis.feature(c) for axis in AXES if axis.feature), exempt_share / 2]
        custom = [_encode(axis.values, column) for axis, column in zip(axes.custom.values(), c.custom.T)]
        settings = [_encode_setting(each)[column] for each, column in zip(axes.speed_settings, c.settings.T)]
        own_axes = (np.column_stack([np.zeros((len(c), 0)), *each]) for each in (custom, settings))
        return cls(np.column_stack(position), *own_axes)

    @classmethod
    def joined(cls, parts: Sequence["Features"]) -> Self:
        return cls(*map(np.vstack, zip(*((part.position, part.custom, part.settings) for part in parts))))

    def take(self, indices: np.ndarray | list[int] | slice) -> Self:
        return type(self)(self.position[indices], self.custom[indices], self.settings[indices])

    def nearness(self, other: Self) -> np.ndarray:
        """[self, other]: 1 for the same layout, whatever its settings, and falling to 0."""
        mine, theirs = (np.hstack([each.position, each.custom / 2]) for each in (self, other))
        exponent = mine @ theirs.T
        exponent -= (mine**2).sum(axis=1)[:, None] / 2
        exponent -= (theirs**2).sum(axis=1) / 2
        return np.exp(exponent, out=exponent)


def _encode(values: tuple[object, ...], positions: np.ndarray) -> np.ndarray:
    """One unit vector for each value. Words are unrelated to each other; numbers resemble their neighbours in size."""
    if len(values) > 2 and are_numbers(values):
        rank = np.argsort(np.argsort(np.array(values, dtype=float))) / (len(values) - 1)
        knots = np.linspace(0, 1, min(len(values), 6))
        table = np.exp(-(((rank[:, None] - knots) / 0.25) ** 2))
        table /= np.linalg.norm(table, axis=1, keepdims=True)
    else:
        table = np.eye(min(len(values), _MOST_LEVELS))[np.arange(len(values)) % _MOST_LEVELS]
    return np.asarray(table[positions])


def _encode_setting(setting: Setting) -> np.ndarray:
    """[option, column]. The options share half of their variance, as each is measured against the same reference."""
    count, doubts = len(setting.options) - 1, np.array([*map(setting.doubt_of, setting.options)])
    own = np.vstack([np.zeros(count), np.eye(count)])
    table = np.column_stack([own, own.sum(axis=1)]) / np.sqrt(2) if count > 1 else own
    return np.asarray(table * doubts[:, None])
