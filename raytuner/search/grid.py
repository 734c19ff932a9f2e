"""The candidates in their order: `grid` and `customize`."""

import numpy as np

from raytuner.search.ledger import Ledger
from raytuner.search.strategy import Strategy
from raytuner.space.patterns import prior_key


class GridStrategy(Strategy):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._order = np.arange(len(ledger.columns))
        self._awaits_baseline = ledger.job.need_baseline and not ledger.job.configs_csv

    def choose(self) -> int:
        if self._awaits_baseline and any(seen.status == "ok" for seen in self.ledger.observations):
            self._awaits_baseline = False
            candidates, is_late = self.ledger.space.candidates, prior_key(self.ledger.job.schedule_prior)
            speed_first = sorted(self._order, key=lambda i: (is_late(candidates[i]), -candidates[i].micro_batch_size))
            self._order = np.array(speed_first)
        return int(self._order[np.argmax(self.ledger.available[self._order])])
