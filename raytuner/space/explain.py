"""Why a layout is or is not in the space."""

import re
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.values import GRANULARITIES
from raytuner.errors import InputError, did_you_mean
from raytuner.space.axes import SHORT_NAMES, axis_values
from raytuner.space.candidate import NEUTRAL_VALUES, Candidate
from raytuner.space.grid import Grid
from raytuner.space.rows import axis_names, candidate_from_values
from raytuner.space.rules import job_rules


def parse_layout(job: Job, text: str) -> dict[str, Any]:
    """From `mp_degree=4,pp=2`, or from a label as raytuner prints it: `mp4 pp2 recompute=full`."""
    names, cells = axis_names(job), {}
    for term in re.findall(r"[^\s,]+", text):
        name, equals, value = term.partition("=")
        if not equals:
            name = term.rstrip("0123456789")
            value = term[len(name) :] or "true"
        name = name if name in names else SHORT_NAMES.get(name, name)
        if name not in names:
            raise InputError(f"--why: {name!r} is not an axis{did_you_mean(name, [*names, *SHORT_NAMES])}")
        if name == "use_recompute" and value in GRANULARITIES:
            cells["recompute_granularity"], value = value, "true"
        cells[name] = value
    defaults = {name: axis.value[0] for name, axis in job.custom_search_dim.items()}
    try:
        layout = candidate_from_values(job, defaults | cells).as_dict()
    except ValueError as error:
        raise InputError(f"--why: {error}") from None
    return {name: layout.get(name) for name in cells}


def matches(candidate: Candidate, wanted: dict[str, Any]) -> bool:
    """Inert and unused axes match as what they amount to."""
    axes = candidate.as_dict()
    inert = {
        "sharding_stage": wanted.get("sharding_degree") == 1,
        "recompute_granularity": wanted.get("use_recompute") is False,
    }
    return all(
        inert.get(name) or value == (NEUTRAL_VALUES.get(name) if axes.get(name) is None else axes[name])
        for name, value in wanted.items()
    )


def reasons_for_absence(job: Job, wanted: dict[str, Any]) -> list[str]:
    """For axis values that no candidate has together."""
    values = axis_values(job)
    pinned = values | {name: (value,) for name, value in wanted.items() if name in values}
    rules = job_rules(job)
    grid = Grid(job, pinned, rules)
    survivors = grid.candidates()
    if not survivors and (rule := grid.tally.last_rule):
        return [f"rule {rule}: {grid.tally.reasons[rule]}"]
    if job.configs_csv:
        return [f"it is not a row of {job.configs_csv}"]
    unsearched = [name for name, value in wanted.items() if name in values and value not in values[name]]
    if unsearched:
        return [f"the job searches {name} only over {[*values[name]]}" for name in unsearched]
    if any(matches(candidate, wanted) for candidate in survivors):
        return ["the job's strategy or its memory_estimation_tool leaves it out"]
    return [
        f"rule {name}: {reason}" for name, reason in grid.tally.reasons.items() if name not in {r.name for r in rules}
    ] or ["your constraints leave no candidate with these values"]
