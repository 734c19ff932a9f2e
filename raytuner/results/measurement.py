"""A trial with the context in which it runs, and what was measured in it."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from raytuner.core.candidate import Candidate, identity
from raytuner.core.cluster import Cluster
from raytuner.model.description import Model
from raytuner.results.metric import Metric

STATUSES = ("ok", "oom", "error", "timeout", "no_metric")
FIRST_STEPS_KEPT = 10
DISAGREEMENT = 0.08
"""Two runs of one layout that differ by more than this share did not measure the same thing."""


class Kind(StrEnum):
    """Why a layout was measured. That decides whether the result uses the budget, and whether it may win."""

    SEARCH = "search"
    REPEAT = "repeat"
    """A leading layout, measured again to settle the ranking."""
    RECHECK = "recheck"
    """Another run of a layout that crashed, or that may be better than it seemed."""
    CONFIRM = "confirm"
    """A longer run of the winner, which shows whether it fades or runs out of memory."""
    PROBE = "probe"
    """Only finds a global batch size."""
    REPLICA = "replica"
    """One data-parallel replica, which stands in for a layout of a larger cluster."""
    TWIN = "twin"
    """A sharded replica, which only shows what overlapping the communication gains."""
    UNLISTED = "unlisted"
    """Measured on this cluster with this batch size, but not in the job's space. It is charged, but cannot win."""
    EARLIER = "earlier"
    """Measured on another cluster or with another batch size. It only informs the estimates."""
    REHEARSAL = "rehearsal"
    """One rank that ran alone. It only informs the estimate of memory."""

    @classmethod
    def of_role(cls, role: str) -> "Kind":
        return cls.SEARCH if role == "layout" else cls(role)


class StopReason(StrEnum):
    """Why raytuner ended a trainer. The journal stores these values."""

    TIME_LIMIT = "time_limit"
    STALL = "stall"
    HUNG_AT_EXIT = "hung_at_exit"
    NOT_FINITE = "not_finite"
    WRONG_RANKS = "wrong_ranks"
    """The command started more or fewer trainers than the trial has GPUs."""
    REFUSED_WRITE = "refused_write"
    UNOBSERVED = "unobserved"
    """The job relies on the observer, and its trainer is none that the observer can see."""
    WRONG_BATCH = "wrong_batch"
    """It ran well, but on another global batch. This is decided from all trials, and so is never stored."""
    STEADY = "steady"
    SLOW = "slow"
    ENOUGH = "enough"


class EndReason(StrEnum):
    """Why a search ended. The journal stores these values."""

    CONVERGED = "converged"
    EXHAUSTED = "exhausted"
    TRIAL_LIMIT = "trial_limit"
    TIME_LIMIT = "time_limit"
    GPU_HOURS = "gpu_hours"
    FAILURES = "failures"
    ESTIMATE_ONLY = "estimate_only"


class Ending(NamedTuple):
    reason: EndReason
    message: str


LONG_KINDS = (Kind.RECHECK, Kind.CONFIRM)
KINDS_FROM_ELSEWHERE = (Kind.EARLIER, Kind.REHEARSAL)


class Prediction(NamedTuple):
    """What was expected before a trial ran."""

    metric: float | None = None
    memory_mib: float | None = None
    tool_memory_mib: int | None = None
    """What the job's memory_estimation_tool said."""


@dataclass(frozen=True)
class ShortStep:
    """A step with fewer micro-batches than the real training's. The journal stores these fields."""

    global_batch_size: int
    time_factor: float
    """How many times as long a full step should take."""
    doubt: float
    """How much of that factor's logarithm rests on the estimate of the once-per-step work."""


@dataclass(frozen=True)
class Trial:
    layout: Candidate
    model: Model | None
    """None only for a result from a journal that does not record its model."""
    cluster: Cluster
    kind: Kind
    number: int = 0
    """Its place in a run, which the output files call job_id."""
    name: str = ""
    """Of its folder. Empty for a result that did not come from this run's trials."""
    repeat_of: int | None = None
    """The number of the trial that this one measures again."""
    prediction: Prediction = Prediction()
    reason: str = ""
    """Why this layout was chosen. It is shown while the trial runs, and is not stored."""
    short_step: ShortStep | None = None

    @property
    def launched_layout(self) -> Candidate:
        """With the batch that the trainer is given."""
        short = self.short_step
        return replace(self.layout, global_batch_size=short.global_batch_size) if short else self.layout


