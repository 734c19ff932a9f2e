"""The layout that the user trains with today, which the search tries first."""

from dataclasses import replace
from typing import Any

from raytuner.core.axis_table import AXES, is_inert, layers_per_chunk
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.core.rule import broken_rules
from raytuner.core.wording import did_you_mean
from raytuner.job.settings import SpaceSettings
from raytuner.space.general_rules import MUST_ADD_UP
from raytuner.space.layout_parsing import candidate_from_values
from raytuner.space.rule_book import RuleBook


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
