"""From a series of readings to one figure and its error."""

import math
import statistics
from collections.abc import Sequence

WARM_UP_READINGS = 9
"""Left out of the average, once there are more."""


def averaged_readings(count: int, recent: Sequence[float]) -> Sequence[float]:
    """As in Paddle, these are the readings from the 10th on, but at least the last one and at most the last ten."""
    return recent[-min(max(count - WARM_UP_READINGS, 1), 10) :]


def average(count: int, recent: Sequence[float]) -> float | None:
    if not count:
        return None
    used = averaged_readings(count, recent)
    mean = sum(value / len(used) for value in used)
    return round(mean, 5) if abs(mean) >= 1e-3 else float(f"{mean:.5g}")


def relative_noise(count: int, recent: Sequence[float]) -> float | None:
    """Standard error of `average`, as a share of it, from the later half of the readings."""
    settled = recent[-min(count // 2, 10) :]
    mean = average(count, recent)
    if count < 6 or not mean:
        return None
    noise = statistics.stdev(settled) / math.sqrt(len(averaged_readings(count, recent))) / abs(mean)
    return min(noise, 1e6)
