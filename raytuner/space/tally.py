"""The count of what each rule removed from a space."""

from dataclasses import dataclass, field

AFTER_ALL_RULES = 10**6
"""The rank of a filter that is applied to the finished list of candidates."""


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
