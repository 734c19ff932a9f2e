"""Megatron-style tensor parallelism: where activations cross between replicated and split regions."""

from typing import Any

import torch
import torch.distributed as dist
from mesh import Axis
from torch import Tensor
from torch.nn import functional


class _EnterSplitRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, mp: Axis) -> Tensor:
        ctx.mp = mp
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.contiguous()
        ctx.mp.all_reduce(grad)
        return grad, None


class _LeaveSplitRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, mp: Axis) -> Tensor:
        mp.all_reduce(partial)
        return partial

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def enter_split_region(hidden: Tensor, mp: Axis) -> Tensor:
    """Goes before column-split weights: the identity forward, an all-reduce backward."""
    return _EnterSplitRegion.apply(hidden, mp)


def leave_split_region(partial: Tensor, mp: Axis) -> Tensor:
    """Goes after row-split weights: an in-place all-reduce forward, the identity backward."""
    return _LeaveSplitRegion.apply(partial, mp)


def _localize(tokens: Tensor, local_vocab_size: int, mp: Axis) -> tuple[Tensor, Tensor]:
    """Return indices into this rank's slice of the vocabulary, and which tokens belong to it."""
    shifted = tokens - mp.index * local_vocab_size
    indices = shifted.clamp(0, local_vocab_size - 1)
    return indices, indices == shifted


def vocab_parallel_embedding(tokens: Tensor, table: Tensor, mp: Axis) -> Tensor:
    indices, owned = _localize(tokens, table.size(0), mp)
    return leave_split_region(functional.embedding(indices, table) * owned.unsqueeze(-1), mp)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, mp: Axis) -> Tensor:
        indices, owned = _localize(targets.unsqueeze(-1), logits.size(-1), mp)
        largest = logits.amax(-1, keepdim=True)
        mp.all_reduce(largest, dist.ReduceOp.MAX)
        target_logits = logits.sub_(largest).gather(-1, indices) * owned
        mp.all_reduce(target_logits)
        normalizer = logits.exp_().sum(-1, keepdim=True)
        mp.all_reduce(normalizer)
        # The gradient is softmax minus one-hot; building it in the logits avoids a second copy.
        ctx.save_for_backward(logits.div_(normalizer).scatter_add_(-1, indices, -owned.to(logits.dtype)))
        return (normalizer.log() - target_logits).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (logits_grad,) = ctx.saved_tensors
        return logits_grad.mul_(grad), None, None


def vocab_parallel_cross_entropy(logits: Tensor, targets: Tensor, mp: Axis) -> Tensor:
    """The loss summed over tokens, from each rank's slice of the logits. Overwrites `logits`."""
    return _CrossEntropy.apply(logits, targets, mp)
