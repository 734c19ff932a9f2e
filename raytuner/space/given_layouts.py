"""Makes a candidate of axis values that came from outside: a CSV row, a journal, a dict or the job's current_layout."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytuner.core import values
from raytuner.core.axis_table import AXES, is_inert, layers_per_chunk
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, brief, did_you_mean
from raytuner.job.settings import CustomAxis, SpaceSettings
from raytuner.space.rules import MUST_ADD_UP, RuleBook, broken_rules


def candidate_from_values(settings: SpaceSettings, cells: Mapping[str, Any]) -> Candidate:
    """An absent degree is 1. Raises ValueError, naming the axis, for a value that cannot be read."""
    parsed: dict[str, Any] = {"global_batch_size": settings.global_batch_size or 1, "nodes": settings.cluster.nodes}
    custom, refined = [], []
    name = ""
    try:
        for axis in filter(settings.axes.has, AXES):
            # `none` is a value of the offload axis, and elsewhere one of the ways to write a blank.
            may_be_blank = (axis.left_out_value is None or axis.needs) and cells.get(axis.name) not in axis.kind.choices
            if (name := axis.name) in cells and not (may_be_blank and values.is_blank(cells[name])):
                parsed[name] = axis.kind.parse(cells[name])
        for name, custom_axis in settings.axes.custom.items():
            custom.append((name, custom_value(cells.get(name), custom_axis)))
        for name in settings.axes.refined_ops:
            refined.append((name, values.parse_whole(cells.get(name) or 0, lowest=0)))
        for name in ("global_batch_size", "nodes", "estimated_dp_degree"):
            if not values.is_blank(cells.get(name)):
                parsed[name] = values.parse_whole(cells[name])
        if not values.is_blank(cells.get(name := "sharding_overlap")):
            parsed[name] = values.parse_bool(cells[name])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if "sharding_overlap" in parsed:
        parsed["role"] = "twin"
    elif "estimated_dp_degree" in parsed:
        parsed["role"] = "replica"
    elif settings.global_batch_size is None:
        parsed["role"] = "probe"
    return Candidate(**parsed, custom=tuple(custom), refined=tuple(refined))


def custom_value(cell: Any, axis: CustomAxis) -> Any:
    """The listed value that a cell spells."""
    if isinstance(cell, int | float | None) and (type(cell), cell) in axis.typed_values:
        return cell
    listed = axis.values
    text = "" if cell is None else str(cell).strip()
    spellings = axis.spellings
    for spelling in (cell if isinstance(cell, str) else json.dumps(cell, default=str), text, text.lower()):
        if spelling in spellings:
            return spellings[spelling]
    for value in listed:
        parse = values.parse_bool if isinstance(value, bool) else values.parse_number
        try:
            if (value is None and not text) or (isinstance(value, int | float) and parse(text) == value):
                return value
        except ValueError:
            continue
    if not text and len(listed) == 1:
        return listed[0]
    raise ValueError(f"{brief(text)} is not among the values in custom_search_dim")


def current_candidate(settings: SpaceSettings, rules: RuleBook, example: Candidate) -> Candidate:
    """Axes that it leaves out are 1, off or their first value, and dp takes up the other GPUs.

    It is spelled with the same columns as `example`, which is any candidate of the space.
    """
    where, given, names = f"{settings.file}: current_layout", settings.current_layout, settings.axes.names
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"{where}: {unknown[0]!r} is not an axis{did_you_mean(unknown[0], names)}")
    try:
        candidate = candidate_from_values(settings, {**settings.axes.first_custom_values, **given})
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if "dp_degree" not in given:
        candidate = replace(candidate, dp_degree=max(settings.cluster.gpus // candidate.num_gpus, 1))
    spelled: dict[str, Any] = {}
    for axis in (axis for axis in AXES if axis.left_out_value is None):
        value, is_searched = getattr(candidate, axis.name), getattr(example, axis.name) is not None
        if is_searched and (value is None or is_inert(axis, candidate)):
            spelled[axis.name] = axis.neutral
        elif not is_searched and axis.is_off_when_blank:
            if axis.is_in_use(value):
                raise InputError(f"{where}: it uses {axis.name}, so list that among the job's axes too")
            spelled[axis.name] = None
    candidate = replace(candidate, **spelled)
    if candidate.use_recompute and candidate.recompute_layers == 0:
        candidate = replace(candidate, recompute_layers=layers_per_chunk(candidate, settings.model.layer_count))
    if wrong := [rule for rule in broken_rules(rules.all, candidate) if rule.name in MUST_ADD_UP]:
        raise InputError(f"{where} breaks the rule {wrong[0].name}: {wrong[0].reason}")
    return candidate
