"""Ask and tell."""

import math
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import strategy_name
from raytuner.errors import InputError
from raytuner.estimate.estimator import Estimate
from raytuner.results.outcome import STATUSES
from raytuner.search.ledger import Observation
from raytuner.search.state import Layout, SearchState
from raytuner.search.strategy import EXHAUSTED
from raytuner.space.candidate import Candidate


class Search:
    """Chooses which layout to try next. It launches nothing, and needs neither Ray nor a command.

    search = raytuner.Search(job)
    while (candidate := search.ask()) is not None:
        search.tell(candidate, status="ok", metric=measure(candidate.as_dict()))
    """

    def __init__(self, job: Job) -> None:
        self._state = SearchState(job)
        self._stop_reason: str | None = None

    @property
    def job(self) -> Job:
        """The job, with what has been detected or probed filled in."""
        return self._state.job

    @property
    def candidates(self) -> list[Candidate]:
        """All valid candidates, in grid order. While the batch size is being probed, the probes."""
        return self._state.space.candidates

    @property
    def stop_reason(self) -> str | None:
        """Why the last `ask` gave None. None if it gave a candidate, or only waits for pending results."""
        return self._stop_reason

    @property
    def best(self) -> Candidate | None:
        """The candidate with the best result so far. Under rule_based, the one with the best estimate."""
        best = self._state.ledger.best()
        if best is None and strategy_name(self._state.job) == "rule_based":
            return self._state.best_estimates(1)[0]
        return best.candidate if best else None

    def ask(self) -> Candidate | None:
        """The next candidate, never an invalid or repeated one. Several may be pending at once."""
        ledger = self._state.ledger
        self._stop_reason = index = None
        if self._state.dead_end:
            reason = self._state.dead_end
        elif self._state.trials_left <= 0:
            reason = f"the task_limit of {self._state.job.task_limit} trials is reached"
        elif (first := self._state.current_index) is not None and ledger.available[first]:
            return ledger.hand_out(first)
        elif not ledger.available.any():
            reason = EXHAUSTED
        else:
            index = self._state.strategy.choose()
            reason = self._state.strategy.stop_reason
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
        candidate, index = self._state.locate(candidate)
        memory_mib = memory_mib if memory_mib and memory_mib > 0 else None
        self._state.record(Observation(candidate, index, status, metric if status == "ok" else None, memory_mib))

    def estimate(self, candidate: Layout) -> Estimate:
        """The expected `memory_mib` and `step_time_s`, with parts and uncertainties. Each `tell` improves it."""
        return self._state.estimator.estimate(self._state.locate(candidate)[0])

    def abandon(self, candidate: Layout) -> None:
        """Gives a candidate up without learning anything, as when its node failed."""
        if (index := self._state.locate(candidate)[1]) is not None:
            self._state.ledger.close(index)


def _finite(name: str, value: Any) -> float | None:
    try:
        return float(value) if value is not None and math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number or None, got {value!r}") from None
