"""Paddle's layout patterns, such as `stage3_mp*`, and its grid orders: `schedule_prior` and `need_baseline`."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from raytuner.core.axis_table import AXIS_BY_SHORT_NAME, GRANULARITIES
from raytuner.core.candidate import Candidate
from raytuner.core.errors import logger
from raytuner.job.schema import Job
from raytuner.results.history import History
from raytuner.results.measurement import Kind
from raytuner.search.availability import Availability
from raytuner.search.strategies import GridStrategy
from raytuner.space.rules import Rule
from raytuner.space.space import Space

Matcher = Callable[[Candidate], bool]

_TERM = re.compile(r"(dp|mp|pp|vpp|cp|ep|sharding|mbs|stage|recompute|granularity)(\d{1,9}|\*)", re.ASCII)


def warn_of_bad_patterns(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        if not all(_TERM.fullmatch(term) for term in pattern.lower().split("_")):
            logger.warning("the pattern %r matches nothing; write terms like mp2_stage3 or pp*", pattern)


def compile_pattern(pattern: str) -> Matcher:
    """As in Paddle, a pattern with an unknown term matches nothing."""
    terms = [_TERM.fullmatch(term) for term in pattern.lower().split("_")]
    if not all(terms):
        return lambda _: False
    matchers = [_term_matcher(term[1], term[2]) for term in terms if term]
    return lambda candidate: all(matches(candidate) for matches in matchers)


def _term_matcher(name: str, number: str) -> Matcher:
    if name == "recompute" or (name, number) == ("granularity", "*"):
        wanted = number == "*" or int(number) != 0
        return lambda c: bool(c.use_recompute) == wanted
    if name == "granularity":
        names = GRANULARITIES[int(number) : int(number) + 1]
        return lambda c: bool(c.use_recompute) and (c.recompute_granularity or "full") in names
    if number != "*":
        return lambda c: getattr(c, AXIS_BY_SHORT_NAME[name].name) == int(number)
    axis = "sharding_degree" if name == "stage" else AXIS_BY_SHORT_NAME[name].name
    return lambda c: name == "mbs" or (getattr(c, axis) or 1) > 1


def forbidding_rules(invalid_strategy: Iterable[str]) -> list[Rule]:
    def forbid(pattern: str) -> Rule:
        matches = compile_pattern(pattern)
        return Rule(f"invalid_strategy {pattern}", "matches your invalid_strategy", lambda c: not matches(c))

    return [*map(forbid, invalid_strategy)]


def in_paddles_order(space: Space, job: Job) -> Space:
    candidates = space.candidates
    if job.schedule_prior:
        candidates = sorted(candidates, key=_prior_key(job.schedule_prior))
    if job.need_baseline:
        candidates = sorted(candidates, key=_baseline_key)
    return replace(space, candidates=candidates)


def _prior_key(patterns: Iterable[str]) -> Callable[[Candidate], list[bool]]:
    """Sorts matches of `schedule_prior` first. The alphabetically first pattern wins, as in Paddle."""
    matchers = [compile_pattern(pattern) for pattern in sorted(patterns)]
    return lambda candidate: [not matches(candidate) for matches in matchers]


def _baseline_key(c: Candidate) -> tuple[int, ...]:
    """Sorts the layouts most likely to fit first."""
    degrees = (c.mp_degree, c.pp_degree, c.vpp_degree, c.sharding_degree, c.sharding_stage)
    return (*(-degree for degree in degrees), c.micro_batch_size, not c.use_recompute)


class BaselineStrategy(GridStrategy):
    """The smallest layouts come first, until one has run. From then on, the largest micro batches do."""

    def __init__(self, availability: Availability, history: History, schedule_prior: tuple[str, ...]) -> None:
        super().__init__(availability)
        self._history, self._schedule_prior, self._has_baseline = history, schedule_prior, False

    def choose(self) -> int:
        if not self._has_baseline and any(m.status == "ok" for m in self._history.of_kind(Kind.SEARCH, Kind.UNLISTED)):
            self._has_baseline, candidates = True, self.availability.space.candidates
            is_late = _prior_key(self._schedule_prior)
            self.order = np.array(
                sorted(self.order, key=lambda i: (is_late(candidates[i]), -candidates[i].micro_batch_size))
            )
        return super().choose()
