"""What a search knows: the candidates, which are taken, and what came of them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from raytuner.config.schema import Job
from raytuner.config.settings import strategy_name, winner_memory_limit_mib
from raytuner.launch.command import CommandBuilder
from raytuner.launch.visibility import representatives
from raytuner.search.dominance import may_be_slower, needs_at_least_as_much_memory
from raytuner.space.candidate import Candidate
from raytuner.space.columns import Columns
from raytuner.space.space import Space


@dataclass(frozen=True)
class Observation:
    candidate: Candidate
    index: int | None
    """Its position in the space, if it has one."""
    status: str
    metric: float | None
    peak_memory_mib: float | None


class Ledger:
    def __init__(self, job: Job, space: Space) -> None:
        self.job = job
        self.space = space
        self.columns = Columns.of(job, space.candidates)
        self.observations: list[Observation] = []
        self.pending: list[int] = []
        count = len(space.candidates)
        self._prunes = strategy_name(job) != "customize"
        # Without a command there is no telling what the trainer sees.
        is_probing = job.model_cfg.global_batch_size is None
        chosen = (
            representatives(CommandBuilder(job), space.candidates) if job.command and not is_probing else range(count)
        )
        self.representative = np.array(chosen)
        self.is_distinct = self.representative == np.arange(count)
        self._untried = self.is_distinct.copy()
        self._ran = np.zeros(count, dtype=bool)
        self._guessed_slower = np.zeros(count, dtype=bool)
        self._oom_votes = np.zeros(count, dtype=np.int64)
        self._oom_witnesses: list[int] = []

    @property
    def pruned(self) -> np.ndarray:
        return self._untried & ((self._oom_votes > 0) | self._guessed_slower)

    @property
    def available(self) -> np.ndarray:
        return self._untried & ~self.pruned

    def may_win(self, seen: Observation) -> bool:
        fits = (seen.peak_memory_mib or 0) <= (winner_memory_limit_mib(self.job) or math.inf)
        return seen.status == "ok" and seen.index is not None and fits and seen.candidate.role in ("layout", "replica")

    def best(self) -> Observation | None:
        """With the mean of its layout's results as the metric. A layout that failed even once is no winner."""
        by_layout: dict[int | None, list[Observation]] = {}
        for seen in self.observations:
            by_layout.setdefault(seen.index, []).append(seen)
        means = [
            replace(group[0], metric=sum(seen.metric or 0 for seen in group) / len(group))
            if len(group) > 1
            else group[0]
            for group in by_layout.values()
            if all(map(self.may_win, group))
        ]

        def merit(seen: Observation) -> float:
            # Replicas differ in size, so a rate counts per GPU.
            return (seen.metric or 0) / seen.candidate.num_gpus if self.job.metric_cfg.maximize else -(seen.metric or 0)

        return max(means, key=merit, default=None)

    def hand_out(self, index: int) -> Candidate:
        self._untried[index] = False
        self.pending.append(index)
        return self.space.candidates[index]

    def close(self, index: int) -> None:
        """The candidate is no longer pending, and will not be handed out again."""
        self._untried[self.representative[index]] = False
        if index in self.pending:
            self.pending.remove(index)

    def record(self, observation: Observation) -> None:
        self.observations.append(observation)
        if observation.index is None:
            return
        self.close(observation.index)
        if self._prunes and observation.status == "oom":
            self._prune_larger(observation.index)
        elif self._prunes and observation.status == "ok":
            self._note_success(observation.index)

    def _larger_than(self, index: int) -> np.ndarray:
        return needs_at_least_as_much_memory(self.columns, self.columns.take([index]))

    def _prune_larger(self, index: int) -> None:
        larger = self._larger_than(index)
        # If something larger ran, this failure was not about the layout's size.
        if not (larger & self._ran).any():
            self._oom_votes += larger
            self._oom_witnesses.append(index)

    def _note_success(self, index: int) -> None:
        self._ran[index] = True
        if self._oom_votes[index]:
            witnesses = np.array(self._oom_witnesses)
            refuted = needs_at_least_as_much_memory(self.columns.take([index]), self.columns.take(witnesses))
            for witness in witnesses[refuted]:
                self._oom_votes -= self._larger_than(witness)
            self._oom_witnesses = witnesses[~refuted].tolist()
        if self.job.search_algo.prune_slower:
            self._guessed_slower |= may_be_slower(self.job, self.columns, self.columns.take([index]))
