"""The public `load_job`, `Search` and `read_log`."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytuner.build import search_engine, with_gpus_detected
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.frameworks.registry import find_framework
from raytuner.job.schema import Job
from raytuner.job.splitting import with_batch
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import judge_file
from raytuner.results.measurement import STATUSES, Outcome
from raytuner.search.engine import SearchEngine
from raytuner.search.told_layouts import Layout

if TYPE_CHECKING:
    from optuna import Study

    from raytuner.estimate.estimator import Estimate


class Search:
    """Chooses which layout to try next. It launches nothing, and needs neither Ray nor a command.

    search = raytuner.Search(job)
    while (candidate := search.ask()) is not None:
        search.tell(candidate, status="ok", metric=measure(candidate.as_dict()))
    """

    def __init__(self, job: Job) -> None:
        self._job = with_gpus_detected(job)
        self._engine = search_engine(self._job)

    @property
    def job(self) -> Job:
        """The job, with what has been detected or probed filled in."""
        if (batch := self._engine.space.settings.global_batch_size) != self._job.model_cfg.global_batch_size:
            self._job = with_batch(self._job, batch)
        return self._job

    @property
    def candidates(self) -> list[Candidate]:
        """All valid candidates, in grid order. While the batch size is being probed, the probes."""
        return self._engine.space.candidates

    @property
    def stop_reason(self) -> str | None:
        """Why the last `ask` gave None. None if it gave a candidate, or only waits for pending results."""
        return self._engine.stop_reason

    @property
    def best(self) -> Candidate | None:
        """The candidate with the best result so far. Under rule_based, the one with the best estimate."""
        self._engine.take_results_from_study()
        if best := self._engine.history.best():
            return best.layout
        return self._engine.ranked_by_estimate()[0] if self._engine.settings.name == "rule_based" else None

    @property
    def study(self) -> "Study":
        """The Optuna study of the results. Under the default strategy, its sampler chooses what `ask` returns."""
        return self._engine.study()

    def ask(self) -> Candidate | None:
        """The next candidate, never an invalid or repeated one. Several may be pending at once."""
        return self._engine.ask()

    def tell(
        self,
        candidate: Layout,
        status: str = "ok",
        metric: float | None = None,
        peak_memory_mib: float | None = None,
    ) -> None:
        """Records a result, whether or not the candidate was asked for. A dict of axis values will do.

        `status` is ok, oom, error, timeout or no_metric. An ok without a finite metric counts as no_metric.
        A result from another number of GPUs or another batch size only informs the estimates.
        """
        if status not in STATUSES:
            raise InputError(f"status must be one of {', '.join(STATUSES)}, got {status!r}")
        metric, memory_mib = _finite("metric", metric), _finite("peak_memory_mib", peak_memory_mib)
        if status == "ok" and metric is None:
            status = "no_metric"
        memory_mib = memory_mib if memory_mib and memory_mib > 0 else None
        outcome = Outcome(status, metric if status == "ok" else None, peak_memory_mib=memory_mib)
        self._engine.tell(candidate, outcome)

    def estimate(self, candidate: Layout) -> "Estimate":
        """The expected `memory_mib` and `step_time_s`, with parts and uncertainties. Each `tell` improves it."""
        return self._engine.estimate(candidate)

    def abandon(self, candidate: Layout) -> None:
        """Gives a candidate up without learning anything, as when its node failed."""
        self._engine.abandon(candidate)


def engine_of(search: Search) -> SearchEngine:
    """For raytuner's Tune classes. This is a function, as an attribute would become part of the public surface."""
    return search._engine  # noqa: SLF001


def _finite(name: str, value: Any) -> float | None:
    try:
        return float(value) if value is not None and math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number or None, got {value!r}") from None


@dataclass(frozen=True)
class LogReading:
    status: str
    """ok, oom, error or no_metric."""
    metric: float | None
    cause: str | None
    """The line that best explains a failure."""
    readings: int
    """How many steps gave a reading of the metric."""
    peak_memory_mib: float | None = None
    """The most that the trainer reported, if a framework was given."""
    fault: bool = False
    """The failure is not the layout's doing, as with a hardware error, so the layout deserves another try."""
    exhausted: str | None = None
    """For oom, whose memory ran out: "gpu" or "host"."""


def read_log(
    path: str | os.PathLike[str],
    metric: str | None = None,
    exit_code: int = 0,
    *,
    pattern: str | None = None,
    oom_patterns: Iterable[str] = (),
    framework: str | None = None,
) -> LogReading:
    """Judges a finished log as a trial would be judged.

    `metric` is the label of the figure. `pattern` replaces the search for the label by a regular
    expression with one group, and `oom_patterns` adds lines that mean out of memory.
    With `framework`, the log is read as that trainer's, and `metric` may be left out.
    """
    extra = (oom_patterns,) if isinstance(oom_patterns, str) else tuple(oom_patterns)
    style = find_framework(framework).log_style if framework else None
    outcome = judge_file(Path(path), LogFormat(metric or "", pattern, extra).in_style(style), exit_code)
    exhausted = "host" if outcome.exhausted == "killed" else outcome.exhausted
    return LogReading(
        outcome.status,
        outcome.metric,
        outcome.cause,
        outcome.readings,
        outcome.peak_memory_mib,
        outcome.fault,
        exhausted,
    )
