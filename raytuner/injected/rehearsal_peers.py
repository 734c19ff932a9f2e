"""Stands in for all other ranks. Collectives keep their buffers and shapes, and move nothing."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Importing it registers the backend.
from torch.distributed import distributed_c10d as c10d

_TYPICAL_VALUE = 0.02
_FEW_VALUES = 64


def fake_peers(rank: int, world_size: int, joined: Callable[[], None]) -> None:
    def join_alone(arguments: dict[str, Any]) -> None:
        if (asked := arguments.get("world_size")) not in (None, -1, world_size):
            sys.exit(f"RuntimeError: the trainer asks for {asked} ranks, but the layout has {world_size}")
        arguments.update(backend="fake", init_method=None, store=dist.HashStore(), rank=rank, world_size=world_size)
        arguments.update({name: None for name in ("pg_options", "device_id") if name in arguments})
        joined()

    def fake_backend(arguments: dict[str, Any]) -> None:
        arguments.update(
            backend="fake", **{name: None for name in ("backend_options", "pg_options") if name in arguments}
        )

    _replace("init_process_group", _with_arguments(c10d.init_process_group, join_alone))
    # A further group that names gloo or NCCL would wait for its peers.
    _replace("_new_process_group_helper", _with_arguments(vars(c10d)["_new_process_group_helper"], fake_backend))
    for name in ("monitored_barrier", "broadcast_object_list", "_store_based_barrier"):
        _replace(name, lambda *args, **keys: None)
    _fill_what_is_received()
    _finish_ddp_buckets_at_once()


def _replace(name: str, function: Callable[..., Any]) -> None:
    for module in (c10d, dist):
        if hasattr(module, name):
            setattr(module, name, function)


def _with_arguments(function: Callable[..., Any], edit: Callable[[dict[str, Any]], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def edited(*args: Any, **keys: Any) -> Any:
        arguments = dict(inspect.signature(function).bind(*args, **keys).arguments)
        edit(arguments)
        return function(**arguments)

    return edited


def _fill_what_is_received() -> None:
    """An unwritten buffer may hold NaN, and a trainer that sees NaN may skip its steps and so need less memory."""

    def make_up(tensor: Any) -> None:
        if tensor.is_floating_point():
            # The same numbers each time, or gathered weights would look as if they had been updated.
            tensor.normal_(std=_TYPICAL_VALUE, generator=torch.Generator(tensor.device).manual_seed(0))
        else:
            tensor.zero_()

    def mend(tensor: Any) -> None:
        # A few numbers, such as sizes or a loss scale, are best left as this rank worked them out.
        if tensor.is_floating_point():
            make_up(tensor) if tensor.numel() > _FEW_VALUES else tensor.nan_to_num_(0, 0, 0)

    def is_scattered_to(group: Any, outputs: Any, inputs: Any = None, *rest: Any) -> bool:
        return not (inputs and inputs[0])

    def is_broadcast_to(group: Any, tensors: Any, root: Any = 0, *rest: Any) -> bool:
        return bool(getattr(root, "rootRank", root) != group.rank())

    for name, fill, applies in (
        ("recv", make_up, None),
        ("scatter", make_up, is_scattered_to),
        ("broadcast", mend, is_broadcast_to),
    ):
        setattr(dist.ProcessGroup, name, _filling(getattr(dist.ProcessGroup, name), fill, applies))


def _filling(collective: Any, fill: Callable[[Any], None], applies: Callable[..., bool] | None) -> Any:
    def filled(group: Any, tensors: Any, *args: Any, **keys: Any) -> Any:
        if applies is None or applies(group, tensors, *args):
            for tensor in tensors if isinstance(tensors, list) else [tensors]:
                # Types of one byte, such as fp8, have no kernels for this.
                if tensor.element_size() > 1 or not tensor.is_floating_point():
                    fill(tensor.data)
        return collective(group, tensors, *args, **keys)

    return filled


def _finish_ddp_buckets_at_once() -> None:
    """The fake backend's futures hold nothing, and DDP expects its gradients in them."""
    ddp = torch.nn.parallel.DistributedDataParallel
    initialize, register = ddp.__init__, ddp.register_comm_hook

    def keep(state: Any, bucket: Any) -> Any:
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    # DDP checks a hook's annotations, which are only text in this module.
    keep.__annotations__ = {}

    @functools.wraps(initialize)
    def with_hook(self: Any, *args: Any, **keys: Any) -> None:
        initialize(self, *args, **keys)
        register(self, None, keep)

    ddp.__init__, ddp.register_comm_hook = with_hook, lambda *args, **keys: None
