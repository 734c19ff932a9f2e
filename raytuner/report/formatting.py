"""Metrics and outcomes as short texts."""

import math
from typing import Any

from raytuner.logs.follower import printable
from raytuner.results.history import History
from raytuner.results.measurement import LONG_KINDS, StopReason, Trial

ENDINGS: dict[StopReason | None, str] = {
    StopReason.STEADY: "ended once steady",
    StopReason.SLOW: "stopped as slower",
    StopReason.TIME_LIMIT: "ended at the time limit",
    StopReason.ENOUGH: "ended after enough steps",
    StopReason.HUNG_AT_EXIT: "ended as it hung after its last step",
}
_MOST_PATHS_NAMED = 8
MEMORY_SOURCES = {"nvml": "GPU", "rss": "resident", "trainer": "reported"}


def metric(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.1f}".removesuffix(".0") if abs(value) >= 1000 else f"{value:.5g}"


def rough(value: float) -> str:
    """To three digits, without an exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}" if value else "0"


def spread(measurements: list[float]) -> str:
    if len(measurements) < 2:
        return ""
    return f"spread {metric(min(measurements))} to {metric(max(measurements))} in {len(measurements)} runs"


def with_spread(mean: float | None, measurements: list[float]) -> str:
    return f"{metric(mean)} ({spread(measurements)})" if mean is not None and len(measurements) > 1 else metric(mean)


def memory(mib: float | None) -> str:
    if mib is None:
        return ""
    return f"{mib / 1024:,.1f} GiB" if mib >= 2048 else f"{mib:,.0f} MiB"


def repetition(trial: Trial) -> str | None:
    verb = "a longer run of" if trial.kind in LONG_KINDS and not trial.short_step else "repeats"
    return f"{verb} #{trial.repeat_of}" if trial.repeat_of else None


def shortening(trial: Trial) -> str | None:
    short, full = trial.launched_layout.gradient_accumulation_steps, trial.layout.gradient_accumulation_steps
    return f"scaled up from steps of {short} of its {full} micro-batches" if trial.short_step else None


def confidence_notes(best: dict[str, Any]) -> list[str]:
    """`best` is the content of best.json."""
    if not (sure := best.get("confidence")):
        return []
    chance = f"Its chance to be within 2% of the best layout is {min(sure['chance_within_2_percent'], 0.99):.0%}"
    notes = [f"{chance}."]
    if ends := sure["metric_interval"]:
        notes = [f"{chance}, and its true metric should be {metric(ends[0])} to {metric(ends[1])} (90% interval)."]
    if tied := ", ".join(f"#{number}" for number in sure["tied_with"]):
        notes.append(f"It cannot be told apart from {tied}. Your current layout comes first, then spare memory.")
    return notes


def removal_note(best: dict[str, Any]) -> str:
    """`best` is the content of best.json."""
    names = ", ".join(best.get("removed_settings", ()))
    return names and f"Removed from your command, as this layout replaces them or cannot have them: {names}"


def observation_note(best: dict[str, Any]) -> str:
    """Where the winner's metric came from, and what the observer saw. `best` is the content of best.json."""
    if not best.get("measured_by"):
        return ""
    source = "Timed by the observer." if best["measured_by"] == "observer" else "The metric is from the trainer's log."
    if not (seen := best.get("observed")):
        return f"{source} No optimizer step was observed, so the global batch was not checked."
    step = f"{source} A step takes {seen['step_time_s']:.3g} s"
    if not seen["samples_per_step"]:
        return f"{step}. Its samples could not be counted in a DataLoader, so the global batch was not checked."
    return f"{step} for {seen['samples_per_step']:,} samples, and {seen['data_wait_share']:.0%} of it waits for data."


def isolation_note(history: History) -> str:
    paths = [*dict.fromkeys(path for each in history.measurements for path in each.outcome.tried_to_change)]
    named = ", ".join(paths[:_MOST_PATHS_NAMED]) + " and more" * (len(paths) > _MOST_PATHS_NAMED)
    return named and f"Trials tried to make, change or remove {printable(named)}. Isolation kept that from your files"
