"""How long collectives take on a cluster's links, at nominal speeds."""

import numpy as np

from raytuner.estimate.hardware import Hardware
from raytuner.space.columns import Columns

SHARE_OF_BANDWIDTH = 0.7
INTRA_NODE_LATENCY_S = 5e-6
_INTER_NODE_LATENCY_S = 2e-5


class Links:
    """Ranks are numbered tensor-parallel first, then context, data and pipeline.

    A node, here, is all the GPUs that share NVLink. Each method gives seconds within nodes, and then between them.
    """

    def __init__(self, hardware: Hardware, c: Columns) -> None:
        self._intra_bytes_s = hardware.intra_node_bytes_s * SHARE_OF_BANDWIDTH
        self._inter_bytes_s = hardware.inter_node_bytes_s * SHARE_OF_BANDWIDTH
        # A job that is larger than one NVLink domain takes an equal number of hosts in each.
        per_host = c.gpus / c.nodes
        domains = np.ceil(c.nodes / np.maximum((hardware.nvlink_domain or 1) // per_host, 1))
        self._per_node = np.where(
            c.nodes % domains == 0, c.gpus / domains, per_host * 2 ** np.floor(np.log2(c.nodes / domains))
        )

    def ring(self, payload_bytes: np.ndarray, ranks: np.ndarray, stride: np.ndarray | int) -> tuple[np.ndarray, ...]:
        """An all-gather or reduce-scatter among ranks `stride` apart. The third figure is its latency."""
        crosses = (ranks > 1) & (ranks * stride > self._per_node)
        on_node = np.clip(self._per_node / stride, 1, ranks)
        sent = payload_bytes * (ranks - 1) / ranks
        within = (on_node > 1) * sent / self._intra_bytes_s
        # The group's ranks on a node pool their network cards.
        between = crosses * sent / (self._inter_bytes_s * on_node)
        nodes = ranks / on_node
        return within, between, (ranks - nodes) * INTRA_NODE_LATENCY_S + (nodes - 1) * _INTER_NODE_LATENCY_S

    def neighbours(self, payload_bytes: np.ndarray, ranks: np.ndarray, stride: np.ndarray) -> tuple[np.ndarray, ...]:
        """A send to the next rank, at the pace of the slowest hop."""
        crosses, sent = ranks * stride > self._per_node, (ranks > 1) * payload_bytes
        return ~crosses * sent / self._intra_bytes_s, crosses * sent / self._inter_bytes_s

    def all_to_all(
        self, payload_bytes: np.ndarray, ranks: np.ndarray, stride: np.ndarray, copies: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Every rank sends `copies` of each token to ranks at random. A token crosses the network once per node."""
        on_node = np.clip(self._per_node / stride, 1, ranks)
        nodes, copies = ranks / on_node, np.maximum(copies, 1)
        other_nodes_reached = (nodes - 1) * (1 - (1 - 1 / nodes) ** copies)
        within = payload_bytes * (on_node - 1) / on_node / self._intra_bytes_s
        return within, payload_bytes / copies * other_nodes_reached / self._inter_bytes_s
