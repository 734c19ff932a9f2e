"""The names by which people see a layout: a short label, and its trial's folder."""

import re

from raytuner.core.axis import SWITCH, Axis
from raytuner.core.axis_table import AXES, built_in_axis, is_inert
from raytuner.core.candidate import Candidate

_AXES_IN_LABEL_ORDER = sorted(AXES, key=lambda axis: axis.label_place)
_NOT_IN_LABELS = ("estimated_dp_degree", "num_gpus", "nodes")
_LONGEST_NAME_CHARS = 200


def layout_label(layout: Candidate) -> str:
    """Such as `dp2 mp2 sharding2 stage1 mbs4 recompute=full`. Degrees of 1 and features that are off are left out."""
    parts = [_axis_label(axis, layout) for axis in _AXES_IN_LABEL_ORDER if not is_inert(axis, layout)]
    parts += [
        f"{name}={value}"
        for name, value in layout.as_dict().items()
        if built_in_axis(name, layout) is None and name not in _NOT_IN_LABELS and value is not None
    ]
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
    for axis, value in c.refined + c.custom:
        name += f"_{''.join(part.capitalize() for part in axis.split('_'))}{value}"
    return safe_name(name)


def safe_name(text: str) -> str:
    """Makes the text one path component, whatever the axis values in it hold."""
    return re.sub(r"[^A-Za-z0-9_.-]|\.(?=\.)|^\.", "-", text)[:_LONGEST_NAME_CHARS]
