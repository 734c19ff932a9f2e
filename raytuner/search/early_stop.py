"""When a running trial has shown enough: as soon as its place in the ranking is clear."""

import math

from raytuner.results.history import Objective, Standing
from raytuner.results.measurement import Measurement, Outcome, StopReason

_READINGS_IF_FAR_BEHIND, _READINGS = 3, 6
"""Both are counted after the warm-up, during which a trainer that is compiling can look slow and steady."""
_MOST_READINGS = 100
"""A metric that is still too noisy by then would need many times more, so the closing checks take over."""
_FAR_BEHIND = 0.1
_SIGMAS = 3.0
_ERROR_OF_A_LEADER = 0.02
"""Later trials are compared with the leader, so its metric has to be this good even if it clearly leads."""
_ERROR_OF_A_TIE = 0.007
"""With this error, a layout that cannot be told from the best is within about 2% of it."""


def reason_to_stop(so_far: Measurement, best: Standing | None, objective: Objective) -> StopReason | None:
    """`so_far` is what the trial would show if it ended now."""
    outcome = so_far.outcome
    readings, error = outcome.settled_readings or 0, outcome.noise
    if so_far.metric is None or error is None or readings < _READINGS_IF_FAR_BEHIND:
        return None
    # A few logged values may understate their own noise by chance.
    error *= 1 + 2 / readings
    is_improving = outcome.is_moving and outcome.trend < 0
    behind = objective.metric.slowdown(so_far.metric, best.metric) if best and best.metric is not None else None
    margin = _SIGMAS * math.hypot(error, (best.error or 0) if best else 0)
    clear_gap = margin + (_FAR_BEHIND if readings < _READINGS else _ERROR_OF_A_TIE)
    if behind is not None and behind > clear_gap and not is_improving:
        return StopReason.SLOW
    if outcome.readings >= _MOST_READINGS:
        return StopReason.ENOUGH
    if readings < _READINGS or outcome.is_moving or outcome.has_recent_pause:
        return None
    is_clear_leader = behind is None or behind < -margin
    return StopReason.STEADY if error <= (_ERROR_OF_A_LEADER if is_clear_leader else _ERROR_OF_A_TIE) else None


def has_run_long_enough(so_far: Outcome, steps: int) -> bool:
    """For the long runs. A trainer that logs only now and then also has to give enough logged values."""
    return so_far.steps >= steps and (so_far.settled_readings or 0) >= _READINGS
