"""Finds the pauses, the shifts of level and the slope in a series of positive step times."""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate

_SMALLEST_CHANGE = 0.01
"""A shift or a slope below this share is not worth noticing, however certain it is."""
_SMALLEST_NOISE = 0.001
_SHIFT_SIGMAS, _SLOPE_SIGMAS = 5.0, 4.0
_SIGMAS_OF_A_SLOW_WARMUP, _LONG_RUN_READINGS = 2.75, 40
_SHORTEST_LEVEL = 3
_LONGEST_PAUSE_READINGS = 2
_NEIGHBOURS = 5
_DECAY_TOLERANCE = 0.03


def pauses_in(times: Sequence[float]) -> tuple[set[int], set[int]]:
    """The positions of the pauses that happened once, and of those that came back at about the same length."""
    noise = statistics.median(abs(after / before - 1) for before, after in zip(times, times[1:]))  # noqa: RUF007
    factor = max(1.5, 1 + 8 * noise)

    def usual(side: Sequence[float]) -> float:
        return statistics.median(side) if len(side) > _LONGEST_PAUSE_READINGS else 0.0

    # A pause stands out from the steps on both sides of it, which the steps at a shift of level do not.
    excess = {}
    for index, time in enumerate(times):
        around = max(
            usual(times[max(index - _NEIGHBOURS, 0) : index]), usual(times[index + 1 : index + 1 + _NEIGHBOURS])
        )
        if time > factor * (around := around or statistics.median(times)):
            excess[index] = time - around
    recurring = {
        index
        for index, size in excess.items()
        if any(abs(other - index) > 1 and size / 3 < excess[other] < size * 3 for other in excess)
    }
    return excess.keys() - recurring, recurring


def without_smoothed_tails(times: Sequence[float]) -> list[float]:
    """A moving average, such as tqdm's, spreads a pause over the later values. This gives it back to its own step."""
    times = [*times]
    for index in range(_SHORTEST_LEVEL, len(times) - 2):
        if times[index] < 1.5 * times[index - 1]:
            continue
        level = statistics.median(times[max(index - _NEIGHBOURS, 0) : index])
        first, second, third = (time - level for time in times[index : index + 3])
        decay = second / first if min(first, second) > 0 else 0
        # A real slow stretch does not fall by one and the same factor from step to step.
        if 0.4 < decay < 0.97 and abs(third / second - decay) < _DECAY_TOLERANCE:
            excess = [time - level for time in times]
            times[index] = level + first / (1 - decay)
            for later in range(index + 1, len(times)):
                # The printed digits leave an error in the decay, which only the remaining tail should carry.
                tail = min(first * decay ** (later - index), max(excess[later], 0))
                is_in_tail = tail > _SMALLEST_CHANGE * level and excess[later] < 1.2 * first * decay ** (later - index)
                times[later] = level if is_in_tail else times[later] - tail
    return times


def start_of_last_level(times: Sequence[float]) -> int:
    """The position from which the times show no further clear shift."""
    start = 0
    while cut := _clearest_shift(times[start:]):
        start += cut
    return start


def _clearest_shift(times: Sequence[float]) -> int:
    """The position that best splits the times in two, if Student's t finds the two means clearly apart. Otherwise 0."""
    count = len(times)
    if count <= _SHORTEST_LEVEL:
        return 0
    mean = statistics.fmean(times)
    offsets = [time / mean - 1 for time in times]
    sums, squares = [*accumulate(offsets)], sum(offset * offset for offset in offsets)

    def explained(cut: int) -> float:
        return sums[cut - 1] ** 2 * count / (cut * (count - cut))

    cut = max(range(1, count - _SHORTEST_LEVEL + 1), key=explained)
    shift = abs(sums[cut - 1]) * count / (cut * (count - cut))
    variance = max((squares - explained(cut)) / (count - 2), _SMALLEST_NOISE**2)
    is_clear = math.sqrt(explained(cut) / variance) > _widened(_SHIFT_SIGMAS, count)
    return cut if is_clear and shift > _SMALLEST_CHANGE else 0


def has_slope(times: Sequence[float]) -> bool:
    if (count := len(times)) < _SHORTEST_LEVEL:
        return False
    mean = statistics.fmean(times)
    slope, intercept = statistics.linear_regression(range(count), [time / mean for time in times])
    variance = sum((time / mean - intercept - slope * index) ** 2 for index, time in enumerate(times)) / (count - 2)
    slope_error = math.sqrt(max(variance, _SMALLEST_NOISE**2) * 12 / (count**3 - count))
    # A slow warm-up would cost a layout its place, so a long run that keeps getting faster needs less proof.
    sigmas = _SIGMAS_OF_A_SLOW_WARMUP if slope < 0 and count >= _LONG_RUN_READINGS else _SLOPE_SIGMAS
    return abs(slope) > _widened(sigmas, count) * slope_error and abs(slope) * (count - 1) > _SMALLEST_CHANGE


def _widened(sigmas: float, count: int) -> float:
    """A few logged values may understate their own noise by chance, so they have to show more."""
    return sigmas * (1 + 2 / (count - 2))
