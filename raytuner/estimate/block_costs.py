"""What each kind of block holds, keeps and computes on one GPU. Activations and work are per token.

The activation bytes follow Korthikanti et al. (2022), extended to grouped queries, gated MLPs and experts.
"""

from dataclasses import dataclass
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from raytuner.core.model import Attention, Mlp, Model
from raytuner.space.columns import Columns

Amount = np.ndarray | float


class Matmul(NamedTuple):
    flop: np.ndarray
    output_values: np.ndarray


@dataclass(frozen=True)
class BlockCost:
    matmuls: dict[str, Matmul]
    """Of one forward pass, under the names by which refined recompute exempts them."""
    activation_bytes: np.ndarray
    """Kept for the backward pass if nothing is recomputed."""
    recomputed_from_level: int
    """The lowest `Columns.recompute_level` at which the whole block is run again."""
    dense_parameters: Amount = 0.0
    expert_parameters: Amount = 0.0
    """Those that expert parallelism has already spread over its ranks."""
    largest_matrix_values: Amount = 0.0
    score_bytes: Amount = 0.0
    """The part of the activations that recomputing only the attention's core frees."""
    attention_flop: Amount = 0.0
    attention_output_values: Amount = 0.0
    key_value_values: Amount = 0.0
    """What context parallelism passes round its ring."""
    routed_copies: float = 0.0
    """How many experts each token is sent to."""


def stream_values(model: Model, c: Columns) -> np.ndarray:
    """Between the blocks every tensor-parallel rank holds the whole hidden state, unless the sequence is split too."""
    return np.asarray(model.hidden / np.where(c.sp, c.mp, 1))


def _bytes_around_block(model: Model, c: Columns) -> np.ndarray:
    """The input and the output of the block's norm, and a dropout mask if there is one."""
    return stream_values(model, c) * (2 * model.value_bytes + model.has_dropout)


@singledispatch
def block_cost(block: object, model: Model, c: Columns) -> BlockCost:
    raise NotImplementedError(f"no cost is registered for {type(block).__name__}")


@block_cost.register
def _attention_cost(block: Attention, model: Model, c: Columns) -> BlockCost:
    size, query = model.value_bytes, block.heads * block.head_dim / c.mp
    # With more ranks than KV heads, each rank still holds a whole head.
    key_value = 2 * np.maximum(block.kv_heads / c.mp, 1) * block.head_dim
    # The softmax's output, its dropout mask and the dropout's output.
    scores = (2 * size + 1) * block.heads * model.tokens / c.mp if block.keeps_scores else 0.0
    return BlockCost(
        matmuls={
            "attention_column": Matmul(2 * model.hidden * (query + key_value), query + key_value),
            "attention_row": Matmul(2 * model.hidden * query, stream_values(model, c)),
        },
        activation_bytes=_bytes_around_block(model, c) + size * (2 * query + key_value) + scores,
        recomputed_from_level=2,
        dense_parameters=model.hidden * (2 * query + key_value),
        score_bytes=scores,
        # A flash kernel knows of the causal mask, which halves its work.
        attention_flop=(4 if block.keeps_scores else 2) * model.tokens * query,
        attention_output_values=query,
        key_value_values=key_value,
    )


@block_cost.register
def _mlp_cost(block: Mlp, model: Model, c: Columns) -> BlockCost:
    size, stream, has_experts = model.value_bytes, stream_values(model, c), block.experts > 1
    inner, input_matrices = block.active_experts * block.width / c.mp, 2 if block.is_gated else 1
    parameters = (input_matrices + 1) * model.hidden * block.width * block.experts / c.mp
    routed_copies = block.active_experts * has_experts
    return BlockCost(
        matmuls={
            "mlp_column": Matmul(2 * model.hidden * inner * input_matrices, inner * input_matrices),
            "mlp_row": Matmul(2 * model.hidden * inner, stream),
        },
        activation_bytes=_bytes_around_block(model, c)
        + size * (inner * (input_matrices + 1) + 2 * stream * routed_copies),
        recomputed_from_level=3,
        dense_parameters=0.0 if has_experts else parameters,
        expert_parameters=parameters / c.ep if has_experts else 0.0,
        largest_matrix_values=2 * model.hidden * block.width / c.mp,
        routed_copies=routed_copies,
    )
