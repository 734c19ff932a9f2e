"""What the calibrated estimates say at the end of a search, as plain data for the journal and the report."""

from typing import Any

from raytuner.core.labels import layout_label
from raytuner.search.engine import SearchEngine

_UNTRIED_SHOWN = 5


def explanation(engine: SearchEngine) -> dict[str, Any] | None:
    """None where there is no winner, or the job does not describe its model."""
    leaders = engine.history.contenders()
    if not leaders or leaders[0].layout.role != "layout" or engine.space.settings.model.missing:
        return None
    winner, estimator = leaders[0].layout, engine.estimator()
    own, metric = estimator.estimate(winner), engine.history.objective.metric
    step_s = metric.seconds_per_step(leaders[0].metric, winner, estimator.model)
    is_untried = engine.availability.available
    untried: list[list[Any]] = []
    for layout in engine.ranked_by_estimate():
        if len(untried) == _UNTRIED_SHOWN:
            break
        if is_untried[engine.space.index_of(layout)]:
            other = estimator.estimate(layout)
            share = own.step_time_s / other.step_time_s
            untried.append([layout_label(layout), share, other.step_time_uncertainty, other.chance_to_fit])
    return {
        "time_shares": {name: seconds / own.step_time_s for name, seconds in own.step_time_parts_s.items()},
        "memory_shares": {name: mib / own.memory_mib for name, mib in own.memory_parts_mib.items()},
        "mfu": estimator.mfu(winner, step_s) if step_s and estimator.hardware.is_known else None,
        "chance_of_gain": engine.chance_of_gain if is_untried.any() else 0,
        "untried": untried,
    }
