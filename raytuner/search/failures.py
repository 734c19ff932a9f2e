"""What crashes and other failures teach: which layouts may crash too, and when going on would only burn GPU time."""

import re
from collections.abc import Sequence

import numpy as np

from raytuner.core.axis import Blame
from raytuner.core.axis_table import AXES
from raytuner.results.measurement import Ending, EndReason, Measurement, StopReason
from raytuner.space.columns import Columns

_PRIOR_ODDS_OF_A_BROKEN_VALUE = 0.03
_CHANCE_OF_ANOTHER_CAUSE = 0.2

SUSPICIOUS_FAILURES = 3
"""After this many failures of one kind and no success, a very different layout gets the last chance."""
_HOPELESS_FAILURES = 8
"""We hold out for this many if some other trial ran out of memory, as that shows that the command does start."""
_HOPELESS_FAULTS = 2
"""Layouts in a row that used up their retries."""


def chance_to_run(c: Columns, crashed: Sequence[int], ran: Sequence[int]) -> np.ndarray:
    """An axis value that has only ever crashed may be one that the trainer cannot do. No chance falls to 0."""
    chance = np.ones(len(c))
    if not crashed:
        return chance
    values = [*(c.by_axis[axis.name] for axis in AXES if Blame.VALUE in axis.blame), *c.custom.T]
    uses = [c.by_axis[axis.name] != axis.number(axis.neutral) for axis in AXES if Blame.USE in axis.blame]
    suspects = [column == value for column in values for value in np.unique(column[crashed])]
    for is_affected in (*suspects, *uses, c.refined.sum(axis=1) > 0):
        if (crashes := is_affected[crashed].sum()) and not is_affected[ran].any():
            odds = _PRIOR_ODDS_OF_A_BROKEN_VALUE / _CHANCE_OF_ANOTHER_CAUSE ** min(crashes, 5)
            chance[is_affected] /= 1 + odds
    return chance


def most_unlike(c: Columns, tried: list[int], available: np.ndarray) -> int:
    """The available candidate that differs from all that were tried on the most axes."""
    failed = c.take(tried or [0])
    novelty = sum(~np.isin(c.by_axis[name], failed.by_axis[name]) for name in c.by_axis if name != "micro_batch_size")
    novelty = novelty + (c.custom[:, None] != failed.custom).all(axis=1).sum(axis=1)
    # Among equals, the smallest micro batch is the least likely to fail for want of memory instead.
    return int(np.argmax(np.where(available, novelty + 0.5 / c.mbs, -1)))


def alike_failures(results: Sequence[Measurement]) -> list[Measurement]:
    """The failures other than for memory, if there is no success and they differ only in numbers."""
    if any(result.outcome.status == "ok" for result in results):
        return []
    failures = [result for result in results if result.outcome.status != "oom" or result.outcome.exhausted == "killed"]
    causes = {re.sub(r"\d+|; last line.*", "", result.outcome.cause or "") for result in failures}
    return failures if len(causes) == 1 else []


def reason_to_give_up(results: Sequence[Measurement], alike: Sequence[Measurement]) -> Ending | None:
    if results and results[-1].outcome.stopped is StopReason.WRONG_RANKS:
        message = str(results[-1].outcome.cause)
    elif len(alike) > (_HOPELESS_FAILURES if len(alike) < len(results) else SUSPICIOUS_FAILURES):
        message = f"the first {len(alike)} trials all failed in the same way: {alike[0].outcome.cause}"
    elif len(results) >= _HOPELESS_FAULTS and all(result.outcome.fault for result in results[-_HOPELESS_FAULTS:]):
        message = f"trials keep failing through no fault of their layouts: {results[-1].outcome.cause}"
    else:
        return None
    return Ending(EndReason.FAILURES, message)
