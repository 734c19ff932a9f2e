"""`optuna`: an Optuna study whose sampler draws from the valid, untried candidates alone."""

import json
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from raytuner.search.ledger import Ledger, Observation
from raytuner.search.strategy import Strategy
from raytuner.space.candidate import Candidate


def _parameters(candidate: Candidate) -> dict[str, Any]:
    axes = candidate.as_dict()
    return {name: json.dumps(v) if isinstance(v, list | dict) else v for name, v in axes.items()}


def _distributions(candidates: Sequence[Candidate]) -> dict[str, BaseDistribution]:
    rows = [_parameters(candidate) for candidate in candidates]
    return {name: CategoricalDistribution([*dict.fromkeys(row[name] for row in rows)]) for name in rows[0]}


class LayoutSampler(optuna.samplers.BaseSampler):
    """Moves TPE's proposal to the nearest available candidate."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.distributions = _distributions(ledger.space.candidates)
        self.chosen = 0

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        tpe = optuna.samplers.TPESampler(seed=self._ledger.job.search_algo.seed + trial.number)
        wanted = {name: tpe.sample_independent(study, trial, name, d) for name, d in search_space.items()}
        candidates = self._ledger.space.candidates
        self.chosen = max(
            map(int, self._ledger.available.nonzero()[0]),
            key=lambda i: sum(wanted[name] == value for name, value in _parameters(candidates[i]).items()),
        )
        return _parameters(candidates[self.chosen])

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return _parameters(self._ledger.space.candidates[self.chosen])[param_name]


class OptunaStrategy(Strategy):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._sampler = LayoutSampler(ledger)
        self._running: dict[int, optuna.Trial] = {}
        self._told = 0
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        direction = StudyDirection.MAXIMIZE if ledger.job.metric_cfg.maximize else StudyDirection.MINIMIZE
        self.study = optuna.create_study(sampler=self._sampler, direction=direction)
        optuna.logging.set_verbosity(verbosity)

    def choose(self) -> int | None:
        self.catch_up()
        trial = self.study.ask(self._sampler.distributions)
        self._running[self._sampler.chosen] = trial
        return self._sampler.chosen

    def catch_up(self) -> None:
        for observation in self.ledger.observations[self._told :]:
            self._tell(observation)
        self._told = len(self.ledger.observations)

    def _tell(self, seen: Observation) -> None:
        state = TrialState.COMPLETE if seen.status == "ok" else TrialState.FAIL
        if seen.index in self._running:
            self.study.tell(self._running.pop(seen.index), seen.metric, state)
        elif seen.index is not None:
            parameters, distributions = _parameters(seen.candidate), self._sampler.distributions
            self.study.add_trial(
                optuna.trial.create_trial(
                    state=state, value=seen.metric, params=parameters, distributions=distributions
                )
            )
