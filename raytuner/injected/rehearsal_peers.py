"""Stands in for all other ranks. Collectives keep their buffers and shapes, and move nothing."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Importing it registers the backend.
from torch.distributed import distributed_c10d as c10d

_TYPICAL_VALUE = 0.02
_FEW_VALUES = 64
_PATTERN_LENGTH = 1021
"""A prime, so that no two tokens of a tensor get the same values and go to the same experts."""
_FIRST_TORCH_THAT_COPIES = "2.13"
_COLLECTIVES_WITH_OUTPUTS = (
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("gather_", "allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
)
_libraries: list[Any] = []
"""A library's kernels go when it does."""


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
    if torch.__version__ < _FIRST_TORCH_THAT_COPIES:
        _copy_inputs_to_outputs()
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


def _repeat_into(tensor: Any, values: Any) -> None:
    """Without a copy of either, which would count towards the peak."""
    if not (tensor.is_contiguous() and values.is_contiguous() and values.numel()):
        tensor.zero_()
        return
    flat, values = tensor.view(-1), values.view(-1)
    whole = flat.numel() - flat.numel() % values.numel()
    flat[:whole].view(whole // values.numel(), values.numel()).copy_(values)
    flat[whole:].copy_(values[: flat.numel() - whole])


def _copy_inputs_to_outputs() -> None:
    """Older fake backends leave outputs unwritten. DTensor bypasses the Python methods, so this is at the operators."""
    key = torch.DispatchKey.BackendSelect

    def tensors_in(nested: Any) -> list[Any]:
        return [each for part in nested for each in tensors_in(part)] if isinstance(nested, list) else [nested]

    def copying(operator: Any, keys: Any, outputs: Any, inputs: Any, *args: Any, **named: Any) -> Any:
        for output, source in zip(tensors_in(outputs), itertools.cycle(tensors_in(inputs))):
            # In place, the rank's own share is there already, and an overlapping copy would be refused.
            if output.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
                _repeat_into(output.data, source.data)
        return operator.redispatch(keys.remove(key), outputs, inputs, *args, **named)

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in _COLLECTIVES_WITH_OUTPUTS:
        library.impl(
            name, functools.partial(copying, getattr(torch.ops.c10d, name).default), key.name, with_keyset=True
        )


def _fill_what_is_received() -> None:
    """An unwritten buffer may hold NaN, and a trainer that sees NaN may skip its steps and so need less memory."""

    def make_up(tensor: Any) -> None:
        if tensor.is_floating_point():
            # No generator can be made while a CUDA graph is captured. And with other numbers each time, gathered
            # weights would look as if they had been updated.
            _repeat_into(tensor, torch.arange(_PATTERN_LENGTH, device=tensor.device).square().sin() * _TYPICAL_VALUE)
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
