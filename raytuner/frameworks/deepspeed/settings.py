"""The speed settings in DeepSpeed's JSON file, whichever trainer passes it on."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from raytuner.frameworks import Invocation, Option, Setting
from raytuner.frameworks.deepspeed.config import section_of

_LARGE_PREFETCH = {"stage3_prefetch_bucket_size": 500_000_000, "stage3_param_persistence_threshold": 1_000_000}
_SHARDED, _AT_STAGE_3 = "sharding > 1 and stage", "sharding > 1 and stage == 3"


def zero_settings(
    call: Invocation, config: Mapping[str, Any], edited: Callable[[Invocation], MutableMapping[str, Any]]
) -> Iterator[Setting]:
    """`edited` gives the keys of a trial's own copy of the file."""
    zero = section_of(config, "zero_optimization")

    def writer(keys_of: Callable[[Any], Mapping[str, Any]]) -> Callable[[Invocation, Any], None]:
        def write(call: Invocation, value: Any) -> None:
            config = edited(call)
            config["zero_optimization"] = {**section_of(config, "zero_optimization"), **keys_of(value)}

        return write

    yield Setting(
        "overlap_comm",
        zero.get("overlap_comm") is True,
        [Option(False), Option(True, speed=1.05)],
        writer(lambda value: {"overlap_comm": value}),
        # Stage 3 overlaps unless it is told not to.
        where=_SHARDED if "overlap_comm" in zero else f"{_SHARDED} < 3",
    )
    sizes = [zero.get(key, 0) for key in ("reduce_bucket_size", "stage3_prefetch_bucket_size")]
    bucket, prefetch = (isinstance(size, int | float) and size >= 2e8 for size in sizes)
    yield Setting(
        "large_buckets",
        bucket or "reduce_bucket_size" not in zero,
        [Option(False), Option(True, speed=1.03)],
        writer(lambda is_large: {"reduce_bucket_size": 500_000_000 if is_large else 50_000_000}),
        where=_SHARDED,
    )
    yield Setting(
        "large_prefetch",
        prefetch,
        [Option(False), Option(True, speed=1.05)],
        writer(lambda is_large: {key: size // (1 if is_large else 10) for key, size in _LARGE_PREFETCH.items()}),
        where=_AT_STAGE_3,
    )
    if (call.job.nodes or 1) > 1:
        yield Setting(
            "node_local_weights",
            zero.get("zero_hpz_partition_size", 1) != 1,
            [Option(False), Option(True, speed=1.15)],
            writer(lambda value: {"zero_hpz_partition_size": call.job.gpus_per_node if value else 1}),
            where=_AT_STAGE_3,
        )
