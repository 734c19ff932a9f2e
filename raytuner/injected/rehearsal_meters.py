"""The peak of a process's tensor memory: from CUDA's allocator, or on the CPU by following every tensor."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class GpuMeter:
    def __init__(self) -> None:
        self._before_resets = 0
        reset = torch.cuda.reset_peak_memory_stats

        def remember_and_reset(*args: Any, **keys: Any) -> None:
            self._before_resets = self.peak_bytes
            reset(*args, **keys)

        # Trainers that log their memory reset the peak at every step.
        torch.cuda.reset_peak_memory_stats = torch.cuda.memory.reset_peak_memory_stats = remember_and_reset

    @property
    def peak_bytes(self) -> int:
        return max(self._before_resets, torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0)


class CpuMeter(TorchDispatchMode):
    """It sees the tensors that go into and come out of each operator, but not an operator's own scratch space."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self._live_bytes = 0
        self._sizes: dict[int, int] = {}
        resize = torch.UntypedStorage.resize_

        def resize_and_note(storage: Any, size: int) -> Any:
            resized = resize(storage, size)
            self._note(storage)
            return resized

        # FSDP and ZeRO free their gathered weights in this way, which is no operator.
        torch.UntypedStorage.resize_ = resize_and_note
        self.__enter__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports the whole compiler.
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            # The wrapper then runs the operator on its local tensors, and those come through here.
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, result)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided:
                self._note(tensor.untyped_storage())
        return result

    def _note(self, storage: Any) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key).atexit = False
        size = storage.nbytes()
        self._live_bytes += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak_bytes = size, max(self.peak_bytes, self._live_bytes)

    def _forget(self, key: int) -> None:
        self._live_bytes -= self._sizes.pop(key)
