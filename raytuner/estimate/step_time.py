"""Seconds per optimizer step, by part, at nominal hardware speeds."""

import numpy as np

from raytuner.estimate.communication import (
    INTRA_NODE_LATENCY_S,
    SHARE_OF_BANDWIDTH,
    Links,
    data_parallel_communication,
    layer_communication,
    pipeline_communication,
    tensor_collectives,
)
from raytuner.estimate.hardware import Hardware
from raytuner.estimate.layer import Layer, embedding_parameters, embeddings_per_stage, micro_batch_tokens
from raytuner.estimate.partition import LAST, Stages, expert_sharding_ranks, sharding_ranks, zero_stage
from raytuner.model.description import Model
from raytuner.space.columns import Columns

# Rules of thumb. Each scales one term, whose true size the trials then teach.
_MATMUL_EFFICIENCY = 0.875
"""A model's matrices against those of the best shape. This and the next two are shares of the sustained speed."""
_GROUPED_MATMUL_EFFICIENCY = 0.7
"""The experts' matrices are small, and their numbers of rows do not fill whole tiles."""
_ATTENTION_EFFICIENCY = {True: 0.68, None: 0.5625, False: 0.44}
"""By `has_fastest_attention`. FlashAttention 2 cannot use what Hopper added, but is the fastest kernel before it."""
_PASSES_OVER_ACTIVATIONS = 5
_LAUNCH_S_PER_BLOCK = 1.25e-3
"""Some 60 operators for a block's forward and backward pass, at 20 microseconds of host time each."""
_SPREAD_OF_EXPERT_LOADS = 0.1
"""The standard deviation of an expert's tokens in a micro-batch, as a share, under a router that is kept balanced."""
_LAUNCH_SHARE_OF_A_GRAPH = 0.1
_ATTENTION_LOST_PER_DOUBLED_CP = 0.05
"""The kernel runs on ever smaller pieces of the causal mask, and each rank waits for the slowest at every piece."""
_LAUNCH_S_PER_COLLECTIVE = 3e-5
_HOST_BYTES_S = 25e9
"""About what PCIe carries, and also one GPU's share of the host's memory bandwidth."""
_STAGE_WAITS = 10
"""A point-to-point send between stages also stops the host, so it costs as much as many waits on the GPU."""
_MOST_NODES_THAT_SLOW_THE_RAMP = 64
"""Filling a pipeline takes longer on more nodes, but published runs on thousands of GPUs show that this levels off."""

COMMON_TERMS = (
    *("matmul", "memory_traffic", "launch", "imbalance", "optimizer"),
    *("tensor_intra", "tensor_inter", "pipeline_intra", "pipeline_inter", "tensor_waits", "pipeline_waits"),
    *("pipeline_ramp", "replica_transfer", "replica_latency", "shard_transfer", "shard_latency"),
)
RARE_TERMS = ("context", "expert_intra", "expert_inter")
HIDDEN_TERMS = ("hidden_in_layers", "hidden_data_parallel")
"""Communication that should run beside the computation. It costs nothing, unless the trials show that it does."""
TERMS = (*COMMON_TERMS, *RARE_TERMS, *HIDDEN_TERMS)
NOMINAL_MULTIPLIERS = np.array([float(term not in HIDDEN_TERMS) for term in TERMS])


def peak_flop_s(model: Model, hardware: Hardware) -> float:
    """In the precision in which the layers multiply."""
    return hardware.flop_s * (2 if model.multiplies_in_fp8 and hardware.has_fp8 else 2 / model.value_bytes)


