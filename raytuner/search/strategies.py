"""What every strategy offers, and the strategies that need no estimates."""

from abc import ABC, abstractmethod

import numpy as np

from raytuner.results.measurement import Ending, EndReason
from raytuner.search.availability import Availability

EXHAUSTED = Ending(EndReason.EXHAUSTED, "every layout has been tried or ruled out")


class Strategy(ABC):
    """A choice depends only on the seed and the results, so telling the same results restores the same search."""

    ending = EXHAUSTED
    """Why `choose` last gave None."""
    trials_to_go: int | None = None
    """A guess at how many more it will ask for. None if it takes all that are left."""
    chance_of_gain: float | None = None
    """That the most promising untried layout is worth having, as of the last choice."""

    @abstractmethod
    def choose(self) -> int | None:
        """The position of an available candidate, of which there is at least one. None to wait or to stop."""


class GridStrategy(Strategy):
    """The candidates in the order of the space."""

    def __init__(self, availability: Availability) -> None:
        self.availability = availability
        self.order = np.arange(len(availability.columns))

    def choose(self) -> int:
        return int(self.order[np.argmax(self.availability.available[self.order])])


class RandomStrategy(GridStrategy):
    def __init__(self, availability: Availability, seed: int) -> None:
        super().__init__(availability)
        self.order = np.random.default_rng(seed).permutation(self.order)


class RuleBasedStrategy(Strategy):
    ending = Ending(EndReason.ESTIMATE_ONLY, "rule_based runs no trial; its answer is an estimate, and unmeasured")

    def choose(self) -> None:
        return None
