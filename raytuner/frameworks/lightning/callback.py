"""Written by raytuner: makes a Lightning training a short trial that saves nothing."""

import sys
from importlib import import_module
from typing import Any

STEPS = 0
# The two packages have the same classes, and a Trainer accepts only those of its own.
_callbacks: Any = import_module(
    ("lightning.pytorch" if "lightning.pytorch" in sys.modules else "pytorch_lightning") + ".callbacks"
)


class Trial(_callbacks.Callback):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Only here are those callbacks in reach that the script or the model adds in code.
        unwanted = (_callbacks.Checkpoint, _callbacks.EarlyStopping)
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, unwanted)]

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer.should_stop |= trainer.global_step >= STEPS
