"""The orders in which Paddle's grid tries its candidates: `schedule_prior` and `need_baseline`."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.core.history import History
from raytuner.core.measurement import Kind
from raytuner.paddle.mode_settings import PaddleSettings
from raytuner.paddle.patterns import compile_pattern
from raytuner.search.availability import Availability
from raytuner.search.strategies import GridStrategy
from raytuner.space.space import Space


def in_paddles_order(space: Space, paddle: PaddleSettings) -> Space:
    candidates = space.candidates
    if paddle.schedule_prior:
        candidates = sorted(candidates, key=_prior_key(paddle.schedule_prior))
    if paddle.needs_baseline:
        candidates = sorted(candidates, key=_baseline_key)
    return replace(space, candidates=candidates)


def _prior_key(patterns: Iterable[str]) -> Callable[[Candidate], list[bool]]:
    """Sorts matches of `schedule_prior` first. The alphabetically first pattern wins, as in Paddle."""
    matchers = [compile_pattern(pattern) for pattern in sorted(patterns)]
    return lambda candidate: [not matches(candidate) for matches in matchers]


def _baseline_key(c: Candidate) -> tuple[int, ...]:
    """Sorts the layouts most likely to fit first."""
    degrees = (c.mp_degree, c.pp_degree, c.vpp_degree, c.sharding_degree, c.sharding_stage)
    return (*(-degree for degree in degrees), c.micro_batch_size, not c.use_recompute)


class BaselineStrategy(GridStrategy):
    """The smallest layouts come first, until one has run. From then on, the largest micro batches do."""

    def __init__(self, availability: Availability, history: History, schedule_prior: tuple[str, ...]) -> None:
        super().__init__(availability)
        self._history, self._schedule_prior, self._has_baseline = history, schedule_prior, False

    def choose(self) -> int:
        if not self._has_baseline and any(m.status == "ok" for m in self._history.of_kind(Kind.SEARCH, Kind.UNLISTED)):
            self._has_baseline, candidates = True, self.availability.space.candidates
            is_late = _prior_key(self._schedule_prior)
            self.order = np.array(
                sorted(self.order, key=lambda i: (is_late(candidates[i]), -candidates[i].micro_batch_size))
            )
        return super().choose()
