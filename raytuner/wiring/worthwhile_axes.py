"""Which of the axes that only save memory are worth searching in a job, going by the estimates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.search.engine import SearchEngine

MEMORY_SAVING_AXES = ("offload", "recompute_layers")
_SURE = 0.9
_WITHIN_REACH = 0.15
"""The estimates may be off by this much between two layouts."""


def worthwhile_axes(engine: SearchEngine, own_layout: Mapping[str, Any]) -> set[str]:
    """Those on which a layout that departs from the user's own setting could be the best."""
    from raytuner.search.prospects import estimated_cost

    estimator, c = engine.estimator(), engine.availability.columns
    if estimator.hardware.memory_mib is None or estimator.model.missing:
        return set()
    cost, own_offload = estimated_cost(estimator), AXIS_BY_NAME["offload"].number(own_layout.get("offload"))
    chance = estimator.forecast_memory(estimator.physics).chance_to_fit
    keeps_offload = c.offload == own_offload
    # Saving memory cannot pay where the fastest layout of all is sure to fit.
    is_tight = chance[np.argmin(np.where(keeps_offload, estimator.typical_log_time(estimator.physics), np.inf))] < _SURE
    departures = {
        "offload": (c.offload < own_offload) | is_tight & (c.offload > own_offload),
        "recompute_layers": is_tight & (c.recomputed_share > 0) & (c.recomputed_share < 1),
    }
    names = {name for name, departs in departures.items() if (cost[departs] <= cost.min() + _WITHIN_REACH).any()}
    may_be_the_only_way = chance[keeps_offload].max(initial=0) < _SURE and departures["offload"].any()
    return names | ({"offload"} if may_be_the_only_way else set())
