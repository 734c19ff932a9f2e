"""What each kind of block holds, keeps and computes on one GPU. Activations and work are per token.

The activation bytes follow Korthikanti et al. (2022), extended to the blocks that have appeared since.
"""

from dataclasses import dataclass
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from raytuner.estimate.partition import expert_tensor_ranks
from raytuner.model.blocks import Attention, LatentAttention, Mlp, Recurrence
from raytuner.model.description import Model
from raytuner.space.columns import Columns

Amount = np.ndarray | float


class Matmul(NamedTuple):
    flop: np.ndarray
    output_values: np.ndarray


class Part(NamedTuple):
    """Something that selective recompute may run again: the bytes that this frees, and the matrix work it costs."""

    freed_bytes: Amount
    flop: Amount = 0.0


@dataclass(frozen=True)
class BlockCost:
    matmuls: dict[str, Matmul]
    """Of one forward pass, under the names by which refined recompute exempts them."""
    activation_bytes: np.ndarray
    """Kept for the backward pass if nothing is recomputed."""
    recomputed_from_level: int
    """The lowest `Columns.recompute_level` at which the whole block is run again."""
    parts: dict[str, Part]
    """By the names in `TrainerTraits.selectively_recomputed`."""
    dense_parameters: Amount = 0.0
    expert_parameters: Amount = 0.0
    """Those that expert parallelism has already spread over its ranks."""
    expert_flop: Amount = 0.0
    """The part of `matmuls` that is the routed experts'."""
    largest_matrix_values: Amount = 0.0
    attention_flop: Amount = 0.0
    attention_output_values: Amount = 0.0
    key_value_values: Amount = 0.0
    """What context parallelism passes round its ring."""
    routed_values: Amount = 0.0
    """What this rank sends to the experts."""
    routed_copies: float = 0.0
    """How many experts each token is sent to."""


def stream_values(model: Model, c: Columns) -> np.ndarray:
    """Between the blocks every tensor-parallel rank holds the whole hidden state, unless the sequence is split too."""
    return np.asarray(model.hidden / np.where(c.sp, c.mp, 1))


def is_fused(model: Model) -> bool:
    """The libraries that fuse the loss, such as Liger, fuse the norms and the MLP too."""
    return model.trainer.has_fused_kernels or model.has_fused_loss


def _input_bytes(model: Model) -> int:
    """Of a value that is kept only as a matrix's input."""
    return 1 if model.multiplies_in_fp8 and is_fused(model) else model.value_bytes


def _bytes_around_block(model: Model, c: Columns) -> np.ndarray:
    """The input and the output of the block's norm, and a dropout mask if there is one."""
    fp32_copy = 0 if is_fused(model) else 4
    stream = stream_values(model, c)
    output = model.hidden if model.trainer.keeps_gathered_inputs else stream
    return stream * (model.value_bytes + fp32_copy + model.has_dropout) + output * _input_bytes(model)


def _norm_part(model: Model, c: Columns) -> Part:
    """Only the norm's input and the dropout mask stay."""
    return Part(_bytes_around_block(model, c) - stream_values(model, c) * (model.value_bytes + model.has_dropout))


def _score_bytes(block: Attention | LatentAttention, model: Model, c: Columns) -> Amount:
    """The softmax's output, its dropout mask and the dropout's output."""
    return (2 * model.value_bytes + 1) * block.heads * model.tokens / c.mp if block.keeps_scores else 0.0


@singledispatch
def block_cost(block: object, model: Model, c: Columns) -> BlockCost:
    raise NotImplementedError(f"no cost is registered for {type(block).__name__}")


@block_cost.register
def _attention_cost(block: Attention, model: Model, c: Columns) -> BlockCost:
    query, scores = block.heads * block.head_dim / c.mp, _score_bytes(block, model, c)
    # With more ranks than KV heads, each rank still holds a whole head.
    key_value = 2 * np.maximum(block.kv_heads / c.mp, 1) * block.head_dim
    projected = query * (1 + block.has_output_gate) + key_value
    return BlockCost(
        matmuls={
            "attention_column": Matmul(2 * model.hidden * projected, projected),
            "attention_row": Matmul(2 * model.hidden * query, stream_values(model, c)),
        },
        activation_bytes=_bytes_around_block(model, c) + model.value_bytes * (projected + query) + scores,
        recomputed_from_level=2,
        parts={"norms": _norm_part(model, c), "attention_core": Part(scores)},
        dense_parameters=model.hidden * (projected + query),
        attention_flop=block.mixing_flop(model.tokens) / c.mp,
        attention_output_values=query,
        key_value_values=key_value,
    )


