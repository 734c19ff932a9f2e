"""Finds the layouts that trained on another global batch than they should. Their speed is that of another training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raytuner.results.measurement import Measurement, Outcome, StopReason, Trial

_SAME_AMOUNT_OF_DATA = 0.1
"""A data set may yield whole batches as its samples. The size of the tensors then shows that nothing differs."""


class RightBatch(NamedTuple):
    observed: Mapping[str, Any]
    origin: str


def counted_samples(measurement: Measurement) -> int | None:
    is_whole_training = measurement.layout.role == "layout" and measurement.as_run.status == "ok"
    # A loader that feeds a generator hands the same prompts out again for each micro-batch.
    is_whole_training &= not (measurement.trial.model and measurement.trial.model.stated.get("generation_cycle_steps"))
    return _in_a_full_step(measurement).get("samples_per_step") if is_whole_training else None


def _in_a_full_step(measurement: Measurement) -> dict[str, Any]:
    """What the observer counted, scaled up if the steps were short."""
    factor = measurement.layout.global_batch_size / measurement.trial.launched_layout.global_batch_size
    counts = (measurement.as_run.observed or {}).items()
    return {key: round(count * factor) for key, count in counts if key.endswith("_per_step") and count}


def _possible_counts(observed: Mapping[str, Any]) -> set[int]:
    return {observed[key] for key in ("samples_per_step", "distinct_samples_per_step") if key in observed}


def right_batch(measurements: Sequence[Measurement], current_layout: Mapping[str, Any] | None) -> RightBatch | None:
    """That of the user's current layout, or else the nearest to the job's. None if no samples were counted."""
    if not (counted := [each for each in measurements if counted_samples(each)]):
        return None
    own = next((each for each in counted if each.layout.as_dict() == current_layout), None)
    chosen = own or min(counted, key=lambda each: abs((counted_samples(each) or 0) - each.layout.global_batch_size))
    is_the_jobs = counted_samples(chosen) == chosen.layout.global_batch_size
    origin = "your current layout takes" if own else "the job has" if is_the_jobs else f"#{chosen.trial.number} takes"
    return RightBatch(_in_a_full_step(chosen), origin)


def checked(measurement: Measurement, right: RightBatch | None) -> Measurement:
    """The same measurement, or a failure in its place. `measurement` has its outcome as it ran."""
    samples, outcome, counts = counted_samples(measurement), measurement.outcome, _in_a_full_step(measurement)
    if not (samples and right) or _possible_counts(counts) & _possible_counts(right.observed):
        return measurement
    values, right_values = counts.get("values_per_step"), right.observed.get("values_per_step")
    if values and right_values and abs(values / right_values - 1) < _SAME_AMOUNT_OF_DATA:
        return measurement
    cause = (
        f"it trains on {samples:,} samples in each step, but {right.origin} {right.observed['samples_per_step']:,}, so "
        "it cannot win. Check that the command is given {gradient_accumulation_steps} or {global_batch_size}"
    )
    failure = replace(outcome, status="error", metric=None, cause=cause, stopped=StopReason.WRONG_BATCH)
    return Measurement(measurement.trial, failure, None, None, overruled_outcome=outcome)


def misread_batch(name: str, trial: Trial, outcome: Outcome) -> str | None:
    """What to change if the samples that were counted show that the argument `name` is no rank's micro batch."""
    seen, ran = outcome.observed or {}, trial.launched_layout
    if not (samples := seen.get("samples_per_step")) or ran.global_batch_size in _possible_counts(seen):
        return None
    micro, ranks, passes = (
        ran.micro_batch_size,
        ran.dp_degree * ran.sharding_degree,
        trial.layout.gradient_accumulation_steps,
    )
    meanings = {
        micro * ranks: ("one rank's batch with its accumulation", "{local_batch_size}", micro * ranks),
        micro: ("the global batch", "{global_batch_size}", micro),
        micro * ran.gradient_accumulation_steps: (
            "the micro batch of all ranks together",
            "{micro_batch_size * dp * sharding}",
            micro * passes,
        ),
    }
    counted = f"it read {samples:,} samples in each step, and not {ran.global_batch_size:,}"
    if samples not in meanings:
        return (
            f"{counted}. Check what {name} means to the trainer, and correct the job. If packing or a second loader "
            "explains the count, remove the line `ambiguous_batch`"
        )
    meaning, placeholder, batch = meanings[samples]
    return (
        f"{counted}, so {name} is {meaning}. In the job, give it {placeholder}, set `global_batch_size: {batch}` and "
        f"the current layout's `micro_batch_size: {max(batch // ranks // passes, 1)}`, and remove the line "
        f"`ambiguous_batch`. Or start again with --global-batch-size {batch}"
    )
