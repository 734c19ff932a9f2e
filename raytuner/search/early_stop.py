"""When a running trial has shown enough."""

import math
import statistics
from collections.abc import Sequence

from raytuner.logs.averaging import WARM_UP_READINGS, averaged_readings

_SLOW_READINGS, _STEADY_READINGS = 3, 6
"""Both are counted after the warm-up, during which a trainer that is compiling can look slow and steady."""
_STEADY_ERROR = 0.005
_DRIFT = 0.01
_CLEARLY_WORSE = 0.1


def is_steady(count: int, recent: Sequence[float]) -> bool:
    """The mean after warm-up is known to half a percent, and is not moving."""
    settled = averaged_readings(count, recent)
    if count < WARM_UP_READINGS + _STEADY_READINGS or not (mean := abs(statistics.fmean(settled))):
        return False
    half = len(settled) // 2
    drift = abs(statistics.fmean(settled[half:]) - statistics.fmean(settled[:half]))
    return statistics.stdev(settled) / math.sqrt(len(settled)) < _STEADY_ERROR * mean and drift < _DRIFT * mean


def is_clearly_worse(count: int, recent: Sequence[float], best: float, maximize: bool) -> bool:
    """Even its best reading after warm-up is far behind, and at its present pace of change it would stay so."""
    if count < WARM_UP_READINGS + _SLOW_READINGS:
        return False
    sign = 1 if maximize else -1
    merits = [sign * value for value in averaged_readings(count, recent)]
    rise_per_reading = max((merits[-1] - merits[0]) / (len(merits) - 1), 0)
    hope = max(merits) + statistics.stdev(merits) + 3 * count * rise_per_reading
    return hope < sign * best - _CLEARLY_WORSE * abs(best)
