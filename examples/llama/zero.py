"""Data parallelism with ZeRO sharding, one block at a time, and the AdamW update of each shard."""

import math

import torch
from mesh import Mesh
from model import Block
from recompute import resume_backward
from torch import Tensor

LEARNING_RATE = 3e-4
BETA1, BETA2 = 0.9, 0.95
EPSILON = 1e-8
WEIGHT_DECAY = 0.1


class AdamW:
    """AdamW on one flat tensor. torch.optim would import the compiler stack, seconds on every rank."""

    def __init__(self, weights: Tensor, grads: Tensor) -> None:
        self.weights = weights
        self.grads = grads
        self.mean = torch.zeros_like(weights)
        self.mean_square = torch.zeros_like(weights)
        self.steps = 0

    def step(self) -> None:
        """Update the weights, using the gradients as scratch space."""
        self.steps += 1
        self.mean.lerp_(self.grads, 1 - BETA1)
        self.mean_square.lerp_(self.grads.square_(), 1 - BETA2)
        scale = torch.div(self.mean_square, 1 - BETA2**self.steps, out=self.grads).sqrt_().add_(EPSILON)
        self.weights.mul_(1 - LEARNING_RATE * WEIGHT_DECAY)
        self.weights.addcdiv_(self.mean, scale, value=-LEARNING_RATE / (1 - BETA1**self.steps))


# Resizing the storage reaches every view of it, including the weights that autograd has saved.
def _release(flat: Tensor) -> None:
    flat.untyped_storage().resize_(0)


def _allocate(flat: Tensor) -> None:
    flat.untyped_storage().resize_(flat.nbytes)


class ShardedBlock:
    """A block whose weights and gradients are views into two flat buffers.

    Each sharding rank updates one part of them. From stage 2 the whole gradient buffer exists only during
    the block's backward pass; at stage 3 the whole weight buffer exists only while the block runs.
    """

    def __init__(self, block: Block, zero_stage: int, mesh: Mesh) -> None:
        self.block = block
        self.dp, self.sharding = mesh.dp, mesh.sharding
        self.shards_grads = zero_stage >= 2
        self.shards_weights = zero_stage >= 3

        shard_elements = math.ceil(sum(weight.numel() for weight in block.parameters()) / self.sharding.size)
        self.weights = torch.zeros(shard_elements * self.sharding.size, device=mesh.device)
        self.grads = torch.zeros_like(self.weights)
        self._move_parameters_into_buffers()

        self.own_weights = self.sharding.own_part(self.weights)
        self.own_grads = self.sharding.own_part(self.grads)
        if self.shards_grads:
            self.own_grads = self.own_grads.clone()
            _release(self.grads)
        if self.shards_weights:
            self.own_weights = self.own_weights.clone()
            _release(self.weights)
        self.optimizer = AdamW(self.own_weights, self.own_grads)

    def _move_parameters_into_buffers(self) -> None:
        start = 0
        for parameter in self.block.parameters():
            span = slice(start, start + parameter.numel())
            parameter.data = self.weights[span].view_as(parameter).copy_(parameter.detach())
            parameter.grad = self.grads[span].view_as(parameter)
            start = span.stop

    def _gather_weights(self) -> None:
        if self.shards_weights:
            _allocate(self.weights)
            self.sharding.own_part(self.weights).copy_(self.own_weights)
            self.sharding.all_gather(self.weights)

    def _release_weights(self) -> None:
        if self.shards_weights:
            _release(self.weights)

    def forward(self, *inputs: Tensor) -> Tensor:
        self._gather_weights()
        output = self.block(*inputs)
        self._release_weights()
        return output

    def backward(self, output: Tensor, grad: Tensor) -> None:
        self._gather_weights()
        if self.shards_grads:
            _allocate(self.grads)
            self.grads.zero_()
        resume_backward(output, grad)
        self._release_weights()
        if self.shards_grads:
            self.sharding.reduce_scatter(self.grads)
            self.own_grads += self.sharding.own_part(self.grads)
            _release(self.grads)

    def step(self) -> None:
        """Sum the gradients over all replicas, update the weights and clear the gradients."""
        if not self.shards_grads:
            self.sharding.reduce_scatter(self.grads)
        self.dp.all_reduce(self.own_grads)
        self.optimizer.step()
        if not self.shards_weights:
            self.sharding.all_gather(self.weights)
        (self.own_grads if self.shards_grads else self.grads).zero_()
