"""From a trial's values to the metric of a settled step, with its error. docs/measuring.md explains each stage."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from raytuner.logs.series import Series
from raytuner.logs.settling import has_slope, pauses_in, start_of_last_level, without_smoothed_tails

USUAL_WARMUP_STEPS = 9
_READINGS_TO_RULE_OUT_RECURRENCE = 25

_FIRST_READINGS_SKIPPED = 2
_FEWEST_READINGS = 4
_SMALLEST_BIAS = 0.005
_STEPS_NEVER_SETTLED, _SETTLED_WITHIN = 2, 0.05
"""The second step is the first with the optimizer's state, for which the allocator has to grow once more."""


@dataclass(frozen=True)
class Averaging:
    is_rate: bool = True
    """A rate is turned into a time before it is averaged, as a slow step takes up more of the training."""
    warmup_steps: int | None = None
    is_running_average: bool | None = None
    """None to tell that from the logged values."""
    waits_until_settled: bool = False
    """Without `warmup_steps`, the warm-up ends when the step time has settled, and not after nine steps."""
    cycle_steps: int = 1
    """Steps that generate alternate with steps that do not, so only whole cycles of this length are compared."""


@dataclass(frozen=True)
class Summary:
    value: float
    error: float | None
    """One standard error, as a share of the value. None with too few logged values."""
    settled_readings: int
    trend: float = 0.0
    """How much slower the settled steps are than those just after the warm-up, as a share. 0 if they are alike."""
    is_moving: bool = False
    has_recent_pause: bool = False
    """One pause was left out, and too few logged values have followed it to tell whether it recurs."""
    has_recurring_pause: bool = False


