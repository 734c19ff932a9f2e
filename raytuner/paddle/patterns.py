"""Paddle's layout patterns, such as `stage3_mp*`."""

import logging
import re
from collections.abc import Callable, Iterable

from raytuner.core.axis_table import AXIS_BY_SHORT_NAME, GRANULARITIES
from raytuner.core.candidate import Candidate
from raytuner.core.rule import Rule

logger = logging.getLogger("raytuner")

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
