"""The model's average layer on one GPU. Every pipeline stage is taken to hold the same mix of layers."""

from typing import NamedTuple

import numpy as np

from raytuner.core.model import Block, Model
from raytuner.estimate.block_costs import block_cost, stream_values
from raytuner.space.columns import Columns


class Layer(NamedTuple):
    """The sum of its blocks, under each layout's recompute. Bytes and FLOP are per token; see `BlockCost`."""

    blocks: np.ndarray
    dense_parameters: np.ndarray
    expert_parameters: np.ndarray
    largest_matrix_values: np.ndarray
    whole_bytes: np.ndarray
    """The activations that are kept without recompute."""
    kept_bytes: np.ndarray
    """Those that are kept under the layout's recompute."""
    matmul_flop: np.ndarray
    attention_flop: np.ndarray
    redone_matmul: np.ndarray
    """The share of `matmul_flop` that recompute repeats."""
    redone_attention: np.ndarray
    """The share of `attention_flop` that recompute repeats."""
    key_value_values: np.ndarray
    routed_copies: np.ndarray


def average_layer(model: Model, c: Columns, refined_ops: tuple[str, ...]) -> Layer:
    kinds = [_layer(layers.blocks, model, c, refined_ops) for layers in model.layers]
    shares = [layers.count / model.layer_count for layers in model.layers]
    return Layer(*(np.dot(shares, values) for values in zip(*kinds)))


def stage_layers(model: Model, c: Columns) -> np.ndarray:
    return np.asarray(np.ceil(model.layer_count / c.pp))


def micro_batch_tokens(model: Model, c: Columns) -> np.ndarray:
    """On one GPU."""
    return np.asarray(c.mbs * model.tokens / c.cp)


def embedding_parameters(model: Model, c: Columns) -> np.ndarray:
    """Of one embedding matrix, on one GPU."""
    return np.asarray(model.vocabulary * model.hidden / c.mp)


def embeddings_per_stage(model: Model, c: Columns) -> np.ndarray:
    return np.where((c.pp > 1) | model.has_tied_embeddings, 1, 2)


def _layer(blocks: tuple[Block, ...], model: Model, c: Columns, refined_ops: tuple[str, ...]) -> Layer:
    costs = [block_cost(block, model, c) for block in blocks]
    size, level, zero = model.value_bytes, c.recompute_level, np.zeros(len(c))

    def total(name: str) -> np.ndarray:
        return sum((getattr(cost, name) for cost in costs), zero)

    whole, input_bytes = total("activation_bytes"), size * stream_values(model, c)
    # Where whole blocks are run again, their input has to be kept in their place.
    kept, matmul, redone_flop = (level >= 2) * input_bytes, zero, zero
    for cost in costs:
        is_redone, flop = level >= cost.recomputed_from_level, sum(each.flop for each in cost.matmuls.values())
        kept = kept + ~is_redone * (cost.activation_bytes - (level > 0) * cost.score_bytes)
        matmul, redone_flop = matmul + flop, redone_flop + is_redone * flop
    redone_attention = (level > 0).astype(float)

    # An op that refined recompute exempts keeps its output, and is not run again.
    for op, exempt_layers in zip(refined_ops, c.refined.T):
        share, name = exempt_layers / stage_layers(model, c), op.removesuffix("_ln")
        if matmuls := [cost.matmuls[name] for cost in costs if name in cost.matmuls]:
            kept = kept + share * size * sum(each.output_values for each in matmuls)
            redone_flop = redone_flop - share * sum(each.flop for each in matmuls)
        elif "attn" in name or "attention" in name:
            kept = kept + share * (size * total("attention_output_values") + total("score_bytes"))
            redone_attention = redone_attention - share
        else:
            # Of an op that we do not know, we assume that it is a fifth of the layer at most.
            part = share / max(len(refined_ops), 1 if name == "global" else 5)
            kept, redone_flop = kept + part * (whole - input_bytes), redone_flop - part * matmul
    return Layer(
        blocks=zero + len(blocks),
        dense_parameters=total("dense_parameters"),
        expert_parameters=total("expert_parameters"),
        largest_matrix_values=np.max([zero + cost.largest_matrix_values for cost in costs], axis=0),
        whole_bytes=whole,
        kept_bytes=np.minimum(kept, whole),
        matmul_flop=matmul,
        attention_flop=total("attention_flop"),
        redone_matmul=np.maximum(redone_flop / matmul, 0),
        redone_attention=np.maximum(redone_attention, 0),
        key_value_values=total("key_value_values"),
        routed_copies=total("routed_copies"),
    )