def time_terms_s(model: Model, layer: Layer, stages: Stages, hardware: Hardware, c: Columns) -> dict[str, np.ndarray]:
    """Each of TERMS over a whole step. `bubble` is the share of the per-micro-batch terms that is idle time."""
    layers, links = stages.most_layers, Links(hardware, c)
    slots, bytes_s = c.micro_batches + (c.pp - 1) / c.vpp, hardware.memory_bytes_s * SHARE_OF_BANDWIDTH
    matmul_s, attention_s, head_s = _compute_s(model, layer, hardware, c)
    memory_s = _memory_traffic_bytes(model, layer, c) / bytes_s
    layer_s = matmul_s + attention_s + memory_s
    head_s = head_s + model.prediction_layers * (head_s + layer_s)
    in_layers = layer_communication(model, layer, links, c, matmul_s, attention_s)
    collectives, has_experts = tensor_collectives(layer, c), np.minimum(layer.routed_copies, 1)
    # Routing tokens takes about as many operators as a block does.
    launch_s = _LAUNCH_S_PER_BLOCK * (layer.blocks + has_experts) * (1 + layer.redone_matmul / 3)
    if model.trainer.has_cuda_graphs:
        # Only the experts stay outside the graphs, as their shapes change with the routing.
        launch_s = _LAUNCH_S_PER_BLOCK * (has_experts + _LAUNCH_SHARE_OF_A_GRAPH * layer.blocks)
    launch_s += _LAUNCH_S_PER_COLLECTIVE * (
        collectives + 3 * (c.cp - 1) + 4 * (c.ep > 1) + 3 * (zero_stage(model, c) == 3)
    )
    sends = pipeline_communication(model, links, c, layers * layer_s)

    dense = layers * layer.dense_parameters + embedding_parameters(model, c) * embeddings_per_stage(model, c)
    experts = layers * layer.expert_parameters
    data_parallel = data_parallel_communication(
        model, links, c, (dense, experts), layers, layers * layer_s + head_s / c.pp
    )
    updated = dense / sharding_ranks(model, c) + experts / expert_sharding_ranks(model, c)
    state_bytes = updated * (model.optimizer_bytes + model.gradient_bytes)
    # Offloaded weights come over to the GPU for each forward and each backward pass.
    fetched_bytes = (
        (c.offload_level == 2) * 2 * c.micro_batches * updated * (model.layer_weight_bytes or model.value_bytes)
    )
    jitter_s, ramp_nodes = _jitter_s(c.nodes), np.minimum(c.nodes, _MOST_NODES_THAT_SLOW_THE_RAMP)
    spare_s = (layers - stages.layers[LAST].sum(axis=0)) * layer_s
    return {
        "matmul": slots * (layers * (matmul_s + attention_s) + head_s / c.pp),
        "memory_traffic": slots * layers * memory_s,
        "launch": slots * layers * launch_s,
        # The last stage also runs the head, in the time that it saves if it has fewer layers.
        "imbalance": c.micro_batches * np.maximum(head_s * (1 - 1 / c.pp) - spare_s, 0),
        "optimizer": 3 * state_bytes / np.where(c.offload_level > 0, _HOST_BYTES_S, bytes_s)
        + fetched_bytes / _HOST_BYTES_S,
        **{name: slots * layers * seconds for name, seconds in in_layers.exposed_s.items()},
        "hidden_in_layers": slots * (layers * in_layers.hidden_s + sends.hidden_s),
        "pipeline_intra": slots
        * (sends.exposed_s["pipeline_intra"] + (c.pp > 1) * c.vpp * 4 * _LAUNCH_S_PER_COLLECTIVE),
        "pipeline_inter": slots * sends.exposed_s["pipeline_inter"],
        **data_parallel.exposed_s,
        "hidden_data_parallel": data_parallel.hidden_s,
        # A collective waits for its slowest rank, and that wait grows with the number of nodes.
        "tensor_waits": slots * layers * collectives * jitter_s,
        "pipeline_waits": slots * (c.pp > 1) * c.vpp * 2 * _STAGE_WAITS * jitter_s,
        "pipeline_ramp": (c.pp - 1) * 2 * _STAGE_WAITS * _jitter_s(ramp_nodes) * ramp_nodes,
        "bubble": 1 - c.micro_batches / slots,
    }


def _jitter_s(nodes: np.ndarray) -> np.ndarray:
    return np.asarray(INTRA_NODE_LATENCY_S * (1 + np.log2(nodes)))


