"""The parts of a search, each built when it is first needed. `Search` is the public face of this."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import require_job, strategy_name
from raytuner.errors import InputError, did_you_mean
from raytuner.estimate.estimator import MOST_RESULTS, Estimator
from raytuner.launch.gpus import with_local_gpus
from raytuner.search.grid import GridStrategy
from raytuner.search.ledger import Ledger, Observation
from raytuner.search.probe import ProbeStrategy, is_probing_over, largest_good_batch
from raytuner.search.prospects import rank_by_estimate
from raytuner.search.replicas import ReplicaStrategy
from raytuner.search.rule_based import RuleBasedStrategy
from raytuner.search.shuffled import RandomStrategy
from raytuner.search.strategy import Strategy
from raytuner.space.candidate import Candidate
from raytuner.space.current import current_candidate
from raytuner.space.probes import with_batch
from raytuner.space.rows import axis_names, candidate_from_values
from raytuner.space.space import build_space

logger = logging.getLogger("raytuner")

Layout = Candidate | Mapping[str, Any]

_PLAIN_STRATEGIES: dict[str, type[Strategy]] = {
    "grid": GridStrategy,
    "customize": GridStrategy,
    "random": RandomStrategy,
    "rule_based": RuleBasedStrategy,
    "dp_estimation": ReplicaStrategy,
}


class SearchState:
    def __init__(self, job: Job) -> None:
        self.dead_end: str | None = None
        """Why the batch-size probes led to no search."""
        self._open(job if require_job(job).gpus_per_node else with_local_gpus(job))

    def _open(self, job: Job) -> None:
        space, current = build_space(job), None
        if job.current_layout and space.candidates[0].role == "layout":
            current = current_candidate(job, space.candidates[0])
            space = space.including(current) if space.index_of(current) is None else space
        self.job, self.space, self._current = job, space, current
        for cached in ("ledger", "estimator", "strategy"):
            vars(self).pop(cached, None)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.job, self.space)

    @cached_property
    def estimator(self) -> Estimator:
        estimator = Estimator(self.job, self.ledger.columns, self.ledger.observations)
        if estimator.shape.missing:
            logger.warning(
                "model_cfg has no %s, so memory and speed cannot be estimated; the search orders the layouts as for "
                "a typical model, and learns the rest from its trials",
                " or ".join(estimator.shape.missing),
            )
        return estimator

    @cached_property
    def strategy(self) -> Strategy:
        if self.is_probing:
            return ProbeStrategy(self.ledger)
        if (name := strategy_name(self.job)) in _PLAIN_STRATEGIES:
            return _PLAIN_STRATEGIES[name](self.ledger)
        from raytuner.search.study import OptunaStrategy

        return OptunaStrategy(self.ledger, self.estimator)

    @property
    def is_probing(self) -> bool:
        return self.job.model_cfg.global_batch_size is None

    @property
    def current_index(self) -> int | None:
        """The position of the user's current layout, or of the candidate that is launched for it."""
        if self._current is None or strategy_name(self.job) == "rule_based":
            return None
        return int(self.ledger.representative[self.space.index_of(self._current)])

    @property
    def trials_left(self) -> int:
        return self.job.task_limit - (
            0 if self.is_probing else len(self.ledger.observations) + len(self.ledger.pending)
        )

    def record(self, observation: Observation) -> None:
        self.ledger.record(observation)
        if self.is_probing and is_probing_over(self.ledger):
            self._adopt_batch(largest_good_batch(self.ledger))
        elif len(self.ledger.observations) <= MOST_RESULTS:
            # Spreads the work over the results. Of a long history, most would be learned only to be dropped.
            self.strategy.catch_up()

    def best_estimates(self, count: int) -> list[Candidate]:
        return [self.space.candidates[index] for index in rank_by_estimate(self.ledger, self.estimator, count)]

    def locate(self, layout: Layout) -> tuple[Candidate, int | None]:
        """The space's own spelling of a layout, and its position there."""
        if not isinstance(layout, Candidate):
            names = [*axis_names(self.job), *Candidate.__slots__, "num_gpus"]
            if unknown := [name for name in layout if name not in names]:
                raise InputError(f"{unknown[0]!r} is not an axis{did_you_mean(unknown[0], names)}")
            try:
                layout = candidate_from_values(self.job, layout)
            except ValueError as error:
                raise InputError(str(error)) from None
        index = self.space.index_of(layout)
        return (layout if index is None else self.space.candidates[index]), index

    def find(self, axes: dict[str, Any], global_batch_size: int) -> Candidate | None:
        """The candidate with these stored values, if the space has it."""
        try:
            candidate, index = self.locate(axes | {"global_batch_size": global_batch_size})
        except InputError:
            return None
        return None if index is None else candidate

    def _adopt_batch(self, batch: int | None) -> None:
        if batch is None:
            self.dead_end = "the smallest batch-size probe failed; mend that, or set model_cfg.global_batch_size"
            return
        try:
            self._open(with_batch(self.job, batch))
        except InputError as error:
            self.dead_end = f"the probes found a global batch size of {batch}, but: {error}"
