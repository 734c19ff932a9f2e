"""An Optuna study whose sampler draws from the valid, untried candidates alone."""

import json
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from raytuner.config.settings import job_label
from raytuner.estimate.estimator import Estimator
from raytuner.search.ledger import Ledger, Observation
from raytuner.search.prospects import WORTHWHILE_GAIN, Prospects, can_hold_weights, weigh
from raytuner.search.strategy import Strategy
from raytuner.space.candidate import Candidate

_FEWEST_RESULTS = 3
_UNLIKELY = 0.035
"""Low, as a missed winner costs weeks of training and one more trial costs minutes."""


def _parameters(candidate: Candidate) -> dict[str, Any]:
    return {name: json.dumps(v) if isinstance(v, list | dict) else v for name, v in candidate.as_dict().items()}


def _distributions(candidates: Sequence[Candidate]) -> dict[str, BaseDistribution]:
    # One candidate for each value of each field holds every value of every axis.
    examples = [
        c for name in Candidate.__slots__ for c in dict(zip(map(attrgetter(name), candidates), candidates)).values()
    ]
    rows = [_parameters(candidate) for candidate in examples]
    return {name: CategoricalDistribution([*dict.fromkeys(row[name] for row in rows)]) for name in rows[0]}


class LayoutSampler(optuna.samplers.BaseSampler):
    """Samples all axes together: the candidate with the most expected improvement times chance of running."""

    def __init__(self, ledger: Ledger, estimator: Estimator) -> None:
        self._ledger = ledger
        self._estimator = estimator
        self._can_hold_weights = can_hold_weights(estimator)
        self.distributions = _distributions(ledger.space.candidates)
        self.chosen = 0

    def look_ahead(self) -> Prospects | None:
        """Chooses the next sample. Optuna cannot decline a trial once asked, so this comes first."""
        eligible = self._ledger.available & self._can_hold_weights
        if not eligible.any():
            return None
        prospects = weigh(self._ledger, self._estimator, eligible)
        self.chosen = int(prospects.indices[prospects.promise.argmax()])
        return prospects

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return _parameters(self._ledger.space.candidates[self.chosen])

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return _parameters(self._ledger.space.candidates[self.chosen])[param_name]


class OptunaStrategy(Strategy):
    def __init__(self, ledger: Ledger, estimator: Estimator) -> None:
        super().__init__(ledger)
        self._sampler = LayoutSampler(ledger, estimator)
        self._running: dict[int, optuna.Trial] = {}
        self._estimator = estimator
        self._told = 0
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        direction = StudyDirection.MAXIMIZE if ledger.job.metric_cfg.maximize else StudyDirection.MINIMIZE
        self.study = optuna.create_study(sampler=self._sampler, direction=direction, study_name=job_label(ledger.job))
        optuna.logging.set_verbosity(verbosity)

    def choose(self) -> int | None:
        self.catch_up()
        if (prospects := self._sampler.look_ahead()) is None:
            self.stop_reason = "in every layout that is left, the weights alone exceed the GPU's memory"
            return None
        if self.ledger.job.search_algo.stop_when_converged and self._has_converged(prospects):
            return None
        self._running[self._sampler.chosen] = self.study.ask(self._sampler.distributions)
        return self._sampler.chosen

    def _has_converged(self, prospects: Prospects) -> bool:
        chance = float(prospects.chance_of_gain.max())
        self.stop_reason = (
            f"no untried layout is likely to be more than {WORTHWHILE_GAIN:.0%} better "
            f"(the most promising has a {chance:.0%} chance)"
        )
        has_evidence = self.ledger.best() is not None and len(self.ledger.observations) >= _FEWEST_RESULTS
        return has_evidence and chance < _UNLIKELY

    def catch_up(self) -> None:
        for observation in self.ledger.observations[self._told :]:
            self._tell(observation)
        self._told = len(self.ledger.observations)
        self._estimator.learn_speeds()

    def _tell(self, seen: Observation) -> None:
        state = TrialState.COMPLETE if seen.status == "ok" else TrialState.FAIL
        if seen.index in self._running:
            self.study.tell(self._running.pop(seen.index), seen.metric, state)
        elif seen.index is not None:
            known = {"params": _parameters(seen.candidate), "distributions": self._sampler.distributions}
            self.study.add_trial(optuna.trial.create_trial(state=state, value=seen.metric, **known))  # type: ignore[arg-type]
