"""One transformer layer on one GPU, per token: what it keeps for the backward pass, and what it computes."""

from dataclasses import dataclass

import numpy as np

from raytuner.estimate.shape import Shape
from raytuner.space.columns import Columns


@dataclass(frozen=True)
class Layer:
    whole_bytes: np.ndarray
    """Kept without recompute."""
    kept_bytes: np.ndarray
    """Kept under the layout's recompute, averaged over a stage's layers."""
    matmul_flop: np.ndarray
    """Of one forward pass; so is the next."""
    attention_flop: np.ndarray
    redone_matmul: np.ndarray
    """The share of it that recompute repeats; so is the next."""
    redone_attention: np.ndarray


def layer_of(shape: Shape, c: Columns) -> Layer:
    """The bytes follow Korthikanti et al. 2022, extended to grouped queries, gated MLPs and experts."""
    size = shape.value_bytes
    query, key_value = shape.query_width / c.mp, 2 * shape.kv_width(c)
    inner = shape.active_experts * shape.intermediate / c.mp
    # Outside the tensor-parallel regions every rank holds the whole stream, unless the sequence is split too.
    stream = shape.hidden / np.where(c.sequence_parallel, c.mp, 1)
    # Each half keeps its norm's input and output. GPT-style models also keep a dropout mask.
    around_block = stream * (2 * size + (0 if shape.gated else 1))
    # Softmax output, its dropout mask and the dropout's output.
    scores = 0 if shape.flash else (2 * size + 1) * shape.heads * shape.tokens / c.mp
    attention = around_block + size * (2 * query + key_value) + scores
    routed_copies = 2 * size * stream * shape.active_experts * (shape.experts > 1)
    mlp = around_block + size * inner * (3 if shape.gated else 2) + routed_copies
    whole = attention + mlp

    flop = {
        "attention_column": 2 * shape.hidden * (query + key_value),
        "attention_row": 2 * shape.hidden * query,
        "mlp_column": 2 * shape.hidden * inner * (2 if shape.gated else 1),
        "mlp_row": 2 * shape.hidden * inner,
    }
    matmul = sum(flop.values(), np.zeros(len(c)))
    level = c.recompute_level
    kept = np.choose(level, [whole, whole - scores, size * stream + mlp, size * stream])
    redone_matmul = np.choose(level, [0, 0, (flop["attention_column"] + flop["attention_row"]) / matmul, 1.0])
    redone_attention = (level > 0).astype(float)

    # An op that refined recompute exempts keeps its output, and is not run again.
    outputs = {
        "attention_column": query + key_value,
        "attention_row": stream,
        "mlp_column": inner * (2 if shape.gated else 1),
        "mlp_row": stream,
    }
    for op, layers in zip(shape.refined_ops, c.refined.T):
        share, name = layers / shape.stage_layers(c), op.removesuffix("_ln")
        if name in flop:
            kept, redone_matmul = kept + share * size * outputs[name], redone_matmul - share * flop[name] / matmul
        elif "attn" in name or "attention" in name:
            kept, redone_attention = kept + share * (size * query + scores), redone_attention - share
        else:
            part = share / max(len(shape.refined_ops), 1 if name == "global" else 5)
            kept, redone_matmul = kept + part * (whole - size * stream), redone_matmul - part
    return Layer(
        whole_bytes=whole,
        kept_bytes=np.minimum(kept, whole),
        matmul_flop=matmul,
        # A causal mask halves the work of a kernel that knows of it.
        attention_flop=(2 if shape.flash else 4) * shape.tokens * query,
        redone_matmul=np.maximum(redone_matmul, 0),
        redone_attention=np.maximum(redone_attention, 0),
    )
