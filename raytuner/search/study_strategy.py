"""`optuna`, the default strategy: a sampler chooses each trial, until the estimates promise no further gain."""

import math
from importlib.util import find_spec

import numpy as np
from optuna.samplers import BaseSampler

from raytuner.core.errors import InputError
from raytuner.estimate.estimator import Estimator
from raytuner.job.settings import StrategySettings
from raytuner.results.history import History
from raytuner.results.measurement import Ending, EndReason, Kind
from raytuner.search.acquisition import WORTHWHILE_GAIN
from raytuner.search.availability import Availability
from raytuner.search.samplers import LayoutChoice, LayoutSampler, NearestValidSampler, PhysicsSampler
from raytuner.search.strategies import Strategy
from raytuner.search.study_link import StudyLink

_FEWEST_RESULTS = 3
_UNLIKELY = 0.035
"""Low, as a missed winner costs weeks of training and one more trial costs minutes."""
_FALL_PER_TRIAL, _USUAL_TRIALS = 1.6, 8
"""How that chance usually falls, and how long a search usually is. They only serve to say how long it may go on."""
_UNLIKELY_WHEN_FORETOLD = 0.1
"""Where earlier results have foretold the trials well, their silence on an untried layout is evidence too."""


class StudyStrategy(Strategy):
    def __init__(
        self,
        link: StudyLink,
        availability: Availability,
        history: History,
        estimator: Estimator,
        settings: StrategySettings,
    ) -> None:
        self._link, self._history, self._settings, self._estimator = link, history, settings, estimator
        self._choice = LayoutChoice(link.parameters, availability, estimator)
        self.physics = PhysicsSampler(self._choice, estimator, history, settings.seed)
        link.study.sampler = self.physics if settings.sampler == "physics" else self._kept_valid(settings.sampler)

    @property
    def eligible(self) -> np.ndarray:
        return self._choice.eligible(self._link.study)

    @property
    def may_stop(self) -> bool:
        results = sum(each.is_evidence for each in self._history.of_kind(Kind.SEARCH, Kind.UNLISTED))
        has_evidence = results >= _FEWEST_RESULTS and self._history.best() is not None
        return self._settings.stops_when_converged and has_evidence and not self._link.has_enqueued_trials()

    def note_chance_of_gain(self, chance: float) -> Ending:
        """Returns the ending for a search that stops here."""
        self.chance_of_gain = chance
        if self._settings.stops_when_converged:
            self.trials_to_go = math.ceil(math.log(max(chance / _UNLIKELY, 1), _FALL_PER_TRIAL))
        message = f"no untried layout is likely to be more than {WORTHWHILE_GAIN:.0%} better"
        return Ending(EndReason.CONVERGED, f"{message} (the most promising has a {chance:.0%} chance)")

    def choose(self) -> int | None:
        study = self._link.study
        if not isinstance(study.sampler, LayoutSampler):
            # The user has assigned another sampler to the study.
            study.sampler = self._kept_valid(study.sampler)
        while self._link.has_enqueued_trials():
            if (index := self._link.ask(self._choice.eligible(study))) is not None:
                return index
        if not (eligible := self._choice.eligible(study)).any():
            self.ending = Ending(
                EndReason.EXHAUSTED, "in every layout that is left, the weights alone exceed the GPU's memory"
            )
            return None
        self.trials_to_go = (
            _USUAL_TRIALS - len(self._history.measurements) if self._settings.stops_when_converged else None
        )
        # A study cannot decline a trial once it is asked for one, so the decision to stop comes first.
        if self.may_stop and self.physics.planned is None:
            chance = float(self.physics.acquisition(study, eligible).chance_of_gain.max())
            self.ending = self.note_chance_of_gain(chance)
            if chance < (_UNLIKELY_WHEN_FORETOLD if self._estimator.speeds.earlier_results_hold else _UNLIKELY):
                return None
        self.ending = Ending(EndReason.FAILURES, "the sampler drew no valid layout")
        return self._link.ask(eligible)

    def _kept_valid(self, sampler: str | BaseSampler) -> NearestValidSampler:
        if sampler == "gp" and find_spec("torch") is None:
            raise InputError("search_algo.sampler: Optuna's gp needs PyTorch; install torch, or choose another sampler")
        return NearestValidSampler(self._choice, sampler, self._settings.seed)
