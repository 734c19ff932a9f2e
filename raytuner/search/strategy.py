"""What every strategy offers."""

from abc import ABC, abstractmethod

from raytuner.search.ledger import Ledger

EXHAUSTED = "every layout has been tried or ruled out"


class Strategy(ABC):
    """A choice depends only on the seed and the ledger, so telling the same results restores the same state."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.stop_reason = EXHAUSTED

    def catch_up(self) -> None:  # noqa: B027
        """Takes in new results ahead of the next choice, which would otherwise do so itself."""

    @abstractmethod
    def choose(self) -> int | None:
        """The position of an available candidate, of which there is at least one. None to wait or stop."""
