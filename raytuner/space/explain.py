"""Why a layout is or is not in the space."""

import re
from typing import Any

from raytuner.core.axis_table import AXIS_BY_NAME, AXIS_BY_SHORT_NAME, GRANULARITIES, built_in_axis
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, did_you_mean
from raytuner.job.settings import SpaceSettings
from raytuner.space.enumeration import Grid, axis_values
from raytuner.space.given_layouts import candidate_from_values
from raytuner.space.rules import Rule


def parse_layout(settings: SpaceSettings, text: str, flag: str = "--why") -> dict[str, Any]:
    """From `mp_degree=4,pp=2`, or from a label as raytuner prints it: `mp4 pp2 recompute=full`."""
    names, cells = settings.axes.names, {}
    for term in re.findall(r"[^\s,]+", text):
        name, equals, value = term.partition("=")
        if not equals:
            name = term.rstrip("0123456789")
            value = term[len(name) :] or "true"
        if name not in names and name in AXIS_BY_SHORT_NAME:
            name = AXIS_BY_SHORT_NAME[name].name
        if name not in names:
            raise InputError(f"{flag}: {name!r} is not an axis{did_you_mean(name, [*names, *AXIS_BY_SHORT_NAME])}")
        value = "true" if (name, value) == ("use_recompute", "on") else value
        if name == "use_recompute" and value in GRANULARITIES:
            cells["recompute_granularity"], value = value, "true"
        cells[name] = value
    try:
        layout = candidate_from_values(settings, settings.axes.first_custom_values | cells).as_dict()
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
    return {name: layout.get(name) for name in cells}


def matches(candidate: Candidate, wanted: dict[str, Any]) -> bool:
    """A blank axis matches its neutral value. An axis that is inert in the wanted layout matches anything."""
    own = candidate.as_dict()

    def agrees(name: str) -> bool:
        if (axis := built_in_axis(name, candidate)) is None:
            return bool(own.get(name) == wanted[name])
        if axis.needs in wanted and not AXIS_BY_NAME[axis.needs].is_in_use(wanted[axis.needs]):
            return True
        return axis.number(own.get(name)) == axis.number(wanted[name])

    return all(map(agrees, wanted))


def reasons_for_absence(settings: SpaceSettings, rules: list[Rule], wanted: dict[str, Any]) -> list[str]:
    """For axis values that no candidate has together."""
    values = axis_values(settings)
    built_in = {name: value for name, value in wanted.items() if name in values and name not in settings.axes.custom}
    grid = Grid(settings, values | {name: (value,) for name, value in built_in.items()}, rules)
    survivors = grid.candidates()
    if not survivors and (rule := grid.tally.last_rule):
        return [f"rule {rule}: {grid.tally.reasons[rule]}"]
    if settings.layouts_csv:
        return [f"it is not a row of {settings.layouts_csv}"]
    unsearched = [name for name, value in built_in.items() if value not in values[name]]
    if unsearched:
        return [f"the job searches {name} only over {[*values[name]]}" for name in unsearched]
    if any(matches(candidate, wanted) for candidate in survivors):
        return ["the job's strategy or its memory_estimation_tool leaves it out"]
    repeats = {name: reason for name, reason in grid.tally.reasons.items() if name not in {r.name for r in rules}}
    return [f"rule {name}: {reason}" for name, reason in repeats.items()] or [
        "your constraints leave no candidate with these values"
    ]
