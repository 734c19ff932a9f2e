"""Peak memory on one GPU, by part."""

import numpy as np

from raytuner.estimate.block_costs import is_fused
from raytuner.estimate.layer import Layer, embedding_parameters, embeddings_per_stage, micro_batch_tokens
from raytuner.estimate.partition import (
    FIRST,
    LAST,
    MIDDLE,
    Stages,
    expert_sharding_ranks,
    layer_kinds,
    sharding_ranks,
    zero_stage,
)
from raytuner.model.description import Model
from raytuner.space.columns import Columns

MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "workspace")
_ACTIVATIONS_IN_GRAPHS = 1.15
"""A CUDA graph keeps buffers of its own for its inputs, outputs and gradients."""
_MIB = 1024 * 1024
_FUSED_LOSS_TOKENS = 2048
"""A fused loss works through the tokens in chunks of about this size."""


def memory_parts_mib(model: Model, kinds: list[Layer], stages: Stages, c: Columns) -> np.ndarray:
    """Two arrays, indexed [stage, part, candidate], for the three `Stages`.

    The first has the parts at the fullest moment of a step. The second has each part at its own largest.
    """
    memory = _Memory(model, kinds, c)
    return np.stack([memory.peak(stages.layers[s], stages.place[s]) for s in (FIRST, MIDDLE, LAST)], axis=1) / _MIB


