"""The chance that a layout crashes for a reason other than memory."""

import numpy as np

from raytuner.search.ledger import Ledger

_PRIOR_ODDS_OF_A_BROKEN_VALUE = 0.03
_CHANCE_OF_ANOTHER_CAUSE = 0.2


def chance_to_run(ledger: Ledger) -> np.ndarray:
    """An axis value that has only ever crashed may be one that the trainer cannot do. No chance falls to 0."""
    c = ledger.columns
    chance = np.ones(len(c))
    placed = [(seen.index, seen.status) for seen in ledger.observations if seen.index is not None]
    crashed = [index for index, status in placed if status not in ("ok", "oom")]
    ran = [index for index, status in placed if status == "ok"]
    if not crashed:
        return chance
    features = (c.mp > 1, c.pp > 1, c.vpp > 1, c.cp > 1, c.ep > 1, c.refined.sum(axis=1) > 0, c.sequence_parallel)
    for values in (c.mp, c.pp, c.stage, c.mbs, c.recompute_level, *features, *c.custom.T):
        suspects, crashes = np.unique(values[crashed], return_counts=True)
        for value, count in zip(suspects, crashes):
            matches = values == value
            if not matches[ran].any() and not (values.dtype == bool and not value):
                odds = _PRIOR_ODDS_OF_A_BROKEN_VALUE / _CHANCE_OF_ANOTHER_CAUSE ** min(count, 5)
                chance[matches] /= 1 + odds
    return chance


def most_unlike(ledger: Ledger) -> int:
    """The available candidate that differs from all that were tried on the most axes."""
    mine = ledger.columns
    tried = mine.take([seen.index for seen in ledger.observations if seen.index is not None] or [0])
    axes = ("mp", "sharding", "pp", "dp", "stage", "vpp", "recompute_level", "cp", "ep", "sequence_parallel")
    novelty = sum(~np.isin(getattr(mine, axis), getattr(tried, axis)) for axis in axes)
    novelty = novelty + (mine.custom[:, None] != tried.custom).all(axis=1).sum(axis=1)
    # Among equals, the smallest micro batch is the least likely to fail for want of memory instead.
    return int(np.argmax(np.where(ledger.available, novelty + 0.5 / mine.mbs, -1)))
