"""Peak memory on one GPU, by part."""

import numpy as np

from raytuner.core.model import Model
from raytuner.estimate.layer import Layer, embedding_parameters, embeddings_per_stage, micro_batch_tokens, stage_layers
from raytuner.space.columns import Columns

MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "workspace")
_MIB = 1024 * 1024
_FUSED_LOSS_TOKENS = 2048
"""A fused loss works through the tokens in chunks of about this size."""


def memory_parts_mib(model: Model, layer: Layer, c: Columns) -> np.ndarray:
    """Indexed [stage, part, candidate], for the first stage and the last. One of the two is the fullest."""
    return np.stack([_stage_bytes(model, layer, c, is_last) for is_last in (False, True)]) / _MIB


def _micro_batches_in_flight(c: Columns, is_last: bool) -> np.ndarray:
    """Under 1F1B and Megatron's interleaved schedule, in units of a whole stage's layers."""
    stages_after = 0 if is_last else c.pp - 1
    interleaved = (2 * stages_after + (c.vpp - 1) * c.pp + 1) / c.vpp
    return np.minimum(np.where(c.vpp > 1, interleaved, stages_after + 1), c.micro_batches)


def _stage_bytes(model: Model, layer: Layer, c: Columns, is_last: bool) -> np.ndarray:
    layers, tokens, embedding = stage_layers(model, c), micro_batch_tokens(model, c), embedding_parameters(model, c)
    # Each block also has a norm.
    layer_parameters = layer.dense_parameters + layer.expert_parameters + layer.blocks * model.hidden
    total = layers * layer_parameters + embedding * embeddings_per_stage(model, c)
    # Context-parallel ranks share the state too. Experts are spread over ep of the ranks already.
    group = c.sharding * c.cp
    experts = layers * layer.expert_parameters
    shard = (total - experts) / group + experts / np.maximum(group / c.ep, 1)

    def held(from_stage: int) -> np.ndarray:
        return np.where(c.stage >= from_stage, shard, total)

    has_head = is_last | (c.pp == 1)
    # The logits, and their fp32 softmax for the loss.
    logit_rows = np.minimum(tokens, _FUSED_LOSS_TOKENS) if model.has_fused_loss else tokens
    logits = has_head * logit_rows * model.vocabulary / c.mp * (model.value_bytes + 4)
    activations = tokens * layers * layer.kept_bytes * _micro_batches_in_flight(c, is_last)
    # During a layer's backward pass, ZeRO 2 holds that layer's whole gradients, and ZeRO 3 its whole weights too.
    gathered_bytes = (c.stage >= 2) * model.gradient_bytes + (
        (c.stage >= 3) | (c.offload_level == 2)
    ) * model.value_bytes
    gathered = np.maximum(layer_parameters, embedding) * gathered_bytes
    # The largest matrix's fresh gradient exists for a moment before it is added to the accumulated one.
    fresh = np.maximum(embedding, layer.largest_matrix_values) * min(model.value_bytes, model.gradient_bytes)
    # The layer in its backward pass has all its activations, recomputed or not, and their gradients.
    workspace = tokens * (2 * layer.whole_bytes - layer.kept_bytes) + np.maximum(gathered, fresh)
    saved_by_quantising = (
        layers * layer_parameters * (model.value_bytes - (model.layer_weight_bytes or model.value_bytes))
    )
    state = (
        held(3) * (model.value_bytes - saved_by_quantising / total) * ((c.offload_level < 2) | (c.stage == 2)),
        # From stage 2, gradients go to the host as soon as they are reduced.
        held(2) * model.gradient_bytes * ((c.offload_level == 0) | (c.stage == 1)),
        held(1) * model.optimizer_bytes * (c.offload_level == 0),
    )
    return np.stack([*state, activations, logits, workspace])
