"""Walks the axes in the order of their table, and counts what each rule removes.

The outer axes are walked one by one, so that a rule can cut a whole branch off. Rules seldom concern the inner
axes, from recompute on, so their combinations are made once and appended to each outer combination that is left.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from math import prod
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any, cast

from raytuner.core.axis import Axis, GridOrder, Range, Selector, Sizes
from raytuner.core.axis_table import AXES, AXIS_BY_NAME, INNER_AXES, OUTER_AXES, is_inert
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.job.settings import SpaceSettings
from raytuner.model.description import rounded_layers
from raytuner.space.rules import WHOLE_CANDIDATE, Rule

AFTER_ALL_RULES = 10**6
"""The rank of a filter that is applied to the finished list of candidates."""

AxisValues = dict[str, tuple[Any, ...]]

MAX_CANDIDATES = 1_000_000
_MAX_STEPS = 2_000_000
_outer_values = attrgetter(*(axis.name for axis in OUTER_AXES))
_pipeline_and_needs = attrgetter(
    "pp_degree", "vpp_degree", *(axis.needs for axis in INNER_AXES if axis.needs in [a.name for a in OUTER_AXES])
)
_FIELDS = [field.name for field in fields(Candidate)]
_WALKED = [*AXIS_BY_NAME, "custom", "refined"]
_UNWALKED = [name for name in _FIELDS if name not in _WALKED]
_in_field_order = itemgetter(*map([*_WALKED, *_UNWALKED].index, _FIELDS))


@dataclass
class Tally:
    """A combination of axis values counts for the first rule that it breaks."""

    total: int = 0
    removed: dict[str, int] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    last_rule: str | None = None
    """The rule that removed the combinations which got furthest. It is the one to name if none is left."""
    _last_rank: int = -1

    def remove(self, name: str, reason: str, count: int, rank: int = -1) -> None:
        """`rank` is the rule's place in the order of testing. Dropping mere repeats of a layout has none."""
        if count:
            self.removed[name] = self.removed.get(name, 0) + count
            self.reasons[name] = reason
            if rank > self._last_rank:
                self.last_rule, self._last_rank = name, rank


def axis_values(settings: SpaceSettings) -> AxisValues:
    """An axis that the job leaves out has one value: 1, or None."""
    model, axes = settings.model, settings.axes
    sizes = Sizes(
        gpus=settings.cluster.gpus,
        layers=model.layer_count,
        rounded_layers=rounded_layers(model.layer_count) if settings.interleaves_unevenly else model.layer_count,
        experts=model.stated.get("num_experts", 1),
        global_batch_size=settings.global_batch_size or 1,
    )
    values = {axis.name: _selected(axis, axes.selectors[axis.name], sizes, axes.is_fastest_first) for axis in AXES}
    if not any(values["use_recompute"]):
        # The granularity is then inert in every layout, so its values would only inflate the counts in a plan.
        values["recompute_granularity"] = values["recompute_granularity"][:1]
    return values


def _selected(axis: Axis, selector: Selector, sizes: Sizes, is_fastest_first: bool) -> tuple[Any, ...]:
    if not selector:
        return (axis.left_out_value,)
    if isinstance(selector, Range):
        possible = {*axis.automatic(sizes), axis.neutral}
        chosen = [value for value in possible if selector.min <= value <= selector.max] or [selector.min]
    elif selector == "auto":
        chosen = [*(axis.kind.choices or axis.automatic(sizes))]
    elif axis.is_number:
        chosen = [*selector]
    else:
        # Words are tried in the order in which the user lists them.
        return selector
    is_largest_first = {
        GridOrder.LARGEST_FIRST: not is_fastest_first,
        GridOrder.SMALLEST_FIRST: is_fastest_first,
        GridOrder.ALWAYS_LARGEST_FIRST: True,
    }[axis.grid_order]
    return tuple(sorted(chosen, key=axis.number, reverse=is_largest_first))


def _inner_key(draft: Any) -> tuple[Any, ...]:
    """All that the inner combinations may depend on. A rule at an inner level reads no more of the outer axes."""
    return _pipeline_and_needs(draft), draft.dp_degree == 1


class SpaceTooLargeError(InputError):
    pass