def _compute_s(model: Model, layer: Layer, hardware: Hardware, c: Columns) -> tuple[np.ndarray, ...]:
    """For one micro-batch: a layer's matrices, its attention, and the head with the loss."""
    tokens, flop_s = micro_batch_tokens(model, c), hardware.sustained_share * hardware.flop_s * 2 / model.value_bytes
    # The forward pass, the inputs' gradients, and the gradients of the weights that are trained.
    passes = 2 + model.trained_share + model.has_reference_model
    # All ranks wait for the one whose experts got the most tokens. The fewer it has, the less their loads even out.
    own_experts = np.maximum(model.stated.get("num_experts", 1) / c.ep, 1)
    expert_flop = layer.expert_flop * (1 + _SPREAD_OF_EXPERT_LOADS * np.sqrt(2 * np.log(c.ep) / own_experts))
    work = (layer.matmul_flop - layer.expert_flop) / _MATMUL_EFFICIENCY + expert_flop / _GROUPED_MATMUL_EFFICIENCY
    is_fastest = model.trainer.has_fastest_attention
    efficiency = _ATTENTION_EFFICIENCY[is_fastest if hardware.has_fp8 or is_fastest is None else True]
    attention_share = efficiency / (1 + _ATTENTION_LOST_PER_DOUBLED_CP * c.log2("cp"))
    head_s = 2 * passes * embedding_parameters(model, c) / _MATMUL_EFFICIENCY / flop_s
    loss_s = 20 * model.vocabulary / c.mp / (hardware.memory_bytes_s * SHARE_OF_BANDWIDTH)
    return (
        tokens * work * (passes + layer.redone_matmul) / (hardware.sustained_share * peak_flop_s(model, hardware)),
        tokens * layer.attention_flop * (3.5 + layer.redone_attention) / (attention_share * flop_s),
        tokens * (head_s + loss_s),
    )


def _memory_traffic_bytes(model: Model, layer: Layer, c: Columns) -> np.ndarray:
    """Small shapes lose here: every micro-batch reads all weights and adds to all gradients, and every rank reads
    whole inputs however thin its slice of the matrix is.
    """
    size, redone = model.value_bytes, layer.redone_matmul
    weights = (layer.dense_parameters + layer.expert_parameters) * (size * (2 + redone) + 2 * model.gradient_bytes)
    # A LoRA adapter reads its matrix's input again, and adds to its output.
    passes = _PASSES_OVER_ACTIVATIONS * (1 + model.has_adapters)
    per_token = passes * layer.whole_bytes + 6 * layer.blocks * size * model.hidden
    # What selective recompute drops is written and read once more.
    per_token = per_token + 2 * (layer.whole_bytes - layer.kept_bytes) * (c.recompute_level == 1)
    # Tokens are sorted by expert and sorted back, and so are their gradients. Each time they are read and written.
    per_token = per_token + 8 * size * layer.routed_values
    # At each further step of a ring, attention reads its inputs again and merges its result and gradients in fp32.
    per_token = per_token + (c.cp - 1) * (layer.key_value_values + 2 * layer.attention_output_values) * (2 * size + 8)
    return np.asarray(weights + micro_batch_tokens(model, c) * per_token * (1 + redone / 3))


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
        "context_parallel": term["context"],
        "expert_parallel": term["expert_intra"] + term["expert_inter"],
        "pipeline": term["pipeline_intra"] + term["pipeline_inter"] + term["pipeline_waits"],
    }
    # Communication that turned out not to be hidden goes to the kinds of parallelism that have any.
    sending = ("tensor_parallel", "context_parallel", "expert_parallel", "pipeline")
    growth = 1 + term["hidden_in_layers"] / (sum(per_micro_batch[name] for name in sending) or 1)
    per_micro_batch |= {name: per_micro_batch[name] * growth for name in sending}
    return {name: seconds * (1 - bubble_share) for name, seconds in per_micro_batch.items()} | {
        "bubble": bubble_share * sum(per_micro_batch.values()) + term["imbalance"] + term["pipeline_ramp"],
        "data_parallel": sum(term[name] for name in TERMS if name.startswith(("replica", "shard", "hidden_data"))),
        "optimizer": term["optimizer"],
    }
