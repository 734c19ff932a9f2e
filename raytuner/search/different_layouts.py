"""The leading layouts by estimate that really differ, for a plan to show."""

import numpy as np

from raytuner.estimate.estimator import Estimator
from raytuner.space.columns import Columns

_MOST_LOOKED_AT = 20_000


def different_leaders(estimator: Estimator, c: Columns, ranked: list[int], count: int) -> list[int]:
    """The best layout of each split of the model. Where splits are few, the best of the others fill the list."""
    order = np.array(ranked, dtype=int)
    chance = estimator.forecast_memory(estimator.physics).chance_to_fit[order]
    # Variety is no reason to show a layout that will not fit, while some may.
    is_hopeful = chance >= min(0.1, chance[:1].sum())
    chosen: list[int] = []
    # Layouts of one split differ only in tuning: the micro batch, vpp, ep, or how much is recomputed.
    splits = (c.mp, c.pp, c.cp, c.stage >= 2), (c.mp, c.pp, c.cp, c.stage, c.ep, c.recompute_level, c.offload)
    for split in splits:
        hopeful = np.flatnonzero(is_hopeful)[:_MOST_LOOKED_AT]
        firsts = np.unique(np.column_stack(split)[order[hopeful]], axis=0, return_index=True)[1]
        chosen += hopeful[np.sort(firsts)].tolist()
    places = [*dict.fromkeys([*chosen, *range(min(count, len(order)))])][:count]
    return [ranked[place] for place in sorted(places)]
