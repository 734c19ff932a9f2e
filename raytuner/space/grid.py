"""Walks the axes in Paddle's order, and counts what each rule removes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod
from types import SimpleNamespace
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import job_label, performance_order
from raytuner.errors import InputError
from raytuner.space.axes import refined_ladder
from raytuner.space.candidate import Candidate
from raytuner.space.rules import WHOLE_CANDIDATE, Rule

MAX_CANDIDATES = 1_000_000
_MAX_STEPS = 2_000_000

_RECOMPUTE_AXES = ("use_recompute", "recompute_granularity")
_REPEATS = {
    "inert_sequence_parallel": "sequence parallelism has no effect at mp 1, so it is written false",
    "inert_stage": "the stage has no effect without sharding, so only the lowest is kept",
    "inert_granularity": "the granularity has no effect without recompute, so it is written full",
    "refined_order": "refined ops are exempted in order, and only under full recompute in a pipeline",
}


@dataclass
class Tally:
    """How many combinations each rule removed. A combination counts for the first rule that it breaks."""

    total: int = 0
    removed: dict[str, int] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    last_rule: str | None = None
    """The rule that removed the combinations which got furthest."""
    _last_rank: int = -1

    def remove(self, name: str, reason: str, count: int, rank: int = -1) -> None:
        if count:
            self.removed[name] = self.removed.get(name, 0) + count
            self.reasons[name] = reason
            if rank > self._last_rank:
                self.last_rule, self._last_rank = name, rank


class Grid:
    """The outer axes are walked with their rules; recompute, custom and refined axes are appended whole."""

    def __init__(self, job: Job, values: dict[str, tuple[Any, ...]], rules: list[Rule]) -> None:
        self._job = job
        self._values = values
        self._outer = [name for name in values if name not in _RECOMPUTE_AXES]
        in_order = [rule for level in (*self._outer, WHOLE_CANDIDATE) for rule in rules if rule.level == level]
        self._rules: dict[str, list[tuple[int, Rule]]] = {name: [] for name in (*self._outer, WHOLE_CANDIDATE)}
        for rank, rule in enumerate(in_order):
            self._rules[rule.level].append((rank, rule))
        self._custom_count = prod(len(axis.value) for axis in job.custom_search_dim.values())
        self._refined_count = (job.model_cfg.num_layers + 1) ** len(job.refined_recompute)
        self._inner_count = prod(len(values[name]) for name in _RECOMPUTE_AXES)
        self._inner_count *= self._custom_count * self._refined_count
        self._steps = 0
        self.tally = Tally(total=prod(len(values[name]) for name in self._outer) * self._inner_count)

    def candidates(self) -> list[Candidate]:
        heads: list[tuple[Any, ...]] = []
        self._walk(0, SimpleNamespace(cp_degree=None), self.tally.total, heads)
        sizes = {pp: self._tail_size(pp) for pp in {head[2] for head in heads}}
        if sum(sizes[head[2]] for head in heads) > MAX_CANDIDATES:
            raise self._too_large()
        tails = {pp: list(self._tails(pp)) for pp in sizes}
        batch, nodes = self._job.model_cfg.global_batch_size or 1, self._job.nodes or 1
        candidates = [
            Candidate(
                mp,
                sharding,
                pp,
                dp,
                stage,
                mbs,
                vpp,
                on,
                granularity,
                cp,
                ep,
                sp,
                custom,
                refined,
                batch,
                nodes,
            )
            for mp, sharding, pp, dp, cp, ep, sp, stage, mbs, vpp in heads
            for on, granularity, custom, refined in tails[pp]
        ]
        distinct = len(self._recompute_settings()) * self._custom_count * self._refined_count * len(heads)
        self._repeat("inert_granularity", self._inner_count * len(heads) - distinct)
        self._repeat("refined_order", distinct - len(candidates))
        if not self._rules[WHOLE_CANDIDATE]:
            return candidates
        return [kept for candidate in candidates if (kept := self._filter(candidate))]

    def _walk(self, depth: int, draft: SimpleNamespace, count: int, heads: list[tuple[Any, ...]]) -> None:
        axis = self._outer[depth]
        options = self._values[axis]
        count //= len(options)
        if axis == "sharding_stage" and draft.sharding_degree == 1:
            self._repeat("inert_stage", count * (len(options) - 1))
            options = (min(options),)
        elif axis == "sequence_parallel" and draft.mp_degree == 1 and options != (None,):
            self._repeat("inert_sequence_parallel", count * (len(options) - 1))
            options = (False,)
        self._steps += len(options)
        if self._steps > _MAX_STEPS:
            raise self._too_large()
        drafted, rules, is_last = vars(draft), self._rules[axis], depth + 1 == len(self._outer)
        for drafted[axis] in options:
            for rank, rule in rules:
                if not rule.holds(draft):
                    self.tally.remove(rule.name, rule.reason, count, rank)
                    break
            else:
                if is_last:
                    heads.append(tuple(drafted[name] for name in self._outer))
                else:
                    self._walk(depth + 1, draft, count, heads)

    def _filter(self, candidate: Candidate) -> Candidate | None:
        rules = self._rules[WHOLE_CANDIDATE]
        broken = next(((rank, rule) for rank, rule in rules if not rule.holds(candidate)), None)
        if broken is None:
            return candidate
        if candidate.sharding_degree == 1:
            # Forbidding one stage must not lose the layouts that have no sharding at all.
            for stage in sorted(self._values["sharding_stage"])[1:]:
                relabelled = replace(candidate, sharding_stage=stage)
                if all(rule.holds(relabelled) for _, rule in rules):
                    return relabelled
        self.tally.remove(broken[1].name, broken[1].reason, 1, broken[0])
        return None

    def _recompute_settings(self) -> list[tuple[bool | None, str | None]]:
        granularities = self._values["recompute_granularity"]
        inert = ("full" if granularities != (None,) else None,)
        return [(on, name) for on in self._values["use_recompute"] for name in (granularities if on else inert)]

    def _ladder_height(self, pp: int, on: bool | None, granularity: str | None) -> int:
        has_ladder = pp > 1 and on and granularity in ("full", None)
        return self._job.model_cfg.num_layers // pp if has_ladder else 0

    def _tail_size(self, pp: int) -> int:
        ops = len(self._job.refined_recompute)
        rungs = sum(ops * self._ladder_height(pp, *setting) + 1 for setting in self._recompute_settings())
        return rungs * self._custom_count

    def _tails(self, pp: int) -> Iterator[tuple[Any, ...]]:
        job = self._job
        pairs = [[(name, value) for value in axis.value] for name, axis in job.custom_search_dim.items()]
        for on, granularity in self._recompute_settings():
            ladder = refined_ladder(job.refined_recompute, self._ladder_height(pp, on, granularity))
            for custom in itertools.product(*pairs):
                for refined in reversed(ladder) if performance_order(job) else ladder:
                    yield on, granularity, custom, refined

    def _repeat(self, name: str, count: int) -> None:
        self.tally.remove(name, _REPEATS[name], count)

    def _too_large(self) -> InputError:
        return InputError(
            f"{job_label(self._job)}: the space passes the limit of {MAX_CANDIDATES:,} candidates; "
            "list fewer values on some axes"
        )
