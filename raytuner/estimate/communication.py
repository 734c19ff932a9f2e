"""The seconds that each kind of parallelism spends communicating, and how much of that the computation hides."""

from typing import NamedTuple

import numpy as np

from raytuner.estimate.hardware import Hardware
from raytuner.estimate.layer import Layer, micro_batch_tokens
from raytuner.estimate.partition import expert_sharding_ranks, expert_tensor_ranks, sharding_ranks, zero_stage
from raytuner.model.description import Model
from raytuner.space.columns import Columns

SHARE_OF_BANDWIDTH = 0.7
INTRA_NODE_LATENCY_S = 5e-6
_INTER_NODE_LATENCY_S = 2e-5

_BUCKET_BYTES = 1e8
_EXPOSED_DESPITE_OVERLAP = 0.2
"""The first and the last transfer have nothing to hide behind, and all of them take cores from the computation."""
_EXPOSED_DESPITE_SLICING = 0.3
"""A collective that its own matrix waits for is overlapped slice by slice, which hides less."""
_EXPOSED_BY_DISPATCH_KERNELS = 0.45
"""Kernels, not copy engines, move the experts' tokens. They hold a sixth of the cores and share the memory's bandwidth,
and a layer's forward and backward halves are too unequal to cover each other's transfers.
"""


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
        """An all-gather or reduce-scatter among ranks `stride` apart. The third value is its latency."""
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
        """Every rank sends its tokens to ranks at random. Up to `copies` of a token go to a rank or a node as one."""
        on_node = np.clip(self._per_node / stride, 1, ranks)
        nodes, copies = ranks / on_node, np.maximum(copies, 1)
        ranks_reached, nodes_reached = (count * (1 - (1 - 1 / count) ** copies) for count in (ranks, nodes))
        within = payload_bytes / copies * ranks_reached * (1 - 1 / on_node) / self._intra_bytes_s
        # In DeepEP's own measurements, the tokens for a rank's own node take as long as those for another, and all
        # together reach the card's nominal speed. So leaving the node costs more than each further node does.
        crossing = np.where(copies > 1, SHARE_OF_BANDWIDTH * (nodes > 1), 1 - 1 / nodes)
        return within, payload_bytes / copies * nodes_reached * crossing / self._inter_bytes_s


class Communication(NamedTuple):
    exposed_s: dict[str, np.ndarray]
    """By term of the step time."""
    hidden_s: np.ndarray


def tensor_collectives(layer: Layer, c: Columns) -> np.ndarray:
    return np.asarray((c.mp > 1) * layer.blocks * (4 + 2 * layer.redone_matmul))


def layer_communication(
    model: Model, layer: Layer, links: Links, c: Columns, matmul_s: np.ndarray, attention_s: np.ndarray
) -> Communication:
    """For one layer and one micro-batch, which compute for the seconds given."""
    trainer, token_bytes = model.trainer, micro_batch_tokens(model, c) * model.value_bytes
    collectives = tensor_collectives(layer, c)
    within, between, latency = (collectives * part for part in links.ring(token_bytes * model.hidden, c.mp, 1))
    is_wide, split = between > 0, expert_tensor_ranks(model, c)
    # Keys and values go round a ring; tokens go to the experts and back, and so do their gradients.
    ring_bytes = (3 + layer.redone_attention) * (c.cp - 1) * token_bytes * layer.key_value_values
    routed_bytes = (4 + 2 * layer.redone_matmul) * token_bytes * layer.routed_values
    experts = links.all_to_all(routed_bytes, c.ep, split, layer.routed_copies * trainer.has_fused_dispatcher)
    if trainer.has_fused_dispatcher:
        # It forwards tokens over NVLink while others are still crossing the network.
        experts = (np.maximum(experts[0] - experts[1], 0), experts[1])
    # The slices of an expert gather each other's tokens.
    slices = links.ring(routed_bytes * split, split, 1)[:2]
    groups = (
        _overlapped(
            {"tensor_intra": within + ~is_wide * latency, "tensor_inter": between + is_wide * latency},
            matmul_s * c.sp * trainer.overlaps_tensor_communication,
            _EXPOSED_DESPITE_SLICING,
        ),
        _overlapped(
            {"context": sum(links.neighbours(ring_bytes, c.cp, c.mp), np.zeros(len(c)))},
            attention_s * trainer.overlaps_context_communication,
        ),
        _overlapped(
            {"expert_intra": experts[0] + slices[0], "expert_inter": experts[1] + slices[1]},
            (matmul_s + attention_s) * trainer.overlaps_expert_communication,
            _EXPOSED_BY_DISPATCH_KERNELS,
        ),
    )
    exposed = {name: seconds for group in groups for name, seconds in group.exposed_s.items()}
    return Communication(exposed, np.sum([group.hidden_s for group in groups], axis=0))


