"""A named condition that valid layouts satisfy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from raytuner.core.candidate import Candidate

WHOLE_CANDIDATE = "candidate"


@dataclass(frozen=True)
class Rule:
    """Adapters know this class as `Constraint`. In the layout that `holds` gets, an unused axis may be None."""

    name: str
    reason: str
    holds: Callable[[Candidate], bool]
    level: str = WHOLE_CANDIDATE
    """Optional, for speed: the last axis in grid order that `holds` reads.

    Enumeration then tests the rule before it loops over the later axes, so `holds` cannot see those.
    """


def broken_rules(rules: Iterable[Rule], layout: Candidate) -> list[Rule]:
    """One rule for each name, as a rule may be split into parts that are tested at different levels."""
    return list({rule.name: rule for rule in rules if not rule.holds(layout)}.values())
