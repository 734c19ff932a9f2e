"""The values of each axis, in grid order."""

from math import isqrt
from typing import Any

from raytuner.config.fields import Range, Selector
from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape, performance_order
from raytuner.config.values import GRANULARITIES

SHORT_NAMES = {
    "dp": "dp_degree",
    "mp": "mp_degree",
    "tp": "mp_degree",
    "pp": "pp_degree",
    "vpp": "vpp_degree",
    "cp": "cp_degree",
    "ep": "ep_degree",
    "sharding": "sharding_degree",
    "stage": "sharding_stage",
    "mbs": "micro_batch_size",
    "recompute": "use_recompute",
    "granularity": "recompute_granularity",
    "sp": "sequence_parallel",
}


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _numbers(selector: Selector, automatic: list[int], descending: bool) -> tuple[int, ...]:
    if isinstance(selector, Range):
        chosen = [value for value in automatic if selector.min <= value <= selector.max] or [selector.min]
    else:
        chosen = automatic if selector == "auto" else list(selector or (1,))
    return tuple(sorted(chosen, reverse=descending))


def _words(selector: Selector, memory_order: tuple[Any, ...], for_speed: bool) -> tuple[Any, ...]:
    if selector == "auto":
        return memory_order[::-1] if for_speed else memory_order
    return selector if isinstance(selector, tuple) else (None,)


def axis_values(job: Job) -> dict[str, tuple[Any, ...]]:
    """The built-in axes, outermost loop first. An unused optional axis has the one value None."""
    nodes, gpus_per_node = cluster_shape(job)
    degrees = divisors(nodes * gpus_per_node)
    model = job.model_cfg
    for_speed = performance_order(job)
    stages = [0, 1, 2, 3] if isinstance(job.sharding_stage, Range) else [1, 2, 3]
    experts = divisors(model.num_experts or 1)
    may_recompute = job.use_recompute == "auto" or job.use_recompute not in (None, (False,))
    granularities = _words(job.recompute_granularity, GRANULARITIES, for_speed)
    return {
        "mp_degree": _numbers(job.mp_degree, degrees, not for_speed),
        "sharding_degree": _numbers(job.sharding_degree, degrees, True),
        "pp_degree": _numbers(job.pp_degree, degrees, True),
        "dp_degree": _numbers(job.dp_degree, degrees, for_speed),
        "cp_degree": _numbers(job.cp_degree, degrees, not for_speed) if job.cp_degree else (None,),
        "ep_degree": _numbers(job.ep_degree, experts, not for_speed) if job.ep_degree else (None,),
        "sequence_parallel": _words(job.sequence_parallel, (True, False), False),
        "sharding_stage": _numbers(job.sharding_stage, stages, not for_speed),
        "micro_batch_size": _numbers(job.micro_batch_size, divisors(model.global_batch_size or 1), for_speed),
        "vpp_degree": _numbers(job.vpp_degree, divisors(model.num_layers), for_speed),
        "use_recompute": _words(job.use_recompute, (True, False), for_speed),
        "recompute_granularity": granularities if may_recompute else granularities[:1],
    }


def refined_ladder(ops: tuple[str, ...], layers_per_stage: int) -> list[tuple[tuple[str, int], ...]]:
    """Exempt one more layer at each step; an op starts only when the one before it is full."""
    return [
        tuple((op, min(max(step - i * layers_per_stage, 0), layers_per_stage)) for i, op in enumerate(ops))
        for step in range(len(ops) * layers_per_stage + 1)
    ]
