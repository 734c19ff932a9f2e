"""When failures say that going on would only burn GPU time."""

import re
from collections.abc import Sequence

from raytuner.core.measurement import Measurement
from raytuner.node.rank_count import WRONG_RANKS

SUSPICIOUS_FAILURES = 3
"""After this many failures of one kind and no success, a very different layout gets the last chance."""
_HOPELESS_FAILURES = 8
"""We hold out for this many if some other trial ran out of memory, as that shows that the command does start."""
_HOPELESS_FAULTS = 2
"""Layouts in a row that used up their retries."""


def alike_failures(results: Sequence[Measurement]) -> list[Measurement]:
    """The failures other than for memory, if there is no success and they differ only in numbers."""
    if any(result.outcome.status == "ok" for result in results):
        return []
    failures = [result for result in results if result.outcome.status != "oom" or result.outcome.exhausted == "killed"]
    causes = {re.sub(r"\d+|; last line.*", "", result.outcome.cause or "") for result in failures}
    return failures if len(causes) == 1 else []


def reason_to_give_up(results: Sequence[Measurement], alike: Sequence[Measurement]) -> str | None:
    if results and (results[-1].outcome.cause or "").startswith(WRONG_RANKS):
        return results[-1].outcome.cause
    if len(alike) > (_HOPELESS_FAILURES if len(alike) < len(results) else SUSPICIOUS_FAILURES):
        return f"the first {len(alike)} trials all failed in the same way: {alike[0].outcome.cause}"
    if len(results) >= _HOPELESS_FAULTS and all(result.outcome.fault for result in results[-_HOPELESS_FAULTS:]):
        return f"trials keep failing through no fault of their layouts: {results[-1].outcome.cause}"
    return None
