"""What to look for in a log: as a framework describes its trainer's, and as one job asks for it."""

from dataclasses import dataclass, field, replace

from raytuner.logs.averaging import Averaging
from raytuner.logs.logged_values import RateReader, ValueReader
from raytuner.results.metric import is_rate_name


@dataclass(frozen=True)
class LogStyle:
    """How to read the trainer's log. Each pattern is a regular expression with a group round the number."""

    metric: str
    maximize: bool = True
    metric_pattern: str | None = None
    """Replaces the search for the label."""
    step_pattern: str | None = None
    """Finds the step in a line with the metric, where several ranks print each step. Only the first counts."""
    totals: tuple[str, str] | None = None
    """The labels of a running count and of the seconds so far. The metric is then the rate between lines."""
    steps_metric: str | None = None
    """With `totals`: the name under which a job asks for such lines per second instead."""
    memory_pattern: str | None = None
    memory_unit_mib: float = 1
    unit: str | None = None
    """Such as `tokens/s/gpu`, `samples/s` or `ms`, where the metric's name does not tell."""
    is_observed: bool = False
    """The trainer prints no speed. The metric is then the samples per second, as the observer times them."""


@dataclass(frozen=True)
class LogFormat:
    metric: str
    metric_pattern: str | None = None
    oom_patterns: tuple[str, ...] = ()
    builtin_oom_patterns: bool = True
    step_time: str | None = None
    """The label of the seconds per step."""
    style: LogStyle | None = None
    time_unit: str | None = None
    """What to convert logged values such as `950ms` and `1.05s` to. Default: the first one's unit."""
    given_averaging: Averaging | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """Values to hide wherever a line of the log is quoted."""
    is_live: bool = False
    """Each line is read as soon as it is printed, so the time of its arrival means something."""
    is_observed: bool = False
    """The metric is not in the log, but comes from the observer's step times."""
    is_fenced: bool = False
    """The kernel refuses the command's writes outside its own folders."""

    @property
    def averaging(self) -> Averaging:
        """Without a job to say so, the framework or else the metric's name tells whether it is a rate."""
        if self.given_averaging:
            return self.given_averaging
        is_styled = self.style and self.metric == self.style.metric
        return Averaging(self.style.maximize if self.style and is_styled else is_rate_name(self.metric))

    def in_style(self, style: LogStyle | None) -> "LogFormat":
        """Read as a framework's log. The metric's name may be left to the style."""
        return replace(self, metric=self.metric or style.metric, style=style) if style else self

    def metric_reader(self) -> ValueReader | RateReader:
        style = self.style
        if style is None or self.metric_pattern or self.metric not in (style.metric, style.steps_metric):
            return ValueReader(self.metric, self.metric_pattern, self.time_unit)
        if style.totals:
            return RateReader(*style.totals, counts_lines=self.metric == style.steps_metric, has_clock=self.is_live)
        return ValueReader(self.metric, style.metric_pattern)
