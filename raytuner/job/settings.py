"""The small, frozen values that a job is split into. Each part of raytuner takes only those that it needs."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from raytuner.core.axis import Axis, Selector
from raytuner.core.axis_table import AXES_IN_COLUMN_ORDER
from raytuner.core.cluster import Cluster
from raytuner.core.errors import InputError
from raytuner.core.speed_setting import Option, Setting
from raytuner.model.description import Model
from raytuner.model.keys import ModelKeys, model_of
from raytuner.model.traits import TrainerTraits

_LONG_RUN_S = 60


@dataclass(frozen=True)
class JobFile:
    """The file that a job came from. As text, it is what messages about the job begin with."""

    path: Path | None = None

    def __str__(self) -> str:
        return str(self.path or "job")

    def path_choices(self, name: str) -> list[Path]:
        """A path is tried beside the job file, and then in the working directory."""
        path = Path(name).expanduser() if name.startswith("~/") else Path(name)
        folders = [self.path.absolute().parent] if self.path else []
        return [folder / path for folder in (*folders, Path.cwd())]

    def find(self, key: str, name: str) -> Path:
        """The existing file or folder that the job's `key` names."""
        choices = self.path_choices(name)
        if found := next(filter(os.path.exists, choices), None):
            return found
        tried = " and ".join(dict.fromkeys(str(path) for path in choices))
        raise InputError(f"{self}: {key}: {name!r} does not exist; tried {tried}")

    def output_path(self, name: str) -> Path:
        """A file that may not exist yet is taken from where it is found, or else put in the working directory."""
        choices = self.path_choices(name)
        return next(filter(os.path.exists, choices), choices[-1])


@dataclass(frozen=True)
class CustomAxis:
    """An axis of the user's own."""

    values: tuple[Any, ...]
    is_fastest_first: bool = False

    @cached_property
    def typed_values(self) -> set[tuple[type, Any]]:
        return {(type(value), value) for value in self.values}

    @cached_property
    def spellings(self) -> dict[str, Any]:
        """Each value under the texts that stand for it. Exact spellings win over loose ones."""
        loose = {str(value).strip().lower(): value for value in self.values}
        as_json = {json.dumps(value): value for value in self.values}
        return loose | as_json | {value: value for value in self.values if isinstance(value, str)}


@dataclass(frozen=True)
class AxisSettings:
    selectors: Mapping[str, Selector]
    """For each row of the axis table."""
    custom: Mapping[str, CustomAxis]
    refined_ops: tuple[str, ...]
    unsearched: Mapping[str, Any]
    """What the trainer really does in the layouts that leave an axis blank."""
    is_fastest_first: bool
    """The grid starts with the layouts that should be fastest, instead of those that should be smallest."""
    has_pins: bool
    layer_count: int
    """Of the model. The axis recompute_layers counts in these."""
    speed_settings: tuple[Setting, ...] = ()

    @property
    def names(self) -> list[str]:
        built_in = [axis.name for axis in AXES_IN_COLUMN_ORDER if self.has(axis)]
        return [*built_in, *self.custom, *self.refined_ops, *dict(self.reference_settings)]

    @cached_property
    def reference_settings(self) -> tuple[tuple[str, Any], ...]:
        return tuple((setting.name, setting.reference.value) for setting in self.speed_settings)

    def has(self, axis: Axis) -> bool:
        """Whether the axis's name stands for the built-in axis in this job."""
        return not axis.yields_its_name or bool(self.selectors[axis.name])

    @property
    def first_custom_values(self) -> dict[str, Any]:
        return {name: axis.values[0] for name, axis in self.custom.items()}


@dataclass(frozen=True)
class SpaceSettings:
    """All that decides which layouts are valid, apart from the rules of a framework."""

    file: JobFile
    model_keys: ModelKeys
    implied_keys: Mapping[str, Any]
    """The keys of model_cfg that the job leaves out, and that its command or its GPU settles."""
    trainer: TrainerTraits
    cluster: Cluster
    axes: AxisSettings
    global_batch_size: int | None
    """None while it is still to be probed for."""
    constraints: tuple[str, ...]
    caps_mp: bool
    caps_pp: bool
    allows_uneven_pipeline: bool
    is_narrowed: bool
    """The job's narrow_auto."""
    layouts_csv: str | None
    current_layout: Mapping[str, Any]

    @cached_property
    def model(self) -> Model:
        return self.model_with(self.model_keys)

    def model_with(self, keys: ModelKeys) -> Model:
        """As this job's command would train it."""
        implied = {key: value for key, value in self.implied_keys.items() if key not in keys.model_fields_set}
        return replace(model_of(keys.model_copy(update=implied)), trainer=self.trainer)

    @property
    def interleaves_unevenly(self) -> bool:
        return self.allows_uneven_pipeline and self.trainer.lightens_end_stages


@dataclass(frozen=True)
class Isolation:
    is_required: bool = False
    writable: tuple[str, ...] = ()
    """The job's, and the caches that its command names. They are relative to the command's working directory."""
    starts_containers: bool = False
    is_by_engine: bool = False
    """Docker's or Podman's read-only mounts take the place of the fence."""


@dataclass(frozen=True)
class StrategySettings:
    name: str
    sampler: Any
    """The name of a built-in sampler, or an Optuna sampler of the user's."""
    seed: int
    stops_when_converged: bool
    prunes_slower: bool


@dataclass(frozen=True)
class Limits:
    trials: int
    winner_memory_mib: float | None
    trial_s: float
    first_trial_s: float
    stall_s: float
    search_s: float | None
    gpu_wait_s: float
    retries: int
    repeats: int
    confirm_steps: int
    """0 if the winner is not to be confirmed."""
    long_run_steps: range
    """The lengths that a longer run may have."""
    is_confirm_length_given: bool
    trial_steps: int
    gpu_hours: float | None
    allows_short_steps: bool
    is_length_set: bool
    """Whether the trainer is told how many steps to run, and so can be told to run longer."""
    first_stall_s: float
    """The first trial may build or download for this long in silence, before its first logged value."""
    concurrent_trials: int | None
    cluster_may_grow: bool | None
    stops_trials_early: bool
    ambiguous_batch: str | None = None

    def steps_of_long_run(self, step_s: float | None, confirms: bool = True) -> int:
        fewest, most = self.long_run_steps[0], self.long_run_steps[-1]
        if not step_s or (confirms and self.is_confirm_length_given):
            return most
        return min(max(math.ceil(_LONG_RUN_S / step_s), fewest), most)


class LeftOut(NamedTuple):
    setting: Setting
    option: Option
    remedy: str


class ChosenSettings(NamedTuple):
    searched: tuple[Setting, ...] = ()
    """Each has its reference first, and then the options to try."""
    left_out: tuple[LeftOut, ...] = ()
