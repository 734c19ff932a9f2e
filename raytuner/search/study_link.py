"""The Optuna study of a search: layouts as its parameters, and measurements as its trials."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from raytuner.core.candidate import Candidate
from raytuner.core.errors import logger
from raytuner.results.history import Objective
from raytuner.results.measurement import LONG_KINDS, STATUSES, Kind, Measurement, Outcome
from raytuner.search.told_layouts import trial_of
from raytuner.space.space import Space

# Optuna's samplers pass over failed trials, but steer away from pruned ones, as they should after an out-of-memory.
_STATES = {"ok": TrialState.COMPLETE, "oom": TrialState.PRUNED}
_CONTEXT = ("global_batch_size", "nodes")
"""Kept with each trial, so that one which is copied to another search's study is not taken for that search's own."""
OVERRULES = "overrules_earlier_trials"
"""Marks a longer run whose result takes the place of the earlier ones of its layout."""
_VOID = "void"
"""The status of a trial from which nothing is learned."""


class LayoutParameters:
    """Each axis as a categorical parameter. Not every mix of their values is a valid layout."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.choices = {name: [*map(_as_parameter, values)] for name, values in space.values_by_axis.items()}
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in self.choices.items()
        }
        self._indices: dict[str, int | None] = {}

    def take_new_variants(self) -> None:
        self._indices = {key: index for key, index in self._indices.items() if index is not None}
        vars(self).pop("choice_numbers", None)

    def of(self, candidate: Candidate) -> dict[str, Any]:
        return {name: _as_parameter(value) for name, value in candidate.as_dict().items()}

    def cells_of(self, trial: FrozenTrial) -> dict[str, Any] | None:
        """The trial's layout with its context. None if it leaves out an axis that the job varies."""
        fixed = {name: values[0] for name, values in self.choices.items() if len(values) == 1}
        context = {name: trial.user_attrs[name] for name in _CONTEXT if name in trial.user_attrs}
        cells = fixed | context | trial.params
        return cells if cells.keys() >= self.choices.keys() else None

    def index_of(self, parameters: Mapping[str, Any] | None) -> int | None:
        """The layout's position in the space, if the parameters describe a valid one."""
        if parameters is None:
            return None
        if (key := repr(parameters)) not in self._indices:
            try:
                trial = trial_of(self.space, parameters)
                self._indices[key] = None if trial.kind == Kind.EARLIER else self.space.index_of(trial.layout)
            except ValueError:
                self._indices[key] = None
        return self._indices[key]

    @cached_property
    def choice_numbers(self) -> dict[str, np.ndarray]:
        """For each parameter, the position of every candidate's value among its choices."""
        numbers = {name: {v: i for i, v in enumerate(values)} for name, values in self.space.values_by_axis.items()}
        layouts = (*self.space.candidates, *self.space.variants)
        rows = [[numbers[name][value] for name, value in c.as_dict().items()] for c in layouts]
        return dict(zip(numbers, np.array(rows).T))


def _as_parameter(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def outcome_of(trial: FrozenTrial) -> Outcome | None:
    """What a finished trial of the study showed. None if nothing is to be learned from it."""
    by_state = next((status for status, state in _STATES.items() if state == trial.state), "error")
    status = trial.user_attrs.get("status", by_state)
    if status not in STATUSES:
        return None
    if status == "ok" and (trial.value is None or not math.isfinite(trial.value)):
        status = "no_metric"
    return Outcome(
        status, trial.value if status == "ok" else None, peak_memory_mib=trial.user_attrs.get("peak_memory_mib")
    )


class StudyLink:
    """Writes a search's results to its study, and finds the results that the user has put there."""

    def __init__(self, space: Space, objective: Objective) -> None:
        self.parameters = LayoutParameters(space)
        self._memory_limit_mib = objective.memory_limit_mib
        self._running: dict[int, optuna.Trial] = {}
        """By the layout's position in the space."""
        self._accounted: set[int] = set()
        """The numbers of the finished trials that the search knows of."""
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        direction = StudyDirection.MAXIMIZE if objective.metric.maximize else StudyDirection.MINIMIZE
        self.study = optuna.create_study(direction=direction, study_name=str(space.settings.file))
        optuna.logging.set_verbosity(verbosity)

    def has_enqueued_trials(self) -> bool:
        return bool(self.study.get_trials(deepcopy=False, states=[TrialState.WAITING]))

    def ask(self, eligible: np.ndarray) -> int | None:
        """Starts a trial of the study. None if it was an enqueued one that cannot run."""
        was_enqueued, trial = self.has_enqueued_trials(), self.study.ask()
        try:
            parameters = {name: trial.suggest_categorical(name, v) for name, v in self.parameters.choices.items()}
            index = self.parameters.index_of(parameters)
        except ValueError:
            # Optuna raises this for an enqueued value that is none of the choices. Any other is the sampler's own.
            if not was_enqueued:
                self._void(trial)
                raise
            index = None
        if index is None or not eligible[index]:
            logger.warning("trial %d of the study is passed over, as no valid, untried layout matches it", trial.number)
            self._void(trial)
            return None
        self._running[index] = trial
        return index

    def publish(self, index: int, measurement: Measurement) -> None:
        if not measurement.is_evidence:
            self.abandon(index)
            return
        state, peak_mib = _STATES.get(measurement.status, TrialState.FAIL), measurement.gpu_peak_mib
        attributes: dict[str, Any] = {"status": measurement.status, "peak_memory_mib": peak_mib}
        attributes |= {name: getattr(measurement.layout, name) for name in _CONTEXT}
        if measurement.trial.short_step:
            attributes["is_scaled_from_short_steps"] = True
        if measurement.trial.kind in LONG_KINDS:
            attributes[OVERRULES] = True
        # This keeps `study.best_trial` within the job's memory limit.
        constraints = {}
        if self._memory_limit_mib and state == TrialState.COMPLETE:
            constraints["memory_over_limit_mib"] = (measurement.outcome.peak_memory_mib or 0) - self._memory_limit_mib
        if trial := self._running.pop(index, None):
            for name, value in attributes.items():
                trial.set_user_attr(name, value)
            for name, value in constraints.items():
                trial.set_constraint(name, value)
            self._accounted.add(trial.number)
            self.study.tell(trial, measurement.metric, state)
            return
        self._accounted.add(len(self.study.get_trials(deepcopy=False)))
        self.study.add_trial(
            optuna.trial.create_trial(
                state=state,
                value=measurement.metric,
                params=self.parameters.of(self.parameters.space.at(index)),
                distributions=self.parameters.distributions,
                user_attrs=attributes,
                constraints=constraints,
            )
        )

    def abandon(self, index: int) -> None:
        if trial := self._running.pop(index, None):
            self._void(trial)

    def results_from_user(self) -> Iterator[tuple[dict[str, Any], Outcome]]:
        """The parameters and the outcome of each trial that was finished through the study since the last call."""
        for trial in self.study.get_trials(deepcopy=False):
            if trial.state.is_finished() and trial.number not in self._accounted:
                self._accounted.add(trial.number)
                self._running = {index: own for index, own in self._running.items() if own.number != trial.number}
                if (cells := self.parameters.cells_of(trial)) is None:
                    varied = [name for name, values in self.parameters.choices.items() if len(values) > 1]
                    logger.warning("trial %d of the study is ignored, as it needs all of %s", trial.number, varied)
                elif outcome := outcome_of(trial):
                    yield cells, outcome

    def _void(self, trial: optuna.Trial) -> None:
        trial.set_user_attr("status", _VOID)
        self._accounted.add(trial.number)
        self.study.tell(trial, state=TrialState.FAIL)
