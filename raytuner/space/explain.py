"""Why a layout is not in the space, and warnings about values that a job asks for but that no candidate has."""

import re
from typing import Any

from raytuner.core.axis import SWITCH, Axis
from raytuner.core.axis_table import AXES, AXIS_BY_NAME, AXIS_BY_SHORT_NAME, GRANULARITIES, built_in_axis, is_inert
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, did_you_mean, logger
from raytuner.job.settings import SpaceSettings
from raytuner.space.enumeration import AxisValues, Grid, axis_values
from raytuner.space.given_layouts import candidate_from_values
from raytuner.space.rules import Rule, RuleBook

_MOST_VALUES_EXPLAINED = 4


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
    own = candidate.as_dict() | {name: wanted[name] for name in wanted.keys() & candidate.settings.keys()}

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


def warn_of_dropped_values(settings: SpaceSettings, rules: RuleBook, candidates: list[Candidate]) -> None:
    axes, values = settings.axes, axis_values(settings)
    reasons = {rule.name: rule.reason for rule in rules.trainer.added}
    for axis in AXES:
        name, selector = axis.name, axes.selectors[axis.name]
        has_auto_values = selector == "auto" and len(values[name]) > 1
        if has_auto_values and name in rules.trainer.lacking_axes:
            # `pin` writes auto for every axis that the job leaves out, so the user did not ask for this one.
            if not axes.has_pins:
                logger.warning("%s is not searched: rule no_%s: %s", name, name, reasons[f"no_{name}"])
        elif has_auto_values and name == "sharding_degree" and reasons:
            _warn_of_barred_sharding(settings, rules, values, candidates)
        elif selector is not None and (selector != "auto" or name == "recompute_granularity"):
            _warn_of_listed_values(settings, rules, values, candidates, axis)
    for name, custom_axis in axes.custom.items():
        present = {value for c in candidates for key, value in c.custom if key == name}
        if dropped := [value for value in custom_axis.values if value not in present]:
            logger.warning("%s: your constraints leave no candidate with %s", name, dropped)
    if axes.refined_ops and not any(count for c in candidates for _, count in c.refined):
        logger.warning("refined_recompute has no effect, as no candidate has pp above 1 and full recompute")


def _warn_of_listed_values(
    settings: SpaceSettings, rules: RuleBook, values: AxisValues, candidates: list[Candidate], axis: Axis
) -> None:
    name, selector = axis.name, settings.axes.selectors[axis.name]
    if selector == "auto":
        is_present = any(not is_inert(axis, c) for c in candidates)
        dropped = []
    else:
        present = {getattr(c, name) for c in candidates if not is_inert(axis, c)}
        is_present = bool(present)
        # The neutral value of a switch is also there wherever the switch is inert.
        present |= {getattr(c, name) for c in candidates} if axis.kind is SWITCH else set()
        dropped = [
            value for value in (selector if isinstance(selector, tuple) else values[name]) if value not in present
        ]
    if not is_present:
        # On one GPU, nobody needs to be told that nothing is split.
        is_obvious = settings.cluster.gpus == 1 and AXIS_BY_NAME[str(axis.needs)].is_number
        if selector not in ((axis.neutral,), (axis.left_out_value,)) and not is_obvious:
            needed = f"{axis.needs} above 1" if AXIS_BY_NAME[str(axis.needs)].is_number else axis.needs
            logger.warning("%s has no effect, as no candidate has %s", name, needed)
        return
    for value in dropped[:_MOST_VALUES_EXPLAINED]:
        logger.warning("%s %s is in no candidate: %s", name, value, _why_absent(settings, rules, values, axis, value))
    if rest := dropped[_MOST_VALUES_EXPLAINED:]:
        logger.warning("%s: also in no candidate: %s", name, ", ".join(map(str, rest)))


def _warn_of_barred_sharding(
    settings: SpaceSettings, rules: RuleBook, values: AxisValues, candidates: list[Candidate]
) -> None:
    """A framework that lacks the stages asked for would otherwise leave a search without sharding, unremarked."""
    if all(c.sharding_degree == 1 for c in candidates):
        grid = Grid(settings, _with_axis_in_use(values, "sharding_degree"), rules.all)
        if not grid.candidates() and (rule := grid.tally.last_rule) in [each.name for each in rules.trainer.added]:
            logger.warning("no candidate is sharded: rule %s: %s", rule, grid.tally.reasons[str(rule)])


def _why_absent(settings: SpaceSettings, rules: RuleBook, values: AxisValues, axis: Axis, value: Any) -> str:
    pinned = values | {axis.name: (value,)}
    grid = Grid(settings, _with_axis_in_use(pinned, axis.needs) if axis.needs else pinned, rules.all)
    if grid.candidates() or not grid.tally.last_rule:
        return "it has no effect on the layouts that are left"
    return f"rule {grid.tally.last_rule}: {grid.tally.reasons[grid.tally.last_rule]}"


def _with_axis_in_use(values: AxisValues, name: str) -> AxisValues:
    return values | {name: tuple(filter(AXIS_BY_NAME[name].is_in_use, values[name])) or values[name]}
