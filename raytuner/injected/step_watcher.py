"""Sees the optimizer steps of any PyTorch training, through the optimizer's hooks, autograd and the DataLoader.

It never waits for the GPU, except after the last step. It has no module hooks, as those break torch.compile and
miscount under activation checkpointing.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

_MOST_LOSSES, _DIGESTED_STEPS, _STEPS_WITH_RANDOM_STATE = 4096, 2, 10
_SAMPLED_WEIGHTS, _SAMPLED_VALUES, _MOST_GRAPH_NODES = 4, 64, 2000


class _Stretch:
    """What happened between two marks. Its tensors may be read once its event has passed."""

    def __init__(self) -> None:
        self.counts: defaultdict[Any, int] = defaultdict(int)
        self.data_wait_s = 0.0
        self.data_digest: str | None = None
        """Of a few values of the first batch. It shows whether two ranks read the same data."""
        self.losses: list[Any] = []
        self.norm: Any = None
        self.weights: dict[int, Any] | None = None
        """Samples that tell whether a step ends here. None if one is known to."""
        self.event: Any = None
        self.ended_at = 0.0
        self.random_state: str | None = None
        """A digest, at its end. It shows whether a step draws random numbers, and whether two runs draw alike."""
        self.compiled_graphs = 0
        """So far."""


class StepWatcher:
    def __init__(
        self,
        stepped: Callable[[dict[str, Any]], None],
        last_step: int | None,
        failed: Callable[[Exception], None],
        is_interleaved: bool = False,
    ) -> None:
        """Under an interleaved pipeline, each chunk may read the same samples through a loader of its own."""
        self._stepped, self._last_step, self._failed = stepped, last_step, failed
        self._over_loaders: Callable[[list[int]], int] = max if is_interleaved else sum
        self._has_torch_optimizer = self._is_broken = False
        self._begin_counting()
        os.register_at_fork(after_in_child=self._begin_counting)

    def _begin_counting(self) -> None:
        self._stretch, self._step = _Stretch(), _Stretch()
        self._pending: deque[_Stretch] = deque()
        self._step_before: _Stretch | None = None
        self._marked_steps = self._steps = self._peak_bytes = 0
        self._has_entered_optimizer = self._is_in_backward = False
        self._leading_call: tuple[int, int] | None = None
        self._other_calls: set[tuple[int, int]] = set()
        self._weights: list[Any] = []
        self._weight_samples: dict[int, Any] = {}
        self._loading = threading.local()

    def install(self) -> None:
        for watch in (self._watch_optimizers, self._watch_backward, self._watch_loaders, self._watch_clipping):
            self._harmless(watch)()

    def _harmless(self, function: Callable[..., None]) -> Callable[..., None]:
        """A fault of ours must not end the training, and torch.compile must not trace what we do."""

        def guarded(*args: Any) -> None:
            if self._is_broken:
                return
            try:
                function(*args)
            except Exception as error:
                self._is_broken = True
                self._failed(error)

        # Calling this one imports the compiler, which takes seconds.
        uncompiled = getattr(torch, "_disable_dynamo", lambda each: each)(guarded)
        return lambda *args: uncompiled(*args) if "torch._dynamo" in sys.modules else guarded(*args)

    def _watch_optimizers(self) -> None:
        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(self._harmless(self._before_optimizer))
        hooks.register_optimizer_step_post_hook(self._harmless(self._after_optimizer))
        initialize = hooks.Optimizer.__init__

        @functools.wraps(initialize)
        def noted(*args: Any, **keys: Any) -> None:
            self._has_torch_optimizer = True
            initialize(*args, **keys)

        hooks.Optimizer.__init__ = noted

    def _before_optimizer(self, optimizer: Any, args: Any, keys: Any) -> None:
        self._has_entered_optimizer = True

    def _after_optimizer(self, optimizer: Any, args: Any, keys: Any) -> None:
        """One step may be many calls, each for other weights. It ends at the call that comes most often."""
        is_innermost, self._has_entered_optimizer = self._has_entered_optimizer, False
        weight = next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)
        if not is_innermost or weight is None or _is_capturing():
            return
        if not (
            optimizer.state or any(w.grad is not None for group in optimizer.param_groups for w in group["params"])
        ):
            # Loading a checkpoint may take a step only to make the state.
            return
        call = (id(optimizer), id(weight))
        if self._leading_call in (None, call) or call in self._other_calls:
            self._leading_call, self._other_calls = call, set()
            self._marked_steps += 1
            self._mark(None)
        else:
            self._other_calls.add(call)

    def _watch_backward(self) -> None:
        watcher, began = self, self._harmless(self._began_backward)

        class Engine(torch._C._ImperativeEngine):
            """This lies below torch.autograd.backward, which Megatron-LM goes around."""

            def run_backward(self, *args: Any, **keys: Any) -> Any:
                # Activation checkpointing nests backward passes, and autograd.grad trains nothing.
                if watcher._is_in_backward or not keys.get("accumulate_grad"):
                    return super().run_backward(*args, **keys)
                began(args, keys)
                watcher._is_in_backward = True
                try:
                    return super().run_backward(*args, **keys)
                finally:
                    watcher._is_in_backward = False

        torch.autograd.Variable._execution_engine = Engine()

    def _began_backward(self, args: Any, keys: Any) -> None:
        if _is_capturing():
            return
        outputs, gradients = args[:2] if len(args) > 1 else (keys["tensors"], keys["grad_tensors"])
        if not self._has_torch_optimizer:
            self._look_for_updated_weights(outputs)
        self._stretch.counts["backward_passes"] += 1
        # An earlier pipeline stage has no loss. Megatron-LM shrinks its output to one element, but not the gradient.
        is_loss = all(isinstance(each, torch.Tensor) and each.numel() == 1 for each in (*outputs[:1], *gradients[:1]))
        if outputs and is_loss and len(self._stretch.losses) < _MOST_LOSSES:
            loss = _local(outputs[0].detach())
            self._stretch.losses.append(loss.reshape(()) if loss.dim() else loss)

    def _look_for_updated_weights(self, outputs: Any) -> None:
        """A hand-written optimizer calls no hook, so its steps are told from a few values of the weights."""
        self._weights = self._weights or _weights_below(outputs)
        samples = {}
        for index, weight in enumerate(self._weights):
            weight = _local(weight.detach())
            # ZeRO frees a weight's storage while it is not in use.
            if (size := weight.numel()) and weight.is_contiguous() and weight.untyped_storage().nbytes():
                count = min(size, _SAMPLED_VALUES)
                samples[index] = _on_host(weight.as_strided((count,), (size // count,)))
        if samples:
            self._mark(samples)

    def _watch_loaders(self) -> None:
        loader = torch.utils.data.dataloader._BaseDataLoaderIter
        take, draw = loader.__next__, loader._next_index
        drew, took = self._harmless(_note_indices), self._harmless(self._took_batch)

        def watched_draw(iterator: Any) -> Any:
            drew(iterator, indices := draw(iterator))
            return indices

        def watched_take(iterator: Any) -> Any:
            # A data set may draw on loaders of its own.
            if getattr(self._loading, "is_busy", False):
                return take(iterator)
            self._loading.is_busy, start = True, time.perf_counter()
            try:
                batch = take(iterator)
            finally:
                self._loading.is_busy = False
            took(iterator, batch, time.perf_counter() - start)
            return batch

        loader.__next__, loader._next_index = watched_take, watched_draw

    def _took_batch(self, iterator: Any, batch: Any, waited_s: float) -> None:
        counts, tensor, drawn = self._stretch.counts, _first_tensor(batch), vars(iterator).get("_raytuner_drawn")
        # The training does not wait for a thread that prefetches.
        self._stretch.data_wait_s += waited_s * (threading.current_thread() is threading.main_thread())
        # A collator may pack a batch into one row, so the sampler's indices count wherever it draws batches.
        loader = id(iterator._index_sampler)
        counts["samples", loader] += drawn.popleft() if drawn else 0 if tensor is None else tensor.shape[0]
        counts["values", loader] += 0 if tensor is None else tensor.numel()
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        is_padded = isinstance(mask, torch.Tensor) and mask.dim() == 2 and mask.device.type == "cpu"
        counts["tokens", loader] += (
            int(torch.count_nonzero(mask)) if is_padded else 0 if tensor is None else tensor.numel()
        )
        is_readable = tensor is not None and tensor.device.type == "cpu" and tensor.layout == torch.strided
        if is_readable and self._steps < _DIGESTED_STEPS and not self._stretch.data_digest:
            values = tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_VALUES + 1].tolist()
            self._stretch.data_digest = str(hash(tuple(values)))

    def _watch_clipping(self) -> None:
        tools, clipped = torch.nn.utils, self._harmless(self._clipped)
        clip, clip_by_norm = tools.clip_grad_norm_, getattr(tools, "clip_grads_with_norm_", None)
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)

        @functools.wraps(clip)
        def watched(*args: Any, **keys: Any) -> Any:
            norm = clip(*args, **keys)
            if not is_compiling():
                clipped(norm)
            return norm

        tools.clip_grad_norm_ = tools.clip_grad.clip_grad_norm_ = watched
        if clip_by_norm:
            # Accelerate and torchtitan work out the norm themselves.
            @functools.wraps(clip_by_norm)
            def watched_by_norm(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **keys: Any) -> Any:
                if not is_compiling():
                    clipped(total_norm)
                return clip_by_norm(parameters, max_norm, total_norm, *args, **keys)

            tools.clip_grads_with_norm_ = watched_by_norm

    def _clipped(self, norm: Any) -> None:
        # The whole of a norm that is spread over the ranks would cost a collective.
        is_whole = all(each.is_replicate() for each in getattr(norm, "placements", ()))
        if isinstance(norm, torch.Tensor) and is_whole and not _is_capturing():
            self._stretch.norm = _local(norm.detach()).reshape(-1)

    def _mark(self, weights: dict[int, Any] | None) -> None:
        stretch, self._stretch = self._stretch, _Stretch()
        stretch.weights, stretch.ended_at = weights, time.perf_counter()
        stretch.compiled_graphs = _compiled_graphs()
        stretch.random_state = _random_state() if self._steps < _STEPS_WITH_RANDOM_STATE else None
        if stretch.losses:
            is_alike = len(stretch.losses) > 1 and len({(loss.dtype, loss.device) for loss in stretch.losses}) == 1
            stretch.losses = [*map(_on_host, [torch.stack(stretch.losses)] if is_alike else stretch.losses)]
        stretch.norm = None if stretch.norm is None else _on_host(stretch.norm)
        if torch.cuda.is_initialized():
            stretch.event = torch.cuda.Event(enable_timing=True)
            stretch.event.record()
            if weights is None and self._marked_steps == self._last_step:
                stretch.event.synchronize()
        self._pending.append(stretch)
        while self._pending and (self._pending[0].event is None or self._pending[0].event.query()):
            self._take(self._pending.popleft())

    def _take(self, stretch: _Stretch) -> None:
        step = self._step
        for name, count in stretch.counts.items():
            step.counts[name] += count
        step.data_wait_s += stretch.data_wait_s
        step.data_digest = step.data_digest or stretch.data_digest
        step.losses += [sum(_numbers(each)) for each in stretch.losses]
        step.norm = step.norm if stretch.norm is None else _numbers(stretch.norm)[0]
        if stretch.weights is not None:
            samples, before = {index: _numbers(each) for index, each in stretch.weights.items()}, self._weight_samples
            is_updated = any(before[index] != values for index, values in samples.items() if index in before)
            self._weight_samples = samples if is_updated else {**before, **samples}
            if not is_updated:
                return
        step.event, step.ended_at, self._steps = stretch.event, stretch.ended_at, self._steps + 1
        step.random_state, step.compiled_graphs = stretch.random_state, stretch.compiled_graphs
        record, self._step_before, self._step = self._record(step, self._step_before), step, _Stretch()
        self._stepped(record)

    def _record(self, step: _Stretch, before: _Stretch | None) -> dict[str, Any]:
        time_s = None
        if before and before.event is not None and step.event is not None:
            time_s = before.event.elapsed_time(step.event) / 1000
        elif before:
            time_s = step.ended_at - before.ended_at
        if before and step.compiled_graphs > before.compiled_graphs:
            # Compiling is a cost of the trial, and no part of its speed.
            time_s = None
        if step.event is not None:
            # Trainers that log their memory reset the allocator's peak.
            self._peak_bytes = max(self._peak_bytes, torch.cuda.max_memory_allocated())
        samples, values, tokens = (
            self._over_loaders([0, *(count for key, count in step.counts.items() if key[0] == name)])
            for name in ("samples", "values", "tokens")
        )
        return {
            "step": self._steps,
            "time_s": time_s,
            "micro_batches": step.counts["backward_passes"],
            "samples": samples,
            "values": values,
            "tokens": tokens,
            "random_state": step.random_state,
            "data_digest": step.data_digest,
            "data_wait_s": step.data_wait_s,
            "loss": sum(step.losses) if step.losses else None,
            "grad_norm": step.norm,
            "peak_bytes": self._peak_bytes,
        }


def _is_capturing() -> bool:
    """Whatever we did meanwhile would become part of a CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _compiled_graphs() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def _random_state() -> str:
    """A GPU's generator keeps its state on the host, so this does not wait for the GPU."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else ())]
    return f"{zlib.crc32(bytes(torch.cat(states).tolist())):x}"


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _on_host(tensor: Any) -> Any:
    """A copy for `_numbers`. Unlike `item`, this does not wait for the GPU."""
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor.tolist()


def _numbers(copy: Any) -> list[float]:
    values = copy.tolist() if isinstance(copy, torch.Tensor) else copy
    return values if isinstance(values, list) else [values]


def _note_indices(iterator: Any, indices: Any) -> None:
    if iterator._auto_collation and hasattr(indices, "__len__"):
        vars(iterator).setdefault("_raytuner_drawn", deque(maxlen=4096)).append(len(indices))


def _first_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.dim() and not value.is_nested else None
    if isinstance(value, Mapping):
        value = [value.get("input_ids"), *value.values()]
    parts = value[:8] if isinstance(value, (list, tuple)) else ()
    return next((found for found in map(_first_tensor, parts) if found is not None), None)


def _weights_below(outputs: Any) -> list[Any]:
    """A few in the graph of these tensors. Matrices come first, as a norm's weights may not change in bf16."""
    nodes, weights = [getattr(each, "grad_fn", None) for each in outputs], []
    seen: set[Any] = set()
    for node in nodes:
        if node is not None and node not in seen and len(seen) < _MOST_GRAPH_NODES:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            weights += [node.variable] if isinstance(getattr(node, "variable", None), torch.nn.Parameter) else []
    return sorted(weights, key=lambda weight: weight.dim() < 2)[:_SAMPLED_WEIGHTS]
