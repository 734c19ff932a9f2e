"""Which candidates may still be handed out: those that are neither tried, pending nor pruned."""

from collections.abc import Sequence

import numpy as np

from raytuner.search.dominance import may_be_slower, needs_at_least_as_much_memory
from raytuner.space.columns import Columns
from raytuner.space.space import Space


class Availability:
    """A candidate is known here by its position in the space."""

    def __init__(self, space: Space, representatives: Sequence[int], prunes_larger: bool, prunes_slower: bool) -> None:
        count = len(space.candidates)
        self.space = space
        self.columns = Columns.of(space.settings.axes, space.candidates)
        self.pending: list[int] = []
        self.representative = np.array(representatives)
        """Of candidates that give the same command, only one is launched. This is that one, for each candidate."""
        self.is_distinct = self.representative == np.arange(count)
        self._prunes_larger, self._prunes_slower = prunes_larger, prunes_slower
        self._untried = self.is_distinct.copy()
        self._ran = np.zeros(count, dtype=bool)
        self._guessed_slower = np.zeros(count, dtype=bool)
        self._out_of_memory: list[int] = []
        self._smaller_failures = np.zeros(count, dtype=np.int64)
        """For each candidate, how many of those that ran out of memory need no more than it does."""

    @property
    def available(self) -> np.ndarray:
        return np.asarray(self._untried & (self._smaller_failures == 0) & ~self._guessed_slower)

    def hand_out(self, index: int) -> None:
        self._untried[index] = False
        self.pending.append(index)

    def close(self, index: int) -> None:
        """The candidate is no longer pending, and will not be handed out again."""
        self._untried[self.representative[index]] = False
        if index in self.pending:
            self.pending.remove(index)

    def prune(self, index: int, status: str) -> None:
        if status == "oom" and self._prunes_larger:
            self._note_out_of_memory(index)
        elif status == "ok":
            self._note_success(index)

    def _larger_than(self, index: int) -> np.ndarray:
        return needs_at_least_as_much_memory(self.columns, self.columns.take([index]))

    def _note_out_of_memory(self, index: int) -> None:
        larger = self._larger_than(index)
        # If something larger ran, this failure was not about the layout's size.
        if not (larger & self._ran).any():
            self._smaller_failures += larger
            self._out_of_memory.append(index)

    def _note_success(self, index: int) -> None:
        self._ran[index] = True
        if self._smaller_failures[index]:
            # A pruned layout ran after all, so the failures that pruned it prove nothing.
            failures = np.array(self._out_of_memory)
            refuted = needs_at_least_as_much_memory(self.columns.take([index]), self.columns.take(failures))
            for failure in failures[refuted]:
                self._smaller_failures -= self._larger_than(failure)
            self._out_of_memory = failures[~refuted].tolist()
        if self._prunes_slower:
            self._guessed_slower |= may_be_slower(self.space.settings.axes, self.columns, self.columns.take([index]))
