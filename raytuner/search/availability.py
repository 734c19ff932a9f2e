"""Which candidates may still be handed out: those that are neither tried, pending nor pruned.

Pruning rests on one order over candidates: which must need at least as much memory as which. Its functions compare
many candidates with one, or one with many, as the arrays broadcast.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from raytuner.core.axis import Memory
from raytuner.core.axis_table import AXES
from raytuner.job.settings import AxisSettings
from raytuner.space.columns import Columns
from raytuner.space.space import Space

_LEAST_MEMORY_FREED = 0.04
_AXES_WITH = {memory: [axis for axis in AXES if axis.memory is memory] for memory in Memory}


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
        self._is_offered = np.ones(count, dtype=bool)

    @property
    def available(self) -> np.ndarray:
        return np.asarray(self._untried & self._is_offered & (self._smaller_failures == 0) & ~self._guessed_slower)

    def take_new_variants(self) -> None:
        if not (new := self.space.variants[len(self.columns) - len(self.space.candidates) :]):
            return
        columns, no = Columns.of(self.space.settings.axes, new), np.zeros(len(new), dtype=bool)
        failures = (needs_at_least_as_much_memory(columns, self.columns.take([index])) for index in self._out_of_memory)
        self._smaller_failures = np.append(self._smaller_failures, sum(failures, np.zeros(len(new), dtype=np.int64)))
        self.representative = np.append(self.representative, len(self.columns) + np.arange(len(new)))
        self.columns = self.columns.followed_by(columns)
        self.is_distinct, self._untried = np.append(self.is_distinct, ~no), np.append(self._untried, ~no)
        self._ran, self._guessed_slower = np.append(self._ran, no), np.append(self._guessed_slower, no)
        self._is_offered = np.append(self._is_offered, no)

    def offer(self, variants: Sequence[int], is_exclusive: bool = False) -> None:
        """In place of those that were on offer. `is_exclusive` holds the space's own candidates back meanwhile."""
        self._is_offered[:] = False
        self._is_offered[: len(self.space.candidates)] = not is_exclusive
        self._is_offered[[*variants]] = True

    def withhold_too_large(self, memory_share: Callable[[np.ndarray], np.ndarray]) -> None:
        """An overflow holds for other settings too, unless those free memory.

        `memory_share` gives each candidate's expected memory over that of its layout under the reference settings.
        """
        indices = np.flatnonzero(self.available | self._ran)
        layouts = replace(columns := self.columns.take(indices), settings=columns.settings[:, :0])
        shares = memory_share(indices) if self._out_of_memory and len(indices) else None
        for index in self._out_of_memory if shares is not None else ():
            failure = replace(own := self.columns.take([index]), settings=own.settings[:, :0])
            frees_none = shares > memory_share(np.array([index]))[0] - _LEAST_MEMORY_FREED
            larger = indices[needs_at_least_as_much_memory(layouts, failure) & frees_none]
            self._is_offered[larger] &= self._ran[larger].any()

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


def needs_at_least_as_much_memory(a: Columns, b: Columns) -> np.ndarray:
    # Trading mp for pp leaves the weights per GPU alone, but the first stage then holds more activations.
    trades_mp_for_pp = (a.mp < b.mp) & (a.recompute_level == 0) & (b.vpp == 1)
    holds = _same_surroundings(a, b) & ((a.mp == b.mp) | trades_mp_for_pp) & _keeps_at_least_as_much(a, b)
    for axis in _AXES_WITH[Memory.LEAST_WHEN_NEUTRAL]:
        theirs = b.by_axis[axis.name]
        holds &= (a.by_axis[axis.name] == theirs) | (theirs == axis.number(axis.neutral))
    return np.asarray(holds & (a.custom == b.custom).all(axis=1))


def may_be_slower(axes: AxisSettings, a: Columns, b: Columns) -> np.ndarray:
    """The guess that whatever saves memory costs speed. Paddle always makes it, but it is often wrong."""
    is_ordered = np.array([axis.is_fastest_first for axis in axes.custom.values()], dtype=bool)
    listed_later = np.where(is_ordered, a.custom >= b.custom, a.custom == b.custom).all(axis=1)
    same_split = _compare(a, np.equal, b, Memory.SPLITS_LAYERS) & _compare(a, np.equal, b, Memory.LEAST_WHEN_NEUTRAL)
    return np.asarray(_same_surroundings(a, b) & same_split & listed_later & _keeps_at_least_as_much(b, a))


def _compare(a: Columns, relation: Callable[..., np.ndarray], b: Columns, memory: Memory) -> np.ndarray:
    """Whether the relation holds on every axis that affects memory in this way."""
    return reduce(np.logical_and, (relation(a.by_axis[axis.name], b.by_axis[axis.name]) for axis in _AXES_WITH[memory]))


def _same_surroundings(a: Columns, b: Columns) -> np.ndarray:
    """Both give each GPU the same share of the weights, and agree on all whose effect on memory is unknown."""
    ours, theirs = (
        reduce(np.multiply, (c.by_axis[axis.name] for axis in _AXES_WITH[Memory.SPLITS_LAYERS])) for c in (a, b)
    )
    same_trial = (a.overlap == b.overlap) & (a.batch == b.batch) & (a.settings == b.settings).all(axis=1)
    return np.asarray(_compare(a, np.equal, b, Memory.UNKNOWN) & same_trial & (ours == theirs))


def _keeps_at_least_as_much(a: Columns, b: Columns) -> np.ndarray:
    """Along the axes that trade memory for speed."""
    exempts_more = (a.recompute_level == 0) | (a.refined >= b.refined).all(axis=1)
    in_order = _compare(a, np.greater_equal, b, Memory.GROWS) & _compare(a, np.less_equal, b, Memory.SHRINKS)
    return np.asarray(in_order & exempts_more)
