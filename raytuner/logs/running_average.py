"""A figure that is an average since the start of training, and so never forgets a slow first step."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

_FIRST_READINGS_SKIPPED = 2
_FEWEST_READINGS = 4
_SMALLEST_BIAS = 0.005


def per_step_times(averages: Sequence[float], steps: Sequence[int]) -> list[float]:
    """The mean time of the steps since the reading before. `steps` counts the steps that each average covers."""
    totals = [(step, step * average) for step, average in zip(steps, averages)]
    times = [(total - before) / (step - earlier) for (earlier, before), (step, total) in pairwise(totals)]
    return [averages[0], *times]


def is_running_average(times: Sequence[float], steps: Sequence[int]) -> bool:
    """True if the figure keeps falling, and the steps that it would imply do not: they stay at one lower level."""
    printed, implied = times[_FIRST_READINGS_SKIPPED:], per_step_times(times, steps)[_FIRST_READINGS_SKIPPED:]
    if len(printed) < _FEWEST_READINGS or min(implied) <= 0:
        return False
    falls = sum(after <= before for before, after in pairwise(printed))
    if falls < 0.85 * (len(printed) - 1) or printed[-1] < (1 + _SMALLEST_BIAS) * statistics.median(implied):
        return False
    half = len(printed) // 2
    printed_fall = statistics.fmean(printed[:half]) - statistics.fmean(printed[half:])
    # A real warm-up or drift would move the implied steps at least as much as it moves the figure.
    quarter = max(half // 2, 1)
    levels = [statistics.median(part) for part in (implied[:quarter], implied[quarter:half], implied[half:])]
    noise = statistics.median(abs(after - before) for before, after in pairwise(implied)) / math.sqrt(quarter)
    return max(levels) - min(levels) < min(max(0.3 * printed_fall, 3 * noise), printed_fall)
