"""The memory and the step time of layouts at nominal hardware speeds, before any trial has corrected them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from raytuner.estimate.features import Features
from raytuner.estimate.hardware import Hardware
from raytuner.estimate.layer import average_layer, layers_by_kind
from raytuner.estimate.memory import memory_parts_mib
from raytuner.estimate.memory_posterior import MemoryInputs
from raytuner.estimate.partition import stages_of
from raytuner.estimate.speed_posterior import SpeedInputs
from raytuner.estimate.step_time import TERMS, time_terms_s
from raytuner.job.settings import AxisSettings
from raytuner.model.description import Model
from raytuner.space.columns import Columns


@dataclass(frozen=True)
class Physics:
    speed: SpeedInputs
    memory: MemoryInputs
    bubble_share: np.ndarray

    @classmethod
    def of(cls, model: Model, hardware: Hardware, axes: AxisSettings, c: Columns) -> Self:
        kinds, stages = layers_by_kind(model, c, axes.refined_ops), stages_of(model, c)
        terms_s, features = (
            time_terms_s(model, average_layer(model, kinds), stages, hardware, c),
            Features.of(axes, model, c),
        )
        speed = SpeedInputs(np.stack([terms_s[name] for name in TERMS]), features)
        at_peak, at_most = memory_parts_mib(model, kinds, stages, c)
        memory = MemoryInputs(at_peak, at_most, (c.pp > 1) / stages.most_layers, features)
        return cls(speed, memory, terms_s["bubble"])

    def take(self, indices: np.ndarray | list[int]) -> Self:
        return type(self)(self.speed.take(indices), self.memory.take(indices), self.bubble_share[indices])

    @property
    def peak_mib(self) -> np.ndarray:
        return np.asarray(self.memory.parts_mib.sum(axis=1).max(axis=0))


def begins_with(results: Sequence[tuple[Physics, object]], start: Sequence[tuple[Physics, object]]) -> bool:
    """Whether the results only extend those of `start`, so that a posterior can be extended too."""
    return len(results) >= len(start) and all(a[0] is b[0] and a[1] == b[1] for a, b in zip(results, start))
