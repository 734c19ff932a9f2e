"""A job's valid candidates, in grid order."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from raytuner.core.axis_table import layers_per_chunk
from raytuner.core.candidate import Candidate, identity
from raytuner.core.errors import InputError
from raytuner.core.speed_setting import Setting
from raytuner.job.settings import SpaceSettings
from raytuner.space.enumeration import MAX_CANDIDATES, Grid, SpaceTooLargeError, Tally, axis_values
from raytuner.space.explain import warn_of_dropped_values
from raytuner.space.given_layouts import read_candidates
from raytuner.space.narrowing import MILD, STRICT, narrowing_rules
from raytuner.space.rules import Rule, RuleBook
from raytuner.space.variants import with_changes

_MOST_MILDLY_NARROWED = 20_000


@dataclass(frozen=True)
class Space:
    settings: SpaceSettings
    candidates: list[Candidate]
    tally: Tally
    tool_memory_mib: Mapping[Candidate, int] = field(default_factory=dict)
    """What the job's memory_estimation_tool said."""
    narrowing: Sequence[Rule] = ()
    """The rules by which `auto` was narrowed, if it was."""
    variants: list[Candidate] = field(default_factory=list, init=False)
    """The layouts with changed settings that the search has looked at. Their positions follow the candidates'."""

    def at(self, index: int | np.integer) -> Candidate:
        index, count = int(index), len(self.candidates)
        return self.candidates[index] if index < count else self.variants[index - count]

    def admit(self, variant: Candidate) -> int | None:
        """Gives a variant a position, if its layout has one."""
        if (index := self.index_of(variant)) is not None or (own := self.layout_index_of(variant)) is None:
            return index
        self.variants.append(variant := with_changes(self.candidates[own], variant.changed_settings))
        self._indices[identity(variant)] = index = len(self.candidates) + len(self.variants) - 1
        return index

    def has(self, variant: Candidate) -> bool:
        """Whether it is a candidate, or would be admitted."""
        return self.layout_index_of(variant) is not None

    def layout_index_of(self, variant: Candidate) -> int | None:
        """The position of the candidate that it is a variant of."""
        listed = tuple(each for each in variant.changed_settings if each[0] not in self._free_names)
        return self.index_of(replace(variant, changed_settings=listed))

    @cached_property
    def _free_names(self) -> set[str]:
        return {each.name for each in self.free_settings}

    @cached_property
    def free_settings(self) -> list[Setting]:
        """Those that the search may change. One that the rows of a CSV vary stays as each row has it."""
        rows = self.candidates if self.settings.layouts_csv else ()
        listed = {name for row in rows for name, _ in row.changed_settings}
        is_searched = self.candidates[0].role == "layout" and self.candidates[0].reference_settings
        settings = self.settings.axes.speed_settings if is_searched else ()
        return [each for each in settings if len(each.options) > 1 and each.name not in listed]

    def index_of(self, candidate: Candidate) -> int | None:
        if candidate.use_recompute and self.settings.axes.selectors["recompute_layers"]:
            # A layout that gives no number recomputes all its layers.
            most = layers_per_chunk(candidate, self.settings.model.layer_count)
            candidate = replace(candidate, recompute_layers=min(candidate.recompute_layers or most, most))
        return self._indices.get(identity(candidate))

    @cached_property
    def _indices(self) -> dict[tuple[Any, ...], int]:
        return {identity(candidate): index for index, candidate in enumerate(self.candidates)}

    @cached_property
    def values_by_axis(self) -> dict[str, list[Any]]:
        """For each key of `Candidate.as_dict`, the values that some candidate has. Numbers are sorted."""
        # Making a dict of every candidate is slow, so only those are looked at in which some field has a new value.
        backwards, firsts = self.candidates[::-1], set[int]()
        for name in ("num_gpus", *(each.name for each in fields(Candidate))):
            firsts.update(dict(zip(map(attrgetter(name), backwards), reversed(range(len(backwards))))).values())
        rows = [self.candidates[index].as_dict() for index in sorted(firsts)]
        values = {name: [*dict.fromkeys(row[name] for row in rows)] for name in rows[0]}
        values |= {setting.name: [each.value for each in setting.options] for setting in self.free_settings}
        return {name: sorted(found) if are_numbers(found) else found for name, found in values.items()}


def are_numbers(values: list[Any] | tuple[Any, ...]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def build_space(settings: SpaceSettings, rules: RuleBook) -> Space:
    """The rows of the job's CSV, or else all combinations of its axes. The result may be empty."""
    if settings.layouts_csv:
        return Space(settings, *read_candidates(settings, rules.all))
    if not settings.is_narrowed:
        with suppress(SpaceTooLargeError):
            return _enumerated(settings, rules, [], MAX_CANDIDATES)
    with suppress(SpaceTooLargeError):
        return _enumerated(settings, rules, narrowing_rules(settings, MILD), _MOST_MILDLY_NARROWED)
    return _enumerated(settings, rules, narrowing_rules(settings, STRICT), MAX_CANDIDATES)


def _enumerated(settings: SpaceSettings, rules: RuleBook, narrowing: list[Rule], most_candidates: int) -> Space:
    grid = Grid(settings, axis_values(settings), [*rules.all, *narrowing], most_candidates)
    if candidates := grid.candidates():
        warn_of_dropped_values(settings, rules, candidates)
    return Space(settings, candidates, grid.tally, narrowing=narrowing)


def require_candidates(space: Space) -> None:
    if space.candidates:
        return
    rule = space.tally.last_rule or ""
    message = f"no valid layout is left. The rule {rule} removed the last of them: {space.tally.reasons[rule]}."
    if rule == "gpu_count" and space.settings.axes.selectors["dp_degree"] is None:
        message += " An axis that the job leaves out is 1; `dp_degree: auto` takes up the other GPUs."
    raise InputError(f"{space.settings.file}: {message}")
