"""This rank's chunks of the model, and a step's forward and backward passes through them."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from config import Config
from mesh import Mesh
from model import Block, DecoderLayer, Embedding, Head, Rotary
from schedule import Exchange, Pass, build_schedule
from torch import Tensor
from zero import ShardedBlock


class Pipeline:
    """With pp = 1 this is plain gradient accumulation."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config = config
        self.mesh = mesh
        self.last_chunk = config.pp * config.vpp - 1
        self.schedule = build_schedule(mesh.pp.index, config.pp, config.vpp, config.micro_batches)
        self.rotary = Rotary(config, mesh.device)
        self.chunks = {
            chunk: [ShardedBlock(block, config.zero_stage, mesh) for block in self._build_blocks(chunk)]
            for chunk in range(mesh.pp.index, self.last_chunk + 1, config.pp)
        }
        # Tensors about to be sent or just received, by the pass that will consume them.
        self.mailbox: dict[Pass, Tensor] = {}
        # Every block's input and output, by chunk and micro-batch, until the backward pass.
        self.in_flight: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}

    def _build_blocks(self, chunk: int) -> Iterator[Block]:
        # Lazily, so that each block is sharded before the next one is allocated.
        layers_per_chunk = self.config.layers // (self.last_chunk + 1)
        if chunk == 0:
            yield Embedding(self.config, self.mesh)
        for index in range(chunk * layers_per_chunk, (chunk + 1) * layers_per_chunk):
            yield DecoderLayer(index, self.rotary, self.config, self.mesh)
        if chunk == self.last_chunk:
            yield Head(self.config, self.mesh)

    def train_step(self, micro_batches: Tensor) -> Tensor:
        """Take one optimizer step and return this rank's share of the loss."""
        loss = torch.zeros((), device=self.mesh.device)
        for action in self.schedule:
            if isinstance(action, Exchange):
                self._exchange(action)
            elif action.forward:
                self._forward(action, micro_batches[action.micro_batch], loss)
            else:
                self._backward(action)
        for blocks in self.chunks.values():
            for block in blocks:
                block.step()
        return loss

    def _forward(self, current: Pass, tokens: Tensor, loss: Tensor) -> None:
        hidden = tokens[:, :-1] if current.chunk == 0 else self.mailbox.pop(current)
        records = self.in_flight[current.chunk, current.micro_batch] = []
        for sharded in self.chunks[current.chunk]:
            # One graph per block lets ZeRO gather and release between blocks without autograd hooks.
            block_input = hidden.detach().requires_grad_(hidden.is_floating_point())
            targets = [tokens[:, 1:]] if isinstance(sharded.block, Head) else []
            hidden = sharded.forward(block_input, *targets)
            records.append((block_input, hidden))
        if current.chunk == self.last_chunk:
            loss += hidden.detach()
        else:
            self.mailbox[current.consumer()] = hidden.detach()

    def _backward(self, current: Pass) -> None:
        records = self.in_flight.pop((current.chunk, current.micro_batch))
        has_loss = current.chunk == self.last_chunk
        grad = torch.ones((), device=self.mesh.device) if has_loss else self.mailbox.pop(current)
        for sharded in reversed(self.chunks[current.chunk]):
            block_input, output = records.pop()
            sharded.backward(output, grad)
            if block_input.grad is None:
                return  # the input was tokens
            grad, block_input.grad = block_input.grad, None
        self.mailbox[current.consumer()] = grad

    def _exchange(self, exchange: Exchange) -> None:
        pp = self.mesh.pp
        shape = (self.config.micro_batch_size, self.config.seq_length, self.config.hidden_size)
        operations = []
        for producer in exchange.producers:
            consumer = producer.consumer()
            if producer.chunk in self.chunks:
                tensor = self.mailbox.pop(consumer).contiguous()
                operations.append(dist.P2POp(dist.isend, tensor, pp.ranks[consumer.chunk % pp.size], pp.group))
            else:
                tensor = self.mailbox[consumer] = torch.empty(shape, device=self.mesh.device)
                operations.append(dist.P2POp(dist.irecv, tensor, pp.ranks[producer.chunk % pp.size], pp.group))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
