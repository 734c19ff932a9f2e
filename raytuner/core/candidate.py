"""One layout, and the names by which people see it."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar

from raytuner.core.axis import SWITCH, Axis
from raytuner.core.axis_table import AXES, AXES_IN_COLUMN_ORDER, AXIS_BY_NAME, built_in_axis, effective_value, is_inert
from raytuner.core.speed_setting import value_text

_Class = TypeVar("_Class", bound=type)
_axis_values = attrgetter(*AXIS_BY_NAME)


_REPLICA_COLUMNS = ("estimated_dp_degree", "num_gpus", "nodes", "global_batch_size", "sharding_overlap")
COLUMNS_OF_ROLE = {"probe": ("global_batch_size",), "replica": _REPLICA_COLUMNS, "twin": _REPLICA_COLUMNS}
"""Probes and replicas differ from each other in more than their axes, so they are written with these too."""

_AXES_IN_LABEL_ORDER = sorted(AXES, key=lambda axis: axis.label_place)
_NOT_IN_LABELS = ("estimated_dp_degree", "num_gpus", "nodes")
_LONGEST_NAME_CHARS = 200


def _with_a_field_for_every_axis(cls: _Class) -> _Class:
    """The order of the declared fields is public, so a new row of the axis table becomes a field after them."""
    for axis in AXES:
        if axis.name not in cls.__annotations__:
            cls.__annotations__[axis.name] = Any
            setattr(cls, axis.name, axis.left_out_value)
    return cls


@dataclass(frozen=True, slots=True)
@_with_a_field_for_every_axis
class Candidate:
    """A value for every axis. Get one from `Search`; read it through `as_dict()` or the axis names.

    An axis that the job does not use is None.
    """

    mp_degree: int = 1
    sharding_degree: int = 1
    pp_degree: int = 1
    dp_degree: int = 1
    sharding_stage: int = 1
    micro_batch_size: int = 1
    vpp_degree: int = 1
    use_recompute: bool | None = None
    recompute_granularity: str | None = None
    cp_degree: int | None = None
    ep_degree: int | None = None
    sequence_parallel: bool | None = None
    custom: tuple[tuple[str, Any], ...] = ()
    refined: tuple[tuple[str, int], ...] = ()
    """For each op, the layers per stage in which it is exempt from recompute."""
    global_batch_size: int = 1
    nodes: int = 1
    role: str = "layout"
    """"layout"; "probe" for the batch size; "replica" and "twin" under dp_estimation."""
    estimated_dp_degree: int | None = None
    sharding_overlap: bool | None = None
    offload: str | None = None
    recompute_layers: int | None = None
    changed_settings: tuple[tuple[str, Any], ...] = ()
    """The speed settings that are not at their reference value, in the job's order."""
    reference_settings: tuple[tuple[str, Any], ...] = field(default=(), compare=False, repr=False)
    """Every speed setting that the job searches, with its reference value."""

    @property
    def settings(self) -> dict[str, Any]:
        """The value of every speed setting that the job searches."""
        return dict(self.reference_settings + self.changed_settings)

    @property
    def num_gpus(self) -> int:
        return self.dp_degree * self.sharding_degree * self.mp_degree * self.pp_degree * (self.cp_degree or 1)

    @property
    def is_sharded(self) -> bool:
        """A layout may have a ZeRO stage but no sharding degree, or the reverse."""
        return self.sharding_degree > 1 and self.sharding_stage > 0

    @property
    def gradient_accumulation_steps(self) -> int:
        return self.global_batch_size // (self.dp_degree * self.sharding_degree * self.micro_batch_size)

    def as_dict(self) -> dict[str, Any]:
        """Axis name to value, in Paddle's column order."""
        axes = {
            axis.name: value
            for axis in AXES_IN_COLUMN_ORDER
            if (value := getattr(self, axis.name)) is not None or not axis.is_optional
        }
        axes.update(self.custom)
        axes.update(self.refined + self.reference_settings + self.changed_settings)
        axes.update((name, getattr(self, name)) for name in COLUMNS_OF_ROLE.get(self.role, ()))
        return axes


def identity(c: Candidate) -> tuple[Any, ...]:
    """Equal for two spellings of one layout, such as two ZeRO stages where nothing is sharded."""
    own_axes = c.custom, c.refined, c.changed_settings
    return _effective_values(_axis_values(c)), *own_axes, c.global_batch_size, c.role, c.sharding_overlap


@lru_cache(maxsize=4096)
def _effective_values(values: tuple[Any, ...]) -> tuple[Any, ...]:
    layout = SimpleNamespace(**dict(zip(AXIS_BY_NAME, values)))
    return tuple(effective_value(axis, layout) for axis in AXES)


def layout_label(layout: Candidate) -> str:
    """Such as `dp2 mp2 sharding2 stage1 mbs4 recompute=full`. What is 1, off or unchanged is left out."""
    parts = [_axis_label(axis, layout) for axis in _AXES_IN_LABEL_ORDER if not is_inert(axis, layout)]
    parts += [
        f"{name}={value}"
        for name, value in layout.as_dict().items()
        if built_in_axis(name, layout) is None and name not in (*_NOT_IN_LABELS, *layout.settings) and value is not None
    ]
    parts += [f"{name}={value_text(value)}" for name, value in layout.changed_settings]
    return " ".join(filter(None, parts))


def _axis_label(axis: Axis, layout: Candidate) -> str:
    if axis.label:
        return axis.label(layout)
    if not axis.is_in_use(value := getattr(layout, axis.name)):
        return ""
    if axis.kind is SWITCH:
        return axis.short_name
    return f"{axis.short_name}{value}" if axis.is_number else f"{axis.short_name}={value}"


def trial_name(number: int, c: Candidate) -> str:
    """Paddle's name for a trial's folder, followed by the axes that Paddle does not have."""
    name = (
        f"Job{number}_GBS{c.global_batch_size}_DP{c.dp_degree}_MP{c.mp_degree}_PP{c.pp_degree}_VPP{c.vpp_degree}"
        f"_Sharding{c.sharding_degree}_Stage{c.sharding_stage}_MBS{c.micro_batch_size}_Recompute_{c.use_recompute}"
        f"_Granularity_{c.recompute_granularity}_AccStep{c.gradient_accumulation_steps}"
    )
    optional = {"Overlap_": c.sharding_overlap}
    optional |= {axis.short_name.upper(): getattr(c, axis.name) for axis in AXES if axis.is_optional}
    name += "".join(f"_{label}{value}" for label, value in optional.items() if value is not None)
    for axis, value in c.refined + c.custom + c.changed_settings:
        name += f"_{''.join(part.capitalize() for part in axis.split('_'))}{value}"
    return safe_name(name)


def safe_name(text: str) -> str:
    """Makes the text one path component, whatever the axis values in it hold."""
    return re.sub(r"[^A-Za-z0-9_.-]|\.(?=\.)|^\.", "-", text)[:_LONGEST_NAME_CHARS]
