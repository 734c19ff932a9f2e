"""Paddle's layout patterns, such as `stage3_mp*`, and the grid orders built on them."""

import re
from collections.abc import Callable, Iterable

from raytuner.config.values import GRANULARITIES
from raytuner.space.axes import SHORT_NAMES
from raytuner.space.candidate import Candidate

Matcher = Callable[[Candidate], bool]

_TERM = re.compile(r"(dp|mp|pp|vpp|cp|ep|sharding|mbs|stage|recompute|granularity)(\d{1,9}|\*)", re.ASCII)


def is_pattern(pattern: str) -> bool:
    return all(_TERM.fullmatch(term) for term in pattern.lower().split("_"))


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
        return lambda c: getattr(c, SHORT_NAMES[name]) == int(number)
    axis = "sharding_degree" if name == "stage" else SHORT_NAMES[name]
    return lambda c: name == "mbs" or (getattr(c, axis) or 1) > 1


def prior_key(patterns: Iterable[str]) -> Callable[[Candidate], list[bool]]:
    """Sorts matches of `schedule_prior` first. The alphabetically first pattern wins, as in Paddle."""
    matchers = [compile_pattern(pattern) for pattern in sorted(patterns)]
    return lambda candidate: [not matches(candidate) for matches in matchers]


def baseline_key(c: Candidate) -> tuple[int, ...]:
    """Sorts the layouts most likely to fit first."""
    degrees = (c.mp_degree, c.pp_degree, c.vpp_degree, c.sharding_degree, c.sharding_stage)
    return (*(-degree for degree in degrees), c.micro_batch_size, not c.use_recompute)
