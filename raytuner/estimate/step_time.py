"""Seconds per optimizer step, by part, at nominal hardware speeds."""

import numpy as np

from raytuner.core.model import Model
from raytuner.estimate.hardware import Hardware
from raytuner.estimate.layer import Layer, embedding_parameters, embeddings_per_stage, micro_batch_tokens, stage_layers
from raytuner.space.columns import Columns

# Rules of thumb. Each scales one term, whose true size the trials then teach.
_MATMUL_SHARE_OF_PEAK = 0.7
_ATTENTION_SHARE_OF_PEAK = 0.45
_SHARE_OF_BANDWIDTH = 0.7
_PASSES_OVER_ACTIVATIONS = 5
_LAUNCH_S_PER_LAYER = 2.5e-3
"""Some 125 operators for a layer's forward and backward pass, at 20 microseconds of host time each."""
_LAUNCH_S_PER_COLLECTIVE = 3e-5
_INTRA_NODE_LATENCY_S = 5e-6
_INTER_NODE_LATENCY_S = 2e-5
_HOST_BYTES_S = 25e9
"""About what PCIe carries, and also one GPU's share of the host's memory bandwidth."""
_BUCKET_BYTES = 1e8
_STAGE_WAITS = 10
"""A handover between stages also stops the host, so it costs as much as many waits on the GPU."""

REPEATED_TERMS = {"shard_repeat_traffic": "shard_traffic", "shard_repeat_latency": "shard_latency"}
"""What ZeRO 2 and 3 add for the micro-batches, each with the term of the same links for once per step."""
TERMS = (
    *("matmul", "memory_traffic", "launch", "imbalance", "optimizer"),
    *("tensor_intra", "tensor_inter", "pipeline_intra", "pipeline_inter", "tensor_waits", "pipeline_waits"),
    *("pipeline_ramp", "replica_traffic", "replica_latency", "shard_traffic", "shard_latency"),
    *REPEATED_TERMS,
)


class _Links:
    """Ranks are numbered tensor-parallel first, then context, data and pipeline."""

    def __init__(self, hardware: Hardware, c: Columns) -> None:
        self._hardware = hardware
        self._per_node = c.gpus / c.nodes

    def ring(self, payload_bytes: np.ndarray, ranks: np.ndarray, stride: np.ndarray | int) -> tuple[np.ndarray, ...]:
        """An all-gather or reduce-scatter among ranks `stride` apart: seconds within nodes, between, of latency."""
        crosses = (ranks > 1) & (ranks * stride > self._per_node)
        on_node = np.clip(self._per_node / stride, 1, ranks)
        sent = payload_bytes * (ranks - 1) / ranks / _SHARE_OF_BANDWIDTH
        within = (on_node > 1) * sent / self._hardware.intra_node_bytes_s
        # The group's ranks on a node pool their network cards.
        between = crosses * sent / (self._hardware.inter_node_bytes_s * on_node)
        nodes = ranks / on_node
        return within, between, (ranks - nodes) * _INTRA_NODE_LATENCY_S + (nodes - 1) * _INTER_NODE_LATENCY_S

    def neighbours(self, payload_bytes: np.ndarray, ranks: np.ndarray, stride: np.ndarray) -> tuple[np.ndarray, ...]:
        """A send to the next rank, at the pace of the slowest hop: seconds within nodes, and between them."""
        crosses = ranks * stride > self._per_node
        sent = (ranks > 1) * payload_bytes / _SHARE_OF_BANDWIDTH
        return ~crosses * sent / self._hardware.intra_node_bytes_s, crosses * sent / self._hardware.inter_node_bytes_s


