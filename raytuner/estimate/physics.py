"""The memory and the step time of layouts at nominal hardware speeds, before any trial has corrected them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.estimate.features import Features
from raytuner.estimate.hardware import Hardware
from raytuner.estimate.layer import average_layer, layers_by_kind
from raytuner.estimate.memory import memory_parts_mib
from raytuner.estimate.memory_posterior import MemoryInputs
from raytuner.estimate.partition import experts_span_tensor_ranks, stages_of
from raytuner.estimate.speed_posterior import SpeedInputs
from raytuner.estimate.step_time import TERMS, time_terms_s
from raytuner.job.settings import AxisSettings
from raytuner.model.description import Model
from raytuner.model.traits import TrainerTraits
from raytuner.space.columns import Columns

TraitsOf = Callable[[Candidate], TrainerTraits]


@dataclass(frozen=True)
class Physics:
    speed: SpeedInputs
    memory: MemoryInputs
    bubble_share: np.ndarray

    @classmethod
    def of(cls, model: Model, hardware: Hardware, axes: AxisSettings, c: Columns) -> Self:
        kinds, stages = layers_by_kind(model, c, axes.refined_ops), stages_of(model, c)
        terms_s = time_terms_s(model, average_layer(model, kinds), stages, hardware, c)
        features = Features.of(axes, model, c)
        speed = SpeedInputs(np.stack([terms_s[name] for name in TERMS]), features)
        at_peak, at_most = memory_parts_mib(model, kinds, stages, c)
        memory = MemoryInputs(at_peak, at_most, (c.pp > 1) / stages.most_layers, features)
        return cls(speed, memory, terms_s["bubble"])

    @classmethod
    def joined(cls, parts: Sequence["Physics"]) -> Self:
        memory = MemoryInputs.joined([part.memory for part in parts])
        speed = SpeedInputs(np.hstack([part.speed.terms_s for part in parts]), memory.features)
        return cls(speed, memory, np.concatenate([part.bubble_share for part in parts]))

    def take(self, indices: np.ndarray | list[int]) -> Self:
        return type(self)(self.speed.take(indices), self.memory.take(indices), self.bubble_share[indices])

    @property
    def peak_mib(self) -> np.ndarray:
        return np.asarray(self.memory.parts_mib.sum(axis=1).max(axis=0))


class CommandPhysics:
    """The physics of the commands that are really rendered, as an adapter may drop a flag in some layouts.

    Rendering every layout would be slow, so one stands for all that use the same features.
    """

    def __init__(self, axes: AxisSettings, traits_of: TraitsOf | None) -> None:
        self._axes, self._traits_of = axes, traits_of
        self._traits_by_kind: dict[int, TrainerTraits] = {}

    def of(self, model: Model, hardware: Hardware, layouts: Sequence[Candidate], c: Columns | None = None) -> Physics:
        c = Columns.of(self._axes, layouts) if c is None else c
        if self._traits_of is None:
            return Physics.of(model, hardware, self._axes, c)
        kinds, kinds_by_traits = _kinds_of_layout(c), dict[TrainerTraits, list[int]]()
        for kind, first in zip(*np.unique(kinds, return_index=True)):
            if kind not in self._traits_by_kind:
                self._traits_by_kind[kind] = self._traits_of(layouts[first])
            kinds_by_traits.setdefault(self._traits_by_kind[kind], []).append(kind)
        groups = {traits: np.flatnonzero(np.isin(kinds, own)) for traits, own in kinds_by_traits.items()}
        parts = [
            Physics.of(replace(model, trainer=t), hardware, self._axes, c.take(rows)) for t, rows in groups.items()
        ]
        return parts[0] if len(parts) == 1 else Physics.joined(parts).take(np.argsort(np.hstack([*groups.values()])))


def _kinds_of_layout(c: Columns) -> np.ndarray:
    """A number for each layout, which says which kinds of parallelism, sharding, recompute and offload it uses."""
    in_use = [degree > 1 for degree in (c.dp, c.mp, c.pp, c.vpp, c.cp, c.ep)]
    levels = [*in_use, c.sp, experts_span_tensor_ranks(c), c.stage, c.recompute_level, c.offload_level]
    return np.asarray(np.ravel_multi_index(np.array(levels, dtype=int), [4] * len(levels)))


def begins_with(results: Sequence[tuple[Physics, object]], start: Sequence[tuple[Physics, object]]) -> bool:
    """Whether the results only extend those of `start`, so that a posterior can be extended too."""
    return len(results) >= len(start) and all(a[0] is b[0] and a[1] == b[1] for a, b in zip(results, start))
