"""The speed metric that a trainer prints, and what it means in seconds per optimizer step."""

import math
import re
from dataclasses import dataclass, replace

from raytuner.core.candidate import Candidate
from raytuner.model.description import Model

PER_GPU = "/gpu"
_NOT_OF_A_STEP = {"token", "tokens", "sample", "samples", "epoch", "loss"}
SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}


@dataclass(frozen=True)
class Metric:
    name: str
    maximize: bool
    unit: str | None = None
    """One of time, `steps/s`, `samples/s` or `tokens/s`; the last two may end in `/gpu`. None if it is unknown."""
    per: str = "step"
    """What the printed metric counts: `step` or `micro_batch`."""
    is_per_in_doubt: bool = False
    """The job does not say, and the name allows both. A live run then settles it from its trials."""

    def per_optimizer_step(self, value: float | None, layout: Candidate) -> float | None:
        # Tokens and samples per second are the same however they are batched.
        if value is None or self.per == "step" or (self.unit or "").startswith(("tokens", "samples")):
            return value
        passes = max(layout.gradient_accumulation_steps, 1)
        return float(f"{value / passes if self.maximize else value * passes:.10g}")

    def scaled(self, value: float, batch_factor: float, time_factor: float) -> float:
        """The value for a step that has so many times the samples, and takes so many times as long."""
        amount = batch_factor if (self.unit or "").startswith(("tokens", "samples")) else 1
        return float(f"{value * amount / time_factor if self.maximize else value * time_factor:.6g}")

    def in_time_unit(self, logged_unit: str | None) -> "Metric":
        """A unit that the log writes beside the values beats the one that the name suggests."""
        is_time_of_a_step = not self.maximize and not _words(self.name) & _NOT_OF_A_STEP
        return replace(self, unit=logged_unit) if logged_unit and is_time_of_a_step else self

    def slowdown(self, value: float, reference: float) -> float:
        """How much worse the value is than the reference: about 0.1 for 10%, and negative if it is better."""
        sign = -1 if self.maximize else 1
        if min(value, reference) <= 0:
            return sign * (value - reference) / (max(abs(value), abs(reference)) or 1)
        return sign * math.log(value / reference)

    def at_one_second(self, layout: Candidate, model: Model | None) -> float | None:
        """What the trainer would print if a step of this layout took one second. None if that cannot be known."""
        unit = self.unit or ""
        amounts = {name: 1 / seconds for name, seconds in SECONDS_PER_UNIT.items()}
        amounts |= {"steps/s": 1.0, "samples/s": float(layout.global_batch_size)}
        if model and "seq_length" not in model.missing:
            amounts["tokens/s"] = layout.global_batch_size * model.sequences_per_sample * model.tokens
        amount = amounts.get(unit.removesuffix(PER_GPU))
        return amount / layout.num_gpus if amount and unit.endswith(PER_GPU) else amount

    def seconds_per_step(self, value: float | None, layout: Candidate, model: Model | None) -> float | None:
        at_one_second = self.at_one_second(layout, model)
        if at_one_second is None or value is None or value <= 0:
            return None
        return at_one_second / value if self.maximize else value / at_one_second


def unit_from_name(name: str, maximize: bool) -> str | None:
    """One of the units that `Metric` knows, or None if the name does not tell."""
    words = _words(name)
    if not maximize:
        if words & _NOT_OF_A_STEP:
            return None
        if words & {"ms", "milliseconds"}:
            return "ms"
        return "s" if words & {"s", "sec", "secs", "seconds", "time", "runtime"} else None
    if not words & {"s", "sec", "second"}:
        return None
    per_gpu = PER_GPU if words & {"gpu", "device", "card", "chip", "rank"} else ""
    if words & {"token", "tokens", "tok", "toks"}:
        return f"tokens/s{per_gpu}"
    if words & {"sample", "samples", "sequences", "seq"}:
        return f"samples/s{per_gpu}"
    return "steps/s" if words & {"it", "step", "steps", "iter", "iterations", "batch", "batches"} else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_rate_name(name: str) -> bool:
    """False for what sounds like a duration, of which less is better."""
    # In `s/it` the seconds are counted, but in `tokens/s/gpu` they divide.
    is_duration = r"time|latency|cost|elapsed|duration|(?<!/)(?<!per )\b(m?s|sec\w*) ?(/|per )|(?<!per)_m?s$|\(m?s\)"
    return not re.search(is_duration, name, re.IGNORECASE)


def may_count_micro_batches(name: str) -> bool:
    """A progress bar's `it/s` or `s/batch` counts what the training loop goes over, which is often micro-batches."""
    return bool(re.search(r"(?:\b|_)(?:its?|batch(?:es)?)(?:\b|_)", name, re.IGNORECASE))
