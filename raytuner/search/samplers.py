"""The Optuna samplers of the default search. Each draws all axes at once, and only a valid, untried layout."""

import contextlib
import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from raytuner.core.errors import InputError
from raytuner.estimate.estimator import Estimator
from raytuner.results.history import History
from raytuner.results.measurement import Kind, Measurement, Trial, measure
from raytuner.search.acquisition import Acquisition, Situation, can_hold_weights, weigh
from raytuner.search.availability import Availability
from raytuner.search.failures import chance_to_run
from raytuner.search.setting_offers import Crashes
from raytuner.search.study_link import OVERRULES, LayoutParameters, outcome_of
from raytuner.space.space import are_numbers

_BY_NAME: dict[str, Callable[..., BaseSampler]] = {"tpe": TPESampler, "gp": GPSampler, "random": RandomSampler}


class LayoutChoice:
    """The layouts that a sampler may draw."""

    def __init__(self, parameters: LayoutParameters, availability: Availability, estimator: Estimator) -> None:
        self.parameters = parameters
        self.availability = availability
        self._estimator, self._can_hold_weights = estimator, can_hold_weights(estimator)

    def eligible(self, study: Study, trial: FrozenTrial | None = None) -> np.ndarray:
        """For each layout, whether it may be drawn. An enqueued trial allows only those with its own values."""
        eligible = self.availability.available & self._can_hold_weights[self._estimator.physics.speed.positions]
        # The user may run trials through the study itself, of which the search has not heard yet.
        for other in study.get_trials(deepcopy=False):
            if (index := self.parameters.index_of(self.parameters.cells_of(other))) is not None:
                eligible[index] = False
        fixed = trial.system_attrs.get("fixed_params", {}) if trial else {}
        for name in fixed:
            if name not in self.parameters.choices:
                return np.zeros_like(eligible)
            is_match = np.array([choice == fixed[name] for choice in self.parameters.choices[name]])
            eligible &= is_match[self.parameters.choice_numbers[name]]
        return np.asarray(eligible)


class LayoutSampler(BaseSampler):
    def __init__(self, choice: LayoutChoice) -> None:
        self.choice = choice

    @abstractmethod
    def choose(self, study: Study, trial: FrozenTrial, eligible: np.ndarray) -> int:
        """The position of one of the eligible layouts."""

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.choice.parameters.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not (eligible := self.choice.eligible(study, trial)).any():
            raise InputError("no valid, untried layout is left for this trial of the study")
        parameters = self.choice.parameters
        return parameters.of(parameters.space.at(self.choose(study, trial, eligible)))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise InputError(f"{param_name!r} is not an axis with these values; to search it, add it to custom_search_dim")


