"""The memory and the step time of layouts at nominal hardware speeds, before any trial has corrected them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.core.speed_setting import Option, Setting
from raytuner.estimate.features import Features
from raytuner.estimate.hardware import Hardware
from raytuner.estimate.layer import average_layer, layers_by_kind
from raytuner.estimate.memory import MEMORY_PARTS, memory_parts_mib
from raytuner.estimate.memory_posterior import MemoryInputs
from raytuner.estimate.partition import experts_span_tensor_ranks, stages_of
from raytuner.estimate.speed_posterior import SpeedInputs
from raytuner.estimate.step_time import TERMS, time_terms_s
from raytuner.job.settings import AxisSettings
from raytuner.model.description import Model, with_physics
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
        for parts_mib in (at_peak, at_most):
            parts_mib[:, MEMORY_PARTS.index("workspace")] += model.generator_memory_share * (hardware.memory_mib or 0)
        memory = MemoryInputs(at_peak, at_most, (c.pp > 1) / stages.most_layers, features)
        return cls(speed, memory, terms_s["bubble"])

    @classmethod
    def joined(cls, parts: Sequence["Physics"]) -> Self:
        memory = MemoryInputs.joined([part.memory for part in parts])
        speed = SpeedInputs(np.hstack([part.speed.terms_s for part in parts]), memory.features)
        return cls(speed, memory, np.concatenate([part.bubble_share for part in parts]))

    def take(self, indices: np.ndarray | list[int]) -> Self:
        return type(self)(self.speed.take(indices), self.memory.take(indices), self.bubble_share[indices])

    def scaled(self, time_factors: np.ndarray, activation_factors: np.ndarray) -> Self:
        by_part = np.where(np.equal(MEMORY_PARTS, "activations")[:, None], activation_factors, 1)
        memory = self.memory
        memory = replace(
            memory, parts_mib=memory.parts_mib * by_part, largest_parts_mib=memory.largest_parts_mib * by_part
        )
        return replace(self, speed=replace(self.speed, terms_s=self.speed.terms_s * time_factors), memory=memory)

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
        settings, groups = self._axes.speed_settings, dict[Model, list[int]]()
        # The traits of a reference that the job has put in place of the command's own come from the rendered command.
        pinned = [each.reference.physics for each in settings if each.reference.value != each.own]
        model = with_physics(model, {key: value for each in pinned for key, value in each.items()})
        kinds = _kinds_of_layout(c) if self._traits_of else np.zeros(len(c), dtype=int)
        mixes = _mixes_of_physics(settings, c)
        _, firsts, group_of = np.unique(kinds * (mixes.max() + 1) + mixes, return_index=True, return_inverse=True)
        for group, first in enumerate(firsts):
            options = [each.options[place] for each, place in zip(settings, c.settings[first]) if place]
            physics = {key: value for option in options for key, value in option.physics.items()}
            groups.setdefault(self._model_of(model, kinds[first], layouts[first], physics), []).append(group)
        rows = {own: np.flatnonzero(np.isin(group_of, members)) for own, members in groups.items()}
        parts = [Physics.of(own, hardware, self._axes, c.take(each)) for own, each in rows.items()]
        whole = parts[0] if len(parts) == 1 else Physics.joined(parts).take(np.argsort(np.hstack([*rows.values()])))
        if not c.settings.any():
            return whole
        factors = [_factors(each, each.options)[column] for each, column in zip(settings, c.settings.T)]
        return whole.scaled(*np.prod(factors, axis=0).T)

    def under(self, model: Model, hardware: Hardware, layout: Candidate, setting: Setting, option: Option) -> Physics:
        """With an option that the job need not search."""
        c = Columns.of(self._axes, [layout])
        model = self._model_of(model, _kinds_of_layout(c)[0], layout, option.physics)
        return Physics.of(model, hardware, self._axes, c).scaled(*_factors(setting, [option]).T)

    def _model_of(self, model: Model, kind: int, layout: Candidate, physics: Mapping[str, Any]) -> Model:
        if self._traits_of:
            if kind not in self._traits_by_kind:
                self._traits_by_kind[kind] = self._traits_of(replace(layout, changed_settings=()))
            model = replace(model, trainer=self._traits_by_kind[kind])
        return with_physics(model, physics)


def _mixes_of_physics(settings: Sequence[Setting], c: Columns) -> np.ndarray:
    """A number for each candidate, which is equal where the changed settings alter the physics alike."""
    columns = [place for place, each in enumerate(settings) if any(option.physics for option in each.options)]
    if not c.settings[:, columns].any():
        return np.zeros(len(c), dtype=int)
    return np.asarray(np.unique(c.settings[:, columns], axis=0, return_inverse=True)[1].ravel())


def _factors(setting: Setting, options: Sequence[Option]) -> np.ndarray:
    """[option, 2]: of the step time and of the activations, against the reference."""
    reference = setting.reference
    return np.array([(reference.speed / each.speed, each.activations / reference.activations) for each in options])


def _kinds_of_layout(c: Columns) -> np.ndarray:
    """A number for each layout, which says which kinds of parallelism, sharding, recompute and offload it uses."""
    in_use = [degree > 1 for degree in (c.dp, c.mp, c.pp, c.vpp, c.cp, c.ep)]
    levels = [*in_use, c.sp, experts_span_tensor_ranks(c), c.stage, c.recompute_level, c.offload_level]
    return np.asarray(np.ravel_multi_index(np.array(levels, dtype=int), [4] * len(levels)))


def begins_with(results: Sequence[tuple[Physics, object]], start: Sequence[tuple[Physics, object]]) -> bool:
    """Whether the results only extend those of `start`, so that a posterior can be extended too."""
    return len(results) >= len(start) and all(a[0] is b[0] and a[1] == b[1] for a, b in zip(results, start))
