"""What an adapter says about its trainer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from raytuner.frameworks.invocation import Invocation
from raytuner.space.candidate import Candidate

TRIAL_STEPS = 20
"""The metric is the mean of the last ten."""


@dataclass(frozen=True)
class Constraint:
    """A rule of the trainer. In the candidate that `holds` gets, an axis that the job does not use may be None."""

    name: str
    reason: str
    holds: Callable[[Candidate], bool]
    level: str = "candidate"
    """Optional, for speed: the last axis in grid order that `holds` reads. It then sees no later one."""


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


class Framework:
    """The adapter for one trainer. It is made without arguments and keeps no state."""

    axes: ClassVar[dict[str, Any]] = {}
    """Each axis that the trainer has, with the selector that searches it fully. A list bars all other values."""
    example_command: ClassVar[str] = ""
    log_style: ClassVar[LogStyle | None] = None
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Job keys for a job that leaves them out."""
    waived_rules: ClassVar[tuple[str, ...]] = ()
    """The built-in rules that this trainer does not have."""
    has_uneven_pipeline: ClassVar[bool] = False
    uses_paddle_launcher: ClassVar[bool] = False

    def constraints(self, call: Invocation) -> Iterable[Constraint]:
        """The trainer's own rules. `call` is the command as the user wrote it."""
        return ()

    def configure(self, call: Invocation, layout: Candidate) -> None:
        """Puts the layout into the command, for a trial and for the real training alike.

        In `layout`, no degree is None, and the stage is 0 exactly when the sharding degree is 1.
        `use_recompute` and `sequence_parallel` are None where the job leaves them to the user's command.
        """
        raise NotImplementedError

    def shorten(self, call: Invocation, layout: Candidate) -> None:
        """Makes the configured command a trial: a few logged steps that touch none of the user's output."""
