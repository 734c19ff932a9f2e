"""Ranks arranged on a pp x dp x sharding x mp grid, and the collectives along each axis."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from config import Config
from torch import Tensor


@contextmanager
def process_group() -> Iterator[torch.device]:
    """Join the other ranks, if there are any, and yield this rank's device."""
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    else:
        device = torch.device("cpu")
        torch.set_num_threads(1)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    yield device
    # Not in a `finally`: a failed rank has to exit, not wait for peers that are waiting for it.
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@dataclass(frozen=True)
class Axis:
    """The ranks that share a line of the grid with this one. Collectives work in place."""

    ranks: list[int]
    index: int
    group: dist.ProcessGroup | None

    @property
    def size(self) -> int:
        return len(self.ranks)

    def own_part(self, tensor: Tensor, dim: int = 0) -> Tensor:
        return tensor.chunk(self.size, dim)[self.index]

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        if self.size == 1:
            return
        if tensor.is_cuda:
            dist.all_reduce(tensor, op, self.group)
            return
        # A gloo thread keeps its argument alive for a moment after the call. Lending it an alias,
        # and emptying that, keeps peak memory independent of thread timing.
        alias = tensor.new_empty(0)
        alias.data = tensor
        dist.all_reduce(alias, op, self.group)
        alias.data = tensor.new_empty(0)

    def reduce_scatter(self, flat: Tensor) -> None:
        """Sum `flat` over the axis; only this rank's part is meaningful afterwards."""
        if flat.is_cuda and self.size > 1:
            dist.reduce_scatter_tensor(self.own_part(flat), flat, group=self.group)
        else:
            self.all_reduce(flat)  # gloo's reduce-scatter would allocate a copy

    def all_gather(self, flat: Tensor) -> None:
        """Fill in the other ranks' parts of `flat`."""
        if self.size == 1:
            return
        if flat.is_cuda:
            dist.all_gather_into_tensor(flat, self.own_part(flat), group=self.group)
            return
        # gloo's all-gather would allocate a copy.
        parts = zip(self.ranks, flat.chunk(self.size), strict=True)
        for work in [dist.broadcast(part, owner, self.group, async_op=True) for owner, part in parts]:
            work.wait()


class Mesh:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        # mp talks the most, so it is innermost: neighbouring ranks tend to share a node.
        shape = (config.pp, config.dp, config.sharding_degree, config.mp)
        grid = torch.arange(config.pp * config.replicas * config.mp).view(shape)
        self.pp, self.dp, self.sharding, self.mp = (self._axis(grid, dim) for dim in range(grid.dim()))

    def _axis(self, grid: Tensor, dim: int) -> Axis:
        if grid.size(dim) == 1:
            return Axis([self.rank], 0, None)
        lines = grid.movedim(dim, -1).reshape(-1, grid.size(dim)).tolist()
        group, _ = dist.new_subgroups_by_enumeration(lines)
        ranks = next(line for line in lines if self.rank in line)
        axis = Axis(ranks, ranks.index(self.rank), group)
        # NCCL needs every member in a group's first call, which a pipeline transfer would not give it.
        axis.all_reduce(torch.zeros(1, device=self.device))
        return axis