@block_cost.register
def _latent_attention_cost(block: LatentAttention, model: Model, c: Columns) -> BlockCost:
    down, *ups, out = (matrix.rows * matrix.columns for matrix in block.matrices(model.hidden))
    query, value = block.heads * block.head_dim / c.mp, block.heads * block.value_dim / c.mp
    split, scores = stream_values(model, c) / model.hidden, _score_bytes(block, model, c)
    # The narrow vectors are kept before and after their norms. Every rank has the matrix that makes them.
    kept_values = 2 * (query + value) + 2 * split * (block.query_rank + block.key_value_rank)
    return BlockCost(
        matmuls={
            "attention_column": Matmul(2 * (down * split + sum(ups) / c.mp), 2 * query + value),
            "attention_row": Matmul(2 * out / c.mp, stream_values(model, c)),
        },
        activation_bytes=_bytes_around_block(model, c) + model.value_bytes * kept_values + scores,
        recomputed_from_level=2,
        parts={
            "norms": _norm_part(model, c),
            "attention_core": Part(scores),
            "latent_projections": Part(model.value_bytes * (2 * query + value), 2 * sum(ups) / c.mp),
        },
        dense_parameters=down + (sum(ups) + out) / c.mp,
        attention_flop=block.mixing_flop(model.tokens) / c.mp,
        attention_output_values=value,
        key_value_values=query + value,
    )


@block_cost.register
def _recurrence_cost(block: Recurrence, model: Model, c: Columns) -> BlockCost:
    projected, inner = block.projected / c.mp, block.inner / c.mp
    return BlockCost(
        matmuls={
            "attention_column": Matmul(2 * model.hidden * projected, projected),
            "attention_row": Matmul(2 * model.hidden * inner, stream_values(model, c)),
        },
        # The projection is kept, and the scan's output before and after its gate.
        activation_bytes=_bytes_around_block(model, c) + model.value_bytes * (projected + 2 * inner),
        recomputed_from_level=2,
        parts={"norms": _norm_part(model, c)},
        dense_parameters=model.hidden * (projected + inner),
        attention_flop=block.mixing_flop(model.tokens) / c.mp,
        attention_output_values=inner,
    )


@block_cost.register
def _mlp_cost(block: Mlp, model: Model, c: Columns) -> BlockCost:
    size, inputs, has_experts = model.value_bytes, 2 if block.is_gated else 1, block.experts > 1
    width_in, split = block.latent or model.hidden, expert_tensor_ranks(model, c) if has_experts else c.mp
    own = (inputs + 1) * width_in * block.width / split
    beside = sum(matrix.rows * matrix.columns for matrix in block.matrices_beside_experts(model.hidden)) / c.mp
    own_flop = 2 * own * split / c.mp * block.active_experts
    flop = own_flop + 2 * beside
    inner = (block.active_experts * block.width + block.shared_width) / c.mp
    inner_bytes = size * (inputs + (block.is_gated and not is_fused(model))) + _input_bytes(model)
    routed = block.active_experts * width_in / c.mp * has_experts
    # Each slice of an expert gets a copy of its tokens.
    routed_bytes = routed * split * (_input_bytes(model) + size * (not model.trainer.weighs_experts_early))
    whole, activation = ("experts", "expert_activation") if has_experts else ("mlp", "mlp_activation")
    shared = block.shared_width / c.mp
    parts = {whole: Part(inner * inner_bytes + routed_bytes, flop)}
    if whole not in model.trainer.selectively_recomputed:
        parts[activation] = Part((inner - shared) * (inner_bytes - size * inputs))
        parts["shared_experts"] = Part(shared * inner_bytes, 2 * (inputs + 1) * model.hidden * shared)
    return BlockCost(
        matmuls={
            "mlp_column": Matmul(flop * inputs / (inputs + 1), inner * inputs),
            "mlp_row": Matmul(flop / (inputs + 1), stream_values(model, c)),
        },
        activation_bytes=_bytes_around_block(model, c) + inner * inner_bytes + routed_bytes,
        recomputed_from_level=3,
        parts=parts | {"norms": _norm_part(model, c)},
        dense_parameters=beside if has_experts else own,
        expert_parameters=own * block.experts / c.ep if has_experts else 0.0,
        expert_flop=own_flop * has_experts,
        largest_matrix_values=2 * width_in * block.width / split,
        routed_values=routed,
        routed_copies=block.active_experts * has_experts,
    )
