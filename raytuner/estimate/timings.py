"""How far each run's time can be trusted."""

import math
from collections.abc import Sequence

from raytuner.estimate.speed_posterior import Timing
from raytuner.results.measurement import Measurement

_USUAL_STEP_NOISE, _WEIGHT_OF_USUAL_NOISE = 0.02, 3
_ERROR_DURING_WARMUP = 0.1
_CONTRADICTION = 0.1


def timings_of(runs: Sequence[Measurement], log_times: Sequence[float]) -> list[Timing]:
    """In the order in which the runs ended."""
    timings, by_layout = [], dict[object, list[int]]()
    squares, degrees = _USUAL_STEP_NOISE**2, 1
    for place, (run, log_time) in enumerate(zip(runs, log_times)):
        outcome, short, count = run.outcome, run.trial.short_step, max(run.outcome.settled_readings or 0, 1)
        own_squares, own_degrees = ((outcome.noise or 0) ** 2 * count * (count - 1), (count - 1) * bool(outcome.noise))
        # A few steps may understate their own noise by chance, so that of the earlier runs is mixed in.
        variance = (own_squares + _WEIGHT_OF_USUAL_NOISE * squares / degrees) / (own_degrees + _WEIGHT_OF_USUAL_NOISE)
        squares, degrees = squares + min(own_squares / max(own_degrees, 1), 0.01), degrees + bool(own_degrees)
        unsettled = _ERROR_DURING_WARMUP * (run.is_timed and count < 2) + abs(outcome.trend) * outcome.is_moving / 2
        others = by_layout.setdefault(run.layout_identity, [])
        error = math.hypot(math.sqrt(variance / count), unsettled) if run.is_timed or others or short else None
        timings.append(Timing(log_time, error, *((short.global_batch_size, short.doubt) if short else ())))
        others.append(place)
    for places in by_layout.values():
        fastest = min((timings[place] for place in places), key=lambda each: each.log_time)
        for place in places:
            doubts = [doubt or 0 for each in (timings[place], fastest) for doubt in (each.error, each.short_doubt)]
            if timings[place].log_time - fastest.log_time > _CONTRADICTION + 2 * math.hypot(*doubts):
                timings[place] = timings[place]._replace(error=timings[place].error or 0, is_contradicted=True)
    return timings
