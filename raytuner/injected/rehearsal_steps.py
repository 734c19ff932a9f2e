"""Counts a rehearsal's real optimizer steps, prints its peak after each, and ends it once it has had enough."""

from __future__ import annotations

import atexit
import functools
import json
import os
import sys
import weakref
from importlib import import_module
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_SAMPLED_VALUES = 64


class Rehearsal:
    def __init__(self, place: dict[str, Any]) -> None:
        meters = import_module("raytuner_rehearsal_meters")
        self._meter = meters.CpuMeter() if place["on_cpu"] else meters.GpuMeter()
        self._place, self._pid = place, os.getpid()
        self._steps, self._has_joined, self._has_torch_optimizer = 0, False, False
        self._counted_call: tuple[int, ...] | None = None
        self._parameters: list[weakref.ref[Any]] = []
        self._samples: dict[int, str] = {}

    def joined(self) -> None:
        self._has_joined = True

    def made_optimizer(self) -> None:
        self._has_torch_optimizer = True

    def made_parameter(self, module: Any, name: str, parameter: Any) -> None:
        if parameter is not None:
            self._parameters.append(weakref.ref(parameter))

    def optimizer_stepped(self, optimizer: Any, args: Any, keys: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if not (optimizer.state or any(weight.grad is not None for weight in weights)):
            return
        # One step may be several calls, each for a part of the weights. Only those for the first part count.
        call = (id(optimizer), *map(id, weights[:1]))
        self._counted_call = self._counted_call or call
        if call == self._counted_call:
            self._count_step()

    def look_for_updated_weights(self) -> None:
        """A hand-written optimizer calls no hook, so its steps are told from the weights."""
        if self._has_torch_optimizer:
            return
        weights: list[Any] = [each() for each in self._parameters]
        samples = {
            index: repr(weight.detach().as_strided([min(weight.numel(), _SAMPLED_VALUES)], [1]).tolist())
            for index, weight in enumerate(weights)
            if _has_values(weight)
        }
        is_updated = any(self._samples.get(index, sample) != sample for index, sample in samples.items())
        self._samples = samples if is_updated else self._samples | samples
        if is_updated:
            self._count_step()

    def report(self) -> None:
        if os.getpid() == self._pid and (self._steps or self._has_joined or self._meter.peak_bytes):
            found = {"steps": self._steps, "peak_bytes": self._meter.peak_bytes, "has_joined": self._has_joined}
            os.write(2, f"\n{self._place['marker']}{json.dumps(found)}\n".encode())

    def _count_step(self) -> None:
        self._steps += 1
        self.report()
        if self._steps >= self._place["steps"]:
            # What follows the training, such as saving the model, would need the peers.
            sys.stdout.flush()
            os._exit(0)


def _has_values(weight: Any) -> bool:
    is_plain = type(weight) is torch.nn.Parameter and weight.requires_grad and not weight.is_meta
    return bool(is_plain and weight.is_contiguous() and weight.untyped_storage().nbytes())


def _after(callback: Any, function: Any) -> Any:
    @functools.wraps(function)
    def preceded(*args: Any, **keys: Any) -> Any:
        callback()
        return function(*args, **keys)

    return preceded


def begin(place: dict[str, Any]) -> None:
    rehearsal = Rehearsal(place)
    import_module("raytuner_rehearsal_peers").fake_peers(place["rank"], place["world_size"], rehearsal.joined)
    register_optimizer_step_post_hook(rehearsal.optimizer_stepped)
    torch.nn.modules.module.register_module_parameter_registration_hook(rehearsal.made_parameter)
    Optimizer.__init__ = _after(rehearsal.made_optimizer, Optimizer.__init__)
    torch.autograd.backward = _after(rehearsal.look_for_updated_weights, torch.autograd.backward)
    atexit.register(rehearsal.report)
