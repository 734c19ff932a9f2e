"""Each kind of layer on one GPU, under each layout's recompute."""

from typing import NamedTuple

import numpy as np

from raytuner.estimate.block_costs import block_cost, stream_values
from raytuner.estimate.partition import layer_kinds
from raytuner.model.blocks import Block
from raytuner.model.description import Model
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
    expert_flop: np.ndarray
    attention_flop: np.ndarray
    redone_matmul: np.ndarray
    """The share of `matmul_flop` that recompute repeats."""
    redone_attention: np.ndarray
    """The share of `attention_flop` that recompute repeats."""
    attention_output_values: np.ndarray
    key_value_values: np.ndarray
    routed_values: np.ndarray
    routed_copies: np.ndarray


def layers_by_kind(model: Model, c: Columns, refined_ops: tuple[str, ...]) -> list[Layer]:
    """In the order of `layer_kinds`."""
    return [_layer(blocks, model, c, refined_ops) for blocks in layer_kinds(model)]


def average_layer(model: Model, kinds: list[Layer]) -> Layer:
    if len(kinds) == 1:
        return kinds[0]
    shares = [count / model.layer_count for count in layer_kinds(model).values()]
    return Layer(*(np.dot(shares, values) for values in zip(*kinds)))


def micro_batch_tokens(model: Model, c: Columns) -> np.ndarray:
    """On one GPU."""
    return np.asarray(c.mbs * model.sequences_per_sample * model.tokens / c.cp)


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

    selected = model.trainer.selectively_recomputed
    whole, input_bytes = total("activation_bytes"), size * stream_values(model, c)
    # Where whole blocks are run again, their input has to be kept in their place.
    kept, matmul, redone_flop = (level >= 2) * input_bytes, zero, zero
    for cost in costs:
        is_redone, flop = level >= cost.recomputed_from_level, sum(each.flop for each in cost.matmuls.values())
        parts = [part for name, part in cost.parts.items() if name in selected]
        kept = kept + ~is_redone * (cost.activation_bytes - (level == 1) * sum(part.freed_bytes for part in parts))
        matmul = matmul + flop
        redone_flop = redone_flop + is_redone * flop + (level == 1) * sum(part.flop for part in parts)
    redone_attention = (level > ("attention_core" not in selected)).astype(float)

    # An op that refined recompute exempts keeps its output, and is not run again.
    for op, exempt_layers in zip(refined_ops, c.refined.T):
        share, name = exempt_layers / np.ceil(model.layer_count / c.pp), op.removesuffix("_ln")
        if matmuls := [cost.matmuls[name] for cost in costs if name in cost.matmuls]:
            kept = kept + share * size * sum(each.output_values for each in matmuls)
            redone_flop = redone_flop - share * sum(each.flop for each in matmuls)
        elif "attn" in name or "attention" in name:
            scores = sum(cost.parts["attention_core"].freed_bytes for cost in costs if "attention_core" in cost.parts)
            kept = kept + share * (size * total("attention_output_values") + scores)
            redone_attention = redone_attention - share
        else:
            # Of an op that we do not know, we assume that it is a fifth of the layer at most.
            part = share / max(len(refined_ops), 1 if name == "global" else 5)
            kept, redone_flop = kept + part * (whole - input_bytes), redone_flop - part * matmul
    scale, recomputed = model.weight_scale, c.recomputed_share
    return Layer(
        blocks=zero + len(blocks),
        dense_parameters=total("dense_parameters") * scale,
        expert_parameters=total("expert_parameters") * scale,
        largest_matrix_values=np.max([zero + cost.largest_matrix_values for cost in costs], axis=0),
        whole_bytes=whole,
        kept_bytes=whole - recomputed * np.maximum(whole - kept, 0),
        matmul_flop=matmul * scale,
        expert_flop=total("expert_flop") * scale,
        attention_flop=total("attention_flop"),
        redone_matmul=recomputed * np.maximum(redone_flop / matmul, 0),
        redone_attention=recomputed * np.maximum(redone_attention, 0),
        attention_output_values=total("attention_output_values"),
        key_value_values=total("key_value_values"),
        routed_values=total("routed_values"),
        routed_copies=total("routed_copies"),
    )
