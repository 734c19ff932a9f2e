"""The candidates in a seeded random order: `random`."""

import numpy as np

from raytuner.search.ledger import Ledger
from raytuner.search.strategy import Strategy


class RandomStrategy(Strategy):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._order = np.random.default_rng(ledger.job.search_algo.seed).permutation(len(ledger.columns))

    def choose(self) -> int:
        return int(self._order[np.argmax(self.ledger.available[self._order])])
