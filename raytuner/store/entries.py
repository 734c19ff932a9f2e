"""The entries of the journal, as docs/results.md describes them. A key may be added, but never changed or removed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from raytuner.core.axis import Axis
from raytuner.core.axis_table import AXIS_BY_NAME
from raytuner.core.candidate import COLUMNS_OF_ROLE, Candidate
from raytuner.core.cluster import Cluster
from raytuner.core.values import parse_custom_value
from raytuner.model.description import Model
from raytuner.results.measurement import LONG_KINDS, Kind, Measurement, Outcome, Prediction, ShortStep, Trial

Fingerprint = dict[str, str]
"""A digest for each part, under the name by which a message speaks of that part."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def cluster_facts(cluster: dict[str, Any]) -> dict[str, Any]:
    memory_gib = cluster["gpu_memory_gib"]
    return {
        "GPU model": cluster["gpu_name"],
        # In whole GiB, as drivers differ a little in what they report.
        "GPU memory": memory_gib and round(memory_gib),
        "node count": cluster["nodes"],
        "GPU count": cluster["nodes"] * cluster["gpus_per_node"],
    }


def cluster_fingerprint(cluster: dict[str, Any]) -> Fingerprint:
    return {part: digest(fact) for part, fact in cluster_facts(cluster).items()}


def differences(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """Parts that a later release added are not compared."""
    return [part for part, value in stored.items() if current.get(part, value) != value]


@dataclass(frozen=True)
class ConversionEntry:
    """What dp_estimation needs to predict a large cluster's speed from that of one replica."""

    metric: str
    bandwidths_gb_s: list[float]
    """Empty if the job names no step time."""
    gradients_gb: float
    """Paddle's measure of one step's communication: billions of parameters times 4, or 6 with amp."""
    tokens_per_sample: int | None
    """None under need_unify, which leaves the metric's unit alone."""


@dataclass(frozen=True)
class RunEntry:
    """The context of the results, and what is needed to rank them. Each run over the folder appends its own."""

    metric: str
    maximize: bool
    cluster: dict[str, Any]
    strategy: str
    candidates: int
    memory_limit_mib: float | None = None
    """The most that the winner may use."""
    conversion: ConversionEntry | None = None
    step_time_label: str | None = None
    current_layout: dict[str, Any] | None = None
    imported: str | None = None
    """The digest of a history CSV whose results were taken over."""
    outside_space: list[int] = field(default_factory=list)
    """Trials of layouts that the job no longer allows. They are kept, but not ranked."""
    forgotten: list[int] = field(default_factory=list)
    """Failed trials that are to be tried again."""
    metric_unit: str | None = None
    model_cfg: dict[str, Any] | None = None
    """The job's keys of that name. Not every journal has them."""
    metric_per: str = "step"
    is_per_in_doubt: bool = False
    space: str | None = None
    """A digest of the keys that decide which layouts are searched."""
    training_tokens: float | None = None
    gpu_hour_price: float | None = None
    earlier_results: list[str] = field(default_factory=list)
    """What was said of each source of earlier results."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Each speed setting that was searched, with its reference value."""
    allow_numerics: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TrialEntry:
    job_id: int
    name: str
    candidate: dict[str, Any]
    acc_steps: int
    global_batch_size: int
    num_gpus: int
    outcome: Outcome
    role: str = "layout"
    repeat_of: int | None = None
    tool_memory_mib: int | None = None
    predicted_metric: float | None = None
    predicted_memory_mib: float | None = None
    long_run: Literal["recheck", "confirm"] | None = None
    """Which kind of longer run this is, if it repeats an earlier trial as one."""
    short_step: ShortStep | None = None
    """The outcome's metric is then that of the short steps."""

    @classmethod
    def of(cls, measurement: Measurement) -> "TrialEntry":
        trial, layout = measurement.trial, measurement.layout
        return cls(
            trial.number,
            trial.name,
            layout.as_dict(),
            layout.gradient_accumulation_steps,
            layout.global_batch_size,
            layout.num_gpus,
            measurement.outcome,
            layout.role,
            trial.repeat_of,
            tool_memory_mib=trial.prediction.tool_memory_mib,
            predicted_metric=trial.prediction.metric,
            predicted_memory_mib=trial.prediction.memory_mib,
            long_run=cast(Any, trial.kind.value) if trial.kind in LONG_KINDS else None,
            short_step=trial.short_step,
        )

    def layout(self, reference_settings: Mapping[str, Any] = {}) -> Candidate:
        """Raises ValueError if it is damaged. Without the job, refined ops are taken for custom axes."""
        role_columns = COLUMNS_OF_ROLE.get(self.role, ())
        values = {name: value for name, value in self.candidate.items() if name in role_columns and name != "num_gpus"}
        custom = []
        for name, value in self.candidate.items():
            axis = AXIS_BY_NAME.get(name)
            if axis and not (axis.yields_its_name and not self._is_own_value(axis, value)):
                values |= {} if value is None else {name: axis.kind.parse(value)}
            elif name not in (*role_columns, *reference_settings):
                custom.append((name, parse_custom_value(value)))
        values |= {"global_batch_size": self.global_batch_size, "role": self.role}
        reference = tuple((name, parse_custom_value(value)) for name, value in reference_settings.items())
        stored = ((name, parse_custom_value(self.candidate.get(name, value))) for name, value in reference)
        changed = tuple(each for each in stored if each not in reference)
        return Candidate(**values, custom=tuple(custom), changed_settings=changed, reference_settings=reference)

    def _is_own_value(self, axis: Axis, value: Any) -> bool:
        """Whether the built-in axis could have written this, and not only a custom axis of the same name."""
        if not axis.is_number:
            return value in axis.kind.choices
        return type(value) is int and value >= 0 and bool(value) == bool(self.candidate.get(axis.needs or ""))

    def trial(
        self,
        model: Model | None,
        cluster: Cluster,
        layout: Candidate | None = None,
        reference_settings: Mapping[str, Any] = {},
    ) -> Trial:
        """`layout` is the job's own spelling of the stored one, where the job is at hand."""
        layout = layout or replace(self.layout(reference_settings), nodes=self.candidate.get("nodes", cluster.nodes))
        kind = Kind(self.long_run or Kind.REPEAT) if self.repeat_of else Kind.of_role(self.role)
        prediction = Prediction(self.predicted_metric, self.predicted_memory_mib, self.tool_memory_mib)
        trial = Trial(layout, model, cluster.sized_for(layout), kind, self.job_id, self.name, self.repeat_of)
        return replace(trial, prediction=prediction, short_step=self.short_step)
