"""Candidates as arrays of numbers, for work on all of them at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

import numpy as np

from raytuner.core.axis_table import AXES, AXIS_BY_NAME, AXIS_BY_SHORT_NAME
from raytuner.core.candidate import Candidate
from raytuner.job.settings import AxisSettings

_WHOLE_STAGE = 10_000


@dataclass(frozen=True)
class Columns:
    """An axis's array is also an attribute under its short name, as in `columns.mp`."""

    by_axis: dict[str, np.ndarray]
    """`Axis.number` of each value, or 0 where the axis is inert. recompute_layers is in parts of a whole stage."""
    batch: np.ndarray
    nodes: np.ndarray
    overlap: np.ndarray
    """0 or 1 for the twins of dp_estimation, and -1 for all others."""
    custom: np.ndarray
    """One column per custom axis: the position of the value in the job's list."""
    refined: np.ndarray
    """One column per refined op: the layers in which it is exempt from recompute."""
    settings: np.ndarray
    """One column per speed setting: the position of the value among its options, which is 0 for the reference."""

    @classmethod
    def of(cls, axes: AxisSettings, candidates: Sequence[Candidate]) -> Self:
        by_axis: dict[str, np.ndarray] = {}
        for axis in AXES:
            values = [*map(attrgetter(axis.name), candidates)]
            if axis.name in axes.unsearched:
                left_out = map(attrgetter(str(axis.needs) if axis.needs in axes.unsearched else axis.name), candidates)
                values = [axes.unsearched[axis.name] if left is None else own for own, left in zip(values, left_out)]
            numbers = {value: axis.number(value) for value in set(values)}
            column = np.array([*map(numbers.__getitem__, values)], dtype=np.int64)
            if axis.needs:
                needed = AXIS_BY_NAME[axis.needs]
                column *= by_axis[needed.name] != needed.number(needed.neutral)
            by_axis[axis.name] = column
        chunk = -(-axes.layer_count // (by_axis["pp_degree"] * by_axis["vpp_degree"]))
        counts = np.where(by_axis["recompute_layers"] > 0, np.minimum(by_axis["recompute_layers"], chunk), chunk)
        by_axis["recompute_layers"] = by_axis["use_recompute"] * counts * _WHOLE_STAGE // chunk
        positions = [{value: i for i, value in enumerate(axis.values)} for axis in axes.custom.values()]
        others = (
            [c.global_batch_size for c in candidates],
            [c.nodes for c in candidates],
            [-1 if c.sharding_overlap is None else c.sharding_overlap for c in candidates],
            [[position[value] for position, (_, value) in zip(positions, c.custom)] for c in candidates],
            [[count for _, count in c.refined] for c in candidates],
        )
        places = {
            (setting.name, option.value): (column, place)
            for column, setting in enumerate(axes.speed_settings)
            for place, option in enumerate(setting.options)
        }
        settings = np.zeros((len(candidates), len(axes.speed_settings)), dtype=np.int16)
        for row, changes in enumerate(map(attrgetter("changed_settings"), candidates) if places else ()):
            for column_number, place in map(places.__getitem__, changes):
                settings[row, column_number] = place
        return cls(by_axis, *(np.array(rows, dtype=np.int64) for rows in others), settings)  # type: ignore[call-arg]

    def followed_by(self, more: Self) -> Self:
        by_axis = {name: np.concatenate([column, more.by_axis[name]]) for name, column in self.by_axis.items()}
        return type(self)(by_axis, *map(np.concatenate, zip(self._others, more._others)))

    @property
    def _others(self) -> tuple[np.ndarray, ...]:
        return self.batch, self.nodes, self.overlap, self.custom, self.refined, self.settings

    def __getattr__(self, short_name: str) -> np.ndarray:
        if short_name not in AXIS_BY_SHORT_NAME:
            raise AttributeError(short_name)
        return self.by_axis[AXIS_BY_SHORT_NAME[short_name].name]

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, indices: np.ndarray | list[int]) -> Self:
        by_axis = {name: column[indices] for name, column in self.by_axis.items()}
        return type(self)(by_axis, *(column[indices] for column in self._others))

    def log2(self, short_name: str) -> np.ndarray:
        return np.asarray(np.log2(getattr(self, short_name)))

    @property
    def recompute_level(self) -> np.ndarray:
        """0 without recompute, 1 for the attention's core, 2 for the attention block, and 3 for the whole layer."""
        return self.granularity

    @property
    def recomputed_share(self) -> np.ndarray:
        """Of the layers."""
        return self.recompute_layers / _WHOLE_STAGE

    @property
    def offload_level(self) -> np.ndarray:
        """0 without offload, 1 for the optimizer's state, and 2 for the weights as well."""
        return self.offload - 1

    @property
    def micro_batches(self) -> np.ndarray:
        return np.maximum(self.batch // (self.dp * self.sharding * self.mbs), 1)

    @property
    def gpus(self) -> np.ndarray:
        return self.dp * self.sharding * self.mp * self.pp * self.cp
