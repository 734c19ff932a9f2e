"""One job on clusters of several sizes, and what would make it fit where nothing does."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from raytuner.build import JobParts, search_engine
from raytuner.core.errors import InputError, counted, logger
from raytuner.report.sizing_view import Size, best_size

_MOST_DOUBLINGS = 7
_SHORTEST_SEQUENCE = 256
_USUAL_LORA_RANK = 16


def size_of(parts: JobParts, nodes: int) -> Size:
    """The global batch stays the job's. Its current layout is of one size only, and is left out."""
    try:
        with _no_warnings():
            return best_size(search_engine(parts.changed(nodes=nodes, current_layout={})))
    except InputError as error:
        problem = str(error).removeprefix(f"{parts.file}: ")
        return Size(nodes, nodes * parts.ranks.per_node, problem=problem)


def ways_to_fit(parts: JobParts, nodes: int) -> Iterator[str]:
    """Each change that by itself gives a layout which should fit on so many nodes."""

    def fits(model: dict[str, Any] | None = None, **keys: Any) -> bool:
        return size_of(parts.changed(model, **keys), nodes).should_fit

    job, keys, framework, trainer = parts.job, parts.job.model_cfg, parts.framework, parts.space.trainer
    # A trainer that may shard in ways of its own gives no ground for buying nodes.
    knows_state = trainer.is_known or trainer.follows_the_job or "sharding_stage" in parts.builder.passed_names
    larger = [nodes * 2**n for n in range(1, _MOST_DOUBLINGS + 1) if knows_state]
    if more := _first(larger, lambda n: size_of(parts, n).should_fit):
        yield f"more GPUs: {counted(more, 'node')}"
    for axis, name in (("use_recompute", "recompute"), ("offload", "offload")):
        may_be_added = (framework is None or axis in framework.axes) and axis not in job.custom_search_dim
        if may_be_added and getattr(job, axis) != "auto" and fits(None, **{axis: "auto"}):
            yield f"{name}: set `{axis}: auto`"
    lora = {"lora_rank": keys.lora_rank or _USUAL_LORA_RANK}
    if not keys.lora_rank and fits(lora):
        yield f"LoRA: of rank {_USUAL_LORA_RANK}, for example"
    elif not keys.weight_bits and fits(lora | {"weight_bits": 4}):
        yield "LoRA with the frozen weights in 4 bits (QLoRA)"
    if not keys.fused_loss and not (trainer.is_known and trainer.has_fused_kernels) and fits({"fused_loss": True}):
        yield "fused kernels and a fused loss, such as Liger's"
    lengths = [(keys.tokens_per_sample or 0) >> n for n in range(1, _MOST_DOUBLINGS + 1)]
    lengths = [length for length in lengths if length >= _SHORTEST_SEQUENCE]
    # Where even the shortest does not fit, the others need not be tried.
    if lengths and fits({"seq_length": lengths[-1]}):
        yield f"a shorter sequence: {_first(lengths, lambda length: fits({'seq_length': length})):,} tokens"


def _first(numbers: list[int], holds: Callable[[int], bool]) -> int | None:
    return next(filter(holds, numbers), None)


@contextmanager
def _no_warnings() -> Iterator[None]:
    """Each variant of a job would repeat those of the job itself."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
