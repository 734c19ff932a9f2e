"""Ask and tell."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from raytuner.config.schema import Job
from raytuner.config.settings import strategy_name
from raytuner.errors import InputError, did_you_mean
from raytuner.estimate.estimator import MOST_RESULTS, Estimate, Estimator
from raytuner.launch.gpus import with_local_gpus
from raytuner.results.outcome import STATUSES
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


class Search:
    """Chooses which layout to try next. It launches nothing, and needs neither Ray nor a command.

    search = raytuner.Search(job)
    while (candidate := search.ask()) is not None:
        search.tell(candidate, status="ok", metric=measure(candidate.as_dict()))
    """

    def __init__(self, job: Job) -> None:
        self._job = job if job.gpus_per_node else with_local_gpus(job)
        self._space = build_space(self._job)
        self._current: Candidate | None = None
        if job.current_layout and self.candidates[0].role == "layout":
            self._current, index = self._locate(current_candidate(self._job, self.candidates[0]))
            if index is None:
                self._space = self._space.including(self._current)
        self._stop_reason: str | None = None
        self._dead_end: str | None = None

    @property
    def job(self) -> Job:
        """The job, with what has been detected or probed filled in."""
        return self._job

    @property
    def candidates(self) -> list[Candidate]:
        """All valid candidates, in grid order. While the batch size is being probed, the probes."""
        return self._space.candidates

    @property
    def stop_reason(self) -> str | None:
        """Why the last `ask` gave None. None if it gave a candidate, or only waits for pending results."""
        return self._stop_reason

    @property
    def best(self) -> Candidate | None:
        """The candidate with the best result so far. Under rule_based, the one with the best estimate."""
        best = self._ledger.best()
        if best is None and strategy_name(self._job) == "rule_based":
            return self._best_estimates(1)[0]
        return best.candidate if best else None

    def ask(self) -> Candidate | None:
        """The next candidate, never an invalid or repeated one. Several may be pending at once."""
        ledger = self._ledger
        self._stop_reason = index = None
        if self._dead_end:
            reason = self._dead_end
        elif self._trials_left() <= 0:
            reason = f"the task_limit of {self._job.task_limit} trials is reached"
        elif (first := self._current_index()) is not None and ledger.available[first]:
            return ledger.hand_out(first)
        elif not ledger.available.any():
            reason = "every layout has been tried or ruled out"
        else:
            index = self._strategy.choose()
            reason = self._strategy.stop_reason
        if index is not None:
            return ledger.hand_out(index)
        self._stop_reason = None if ledger.pending else reason
        return None

    def tell(
        self,
        candidate: Layout,
        status: str = "ok",
        metric: float | None = None,
        peak_memory_mib: float | None = None,
    ) -> None:
        """Records a result, whether or not the candidate was asked for. A dict of axis values will do.

        `status` is ok, oom, error, timeout or no_metric. An ok without a finite metric counts as no_metric.
        """
        if status not in STATUSES:
            raise InputError(f"status must be one of {', '.join(STATUSES)}, got {status!r}")
        metric, memory_mib = _finite("metric", metric), _finite("peak_memory_mib", peak_memory_mib)
        if status == "ok" and metric is None:
            status = "no_metric"
        candidate, index = self._locate(candidate)
        memory_mib = memory_mib if memory_mib and memory_mib > 0 else None
        self._ledger.record(Observation(candidate, index, status, metric if status == "ok" else None, memory_mib))

        if self._is_probing and is_probing_over(self._ledger):
            self._adopt_batch(largest_good_batch(self._ledger))
        elif len(self._ledger.observations) <= MOST_RESULTS:
            # Spreads the work over the results. Of a long history, most would be learned only to be dropped.
            self._strategy.catch_up()

    def estimate(self, candidate: Layout) -> Estimate:
        """The expected `memory_mib` and `step_time_s`, with parts and uncertainties. Each `tell` improves it."""
        return self._estimator.estimate(self._locate(candidate)[0])

    def abandon(self, candidate: Layout) -> None:
        """Gives a candidate up without learning anything, as when its node failed."""
        if (index := self._locate(candidate)[1]) is not None:
            self._ledger.close(index)

    @property
    def _is_probing(self) -> bool:
        return self._job.model_cfg.global_batch_size is None

    def _current_index(self) -> int | None:
        """The position of the user's current layout, or of the candidate that is launched for it."""
        if self._current is None or strategy_name(self._job) == "rule_based":
            return None
        return int(self._ledger.representative[self._space.index_of(self._current)])

    def _trials_left(self) -> int:
        used = 0 if self._is_probing else len(self._ledger.observations) + len(self._ledger.pending)
        return self._job.task_limit - used

    def _adopt_batch(self, batch: int | None) -> None:
        if batch is None:
            self._dead_end = "the smallest batch-size probe failed; mend that, or set model_cfg.global_batch_size"
            return
        job = with_batch(self._job, batch)
        try:
            self._job, self._space = job, build_space(job)
        except InputError as error:
            self._dead_end = f"the probes found a global batch size of {batch}, but: {error}"
            return
        for cached in ("_ledger", "_estimator", "_strategy"):
            vars(self).pop(cached, None)

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self._job, self._space)

    @cached_property
    def _estimator(self) -> Estimator:
        estimator = Estimator(self._job, self._ledger.columns, self._ledger.observations)
        if estimator.shape.missing:
            logger.warning(
                "model_cfg has no %s, so memory and speed cannot be estimated; the search orders the layouts as for "
                "a typical model, and learns the rest from its trials",
                " or ".join(estimator.shape.missing),
            )
        return estimator

    @cached_property
    def _strategy(self) -> Strategy:
        name = strategy_name(self._job)
        if self._is_probing:
            return ProbeStrategy(self._ledger)
        if name == "dp_estimation":
            return ReplicaStrategy(self._ledger)
        if name == "optuna":
            from raytuner.search.study import OptunaStrategy

            return OptunaStrategy(self._ledger, self._estimator)
        simple: dict[str, type[Strategy]] = {"random": RandomStrategy, "rule_based": RuleBasedStrategy}
        return simple.get(name, GridStrategy)(self._ledger)

    def _best_estimates(self, count: int) -> list[Candidate]:
        return [self.candidates[index] for index in rank_by_estimate(self._ledger, self._estimator, count)]

    def _locate(self, layout: Layout) -> tuple[Candidate, int | None]:
        """The space's own spelling of a layout, and its position there."""
        if not isinstance(layout, Candidate):
            names = [*axis_names(self._job), *Candidate.__slots__, "num_gpus"]
            if unknown := [name for name in layout if name not in names]:
                raise InputError(f"{unknown[0]!r} is not an axis{did_you_mean(unknown[0], names)}")
            try:
                layout = candidate_from_values(self._job, layout)
            except ValueError as error:
                raise InputError(str(error)) from None
        index = self._space.index_of(layout)
        return (layout if index is None else self.candidates[index]), index

    def _ask_unlike(self, others: Sequence[Candidate]) -> Candidate | None:
        """The available candidate that differs from `others` on the most axes."""
        ledger = self._ledger
        if not ledger.available.any() or self._trials_left() <= 0:
            return None
        mine, theirs = ledger.columns, ledger.columns.take([self._locate(other)[1] or 0 for other in others])
        axes = (
            "mp",
            "sharding",
            "pp",
            "dp",
            "stage",
            "vpp",
            "recompute_level",
            "cp",
            "ep",
            "sequence_parallel",
        )
        novelty = sum(~np.isin(getattr(mine, axis), getattr(theirs, axis)) for axis in axes)
        novelty = novelty + (mine.custom[:, None] != theirs.custom).all(axis=1).sum(axis=1)
        # Among equals, the smallest micro batch is the least likely to fail for want of memory instead.
        return ledger.hand_out(int(np.argmax(np.where(ledger.available, novelty + 0.5 / mine.mbs, -1))))


def _finite(name: str, value: Any) -> float | None:
    try:
        return float(value) if value is not None and math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number or None, got {value!r}") from None
