"""The speed figure that a trainer prints, and what it means in seconds per optimizer step."""

from dataclasses import dataclass

from raytuner.core.candidate import Candidate
from raytuner.core.model import Model

PER_GPU = "/gpu"


@dataclass(frozen=True)
class Metric:
    name: str
    maximize: bool
    unit: str | None = None
    """`s`, `ms`, `steps/s`, `samples/s` or `tokens/s`; the last two may end in `/gpu`. None if it is unknown."""

    def at_one_second(self, layout: Candidate, model: Model | None) -> float | None:
        """What the trainer would print if a step of this layout took one second. None if that cannot be known."""
        unit = self.unit or ""
        amounts = {"s": 1.0, "ms": 1000.0, "steps/s": 1.0, "samples/s": float(layout.global_batch_size)}
        if model and "seq_length" not in model.missing:
            amounts["tokens/s"] = layout.global_batch_size * model.tokens
        amount = amounts.get(unit.removesuffix(PER_GPU))
        return amount / layout.num_gpus if amount and unit.endswith(PER_GPU) else amount

    def seconds_per_step(self, value: float | None, layout: Candidate, model: Model | None) -> float | None:
        at_one_second = self.at_one_second(layout, model)
        if at_one_second is None or value is None or value <= 0:
            return None
        return at_one_second / value if self.maximize else value / at_one_second
