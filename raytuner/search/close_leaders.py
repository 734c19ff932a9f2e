"""The repeats of the strategies that have no posterior. They promise a list of trials, and so add few."""

import math
import statistics

from raytuner.results.history import Standing
from raytuner.results.measurement import LONG_KINDS

_MOST_LEADERS = 3
_RUN_TO_RUN = 0.005
"""Two runs of one layout differ by at least this share, however steady each is."""
_GAIN_WORTH_A_TRIAL = 0.01


def _standard_error(standing: Standing) -> float:
    noises = [each.outcome.noise for each in standing.measurements]
    # If the values never varied at all, the metric is computed and not timed, so a repeat would only give it again.
    within = max(max(noise, _RUN_TO_RUN) if noise else 0 for noise in noises)
    values = standing.metrics
    between = statistics.stdev(values) if len(values) > 1 else 0
    return max(within * abs(standing.metric or 0), between) / math.sqrt(len(values))


def _may_repeat(standing: Standing, most_repeats: int) -> bool:
    # A short run would only water down what a long one has shown.
    return len(standing.runs) <= most_repeats and not any(each.trial.kind in LONG_KINDS for each in standing.runs)


def next_to_remeasure(contenders: list[Standing], most_repeats: int) -> Standing | None:
    if len(contenders) < 2:
        return None
    first = contenders[0]

    def is_close(other: Standing) -> bool:
        """Whether the other may in truth be ahead by enough to matter."""
        error = math.hypot(_standard_error(first), _standard_error(other))
        gap = abs((first.metric or 0) - (other.metric or 0))
        return 2 * error - gap > _GAIN_WORTH_A_TRIAL * abs(first.metric or 0)

    close = [other for other in contenders[1:_MOST_LEADERS] if is_close(other)]
    open_to_repeat = [standing for standing in (first, *close) if _may_repeat(standing, most_repeats)]
    return min(open_to_repeat, key=lambda standing: len(standing.runs)) if close and open_to_repeat else None
