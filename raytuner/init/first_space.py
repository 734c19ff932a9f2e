"""Which axes the job of `raytuner init` searches, and the layout that it starts from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raytuner.build import JobParts, search_engine
from raytuner.command.placeholders import passed_names
from raytuner.core.axis_table import AXES, AXIS_BY_NAME
from raytuner.core.candidate import layout_label
from raytuner.core.errors import InputError, logger
from raytuner.frameworks.training import Training
from raytuner.init.job_draft import JobDraft
from raytuner.model.description import model_size
from raytuner.search.engine import SearchEngine
from raytuner.space.enumeration import Grid, SpaceTooLargeError, axis_values
from raytuner.space.given_layouts import current_candidate
from raytuner.space.narrowing import is_selective_recompute_idle
from raytuner.space.rules import RuleBook, broken_rules
from raytuner.space.space import Space

_MOST_LAYOUTS_UNNARROWED = 5000

MEMORY_SAVING_AXES = ("offload", "recompute_layers")
_SURE = 0.9
_WITHIN_REACH = 0.15
"""The estimates may be off by this much between two layouts."""


def offered_axes(draft: JobDraft, parts: JobParts, training: Training) -> dict[str, Any]:
    if parts.framework:
        axes = dict(parts.framework.axes)
    else:
        passed = passed_names(parts.command.settings) & AXIS_BY_NAME.keys()
        passed |= {"sharding_degree"} if "sharding_stage" in passed else set()
        axes = {axis.name: "auto" for axis in AXES if axis.name in {*passed, "dp_degree"}}
    if "num_experts" not in draft.model_cfg:
        axes.pop("ep_degree", None)
    if draft.framework and parts.ranks.total == 1:
        # With nothing to shard there is no stage to search, and the command's own one stays.
        axes["sharding_stage"] = training.layout.get("sharding_stage", axes.get("sharding_stage"))
    return axes


def settle_space(draft: JobDraft, training: Training) -> None:
    """Fits the axes to the job, counts its layouts, and has the command's own layout tried first."""
    _fit_axes_to_the_job(draft, training)
    space = search_engine(parts := draft.parts()).space
    draft.layouts = len(space.candidates)
    draft.model_size = "" if "hidden_size" in space.settings.model.missing else model_size(space.settings.model)
    _set_current_layout(draft, training, parts.rules, space)


def _set_current_layout(draft: JobDraft, training: Training, rules: RuleBook, space: Space) -> None:
    layout = {name: value for name, value in training.layout.items() if name in draft.axes}
    if layout.get("micro_batch_size") is None:
        return
    try:
        current = current_candidate(replace(space.settings, current_layout=layout), rules, space.candidates[0])
        problem = next((rule.reason for rule in broken_rules(rules.all, current)), None)
    except InputError as error:
        problem = str(error).rpartition(": ")[2]
    if problem:
        logger.warning("the command's own layout is not tried first, as it is not valid here: %s", problem)
        return
    shown = ("micro_batch_size", "sharding_stage")
    draft.current_layout = {
        name: value for name, value in layout.items() if name in shown or AXIS_BY_NAME[name].is_in_use(value)
    }
    draft.current_label = layout_label(current)


def _fit_axes_to_the_job(draft: JobDraft, training: Training) -> None:
    """Narrows a large space, and searches the axes that only save memory where they can matter."""
    offered = {name: draft.axes.pop(name) for name in MEMORY_SAVING_AXES if draft.framework and name in draft.axes}
    if "offload" in offered:
        draft.axes["offload"] = training.layout.get("offload", "none")
    if _is_large(parts := draft.parts()):
        draft.space_keys["narrow_auto"] = True
        if draft.axes.get("recompute_granularity") == ["full", "core_attn"] and is_selective_recompute_idle(
            parts.space
        ):
            draft.axes["recompute_granularity"] = "full"
    if not offered:
        return
    engine = search_engine(replace(draft, axes=draft.axes | offered).parts())
    searched = worthwhile_axes(engine, training.layout) | ({"recompute_layers"} & training.layout.keys())
    draft.axes |= {name: selector for name, selector in offered.items() if name in searched}


def _is_large(parts: JobParts) -> bool:
    try:
        Grid(parts.space, axis_values(parts.space), parts.rules.all, _MOST_LAYOUTS_UNNARROWED).candidates()
    except SpaceTooLargeError:
        return True
    return False


def worthwhile_axes(engine: SearchEngine, own_layout: Mapping[str, Any]) -> set[str]:
    """Those on which a layout that departs from the user's own setting could be the best."""
    from raytuner.search.acquisition import estimated_cost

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
