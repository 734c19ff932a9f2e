"""When a running trial has shown enough: once its place in the ranking is clear, or further steps cost too much."""

import math

from raytuner.results.history import Objective, Standing
from raytuner.results.measurement import Measurement, Outcome, StopReason

FEWEST_STEPS, USUAL_STEPS = 4, 12
"""Where steps are cheap, a trial makes the second number, as a trainer that is compiling can look slow and steady."""
_READINGS = 6
_MOST_READINGS = 100
"""A metric that is still too noisy by then would need many times more, so repeats take over."""
_FAR_BEHIND, _HOPELESSLY_BEHIND = 0.1, 0.5
_SIGMAS = 3.0
_ERROR_OF_A_LEADER = 0.02
"""Later trials are compared with the leader, so its metric has to be this good even if it clearly leads."""
_ERROR_OF_A_TIE = 0.007
"""With this error, a layout that cannot be told from the best is within about 2% of it."""


def reason_to_stop(
    so_far: Measurement, best: Standing | None, objective: Objective, patience_s: float
) -> StopReason | None:
    """`so_far` is what the trial would show if it ended now. Steps are cheap while they take `patience_s` in all."""
    outcome, cheap_steps = so_far.outcome, patience_s / (so_far.launched_step_s or 1e-9)
    readings, error = outcome.settled_readings or 0, outcome.noise
    if so_far.metric is None or not readings:
        return None
    behind = objective.metric.slowdown(so_far.metric, best.metric) if best and best.metric is not None else None
    if behind is not None and behind > _HOPELESSLY_BEHIND and cheap_steps < 1 and outcome.steps >= FEWEST_STEPS - 1:
        return StopReason.SLOW
    if error is None or readings < 2 or outcome.steps < min(max(cheap_steps, FEWEST_STEPS), USUAL_STEPS):
        return None
    # A few logged values may understate their own noise by chance.
    error *= 1 + 2 / readings
    has_enough, is_improving = readings >= min(_READINGS, cheap_steps - 2), outcome.is_moving and outcome.trend < 0
    margin = _SIGMAS * math.hypot(error, (best.error or 0) if best else 0)
    if behind is not None and behind > margin + (_ERROR_OF_A_TIE if has_enough else _FAR_BEHIND) and not is_improving:
        return StopReason.SLOW
    if outcome.readings >= _MOST_READINGS or (outcome.steps >= 1.5 * cheap_steps and not is_improving):
        return StopReason.ENOUGH
    if not has_enough or outcome.is_moving or outcome.has_recent_pause:
        return None
    is_clear_leader = behind is None or behind < -margin
    return StopReason.STEADY if error <= (_ERROR_OF_A_LEADER if is_clear_leader else _ERROR_OF_A_TIE) else None


def has_run_long_enough(so_far: Outcome, steps: int, cycle_steps: int = 1) -> bool:
    """A trainer that logs only now and then also has to give enough logged values."""
    return so_far.steps >= steps and (so_far.settled_readings or 0) >= min(_READINGS, steps // 2 // cycle_steps)
