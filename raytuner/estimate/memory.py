"""Peak memory on one GPU, by part."""

import numpy as np

from raytuner.estimate.layer import layer_of
from raytuner.estimate.shape import Shape
from raytuner.space.columns import Columns

MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "workspace")
_MIB = 1024 * 1024


def memory_parts_mib(shape: Shape, c: Columns) -> np.ndarray:
    """Indexed [stage, part, candidate], for the first stage and the last. One of the two is the fullest."""
    return np.stack([_stage_bytes(shape, c, is_last) for is_last in (False, True)]) / _MIB


def _micro_batches_in_flight(c: Columns, is_last: bool) -> np.ndarray:
    """Under 1F1B and Megatron's interleaved schedule, in units of a whole stage's layers."""
    stages_after = 0 if is_last else c.pp - 1
    interleaved = (2 * stages_after + (c.vpp - 1) * c.pp + 1) / c.vpp
    return np.minimum(np.where(c.vpp > 1, interleaved, stages_after + 1), c.micro_batches)


def _stage_bytes(shape: Shape, c: Columns, is_last: bool) -> np.ndarray:
    layer, layers, tokens = layer_of(shape, c), shape.stage_layers(c), shape.local_tokens(c)
    embedding = shape.embedding_parameters(c)
    dense = shape.attention_parameters(c) + 2 * shape.hidden
    total = layers * (dense + shape.expert_parameters(c)) + embedding * np.where((c.pp > 1) | shape.tied, 1, 2)
    # Context-parallel ranks share the state too. Experts are spread over ep of the ranks already.
    group = c.sharding * c.cp
    experts = layers * shape.expert_parameters(c)
    shard = (total - experts) / group + experts / np.maximum(group / c.ep, 1)

    def held(from_stage: int) -> np.ndarray:
        return np.where(c.stage >= from_stage, shard, total)

    has_head = is_last | (c.pp == 1)
    # The logits, and their fp32 softmax for the loss.
    logits = has_head * tokens * shape.vocabulary / c.mp * (2 + 4 if shape.value_bytes == 2 else 4 + 4)
    activations = tokens * layers * layer.kept_bytes * _micro_batches_in_flight(c, is_last)
    # One layer is whole while its gradients flow. Under ZeRO 2 and 3, so are one block's gradients and weights.
    block = np.maximum(dense + shape.expert_parameters(c), embedding)
    gathered = block * ((c.stage >= 2) * shape.gradient_bytes + (c.stage >= 3) * shape.value_bytes)
    # The largest matrix's fresh gradient exists for a moment before it is added to the rest.
    fresh = np.maximum(embedding, 2 * shape.hidden * shape.intermediate / c.mp) * min(
        shape.value_bytes, shape.gradient_bytes
    )
    workspace = tokens * (2 * layer.whole_bytes - layer.kept_bytes) + np.maximum(gathered, fresh)
    state = (held(3) * shape.value_bytes, held(2) * shape.gradient_bytes, held(1) * shape.optimizer_bytes)
    return np.stack([*state, activations, logits, workspace])
