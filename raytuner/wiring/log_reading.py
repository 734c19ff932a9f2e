"""`read_log`: a finished log, judged as a trial's would be."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from raytuner.frameworks.registry import find_framework
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import judge_file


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
