"""The public `load_job`, `Search` and `read_log`."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytuner.build import JobParts, search_engine
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.frameworks.registry import BUILT_IN, find_framework, source_file
from raytuner.job.reader import read_keys, validate, warn_of_guesses
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import judge_file
from raytuner.results.measurement import STATUSES, Outcome
from raytuner.search.engine import SearchEngine
from raytuner.search.running_trial import RunningTrial, finish
from raytuner.search.told_layouts import Layout
from raytuner.search.trial_queue import TrialQueue

if TYPE_CHECKING:
    from optuna import Study

    from raytuner.estimate.estimator import Estimate


def load_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Job:
    """Reads a job from a JSON or YAML file, a ready-made job's name, or a mapping with the same keys.

    `overrides` replaces keys, as `--set` does: `{"nodes": 2, "model_cfg.num_layers": 8}`.
    Raises InputError for a bad job; warnings go to the `raytuner` logger.
    """
    keys, file = read_keys(source, overrides or {})
    job = validate(keys, file)
    if job.framework:
        job = validate(_with_framework(keys, job, file), file)
    elif job.uneven_pipeline:
        raise InputError(f"{file}: uneven_pipeline needs a framework that can split the layers unevenly")
    warn_of_guesses(job)
    if job.num_gpus and not job.gpus_per_node and job.num_gpus % (job.nodes or 1) == 0:
        job = job.model_copy(update={"gpus_per_node": job.num_gpus // (job.nodes or 1)})
    return job


def _with_framework(given: Mapping[str, Any], job: Job, file: JobFile) -> dict[str, Any]:
    """The user's keys, laid over the framework's defaults."""
    name = str(job.framework)
    try:
        framework = find_framework(name, job)
    except InputError as error:
        raise InputError(f"{file}: {str(error).removeprefix(f'{file}: ')}") from None
    if job.uneven_pipeline and not framework.has_uneven_pipeline:
        raise InputError(f"{file}: uneven_pipeline: {name} has no uneven pipeline stages; remove the key")
    keys = _laid_over(given, framework.defaults)
    if (style := framework.log_style) and job.metric_cfg.name in (None, style.metric, style.steps_metric):
        direction = "Maximize" if style.maximize else "Minimize"
        keys = _laid_over(keys, {"metric_cfg": {"name": style.metric, "OptimizationDirection": direction}})
    if adapter_file := source_file(name, job):
        # The path is made absolute, as trials run in another working directory.
        keys["framework"] = f"{adapter_file}:{name.rpartition(':')[2]}"
    elif name.lower() in BUILT_IN:
        keys["framework"] = name.lower()
    return keys


def _laid_over(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    keys = {**defaults, **given}
    for key in given.keys() & defaults.keys() - AXIS_BY_NAME.keys():
        if isinstance(given[key], Mapping) and isinstance(defaults[key], Mapping):
            keys[key] = _laid_over(given[key], defaults[key])
    return keys


class Search:
    """Chooses which layout to try next. It launches nothing, and needs neither Ray nor a command.

    search = raytuner.Search(job)
    while (trial := search.next_trial()) is not None:
        for seconds in train(trial.layout, trial.global_batch_size):
            trial.report(step_time_s=seconds)
            if trial.should_stop():
                break
        search.finish(trial)

    `ask` and `tell` are the simpler pair, which takes each result as exact and never repeats a layout.
    """

    def __init__(self, job: Job) -> None:
        self._parts = JobParts(job).with_gpus_detected()
        self._engine = search_engine(self._parts)
        self._queue: TrialQueue | None = None

    @property
    def job(self) -> Job:
        """The job, with what has been detected or probed filled in."""
        self._parts = self._parts.changed({"global_batch_size": self._engine.space.settings.global_batch_size})
        return self._parts.job

    @property
    def candidates(self) -> list[Candidate]:
        """All valid candidates, in grid order. While the batch size is being probed, the probes."""
        return self._engine.space.candidates

    @property
    def stop_reason(self) -> str | None:
        """Why the last `ask` or `next_trial` gave None. None if it gave one, or only waits for pending results."""
        return self._engine.ending.message if self._engine.ending else None

    @property
    def best(self) -> Candidate | None:
        """The candidate with the best result so far, or with the lowest peak if all are over the memory limit.

        Under rule_based, it is the one with the best estimate.
        """
        self._engine.take_results_from_study()
        if contenders := self._engine.history.contenders():
            return contenders[0].layout
        return self._engine.ranked_by_estimate()[0] if self._engine.settings.name == "rule_based" else None

    @property
    def study(self) -> "Study":
        """The Optuna study of the results. Under the default strategy, its sampler chooses what `ask` returns."""
        return self._engine.study()

    @property
    def confidence(self) -> dict[str, Any] | None:
        """How sure `best` is, as in best.json. Only the default search has this, and only after `finish`."""
        planner = self._queue and self._queue.planner
        return planner.confidence() if planner and self._engine.history.contenders() else None

    def next_trial(self) -> RunningTrial | None:
        """The next run, which may repeat a layout or shorten its steps. None while it waits, and once it has ended."""
        self._engine.take_results_from_study()
        orders = (queue := queue_of(self)).next_attempt()
        self._engine.ending = None if orders or queue.running else queue.ending
        return RunningTrial(queue, orders, self._parts.log_format.averaging) if orders else None

    def finish(
        self,
        trial: RunningTrial,
        status: str = "ok",
        peak_memory_mib: float | None = None,
        duration_s: float | None = None,
    ) -> None:
        """`status` is as for `tell`, or `fault` if the machine failed. `duration_s` includes the launch."""
        if status not in (*STATUSES, "fault"):
            raise InputError(f"status must be one of {', '.join(STATUSES)} or fault, got {status!r}")
        given = {"peak_memory_mib": peak_memory_mib, "duration_s": duration_s}
        peak_mib, seconds = (max(_finite(name, value) or 0, 0) or None for name, value in given.items())
        finish(queue_of(self), trial, status, peak_mib, seconds)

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


def queue_of(search: Search) -> TrialQueue:
    """The search's one trial loop, which its first use begins."""
    parts = parts_of(search)
    queue = search._queue or TrialQueue(engine_of(search), parts.limits, may_shorten=parts.batch_reaches_trainer)  # noqa: SLF001
    search._queue = queue  # noqa: SLF001
    return queue


def parts_of(search: Search) -> JobParts:
    return search._parts  # noqa: SLF001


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
    """How many steps gave a logged value of the metric."""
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

    `metric` is the label of the metric. `pattern` replaces the search for the label by a regular
    expression with one group, and `oom_patterns` adds lines that mean out of memory.
    With `framework`, the log is read as that trainer's, and `metric` may be left out.
    """
    extra = (oom_patterns,) if isinstance(oom_patterns, str) else tuple(oom_patterns)
    style = find_framework(framework).log_style if framework else None
    outcome = judge_file(Path(path), LogFormat(metric or "", pattern, extra).in_style(style), exit_code)
    exhausted = "host" if outcome.exhausted == "killed" else outcome.exhausted
    found = (outcome.status, outcome.metric, outcome.cause, outcome.readings, outcome.peak_memory_mib)
    return LogReading(*found, outcome.fault, exhausted)
