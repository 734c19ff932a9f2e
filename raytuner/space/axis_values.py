"""The values that a job searches on each built-in axis, in grid order."""

from typing import Any

from raytuner.core.axis import Axis, GridOrder, Sizes
from raytuner.core.axis_table import AXES
from raytuner.core.pipeline import rounded_layers
from raytuner.job.settings import Range, Selector, SpaceSettings

AxisValues = dict[str, tuple[Any, ...]]


def axis_values(settings: SpaceSettings) -> AxisValues:
    """An axis that the job leaves out has one value: 1, or None."""
    model, axes = settings.model, settings.axes
    sizes = Sizes(
        gpus=settings.cluster.gpus,
        layers=model.layer_count,
        rounded_layers=rounded_layers(model.layer_count) if settings.interleaves_unevenly else model.layer_count,
        experts=model.stated.get("num_experts", 1),
        global_batch_size=settings.global_batch_size or 1,
    )
    values = {axis.name: _selected(axis, axes.selectors[axis.name], sizes, axes.is_fastest_first) for axis in AXES}
    if not any(values["use_recompute"]):
        # The granularity is then inert in every layout, so its values would only inflate the counts in a plan.
        values["recompute_granularity"] = values["recompute_granularity"][:1]
    return values


def _selected(axis: Axis, selector: Selector, sizes: Sizes, is_fastest_first: bool) -> tuple[Any, ...]:
    if not selector:
        return (axis.left_out_value,)
    if isinstance(selector, Range):
        possible = {*axis.automatic(sizes), axis.neutral}
        chosen = [value for value in possible if selector.min <= value <= selector.max] or [selector.min]
    elif selector == "auto":
        chosen = [*(axis.kind.choices or axis.automatic(sizes))]
    elif axis.is_number:
        chosen = [*selector]
    else:
        # Words are tried in the order in which the user lists them.
        return selector
    is_largest_first = {
        GridOrder.LARGEST_FIRST: not is_fastest_first,
        GridOrder.SMALLEST_FIRST: is_fastest_first,
        GridOrder.ALWAYS_LARGEST_FIRST: True,
    }[axis.grid_order]
    return tuple(sorted(chosen, key=axis.number, reverse=is_largest_first))
