"""The chance that a layout crashes for a reason other than memory."""

from collections.abc import Sequence

import numpy as np

from raytuner.core.axis import Blame
from raytuner.core.axis_table import AXES
from raytuner.space.columns import Columns

_PRIOR_ODDS_OF_A_BROKEN_VALUE = 0.03
_CHANCE_OF_ANOTHER_CAUSE = 0.2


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
