"""Short texts for layouts and figures."""

from collections.abc import Mapping
from typing import Any

from raytuner.config.schema import AXES, OPTIONAL_AXES

_NOT_AXES = ("estimated_dp_degree", "num_gpus", "nodes")
ENDINGS = {"steady": "ended once steady", "slow": "stopped as slower", "time_limit": "ended at the time limit"}
MEMORY_SOURCES = {"nvml": "GPU", "rss": "resident", "trainer": "reported"}


def layout_label(axes: Mapping[str, Any]) -> str:
    """Such as `dp2 mp2 sharding2 stage1 mbs4 recompute=full`. Degrees of 1 and features that are off are left out."""
    parts = [
        f"{n}{axes[f'{n}_degree']}" for n in ("dp", "mp", "pp", "vpp", "cp", "ep") if (axes.get(f"{n}_degree") or 1) > 1
    ]
    if axes["sharding_degree"] > 1:
        parts.append(f"sharding{axes['sharding_degree']} stage{axes['sharding_stage']}")
    parts.append(f"mbs{axes['micro_batch_size']}")
    if axes.get("sequence_parallel"):
        parts.append("sp")
    if axes["use_recompute"]:
        parts.append(f"recompute={axes['recompute_granularity'] or 'on'}")
    extras = {name: value for name, value in axes.items() if name not in (*AXES, *OPTIONAL_AXES, *_NOT_AXES)}
    return " ".join(parts + [f"{name}={value}" for name, value in extras.items() if value is not None])


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.1f}".removesuffix(".0") if abs(value) >= 1000 else f"{value:.5g}"


def spread(measurements: list[float]) -> str:
    if len(measurements) < 2:
        return ""
    return f"spread {figure(min(measurements))} to {figure(max(measurements))} in {len(measurements)} runs"


def with_spread(mean: float | None, measurements: list[float]) -> str:
    return f"{figure(mean)} ({spread(measurements)})" if mean is not None and len(measurements) > 1 else figure(mean)


def memory(mib: float | None) -> str:
    if mib is None:
        return ""
    return f"{mib / 1024:,.1f} GiB" if mib >= 2048 else f"{mib:,.0f} MiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)