class _Draft(SimpleNamespace):
    """What a rule sees of a layout whose later axes have no values yet."""

    is_sharded = Candidate.is_sharded


class Grid:
    def __init__(
        self, settings: SpaceSettings, values: AxisValues, rules: list[Rule], most_candidates: int = MAX_CANDIDATES
    ) -> None:
        self._settings, self._most_candidates = settings, most_candidates
        self._values = values
        self._rules: dict[str, list[tuple[int, Rule]]] = {axis.name: [] for axis in AXES} | {WHOLE_CANDIDATE: []}
        ranks = itertools.count()
        for level, ranked in self._rules.items():
            ranked += [(next(ranks), rule) for rule in rules if rule.level == level]
        axes = settings.axes
        self._custom_count = prod(len(axis.values) for axis in axes.custom.values())
        self._own_count = self._custom_count * (settings.model.layer_count + 1) ** len(axes.refined_ops)
        self._steps = self._kept = 0
        self._heads: list[tuple[tuple[Any, ...], Any]] = []
        """Each outer combination that is left, with the key of its inner combinations."""
        self._examples: dict[Any, dict[str, Any]] = {}
        """One outer combination for each such key."""
        self._tail_counts: dict[Any, int] = {}
        self.tally = Tally(total=prod(map(len, values.values())) * self._own_count)

    def candidates(self) -> list[Candidate]:
        # A rule that is tested early may read an optional axis that the job does not use.
        draft = _Draft(**{axis.name: None for axis in AXES if axis.is_optional})
        self._walk_outer(0, draft, self.tally.total)
        tails = self._tails()
        candidates = [Candidate(*_in_field_order(head + tail)) for head, key in self._heads for tail in tails[key]]
        if not self._rules[WHOLE_CANDIDATE]:
            return candidates
        return [kept for candidate in candidates if (kept := self._filter(candidate))]

    def _walk_outer(self, depth: int, draft: Any, count: int) -> None:
        """`count` is how many combinations lie below the values that `draft` has so far."""
        axis = OUTER_AXES[depth]
        options = self._values[axis.name]
        count //= len(options)
        if axis.needs:
            options = self._distinct_options(axis, draft, count)
        self._steps += len(options)
        if self._steps > _MAX_STEPS:
            raise self._too_large()
        drafted, name, is_last = vars(draft), axis.name, depth + 1 == len(OUTER_AXES)
        rules = self._rules[name]
        for drafted[name] in options:
            for rank, rule in rules:
                if not rule.holds(draft):
                    self.tally.remove(rule.name, rule.reason, count, rank)
                    break
            else:
                if not is_last:
                    self._walk_outer(depth + 1, draft, count)
                    continue
                self._add_head(draft)

    def _add_head(self, draft: Any) -> None:
        self._heads.append((_outer_values(draft), key := _inner_key(draft)))
        if key not in self._examples:
            self._examples[key] = dict(vars(draft))
            ops, inner = len(self._settings.axes.refined_ops), self._inner_drafts(self._examples[key], heads=0)
            self._tail_counts[key] = self._custom_count * sum(ops * self._ladder_height(each) + 1 for each in inner)
        self._kept += self._tail_counts[key]
        if self._kept > self._most_candidates:
            raise self._too_large()

    def _distinct_options(self, axis: Axis, draft: Any, count: int) -> tuple[Any, ...]:
        """While an axis is inert, all its values give the same layout, so only one is kept."""
        options = self._values[axis.name]
        if options == (None,):
            return options
        if not is_inert(axis, draft):
            return self._fitted_options(axis, draft, count) if axis.fitted_values else options
        name = f"inert_{axis.name if axis.is_optional else axis.short_name}"
        self.tally.remove(name, axis.inert_reason or f"{axis.name} needs {axis.needs}", count * (len(options) - 1))
        return (axis.inert_value(options) if axis.inert_value else axis.neutral,)

    def _fitted_options(self, axis: Axis, draft: Any, count: int) -> tuple[Any, ...]:
        assert axis.fitted_values
        options, is_auto = self._values[axis.name], self._settings.axes.selectors[axis.name] == "auto"
        # `plan --why` and the warnings try single values, which then stand for themselves.
        fitted = axis.fitted_values(options, is_auto and len(options) > 1, draft, self._settings.model.layer_count)
        self.tally.remove(f"{axis.name}_range", axis.fitting_reason, count * (len(options) - len(fitted)))
        return fitted

    def _tails(self) -> dict[Any, list[tuple[Any, ...]]]:
        """For each key, the values of all the remaining fields of the candidates."""
        heads_per_key = dict.fromkeys(self._examples, 0)
        for _, key in self._heads:
            heads_per_key[key] += 1
        drafts = {key: self._inner_drafts(self._examples[key], heads) for key, heads in heads_per_key.items()}
        with_all_ops = self._own_count * sum(heads * len(drafts[key]) for key, heads in heads_per_key.items())
        reason = "refined ops are exempted in order, and only under full recompute in a pipeline"
        self.tally.remove("refined_order", reason, with_all_ops - self._kept)
        return {key: [tail for draft in drafts[key] for tail in self._tails_of(draft)] for key in drafts}

    def _inner_drafts(self, head: dict[str, Any], heads: int) -> list[_Draft]:
        drafts = [_Draft(**head)]
        count = heads * self._own_count * prod(len(self._values[axis.name]) for axis in INNER_AXES)
        for axis in INNER_AXES:
            count //= len(self._values[axis.name])
            drafts = [
                _Draft(**vars(draft) | {axis.name: value})
                for draft in drafts
                for value in self._distinct_options(axis, draft, count)
            ]
            for rank, rule in self._rules[axis.name]:
                before, drafts = len(drafts), [draft for draft in drafts if rule.holds(cast(Candidate, draft))]
                self.tally.remove(rule.name, rule.reason, count * (before - len(drafts)), rank)
        return drafts

    def _ladder_height(self, draft: _Draft) -> int:
        """The most layers per stage in which an op can be exempted from recompute."""
        has_ladder = draft.pp_degree > 1 and draft.use_recompute and draft.recompute_granularity in ("full", None)
        return int(self._settings.model.layer_count // draft.pp_degree) if has_ladder else 0

    def _tails_of(self, draft: _Draft) -> Iterator[tuple[Any, ...]]:
        settings, axes = self._settings, self._settings.axes
        shared = Candidate(global_batch_size=settings.global_batch_size or 1, nodes=settings.cluster.nodes)
        shared = replace(shared, reference_settings=axes.reference_settings)
        rest = tuple(getattr(shared, name) for name in _UNWALKED)
        inner = tuple(getattr(draft, axis.name) for axis in INNER_AXES)
        ladder = _refined_ladder(axes.refined_ops, self._ladder_height(draft))
        for custom in itertools.product(*([(name, v) for v in axis.values] for name, axis in axes.custom.items())):
            for refined in reversed(ladder) if axes.is_fastest_first else ladder:
                yield (*inner, custom, refined, *rest)

    def _filter(self, candidate: Candidate) -> Candidate | None:
        rules = self._rules[WHOLE_CANDIDATE]
        broken = next(((rank, rule) for rank, rule in rules if not rule.holds(candidate)), None)
        if broken is None:
            return candidate
        # Forbidding one ZeRO stage must not lose the layouts without sharding, which are only written with it.
        for axis in (axis for axis in AXES if axis.inert_value and is_inert(axis, candidate)):
            for value in sorted(set(self._values[axis.name]) - {getattr(candidate, axis.name)}):
                respelled = replace(candidate, **{axis.name: value})
                if all(rule.holds(respelled) for _, rule in rules):
                    return respelled
        self.tally.remove(broken[1].name, broken[1].reason, 1, broken[0])
        return None

    def _too_large(self) -> InputError:
        return SpaceTooLargeError(
            f"{self._settings.file}: the space passes the limit of {MAX_CANDIDATES:,} candidates; "
            "list fewer values on some axes"
        )


def _refined_ladder(ops: tuple[str, ...], layers_per_stage: int) -> list[tuple[tuple[str, int], ...]]:
    """Each step exempts one more layer. An op starts only when the one before it is exempt in every layer."""
    return [
        tuple((op, min(max(step - i * layers_per_stage, 0), layers_per_stage)) for i, op in enumerate(ops))
        for step in range(len(ops) * layers_per_stage + 1)
    ]
