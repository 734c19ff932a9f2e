"""Written by raytuner: makes a Lightning training a short trial that saves nothing and prints each step's speed.

Lightning's progress bar counts micro-batches, and averages since the epoch began, so it cannot compare layouts.
"""

import sys
import time
from importlib import import_module
from typing import Any

import torch

STEPS, GLOBAL_BATCH_SIZE = 0, 0
# The two packages have the same classes, and a Trainer accepts only those of its own.
_callbacks: Any = import_module(
    ("lightning.pytorch" if "lightning.pytorch" in sys.modules else "pytorch_lightning") + ".callbacks"
)


class Trial(_callbacks.Callback):
    def __init__(self) -> None:
        self._steps = self._micro_batches = 0
        self._step_began_at = 0.0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Only here are those callbacks in reach that the script or the model adds in code.
        unwanted = (_callbacks.Checkpoint, _callbacks.EarlyStopping)
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, unwanted)]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # An epoch may end on a shorter step, which is not timed.
        self._micro_batches, self._step_began_at = 0, time.perf_counter()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._micro_batches += 1
        if self._micro_batches < trainer.accumulate_grad_batches:
            return
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        began_at, self._step_began_at = self._step_began_at, time.perf_counter()
        self._steps, self._micro_batches = self._steps + 1, 0
        if trainer.is_global_zero:
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            health = "" if loss is None else f" | loss: {float(loss):.4f}"
            speed = GLOBAL_BATCH_SIZE / (self._step_began_at - began_at)
            print(f"\noptimizer step {self._steps} | samples_per_second: {speed:.6g}{health}", flush=True)
        trainer.should_stop |= self._steps >= STEPS