class PhysicsSampler(LayoutSampler):
    """Calibrates the estimates on the study's trials, and draws the layout with the most expected improvement."""

    def __init__(self, choice: LayoutChoice, estimator: Estimator, history: History, seed: int) -> None:
        """`history` supplies what a study cannot hold: the errors of timed runs, and results outside the space."""
        super().__init__(choice)
        self._estimator, self._history, self._seed = estimator, history, seed
        self._last: tuple[Any, Acquisition] | None = None
        self.planned: int | None = None
        """The layout that the trial loop has chosen, which also weighs what each costs."""

    def choose(self, study: Study, trial: FrozenTrial, eligible: np.ndarray) -> int:
        if self.planned is not None and eligible[self.planned]:
            return self.planned
        acquisition = self.acquisition(study, eligible)
        return int(acquisition.indices[acquisition.promise.argmax()])

    def acquisition(self, study: Study, eligible: np.ndarray) -> Acquisition:
        """The stopping rule asks for these just before the sampler does, so the last answer is kept."""
        results, availability = self._results_in(study), self.choice.availability
        outside = self._history.of_kind(Kind.EARLIER, Kind.REHEARSAL, Kind.UNLISTED)
        key = (eligible.tobytes(), [(i, each.outcome) for i, each in results], len(outside), [*availability.pending])
        if self._last is None or self._last[0] != key:
            self._estimator.learn([*outside, *(each for _, each in results)])
            self._last = key, weigh(self._estimator, self.situation(results, eligible))
        return self._last[1]

    def _results_in(self, study: Study) -> list[tuple[int, Measurement]]:
        """The study's finished trials in the order in which they ended, each with its layout's position."""
        finished = [trial for trial in study.get_trials(deepcopy=False) if trial.state.is_finished()]
        parameters, space = self.choice.parameters, self.choice.parameters.space
        # The study's values already count optimizer steps.
        metric = replace(self._history.objective.metric, per="step")
        results: list[tuple[int, Measurement]] = []
        for trial in sorted(finished, key=lambda trial: (trial.datetime_complete, trial.number)):
            index, outcome = parameters.index_of(parameters.cells_of(trial)), outcome_of(trial)
            if index is not None and outcome is not None:
                if trial.user_attrs.get(OVERRULES):
                    results = [result for result in results if result[0] != index]
                tried = Trial(space.at(index), space.settings.model, space.settings.cluster, Kind.SEARCH)
                results.append((index, measure(tried, outcome, metric)))
        runs = [(space.index_of(run.layout), run) for run in self._history.measurements if run.is_timed]
        timed = [(index, run) for index, run in runs if index is not None and run.status == "ok"]
        return [*(each for each in results if each[0] not in dict(timed)), *timed]

    def situation(self, results: list[tuple[int, Measurement]], eligible: np.ndarray) -> Situation:
        availability, objective = self.choice.availability, self._history.objective
        space, crashes, check = availability.space, Crashes(self._history), self._history.training_check
        # A crash with a setting that has never run says nothing of the layout.
        of_layouts = [(index, each) for index, each in results if {*each.layout.changed_settings} <= crashes.proven]
        crashed = [index for index, each in of_layouts if each.status not in ("ok", "oom")]
        ran = [index for index, each in results if each.status == "ok"]
        best = History(objective, [each for _, each in results if not check.refusal_of(each.layout)]).best()
        chance = chance_to_run(availability.columns, crashed, ran)
        for index in np.flatnonzero(eligible[len(space.candidates) :]) + len(space.candidates):
            chance[index] *= crashes.chance_to_run(space.at(index))
        return Situation(
            eligible=eligible,
            chance_to_run=chance,
            pending=availability.pending,
            best=availability.space.index_of(best.layout) if best else None,
            seed=[self._seed, len(results)],
        )


class NearestValidSampler(LayoutSampler):
    """Lets any Optuna sampler propose a value for each axis, and draws the eligible layout nearest to that."""

    def __init__(self, choice: LayoutChoice, sampler: str | BaseSampler, seed: int) -> None:
        super().__init__(choice)
        self._sampler, self._seed = sampler, seed

    def choose(self, study: Study, trial: FrozenTrial, eligible: np.ndarray) -> int:
        parameters = self.choice.parameters
        # A trace of chance settles ties, which would otherwise all go to the start of the grid.
        distance = 1e-6 * np.random.default_rng([self._seed, trial.number]).random(len(eligible))
        for name, value in self._proposal(study, trial).items():
            choices = parameters.choices[name]
            steps = np.abs(parameters.choice_numbers[name] - parameters.distributions[name].to_internal_repr(value))
            distance += steps / len(choices) if are_numbers(choices) else steps > 0
        return int(np.argmin(np.where(eligible, distance, np.inf)))

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._proposer(trial).before_trial(study, trial)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        # A grid sampler calls `study.stop` at its end, and that raises outside `study.optimize`.
        with contextlib.suppress(RuntimeError):
            self._proposer(trial).after_trial(study, trial, state, values)

    def _proposer(self, trial: FrozenTrial) -> BaseSampler:
        if not isinstance(self._sampler, str):
            return self._sampler
        # A fresh sampler for each trial has no state of its own, so a resumed search goes on as it would have.
        return _BY_NAME[self._sampler](
            seed=int(np.random.SeedSequence([self._seed, trial.number]).generate_state(1)[0])
        )

    def _proposal(self, study: Study, trial: FrozenTrial) -> dict[str, Any]:
        """Asks the sampler as Optuna would, but for a copy of the trial, as the answer may not be a valid layout."""
        proposer, draft = self._proposer(trial), copy.deepcopy(study.get_trials(deepcopy=False)[trial.number])
        joint = proposer.sample_relative(study, draft, proposer.infer_relative_search_space(study, draft))
        for name, distribution in self.choice.parameters.distributions.items():
            if name in draft.params:
                continue
            if distribution.single():
                draft.params[name] = self.choice.parameters.choices[name][0]
            elif name in joint:
                draft.params[name] = joint[name]
            else:
                draft.params[name] = proposer.sample_independent(study, draft, name, distribution)
            draft.distributions[name] = distribution
        return draft.params