def summarise(series: Series, averaging: Averaging) -> Summary | None:
    if not (values := series.recent):
        return None
    # A metric that can be negative is neither a rate nor a time, and is averaged as it stands.
    if averaging.cycle_steps > 1 and min(values) > 0:
        return _summary_of_cycles(series, averaging)
    inverts = averaging.is_rate and min(values) > 0
    times, steps = [1 / value if inverts else value for value in values], series.steps_so_far
    is_cumulative = averaging.is_running_average
    if min(times) > 0 and (is_running_average(times, steps) if is_cumulative is None else is_cumulative):
        times = per_step_times(times, steps)
    elif min(times) > 0:
        times = without_smoothed_tails(times)
    is_adaptive = averaging.waits_until_settled and averaging.warmup_steps is None and min(times) > 0
    slow = _slow_start(series, times) if is_adaptive else range(0)
    settled = times[slow.stop if is_adaptive else _warmup_readings(series, averaging.warmup_steps) :]
    if is_adaptive and len(settled) == 2:
        summary = Summary(statistics.fmean(settled), _relative_spread(settled) / math.sqrt(2), 2)
    elif len(settled) < 3 or min(settled) <= 0:
        # The warm-up is then all there is to judge the noise by. Its second half is the nearest to settled.
        later, used = times[len(times) // 2 :], settled or times[-1:]
        error = _relative_spread(later) / math.sqrt(len(used)) if len(later) >= 3 else None
        summary = Summary(statistics.fmean(used), error, len(settled))
    else:
        summary = _settled_summary(settled)
    if len(slow) >= len(settled) > 0:
        # A speed has settled only once it has held for longer than it took to get there.
        summary = replace(summary, is_moving=True, trend=round(summary.value / times[slow.start] - 1, 4))
    if not (value := 1 / summary.value if inverts and summary.value else summary.value):
        return None
    rounded = round(value, 5) if abs(value) >= 1e-3 else float(f"{value:.5g}")
    return replace(summary, value=rounded)


def _summary_of_cycles(series: Series, averaging: Averaging) -> Summary:
    """The first cycle is the warm-up. Until a second is whole, the steps so far give a value that is not settled."""
    times = [1 / value if averaging.is_rate else value for value in series.recent]
    lengths = [after - before for before, after in pairwise([series.steps_before_recent, *series.steps_so_far])]
    cycles, steps, total = list[float](), 0, 0.0
    for end, length, time in zip(series.steps_so_far, lengths, times):
        if end - length >= max(averaging.cycle_steps, averaging.warmup_steps or _STEPS_NEVER_SETTLED):
            steps, total = steps + length, total + length * time
            if steps % averaging.cycle_steps == 0:
                cycles, steps, total = [*cycles, total / steps], 0, 0.0
    mean = statistics.fmean(cycles or times)
    error = _relative_spread(cycles) / math.sqrt(len(cycles)) if len(cycles) > 1 else None
    return Summary(float(f"{1 / mean if averaging.is_rate else mean:.6g}"), error, len(cycles))


def _warmup_readings(series: Series, warmup_steps: int | None) -> int:
    """How many of the recent logged values cover a step of the warm-up."""
    steps_before = [series.steps_before_recent, *series.steps_so_far[:-1]]
    covering = sum(done < (USUAL_WARMUP_STEPS if warmup_steps is None else warmup_steps) for done in steps_before)
    if warmup_steps is not None:
        return covering
    # A trainer that logs only now and then may warm up for longer too, so more goes where there is enough to spare.
    return max(covering, min(USUAL_WARMUP_STEPS, series.count // 2) - (series.count - len(series.recent)))


def _slow_start(series: Series, times: Sequence[float]) -> range:
    """After the values that never count, the positions of those that are clearly slower than the ones after them."""
    start = min(_warmup_readings(series, _STEPS_NEVER_SETTLED), max(len(times) - 1, 1))
    # Where there are steps to spare, more of them go.
    start = stop = max(start, min(_warmup_readings(series, None), len(times) // 3))
    while stop < len(times) - 1 and times[stop] > (1 + _SETTLED_WITHIN) * statistics.median(times[stop + 1 :]):
        stop += 1
    return range(start, stop)


def _settled_summary(times: list[float]) -> Summary:
    lone, recurring = pauses_in(times)
    gaps = [after - before for before, after in pairwise(sorted(recurring))]
    if gaps and len(calm := times[max(recurring) + 1 :]) >= max(3 * max(gaps), _READINGS_TO_RULE_OUT_RECURRENCE):
        # Pauses that have stopped coming were part of the warm-up, as when a trainer compiles for new shapes.
        summary = _settled_summary(calm)
        return replace(summary, trend=round(summary.value / statistics.fmean(times[: -len(calm)]) - 1, 4))
    regular = [index for index in range(len(times)) if index not in lone and index not in recurring]
    level = [times[index] for index in regular]
    start = start_of_last_level(level)
    first = regular[start] if start else 0
    window = [index for index in range(first, len(times)) if index not in lone]
    pauses = [index for index in window if index in recurring]
    is_periodic = len(pauses) > 1 and len({after - before for before, after in pairwise(pauses)}) == 1
    if is_periodic and 2 * (pauses[-1] - pauses[0]) >= len(window):
        # Only whole periods give the pauses their true share.
        window = [index for index in window if pauses[0] < index <= pauses[-1]]
    mean = statistics.fmean(times[index] for index in window)
    # A pause that comes like clockwork is part of the mean, but adds no doubt about it.
    scatter = level[start:] if is_periodic else [times[index] for index in window]
    error = statistics.stdev(scatter) / math.sqrt(len(scatter)) / mean if len(scatter) > 1 else None
    if error is not None and pauses and len(times) < 2 * _READINGS_TO_RULE_OUT_RECURRENCE:
        # A few pauses without a clear period may yet turn out to be such a warm-up.
        error = math.hypot(error, math.log(mean / statistics.median(level)) * (not is_periodic or len(pauses) < 3))
    is_sloped, third = has_slope(level[start:]), max(len(level) // 3, 1)
    before, after = (level[:start], level[start:]) if start else (level[:third], level[-third:])
    return Summary(
        mean,
        error,
        settled_readings=len(window),
        trend=round(statistics.fmean(after) / statistics.fmean(before) - 1, 4) if start or is_sloped else 0.0,
        # A new level has settled once it has held for as long as it took to get there.
        is_moving=is_sloped or len(level) - start < start,
        has_recent_pause=bool(lone) and len(times) - max(lone) <= _READINGS_TO_RULE_OUT_RECURRENCE,
        has_recurring_pause=bool(pauses),
    )


def _relative_spread(values: Sequence[float]) -> float:
    return min(statistics.stdev(values) / (abs(statistics.fmean(values)) or 1e-300), 1e6)


def per_step_times(averages: Sequence[float], steps: Sequence[int]) -> list[float]:
    """The mean time of the steps since the logged value before. `steps` counts the steps that each average covers."""
    totals = [(step, step * average) for step, average in zip(steps, averages)]
    times = [(total - before) / (step - earlier) for (earlier, before), (step, total) in pairwise(totals)]
    return [averages[0], *times]


def is_running_average(times: Sequence[float], steps: Sequence[int]) -> bool:
    """True if the metric keeps falling, and the steps that it would imply do not: they stay at one lower level."""
    printed, implied = times[_FIRST_READINGS_SKIPPED:], per_step_times(times, steps)[_FIRST_READINGS_SKIPPED:]
    if len(printed) < _FEWEST_READINGS or min(implied) <= 0:
        return False
    falls = sum(after <= before for before, after in pairwise(printed))
    if falls < 0.85 * (len(printed) - 1) or printed[-1] < (1 + _SMALLEST_BIAS) * statistics.median(implied):
        return False
    half = len(printed) // 2
    printed_fall = statistics.fmean(printed[:half]) - statistics.fmean(printed[half:])
    # A real warm-up or drift would move the implied steps at least as much as it moves the metric.
    quarter = max(half // 2, 1)
    levels = [statistics.median(part) for part in (implied[:quarter], implied[quarter:half], implied[half:])]
    noise = statistics.median(abs(after - before) for before, after in pairwise(implied)) / math.sqrt(quarter)
    return max(levels) - min(levels) < min(max(0.3 * printed_fall, 3 * noise), printed_fall)
