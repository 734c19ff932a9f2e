"""`dp_estimation`: every replica, and then the overlap twins of those that ran."""

import numpy as np

from raytuner.search.ledger import Ledger
from raytuner.search.strategy import Strategy
from raytuner.space.replicas import twins_of


class ReplicaStrategy(Strategy):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._worthwhile = np.array([candidate.role == "replica" for candidate in ledger.space.candidates])
        self._seen = 0

    def choose(self) -> int | None:
        ledger = self.ledger
        for seen in ledger.observations[self._seen :]:
            if seen.status == "ok" and seen.candidate.role == "replica":
                twins = [ledger.space.index_of(twin) for twin in twins_of(ledger.job, seen.candidate)]
                self._worthwhile[[index for index in twins if index is not None]] = True
        self._seen = len(ledger.observations)
        ready = ledger.available & self._worthwhile
        return int(np.argmax(ready)) if ready.any() else None