def time_terms_s(model: Model, layer: Layer, hardware: Hardware, c: Columns) -> dict[str, np.ndarray]:
    """Each of TERMS over a whole step. `bubble` is the share of the per-micro-batch terms that is idle time."""
    layers, tokens, embedding = stage_layers(model, c), micro_batch_tokens(model, c), embedding_parameters(model, c)
    links, size, redone = _Links(hardware, c), model.value_bytes, layer.redone_matmul
    slots = c.micro_batches + (c.pp - 1) / c.vpp
    flop_s = hardware.flop_s / (1 if size == 2 else 2)
    bytes_s = hardware.memory_bytes_s * _SHARE_OF_BANDWIDTH
    layer_parameters = layer.dense_parameters + layer.expert_parameters

    matmul = layer.matmul_flop * (3 + redone) / _MATMUL_SHARE_OF_PEAK
    attention = layer.attention_flop * (3.5 + layer.redone_attention) / _ATTENTION_SHARE_OF_PEAK
    head = 6 * embedding * tokens / _MATMUL_SHARE_OF_PEAK / flop_s
    head = head + 20 * tokens * model.vocabulary / c.mp / bytes_s
    # Small shapes lose here: every micro-batch reads all weights and adds to all gradients, and every rank
    # reads whole inputs however thin its slice of the matrix is.
    traffic = layer_parameters * (size * (2 + redone) + 2 * model.gradient_bytes)
    traffic = traffic + tokens * (_PASSES_OVER_ACTIVATIONS * layer.whole_bytes + 12 * size * model.hidden) * (
        1 + redone / 3
    )

    collectives = (c.mp > 1) * layer.blocks * (4 + 2 * redone)
    stream_bytes = tokens * model.hidden * size
    tensor_intra, tensor_inter, latency = (collectives * part for part in links.ring(stream_bytes, c.mp, 1))
    is_wide = tensor_inter > 0
    tensor = [tensor_intra + ~is_wide * latency, tensor_inter + is_wide * latency]
    # Context parallelism passes keys and values round a ring; experts trade tokens there and back.
    context = links.neighbours(
        (3 + layer.redone_attention) * (c.cp - 1) * tokens * layer.key_value_values * size, c.cp, c.mp
    )
    routed_bytes = (4 + 2 * redone) * layer.routed_copies * stream_bytes / c.mp * (c.ep - 1) / c.ep
    tensor = [sum(parts) for parts in zip(tensor, context, links.neighbours(routed_bytes, c.ep, c.mp))]
    launch = _LAUNCH_S_PER_LAYER * (1 + redone / 3) + _LAUNCH_S_PER_COLLECTIVE * (
        collectives + 3 * (c.cp - 1) + 4 * (c.ep > 1) + 3 * (c.stage == 3)
    )
    handover = links.neighbours(2 * c.vpp * stream_bytes / c.mp, c.pp, c.gpus // c.pp)

    parameters = layers * layer_parameters + embedding * embeddings_per_stage(model, c)
    updated = parameters / np.where(c.stage > 0, c.sharding * c.cp, 1)
    state_bytes = updated * (model.optimizer_bytes + model.gradient_bytes)
    # Offloaded weights come over to the GPU for each forward and each backward pass.
    fetched_bytes = (c.offload_level == 2) * 2 * c.micro_batches * updated * (model.layer_weight_bytes or size)
    jitter_s = _INTRA_NODE_LATENCY_S * (1 + np.log2(c.nodes))
    return {
        "matmul": slots * (layers * tokens * (matmul + attention) / flop_s + head / c.pp),
        "memory_traffic": slots * layers * traffic / bytes_s,
        "launch": slots * layers * launch,
        # The last stage also runs the head, unless the trainer gives it fewer layers.
        "imbalance": c.micro_batches * head * (1 - 1 / c.pp),
        "optimizer": 3 * state_bytes / np.where(c.offload_level > 0, _HOST_BYTES_S, bytes_s)
        + fetched_bytes / _HOST_BYTES_S,
        "tensor_intra": slots * layers * tensor[0],
        "tensor_inter": slots * layers * tensor[1],
        "pipeline_intra": slots * (handover[0] + (c.pp > 1) * c.vpp * 4 * _LAUNCH_S_PER_COLLECTIVE),
        "pipeline_inter": slots * handover[1],
        **_data_parallel_s(model, links, c, parameters),
        # A collective waits for its slowest rank, and that wait grows with the number of nodes.
        "tensor_waits": slots * layers * collectives * jitter_s,
        "pipeline_waits": slots * (c.pp > 1) * c.vpp * 2 * _STAGE_WAITS * jitter_s,
        "pipeline_ramp": (c.pp - 1) * 2 * _STAGE_WAITS * jitter_s * c.nodes,
        "bubble": 1 - c.micro_batches / slots,
    }


def _data_parallel_s(model: Model, links: _Links, c: Columns, parameters: np.ndarray) -> dict[str, np.ndarray]:
    gradients, weights = parameters * model.gradient_bytes, parameters * model.value_bytes
    sharded = np.where(c.stage > 0, c.sharding * c.cp, 1)
    replicas = c.dp * c.sharding * c.cp // sharded
    # From stage 2 every micro-batch scatters its gradients; at stage 3 it also gathers the weights twice.
    scatters = np.where(c.stage >= 2, c.micro_batches, 1)
    gathers = np.where(c.stage >= 3, 2 * c.micro_batches, 1)
    seconds = {}
    # Trainers implement sharding and replication apart and overlap them differently, so each is a term of its own.
    for name, payload, ranks, stride in (
        ("shard", gradients + weights, sharded, c.mp),
        ("shard_repeat", (scatters - 1) * gradients + (gathers - 1) * weights, sharded, c.mp),
        ("replica", 2 * gradients / sharded, replicas, c.mp * sharded),
    ):
        within, between, latency = links.ring(payload, ranks, stride)
        seconds[f"{name}_traffic"] = within + between
        seconds[f"{name}_latency"] = latency * np.maximum(payload / _BUCKET_BYTES, payload > 0)
    return seconds


def _overlapped(gpu_s: np.ndarray, launch_s: np.ndarray) -> np.ndarray:
    """The host launches kernels ahead of the GPU, so the slower of the two sets the pace. This is a smooth maximum."""
    return np.asarray(np.sqrt(np.sqrt(np.square(np.square(gpu_s)) + np.square(np.square(launch_s)))))


def log_step_time(multipliers: np.ndarray, terms_s: np.ndarray) -> np.ndarray:
    """[sample, candidate], from multipliers indexed [sample, term] and terms indexed [term, candidate]."""
    busy_s = _overlapped(multipliers[:, :2] @ terms_s[:2], multipliers[:, 2:3] * terms_s[2])
    return np.asarray(np.log(busy_s + multipliers[:, 3:] @ terms_s[3:]))


def time_parts_s(terms_s: np.ndarray, bubble_share: float) -> dict[str, float]:
    """One layout's terms, regrouped into the parts that people are shown."""
    term = dict(zip(TERMS, terms_s))
    per_micro_batch = {
        "compute": term["matmul"],
        "small_shapes": _overlapped(term["matmul"] + term["memory_traffic"], term["launch"]) - term["matmul"],
        "tensor_parallel": term["tensor_intra"] + term["tensor_inter"] + term["tensor_waits"],
        "pipeline": term["pipeline_intra"] + term["pipeline_inter"] + term["pipeline_waits"],
    }
    return {name: seconds * (1 - bubble_share) for name, seconds in per_micro_batch.items()} | {
        "bubble": bubble_share * sum(per_micro_batch.values()) + term["imbalance"] + term["pipeline_ramp"],
        "data_parallel": sum(seconds for name, seconds in term.items() if name.startswith(("replica", "shard"))),
        "optimizer": term["optimizer"],
    }