class _Memory:
    """All amounts are bytes, for each candidate."""

    def __init__(self, model: Model, kinds: list[Layer], c: Columns) -> None:
        self._model, self._c, self._stage = model, c, zero_stage(model, c)
        self._tokens, self._embedding = micro_batch_tokens(model, c), embedding_parameters(model, c)
        self._ranks, self._expert_ranks = sharding_ranks(model, c), expert_sharding_ranks(model, c)
        # Each block also has a norm.
        self._dense = np.array([kind.dense_parameters + kind.blocks * model.hidden for kind in kinds])
        self._experts = np.array([kind.expert_parameters for kind in kinds])
        self._kept = np.array([kind.kept_bytes for kind in kinds])
        self._last_kind = np.array([[blocks == model.layers[-1].blocks] for blocks in layer_kinds(model)])
        self._gathered = self._gathered_bytes(np.max([kind.largest_matrix_values for kind in kinds], axis=0))
        # The layer in its backward pass has all its activations, recomputed or not, and their gradients.
        self._backward = self._tokens * np.max([2 * kind.whole_bytes - kind.kept_bytes for kind in kinds], axis=0)

    def peak(self, layers: np.ndarray, place: np.ndarray) -> np.ndarray:
        """[2, part, candidate], for the stage at this place with these layers of each kind."""
        model, c, trainer = self._model, self._c, self._model.trainer
        is_first, is_last, zero = place == 0, place == c.pp - 1, np.zeros(len(c))
        layers = layers + self._last_kind * is_last * model.prediction_layers
        in_layers, experts = (layers * self._dense).sum(axis=0), (layers * self._experts).sum(axis=0)
        embeddings = np.minimum(is_first + is_last * (2 if model.prediction_layers else 1), 2)
        embeddings = np.minimum(embeddings, 1) if model.has_tied_embeddings else embeddings
        dense = in_layers + embeddings * self._embedding + is_first * model.vision_parameters
        weights, gradients, buckets, optimizer = self._state(dense, experts, in_layers + experts)
        activations = self._tokens * (layers * self._kept).sum(axis=0) * self._micro_batches_in_flight(place)
        activations = activations * (_ACTIVATIONS_IN_GRAPHS if trainer.has_cuda_graphs else 1)
        logits = is_last * (1 + model.prediction_layers) * self._logit_bytes()

        # Where gradients are freed, a step's only micro-batch makes them while it frees its activations.
        early_gradients = buckets + gradients * ((c.micro_batches > 1) | (not trainer.frees_gradients))
        moment = (model.optimizer_bytes - model.master_bytes) / (model.optimizer_bytes or 1) / 2
        copied = optimizer * moment * trainer.optimizer_copies_state
        in_backward = self._backward + self._gathered
        # At the loss, at the start of the backward pass, and from its end to the optimizer's step.
        moments = [
            (early_gradients, activations, logits, self._gathered),
            (early_gradients, activations, zero, in_backward),
            (buckets + gradients, zero, zero, np.maximum(copied, in_backward)),
        ]
        parts = np.array(moments)
        fullest = np.take_along_axis(parts, parts.sum(axis=1).argmax(axis=0)[None, None], axis=0)[0]
        largest = parts.max(axis=0)
        # FSDP shards fp32 weights, and makes the half-precision ones only as it gathers them. ZeRO 3 keeps both.
        is_fsdp = (self._stage == 3) & (model.gradient_bytes >= model.master_bytes)
        counted_as_weights = is_fsdp * optimizer * model.master_bytes / 2 / (model.optimizer_bytes or 1)
        at_peak = [weights, fullest[0], optimizer - counted_as_weights, *fullest[1:]]
        return np.array([at_peak, [weights, largest[0], optimizer, *largest[1:]]])

    def _state(self, dense: np.ndarray, experts: np.ndarray, in_layers: np.ndarray) -> tuple[np.ndarray, ...]:
        """The weights, the gradients, the buckets in which those are sent, and the optimizer's state."""
        model, c, stage, trainer = self._model, self._c, self._stage, self._model.trainer
        total, shard = dense + experts, dense / self._ranks + experts / self._expert_ranks

        def held(from_stage: int) -> np.ndarray:
            return np.where(stage >= from_stage, shard, total)

        saved_by_quantising = in_layers * (model.value_bytes - (model.layer_weight_bytes or model.value_bytes))
        weight_bytes = model.value_bytes - saved_by_quantising / np.maximum(total, 1)
        is_unreduced = (
            trainer.accumulates_whole_gradients & (c.micro_batches > 1) | (c.pp > 1) & trainer.frees_gradients
        )
        # From stage 2, gradients go to the host as soon as they are reduced.
        reduced = held(2) * ((c.offload_level == 0) | (stage == 1) | (not trainer.offloads_gradients))
        return (
            held(3) * weight_bytes * (1 + model.has_reference_model) * ((c.offload_level < 2) | (stage == 2)),
            np.where(is_unreduced & (stage >= 2), total, reduced) * model.gradient_bytes,
            total * model.gradient_bytes * (trainer.has_gradient_buckets & (stage == 0) & (c.gpus > 1)),
            held(1) * model.optimizer_bytes * (c.offload_level == 0),
        )

    def _micro_batches_in_flight(self, place: np.ndarray) -> np.ndarray:
        """Under 1F1B and Megatron's interleaved schedule, in units of a whole stage's layers."""
        c = self._c
        stages_after = c.pp - 1 - place
        interleaved = (2 * stages_after + (c.vpp - 1) * c.pp + 1) / c.vpp
        # To overlap the experts' traffic, one chunk's forward pass runs beside another's backward pass.
        beside = self._model.trainer.overlaps_expert_communication * (c.pp > 1) / c.vpp
        return np.minimum(np.where(c.vpp > 1, interleaved, stages_after + 1) + beside, c.micro_batches)

    def _logit_bytes(self) -> np.ndarray:
        """The logits and their fp32 softmax. Unfused, the backward pass adds two fp32 gradients of that size."""
        model = self._model
        rows = np.minimum(self._tokens, _FUSED_LOSS_TOKENS) if model.has_fused_loss else self._tokens
        return np.asarray(rows * model.vocabulary / self._c.mp * (model.value_bytes + (4 if is_fused(model) else 12)))

    def _gathered_bytes(self, largest_matrix_values: np.ndarray) -> np.ndarray:
        """In a layer's backward pass, ZeRO 2 holds that layer's whole gradients, and ZeRO 3 its whole weights too."""
        model, stage = self._model, self._stage
        fetches_weights = (stage >= 3) | (self._c.offload_level == 2)
        per_parameter = (stage >= 2) * model.gradient_bytes + fetches_weights * model.value_bytes
        gathered = np.maximum((self._dense + self._experts).max(axis=0), self._embedding) * per_parameter
        if model.trainer.frees_gradients:
            # PyTorch's FSDP also holds the next layer, the buffer that it arrives in, and the embeddings throughout.
            kept = 2 * (self._dense + self._experts).max(axis=0) + self._embedding * embeddings_per_stage(
                model, self._c
            )
            gathered = gathered + (stage >= 3) * kept * model.value_bytes
        # The largest matrix's fresh gradient exists for a moment before it is added to the accumulated one.
        fresh = np.maximum(self._embedding, largest_matrix_values) * min(model.value_bytes, model.gradient_bytes)
        return np.asarray(np.maximum(gathered, fresh))
