"""What one trial showed."""

from dataclasses import dataclass
from typing import Any

STATUSES = ("ok", "oom", "error", "timeout", "no_metric")


@dataclass(frozen=True)
class Outcome:
    status: str
    metric: float | None = None
    """Finite if the status is ok, and otherwise None."""
    cause: str | None = None
    """The root-cause line of a failure."""
    log: str | None = None
    """The file in the trial's folder that shows the cause or the metric."""
    readings: int = 0
    noise: float | None = None
    """Standard error of the metric, as a share of it. None with too few readings."""
    time_unit: str | None = None
    """Of the metric, where the log writes one after each reading."""
    step_time_s: float | None = None
    peak_memory_mib: float | None = None
    memory_source: str | None = None
    """"nvml" (whole device), "rss" (resident memory of a rank) or "trainer" (its own report)."""
    exhausted: str | None = None
    """For oom: "gpu" or "host" memory, or "killed" for a SIGKILL that we did not send."""
    duration_s: float = 0.0
    stopped: str | None = None
    """Why we ended the trainer: "time_limit", "stall", "steady" or "slow"."""
    fault: bool = False
    """The machine failed, not the layout: nothing is learned, and the layout may be tried again."""


@dataclass(frozen=True)
class TrialResult:
    job_id: int
    name: str
    candidate: dict[str, Any]
    acc_steps: int
    global_batch_size: int
    num_gpus: int
    outcome: Outcome
    role: str = "layout"
    repeat_of: int | None = None
    """The job_id of the trial that this one measures again."""
    tool_memory_mib: int | None = None
    """What the job's memory_estimation_tool said."""
    predicted_metric: float | None = None
    predicted_memory_mib: float | None = None
