"""The built-in axes, one row each, from the grid's outermost loop to its innermost.

The job schema, `Candidate`, enumeration, pruning, the feature vector, the CSVs and the report all read this table.
"""

from collections.abc import Callable
from math import isqrt
from typing import Any

from raytuner.core.axis import SWITCH, Axis, Blame, GridOrder, Memory, one_of, whole_numbers
from raytuner.core.values import MAX_WHOLE_NUMBER

GRANULARITIES = ("full", "full_attn", "core_attn")
_DOUBLINGS_PER_FEATURE_UNIT = 1.2
_MOST_LAYERS_TO_COUNT = 1000


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _doublings(short_name: str) -> Callable[[Any], Any]:
    return lambda c: c.log2(short_name) / _DOUBLINGS_PER_FEATURE_UNIT


def layers_per_chunk(layout: Any, layers: int) -> int:
    """In the fullest of the pipeline's pp x vpp chunks."""
    return int(-(-layers // (layout.pp_degree * layout.vpp_degree)))


def _recomputed_layer_counts(values: tuple[int, ...], is_auto: bool, layout: Any, layers: int) -> tuple[int, ...]:
    most = layers_per_chunk(layout, layers)
    if layout.recompute_granularity not in ("full", None):
        return (most,)
    wanted = [-(-most * quarters // 4) for quarters in (4, 3, 2, 1)] if is_auto else values
    return tuple(dict.fromkeys(min(count, most) for count in wanted if count))


AXES = (
    Axis(
        name="mp_degree",
        short_names=("mp", "tp"),
        description="Tensor parallelism.",
        automatic=lambda sizes: divisors(sizes.gpus),
        is_optional=False,
        memory=Memory.SPLITS_LAYERS,
        blame=Blame.VALUE | Blame.USE,
        feature=_doublings("mp"),
        label_place=2,
    ),
    Axis(
        name="sharding_degree",
        short_names=("sharding",),
        description="Data-parallel ranks that share one copy of the ZeRO state.",
        automatic=lambda sizes: divisors(sizes.gpus),
        is_optional=False,
        grid_order=GridOrder.ALWAYS_LARGEST_FIRST,
        blame=Blame.NOTHING,
        # The share of the data parallelism that is sharded.
        feature=lambda c: c.log2("sharding") / (c.log2("sharding") + c.log2("dp")).clip(min=1),
        label_place=7,
    ),
    Axis(
        name="pp_degree",
        short_names=("pp",),
        description="Pipeline stages.",
        automatic=lambda sizes: divisors(sizes.gpus),
        is_optional=False,
        grid_order=GridOrder.ALWAYS_LARGEST_FIRST,
        memory=Memory.SPLITS_LAYERS,
        blame=Blame.VALUE | Blame.USE,
        feature=_doublings("pp"),
        label_place=3,
    ),
    Axis(
        name="dp_degree",
        short_names=("dp",),
        description="Data-parallel replicas. dp x sharding x mp x pp x cp is the GPU count.",
        automatic=lambda sizes: divisors(sizes.gpus),
        is_optional=False,
        grid_order=GridOrder.SMALLEST_FIRST,
        blame=Blame.NOTHING,
        # It follows from the other degrees.
        feature=None,
        label_place=1,
    ),
    Axis(
        name="cp_degree",
        short_names=("cp",),
        description="Context parallelism.",
        automatic=lambda sizes: divisors(sizes.gpus),
        blame=Blame.USE,
        feature=_doublings("cp"),
        label_place=5,
    ),
    Axis(
        name="ep_degree",
        short_names=("ep",),
        description="Expert parallelism; it reuses the data-parallel ranks.",
        automatic=lambda sizes: divisors(sizes.experts),
        blame=Blame.USE,
        feature=_doublings("ep"),
        label_place=6,
    ),
    Axis(
        name="sequence_parallel",
        short_names=("sp",),
        description="Tensor-parallel ranks also split the sequence.",
        kind=SWITCH,
        neutral=False,
        needs="mp_degree",
        inert_reason="sequence parallelism has no effect at mp 1, so it is written false",
        grid_order=GridOrder.ALWAYS_LARGEST_FIRST,
        blame=Blame.USE,
        feature=lambda c: c.sp * (c.mp > 1),
        label_place=10,
    ),
    Axis(
        name="sharding_stage",
        short_names=("stage",),
        description="ZeRO stage.",
        kind=whole_numbers(0, 3),
        automatic=lambda sizes: (1, 2, 3),
        neutral=0,
        is_optional=False,
        needs="sharding_degree",
        inert_reason="the stage has no effect without sharding, so only the lowest is kept",
        inert_value=min,
        memory=Memory.SHRINKS,
        feature=lambda c: (c.stage - 1).clip(min=0) / 2,
        label=lambda layout: f"stage{layout.sharding_stage}",
        label_place=8,
    ),
    Axis(
        name="micro_batch_size",
        short_names=("mbs",),
        description="Sequences per forward pass and rank.",
        automatic=lambda sizes: divisors(sizes.global_batch_size),
        is_optional=False,
        grid_order=GridOrder.SMALLEST_FIRST,
        memory=Memory.GROWS,
        feature=_doublings("mbs"),
        label=lambda layout: f"mbs{layout.micro_batch_size}",
        label_place=9,
    ),
    Axis(
        name="vpp_degree",
        short_names=("vpp",),
        description="Virtual pipeline stages per rank (interleaving).",
        automatic=lambda sizes: {*divisors(sizes.layers), *divisors(sizes.rounded_layers)},
        is_optional=False,
        grid_order=GridOrder.SMALLEST_FIRST,
        # Interleaving keeps more activations than none does, but the excess falls again as vpp grows.
        memory=Memory.LEAST_WHEN_NEUTRAL,
        blame=Blame.USE,
        feature=_doublings("vpp"),
        label_place=4,
    ),
    Axis(
        name="use_recompute",
        short_names=("recompute",),
        description="Activations are computed again in the backward pass instead of being kept.",
        kind=SWITCH,
        neutral=False,
        is_optional=False,
        memory=Memory.SHRINKS,
        # The granularity's number is 0 without recompute, so its blame and its feature cover this axis too.
        blame=Blame.NOTHING,
        feature=None,
        label=lambda layout: f"recompute={layout.recompute_granularity or 'on'}" if layout.use_recompute else "",
        label_place=11,
    ),
    Axis(
        name="recompute_granularity",
        short_names=("granularity",),
        description="What is recomputed: the whole layer, its attention block, or the attention's core.",
        kind=one_of(*GRANULARITIES),
        neutral="full",
        is_optional=False,
        needs="use_recompute",
        inert_reason="the granularity has no effect without recompute, so it is written full",
        memory=Memory.SHRINKS,
        feature=lambda c: c.granularity / 3 * c.recomputed_share,
        label=lambda layout: "",
    ),
    Axis(
        name="offload",
        short_names=("offload",),
        description="What is kept in host memory: nothing, the optimizer's state, or the weights as well.",
        kind=one_of("all", "optimizer", "none"),
        neutral="none",
        yields_its_name=True,
        # It saves GPU memory but costs host memory, so running out of memory with it says nothing of other values.
        memory=Memory.UNKNOWN,
        blame=Blame.VALUE | Blame.USE,
        feature=lambda c: c.offload_level,
        label_place=13,
    ),
    Axis(
        name="recompute_layers",
        short_names=("recompute_layers",),
        description="How many layers of each stage full recompute covers; of each virtual stage, with interleaving.",
        # A layout without recompute is written with 0.
        kind=whole_numbers(0, MAX_WHOLE_NUMBER),
        automatic=lambda sizes: range(1, min(sizes.layers, _MOST_LAYERS_TO_COUNT) + 1),
        neutral=0,
        yields_its_name=True,
        needs="use_recompute",
        inert_reason="recompute_layers has no effect without recompute, so it is written 0",
        fitted_values=_recomputed_layer_counts,
        fitting_reason="recompute_layers is from 1 to a stage's layers, and auto takes each quarter of those",
        # `Columns` holds it as a share of the stage's layers, which the granularity's feature includes.
        memory=Memory.SHRINKS,
        feature=None,
        label_place=12,
        label=lambda layout: f"recompute_layers={layout.recompute_layers}" if layout.recompute_layers else "",
    ),
)

AXIS_BY_NAME = {axis.name: axis for axis in AXES}
AXIS_BY_SHORT_NAME = {short_name: axis for axis in AXES for short_name in axis.short_names}
AXES_IN_COLUMN_ORDER = tuple(sorted(AXES, key=lambda axis: axis.is_optional))
"""Paddle's history.csv has a column for each axis that is not optional. The optional ones follow those."""


def built_in_axis(name: str, layout: Any) -> Axis | None:
    """None if the name is that of one of the layout's custom axes or refined ops."""
    return None if name in dict(layout.custom + layout.refined) else AXIS_BY_NAME.get(name)


def is_inert(axis: Axis, layout: Any) -> bool:
    """`layout` is a Candidate, or any object with axis values as attributes."""
    return axis.needs is not None and not AXIS_BY_NAME[axis.needs].is_in_use(getattr(layout, axis.needs))


def effective_value(axis: Axis, layout: Any) -> Any:
    """What the axis amounts to in a layout, however the layout spells it."""
    value = getattr(layout, axis.name)
    return axis.neutral if value is None or is_inert(axis, layout) else value


_FIRST_INNER = AXES.index(AXIS_BY_NAME["use_recompute"])
OUTER_AXES, INNER_AXES = AXES[:_FIRST_INNER], AXES[_FIRST_INNER:]
"""Rules seldom concern the inner axes, so enumeration combines those only once."""
