"""Rules that leave out of `auto` the kinds of layout that seldom win. They never touch a value that a job lists."""

from collections.abc import Callable
from typing import NamedTuple

from raytuner.core.candidate import Candidate
from raytuner.job.settings import SpaceSettings
from raytuner.space.rules import Rule

MILD, STRICT = 1, 2
_FEWEST_CONTEXT_TOKENS = {MILD: 1024, STRICT: 4096}
_WIDEST_MP = {MILD: 16, STRICT: 8}
_MOST_MICRO_BATCH_TOKENS = 32_768


class _Narrowing(NamedTuple):
    axis: str
    """It applies only where this axis is auto."""
    reason: str
    holds: Callable[[Candidate], bool]
    level: str | None = None
    """The last axis that it reads, if that is not `axis`."""


def narrowing_rules(settings: SpaceSettings, strength: int) -> list[Rule]:
    chosen = _mild(settings, strength) + (_strict(settings) if strength == STRICT else [])
    return [
        Rule(f"narrow_{each.axis}", f"{each.reason} (narrow_auto)", each.holds, each.level or each.axis)
        for each in chosen
        if settings.axes.selectors[each.axis] == "auto"
    ]


def is_selective_recompute_idle(settings: SpaceSettings) -> bool:
    """Whether the granularity core_attn frees nothing."""
    return bool(settings.model.stated["flash_attention"]) and settings.trainer.selectively_recomputed <= {
        "attention_core"
    }


def _mild(settings: SpaceSettings, strength: int) -> list[_Narrowing]:
    tokens, fewest = settings.model.stated.get("seq_length"), _FEWEST_CONTEXT_TOKENS[strength]
    node, is_idle = settings.cluster.gpus_per_node, is_selective_recompute_idle(settings)
    widest = max(_WIDEST_MP[strength], node)
    return [
        _Narrowing("mp_degree", f"mp is at most {widest}", lambda c: c.mp_degree <= widest),
        _Narrowing(
            "cp_degree",
            f"cp leaves each rank at least {fewest:,} tokens of a sequence",
            lambda c: c.cp_degree == 1 or not tokens or tokens >= fewest * (c.cp_degree or 1),
        ),
        _Narrowing(
            "sequence_parallel",
            "mp above 1 goes with sequence parallelism",
            lambda c: (
                c.mp_degree == 1 or bool(c.sequence_parallel or (tokens or 0) % (c.mp_degree * (c.cp_degree or 1)))
            ),
        ),
        _Narrowing(
            "sharding_degree",
            "sharding over some of the data-parallel ranks is for stages 2 and 3, and for whole nodes",
            lambda c: (
                1 in (c.dp_degree, c.sharding_degree)
                or (c.sharding_stage > 1 and c.sharding_degree * c.mp_degree * (c.cp_degree or 1) % node == 0)
            ),
            "sharding_stage",
        ),
        _Narrowing(
            "recompute_granularity",
            "flash attention leaves nothing to save by recomputing its core",
            lambda c: not is_idle or c.recompute_granularity != "core_attn",
        ),
        _Narrowing(
            "offload",
            "offload comes only after sharding over all data-parallel ranks",
            lambda c: c.offload == "none" or c.dp_degree == 1,
        ),
    ]


def _strict(settings: SpaceSettings) -> list[_Narrowing]:
    """For a space that is still too large to plan in a second or two."""
    tokens, may_shard = settings.model.tokens, settings.axes.selectors["sharding_degree"] == "auto"
    return [
        _Narrowing(
            "micro_batch_size",
            f"a micro batch above 1 has at most {_MOST_MICRO_BATCH_TOKENS:,} tokens for each GPU of mp x cp",
            lambda c: (
                c.micro_batch_size == 1
                or c.micro_batch_size * tokens <= _MOST_MICRO_BATCH_TOKENS * c.mp_degree * (c.cp_degree or 1)
            ),
        ),
        _Narrowing(
            "dp_degree",
            "data-parallel ranks shard their state",
            lambda c: c.dp_degree == 1 or c.sharding_degree > 1 or not may_shard,
        ),
    ]
