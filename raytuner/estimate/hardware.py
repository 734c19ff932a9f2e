"""Nominal specifications of common GPUs, from their makers' data sheets. The job's keys override them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from raytuner.core.cluster import LOGICAL_GPU_NAME, Cluster


class _DataSheet(NamedTuple):
    tflops: float
    """Dense bf16."""
    memory_gib: float | None
    memory_gb_s: float
    intra_node_gb_s: float
    """In one direction."""
    inter_node_gb_s: float
    """Per GPU, with the network that such nodes usually have."""
    has_fp8: bool = False
    nvlink_domain: int | None = None


# The first match counts.
_GPUS = {
    r"gb300": _DataSheet(2500, 277, 8000, 900, 100, True, 72),
    r"b300": _DataSheet(2250, 268, 8000, 900, 100, True),
    r"gb200": _DataSheet(2500, 185, 8000, 900, 50, True, 72),
    r"b200": _DataSheet(2250, 180, 8000, 900, 50, True),
    r"gh200.*144": _DataSheet(989, 141, 4900, 450, 25, True),
    r"gh200": _DataSheet(989, 96, 4000, 450, 25, True),
    r"h200.*nvl": _DataSheet(835, 141, 4800, 64, 25, True),
    r"h200": _DataSheet(989, 141, 4800, 450, 50, True),
    r"h20.?3e": _DataSheet(148, 141, 4800, 450, 25, True),
    r"h20\b": _DataSheet(148, 96, 4000, 450, 25, True),
    r"h[18]00.*nvl": _DataSheet(835, 94, 3900, 64, 25, True),
    r"h[18]00.*pcie": _DataSheet(756, 80, 2000, 64, 25, True),
    r"h100": _DataSheet(989, 80, 3350, 450, 50, True),
    r"h800": _DataSheet(989, 80, 3350, 200, 50, True),
    r"a[18]00.*(pcie.*40 ?g|40 ?g.*pcie)": _DataSheet(312, 40, 1555, 32, 12.5),
    r"a[18]00\b.*pcie": _DataSheet(312, 80, 1935, 32, 12.5),
    r"a100\b.*40 ?g": _DataSheet(312, 40, 1555, 300, 25),
    r"a100\b": _DataSheet(312, 80, 2039, 300, 25),
    r"a800": _DataSheet(312, 80, 2039, 200, 25),
    r"v100.*pcie": _DataSheet(112, 32, 900, 16, 12.5),
    r"v100": _DataSheet(125, 32, 900, 150, 12.5),
    r"l40s": _DataSheet(362, 48, 864, 32, 12.5, True),
    r"l40\b": _DataSheet(181, 48, 864, 32, 12.5, True),
    r"l20\b": _DataSheet(119.5, 48, 864, 32, 12.5, True),
    r"l4\b": _DataSheet(121, 24, 300, 32, 3, True),
    r"a40\b": _DataSheet(150, 48, 696, 32, 12.5),
    r"pro.?6000": _DataSheet(500, 96, 1600, 64, 12.5, True),
    r"6000.?ada": _DataSheet(364, 48, 960, 32, 3, True),
    r"a6000": _DataSheet(155, 48, 768, 32, 3),
    r"a10g\b": _DataSheet(70, 24, 600, 32, 3),
    r"a10\b": _DataSheet(125, 24, 600, 32, 3),
    r"t4\b": _DataSheet(65, 16, 320, 16, 3),
    r"5090": _DataSheet(209, 32, 1792, 64, 3, True),
    r"4090": _DataSheet(165, 24, 1008, 32, 3, True),
    r"3090": _DataSheet(71, 24, 936, 32, 3),
    r"mi355x": _DataSheet(2500, 288, 8000, 538, 50, True),
    r"mi325x": _DataSheet(1307, 256, 6000, 448, 50, True),
    r"mi300x": _DataSheet(1307, 192, 5300, 448, 50, True),
    # A trainer sees each of its two dies as a GPU.
    r"mi250x": _DataSheet(191.5, 64, 1638, 100, 12.5),
}
# Long runs of large matrix products reach this share of the data sheet's speed, mostly for want of power.
# The values are rounded from the measurements in Stas Bekman's Machine Learning Engineering book.
_SUSTAINED_SHARES = {r"b[23]00": 0.65, r"h[128]00": 0.8, r"mi300x": 0.48, r"mi3[25]5x": 0.56, r"": 0.85}
_COMPUTE_CAPABILITIES = {
    r"v100": 7.0,
    r"t4\b": 7.5,
    r"a[18]00\b": 8.0,
    r"a40\b|a6000|a10g?\b|3090": 8.6,
    r"l40|l20\b|l4\b|6000.?ada|4090": 8.9,
    r"h[128]00|h20\b|h20.?3e": 9.0,
    r"b[23]00": 10.0,
    r"pro.?6000|5090": 12.0,
}
_UNKNOWN = _DataSheet(312, None, 2039, 150, 25, True)
_LOGICAL = _DataSheet(0.1, None, 10, 1, 1)


@dataclass(frozen=True)
class Hardware:
    flop_s: float
    memory_mib: float | None
    memory_bytes_s: float
    intra_node_bytes_s: float
    inter_node_bytes_s: float
    is_known: bool
    has_fp8: bool = False
    """It multiplies in fp8 at twice the speed of bf16."""
    nvlink_domain: int | None = None
    sustained_share: float = 0.85
    """Of `flop_s`, in matrix products of the best shape."""


def hardware_of(cluster: Cluster) -> Hardware:
    name = _plain(cluster.gpu_name)
    listed = next((specs for pattern, specs in _GPUS.items() if re.search(pattern, name)), None)
    sheet = listed or (_LOGICAL if cluster.gpu_name == LOGICAL_GPU_NAME else _UNKNOWN)
    # The size in the name of a Grace Hopper chip, as in "GH200 480GB", is that of its host memory.
    size_in_name = None if "gh200" in name else re.search(r"(\d+) ?gi?b\b", name)
    size_gib = cluster.gpu_memory_gib or (float(size_in_name[1]) if size_in_name else sheet.memory_gib)
    return Hardware(
        flop_s=(cluster.gpu_tflops or sheet.tflops) * 1e12,
        memory_mib=size_gib * 1024 if size_gib else None,
        memory_bytes_s=(cluster.gpu_memory_gb_s or sheet.memory_gb_s) * 1e9,
        intra_node_bytes_s=(cluster.intra_node_gb_s or sheet.intra_node_gb_s) * 1e9,
        inter_node_bytes_s=(cluster.inter_node_gb_s or sheet.inter_node_gb_s) * 1e9,
        is_known=listed is not None or cluster.gpu_tflops is not None,
        has_fp8=sheet.has_fp8,
        nvlink_domain=cluster.nvlink_domain or sheet.nvlink_domain,
        sustained_share=next(share for pattern, share in _SUSTAINED_SHARES.items() if re.search(pattern, name)),
    )


def compute_capability(gpu_name: str | None) -> float | None:
    return next(
        (value for pattern, value in _COMPUTE_CAPABILITIES.items() if re.search(pattern, _plain(gpu_name))), None
    )


def _plain(gpu_name: str | None) -> str:
    return (gpu_name or "").lower().replace("_", "-")
