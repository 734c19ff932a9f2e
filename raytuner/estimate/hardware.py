"""Nominal figures of common GPUs, from their makers' data sheets. The job's keys override them."""

import re
from dataclasses import dataclass

from raytuner.core.cluster import LOGICAL_GPU_NAME, Cluster

# Dense bf16 TFLOP/s, memory GiB, memory GB/s, then GB/s in one direction within a node and between nodes.
# The last is per GPU, with the network that such nodes usually have. The first match counts.
_GPUS = {
    r"g?b300": (2250, 268, 8000, 900, 100),
    r"g?b200": (2250, 180, 8000, 900, 50),
    r"gh200": (989, 96, 4000, 450, 25),
    r"h200": (989, 141, 4800, 450, 50),
    r"h20\b": (148, 96, 4000, 450, 25),
    r"h100.*nvl": (835, 94, 3900, 64, 25),
    r"h[18]00.*pcie": (756, 80, 2000, 64, 25),
    r"h100": (989, 80, 3350, 450, 50),
    r"h800": (989, 80, 3350, 200, 50),
    r"a100.*pcie": (312, 80, 1935, 32, 12.5),
    r"a100\b": (312, 80, 2039, 300, 25),
    r"a800": (312, 80, 2039, 200, 25),
    r"v100": (125, 32, 900, 150, 12.5),
    r"l40s": (362, 48, 864, 32, 12.5),
    r"l40\b": (181, 48, 864, 32, 12.5),
    r"l4\b": (121, 24, 300, 32, 3),
    r"a40\b": (150, 48, 696, 32, 12.5),
    r"a6000": (155, 48, 768, 32, 3),
    r"a10g?\b": (125, 24, 600, 32, 3),
    r"t4\b": (65, 16, 320, 16, 3),
    r"5090": (209, 32, 1792, 64, 3),
    r"4090": (165, 24, 1008, 32, 3),
    r"3090": (71, 24, 936, 32, 3),
    r"mi300x": (1307, 192, 5300, 448, 50),
}
_UNKNOWN = (312, None, 2039, 150, 25)
_LOGICAL = (0.1, None, 10, 1, 1)


@dataclass(frozen=True)
class Hardware:
    flop_s: float
    memory_mib: float | None
    memory_bytes_s: float
    intra_node_bytes_s: float
    inter_node_bytes_s: float
    is_known: bool


def hardware_of(cluster: Cluster) -> Hardware:
    name = (cluster.gpu_name or "").lower().replace("_", "-")
    listed = next((figures for pattern, figures in _GPUS.items() if re.search(pattern, name)), None)
    tflops, memory_gib, memory_gb_s, intra_gb_s, inter_gb_s = listed or (
        _LOGICAL if cluster.gpu_name == LOGICAL_GPU_NAME else _UNKNOWN
    )
    size_in_name = re.search(r"(\d+) ?gi?b", name)
    size_gib = cluster.gpu_memory_gib or (float(size_in_name[1]) if size_in_name else memory_gib)
    return Hardware(
        flop_s=(cluster.gpu_tflops or tflops) * 1e12,
        memory_mib=size_gib * 1024 if size_gib else None,
        memory_bytes_s=(cluster.gpu_memory_gb_s or memory_gb_s) * 1e9,
        intra_node_bytes_s=(cluster.intra_node_gb_s or intra_gb_s) * 1e9,
        inter_node_bytes_s=(cluster.inter_node_gb_s or inter_gb_s) * 1e9,
        is_known=listed is not None or cluster.gpu_tflops is not None,
    )
