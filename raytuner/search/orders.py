"""What one trial is to be, as one value from the queue that decides it to the actor that runs it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from raytuner.core.candidate import Candidate
from raytuner.job.settings import Limits, SpaceSettings
from raytuner.results.history import Standing
from raytuner.results.measurement import Kind, Outcome, ShortStep, Trial
from raytuner.space.given_layouts import candidate_from_values

_KEY = "trial"
_SENT_AS_THEY_ARE = ("time_limit_s", "start_stall_s", "long_run_steps", "faults_so_far", "time_unit")


class Plan(NamedTuple):
    """A run that has been decided on, but has no number yet."""

    layout: Candidate
    kind: Kind
    repeat_of: int | None = None
    reason: str | None = None
    """For the user."""
    short_step: ShortStep | None = None
    long_run_steps: int | None = None

    @classmethod
    def again(cls, standing: Standing, kind: Kind, reason: str | None = None) -> "Plan":
        return cls(standing.layout, kind, standing.first.trial.number, reason)


@dataclass(frozen=True)
class TrialOrders:
    trial: Trial
    """The layout with its batch, and the kind, which says why it is run."""
    time_limit_s: float
    start_stall_s: float
    """How long the trial may be silent before it first logs its metric."""
    long_run_steps: int | None = None
    """Set for a trial that is to run this long, and is not to be stopped earlier."""
    time_unit: str | None = None
    """What to convert logged times to, so that all trials agree."""
    faults_so_far: int = 0
    """In the whole search. After each, trials are placed afresh."""
    attempt: int = 1
    """How many times the trial has been started, with this one."""

    @property
    def is_from_the_queue(self) -> bool:
        """Any other searcher gives the axes alone, and perhaps an invalid mix of them."""
        return self.trial.number > 0

    def as_config(self) -> dict[str, Any]:
        """Tune hands a config to its loggers too, so it holds only plain values."""
        trial = self.trial
        own = {"name": trial.name, "number": trial.number, "kind": trial.kind.value}
        own |= {"global_batch_size": trial.layout.global_batch_size}
        values = trial.layout.as_dict()
        if trial.short_step:
            own |= {"full_batch_size": own["global_batch_size"], "short_step": asdict(trial.short_step)}
            values["global_batch_size"] = own["global_batch_size"] = trial.short_step.global_batch_size
        return values | {_KEY: own | {name: getattr(self, name) for name in _SENT_AS_THEY_ARE}}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], space: SpaceSettings, limits: Limits) -> Self:
        own = config.get(_KEY) or {}
        # The job does not know a batch size that was probed.
        batch = own.get("global_batch_size", space.global_batch_size)
        layout = candidate_from_values(space, {"global_batch_size": batch, **config})
        layout = replace(layout, global_batch_size=own.get("full_batch_size", layout.global_batch_size))
        kind, cluster = Kind(own.get("kind", Kind.SEARCH)), space.cluster.sized_for(layout)
        trial = Trial(layout, space.model, cluster, kind, own.get("number", 0), own.get("name", ""))
        trial = replace(trial, short_step=ShortStep(**own["short_step"])) if "short_step" in own else trial
        usual: dict[str, Any] = {"time_limit_s": limits.trial_s, "start_stall_s": limits.stall_s}
        return cls(trial, **usual | {name: own[name] for name in _SENT_AS_THEY_ARE if name in own})


@dataclass(frozen=True)
class TrialProgress:
    so_far: Outcome
    """The verdict if the trial ended now."""
    latest_reading: float | None
    silent_s: float
    last_line: str
