"""What a metric's name says about its unit, so that a reading can be turned into seconds per step."""

import re

from raytuner.core.metric import PER_GPU


def unit_from_name(name: str, maximize: bool, framework: str | None = None) -> str | None:
    """One of the units that `Metric` knows, or None if the name does not tell."""
    if (framework, name.lower()) == ("torchtitan", "tps"):
        return f"tokens/s{PER_GPU}"
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if not maximize:
        if words & {"token", "tokens", "sample", "samples", "epoch", "loss"}:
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


def is_rate_name(name: str) -> bool:
    """False for what sounds like a duration, of which less is better."""
    # In `s/it` the seconds are counted, but in `tokens/s/gpu` they divide.
    is_duration = r"time|latency|cost|elapsed|duration|(?<!/)(?<!per )\b(m?s|sec\w*) ?(/|per )|(?<!per)_m?s$|\(m?s\)"
    return not re.search(is_duration, name, re.IGNORECASE)


def may_count_micro_batches(name: str) -> bool:
    """A progress bar's `it/s` or `s/batch` counts what the training loop goes over, which is often micro-batches."""
    return bool(re.search(r"(?:\b|_)(?:its?|batch(?:es)?)(?:\b|_)", name, re.IGNORECASE))