@dataclass(frozen=True)
class Outcome:
    """What the logs and the GPUs showed, in the trainer's own terms. The journal stores these fields."""

    status: str
    metric: float | None = None
    """Finite if the status is ok, and otherwise None."""
    cause: str | None = None
    """The root-cause line of a failure."""
    log: str | None = None
    """The file in the trial's folder that shows the cause or the metric."""
    readings: int = 0
    noise: float | None = None
    """Standard error of the metric, as a share of it. None with too few logged values."""
    time_unit: str | None = None
    """Of the metric, where the log writes one after each logged value."""
    step_time_s: float | None = None
    """The value that search_algo.conversion.step_time names in the log."""
    peak_memory_mib: float | None = None
    memory_source: str | None = None
    """"nvml" (whole device), "rss" (resident memory of a rank) or "trainer" (its own report)."""
    exhausted: str | None = None
    """For oom: "gpu" or "host" memory, or "killed" for a SIGKILL that we did not send."""
    duration_s: float = 0.0
    stopped: StopReason | None = None
    fault: bool = False
    """The machine failed, not the layout: nothing is learned, and the layout may be tried again."""
    steps: int = 0
    """The optimizer steps that the logged values cover."""
    settled_readings: int | None = None
    """How many logged values the metric is the mean of, after the warm-up. None for a result from elsewhere."""
    trend: float = 0.0
    """How much slower the steps were at the end than just after the warm-up, as a share. 0 if they were alike."""
    is_moving: bool = False
    """The metric had not settled when the trial ended."""
    has_recent_pause: bool = False
    """A single pause was left out of the metric, too near the end to tell whether it recurs."""
    measured_by: str | None = None
    """Where the metric came from: "log" or "observer"."""
    observed: dict[str, Any] | None = None
    """What the observer saw of the steps."""
    tried_to_change: tuple[str, ...] = ()
    """The user's paths that the trial would have changed without isolation."""
    has_recurring_pause: bool = False
    memory_growth_mib: float = 0.0
    """For each step, if the peak was still growing when the trial ended."""
    first_steps: tuple[tuple[float | None, float | None, str | None], ...] = ()
    """The loss, the gradient norm and a digest of the random generators' state, for each of the first steps."""
    planned_steps: int = 0
    """How many steps the trainer was told to make."""


@dataclass(frozen=True)
class Measurement:
    """A trial with its outcome. Make one with `measure`."""

    trial: Trial
    outcome: Outcome
    metric: float | None
    """The outcome's metric. One that counts micro-batches has been converted to count optimizer steps, and one of
    short steps to what full steps should give."""
    seconds_per_step: float | None
    """The metric, converted with the trial's own batch, model and GPUs. None if its unit is unknown."""
    overruled_outcome: Outcome | None = None
    """The outcome as it ran, if the other trials have since shown it to be a failure."""

    @property
    def as_run(self) -> Outcome:
        return self.overruled_outcome or self.outcome

    @property
    def layout(self) -> Candidate:
        return self.trial.layout

    @cached_property
    def layout_identity(self) -> tuple[Any, ...]:
        return identity(self.layout)

    @property
    def status(self) -> str:
        return self.outcome.status

    @property
    def is_timed(self) -> bool:
        """False for a result that was told, and for a metric that never varied, which must have been computed."""
        return self.outcome.settled_readings is not None and self.outcome.noise != 0

    @property
    def launched_step_s(self) -> float | None:
        short = self.trial.short_step
        return self.seconds_per_step and self.seconds_per_step / (short.time_factor if short else 1)

    @property
    def gpu_peak_mib(self) -> float | None:
        """None where only a process's resident memory was measured, which says nothing about a GPU's."""
        return self.outcome.peak_memory_mib if self.outcome.memory_source != "rss" else None

    @property
    def is_evidence(self) -> bool:
        """Whether the search may learn from it. A machine's fault, or its host's memory, is not the layout's doing."""
        outcome = self.outcome
        # On logical GPUs the host's memory is all there is, so a failed allocation does count there.
        is_host_oom = outcome.exhausted == "killed" or (
            outcome.exhausted == "host" and outcome.memory_source in ("nvml", None)
        )
        # A probe that fails for any want of memory has still found a batch that is too large.
        return not outcome.fault and (not is_host_oom or self.trial.kind == Kind.PROBE)


def measure(trial: Trial, outcome: Outcome, metric: Metric) -> Measurement:
    value = metric.per_optimizer_step(outcome.metric, trial.launched_layout)
    metric = metric.in_time_unit(outcome.time_unit)
    if value is not None and (short := trial.short_step):
        value = metric.scaled(value, trial.layout.global_batch_size / short.global_batch_size, short.time_factor)
    return Measurement(trial, outcome, value, metric.seconds_per_step(value, trial.layout, trial.model))