def pipeline_communication(model: Model, links: Links, c: Columns, busy_s: np.ndarray) -> Communication:
    """For one micro-batch, which a stage computes in `busy_s`."""
    sent_bytes = 2 * c.vpp * micro_batch_tokens(model, c) * model.hidden * model.value_bytes / c.mp
    within, between = links.neighbours(sent_bytes, c.pp, c.gpus // c.pp)
    beside_s = busy_s * (c.vpp > 1) * model.trainer.overlaps_pipeline_sends
    return _overlapped({"pipeline_intra": within, "pipeline_inter": between}, beside_s)


def data_parallel_communication(
    model: Model,
    links: Links,
    c: Columns,
    parameters: tuple[np.ndarray, np.ndarray],
    layers: np.ndarray,
    busy_s: np.ndarray,
) -> Communication:
    """For a whole step. A stage has these dense and expert `parameters`, and computes a micro-batch in `busy_s`."""
    stage, trainer = zero_stage(model, c), model.trainer
    # From stage 2 every micro-batch scatters its gradients; at stage 3 it also gathers the weights twice.
    reduces_once = (stage < 2) | trainer.accumulates_whole_gradients | (c.pp > 1)
    scatters, gathers = np.where(reduces_once, 1, c.micro_batches), np.where(stage >= 3, 2 * c.micro_batches, 1)
    gathered_bytes = model.value_bytes * np.where(stage >= 3, 1, model.trained_share)
    expert_stride = expert_tensor_ranks(model, c) * c.ep
    groups = [(parameters[0], sharding_ranks(model, c), c.mp)]
    groups += [(parameters[1], expert_sharding_ranks(model, c), expert_stride)] * bool(parameters[1].any())
    # Trainers implement sharding and replication apart and overlap them differently, so each is a term of its own.
    seconds = {f"{name}_{part}": np.zeros(len(c)) for name in ("shard", "replica") for part in ("transfer", "latency")}
    for count, sharded, stride in groups:
        replicas = np.maximum(c.gpus / c.pp / stride / sharded, 1)
        shard_bytes = count * (scatters * model.gradient_bytes + gathers * gathered_bytes)
        replica_bytes = 2 * count * model.gradient_bytes / sharded
        # FSDP sends a layer at a time.
        shard_messages = np.where(stage >= 2, layers * (scatters + gathers), shard_bytes / _BUCKET_BYTES)
        for name, payload, messages, ranks, apart in (
            ("shard", shard_bytes, shard_messages, sharded, stride),
            ("replica", replica_bytes, replica_bytes / _BUCKET_BYTES, replicas, stride * sharded),
        ):
            within, between, latency = links.ring(payload, ranks, apart)
            seconds[f"{name}_transfer"] += within + between
            seconds[f"{name}_latency"] += latency * np.maximum(messages, 1)
    # What is sent once a step can hide only behind one micro-batch, or one round of them under interleaving.
    once = trainer.overlaps_gradients * np.where(c.vpp > 1, c.pp, 1)
    return _overlapped(
        seconds, busy_s * np.where(stage >= 2, np.where(reduces_once & (stage == 2), 1, c.micro_batches), once)
    )


def _overlapped(
    seconds: dict[str, np.ndarray], beside_s: np.ndarray, exposed_share: float = _EXPOSED_DESPITE_OVERLAP
) -> Communication:
    """Communication that runs beside so many seconds of computation."""
    total = np.sum([*seconds.values()], axis=0)
    hidden = np.minimum(total, beside_s) * (1 - exposed_share)
    exposed = 1 - hidden / np.maximum(total, 1e-12)
    return Communication({name: part * exposed for name, part in seconds.items()}, hidden)
