"""Ask and tell over one history. The public `Search` and the trial queue both work through this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, logger
from raytuner.estimate.stand_in import is_unknown
from raytuner.job.settings import StrategySettings
from raytuner.model.traits import TrainerTraits
from raytuner.results.history import History
from raytuner.results.measurement import (
    DISAGREEMENT,
    LONG_KINDS,
    Ending,
    EndReason,
    Kind,
    Measurement,
    Outcome,
    Trial,
    measure,
)
from raytuner.results.metric import Metric
from raytuner.search.availability import Availability
from raytuner.search.failures import most_unlike
from raytuner.search.setting_offers import Offers
from raytuner.search.strategies import EXHAUSTED, GridStrategy, RandomStrategy, RuleBasedStrategy, Strategy
from raytuner.search.told_layouts import Layout, trial_of, warn_of_guessed_context
from raytuner.space.space import Space
from raytuner.space.variants import VariantRules

if TYPE_CHECKING:
    from optuna import Study

    from raytuner.estimate.estimator import Estimate, Estimator
    from raytuner.search.study_link import StudyLink


_IN_THE_SPACE = (Kind.SEARCH, Kind.PROBE, Kind.REPLICA, Kind.TWIN)


@dataclass(frozen=True)
class Phase:
    """One space to search, with what the upper layers know about it. A batch-size probe is a phase of its own."""

    space: Space
    representatives: Callable[[], Sequence[int]]
    """Of candidates that give the same command, only one is launched. This gives its position for each candidate."""
    current_layout: Candidate | None = None
    """It is tried first."""
    is_fixed_list: bool = False
    """Every candidate is run as listed, so none is pruned."""
    strategy: Callable[[Availability, History], Strategy] | None = None
    """Takes the place of the strategy that the settings name."""
    next_phase: Callable[[History], "Phase | None"] | None = None
    """Is asked after each result. It raises InputError, with the reason, if the search cannot go on."""
    traits_of: Callable[[Candidate], TrainerTraits] | None = None
    """Those of the command that is rendered for a layout, which may differ from those of the user's."""


class SearchEngine:
    """The parts that are slow to build or to import, such as the estimator and the study, are made on first use."""

    def __init__(self, phase: Phase, history: History, settings: StrategySettings) -> None:
        self.history, self.settings = history, settings
        self.ending: Ending | None = None
        """Why the last `ask` gave None. None if it gave a candidate, or only waits for pending results."""
        self.allowed_values: dict[str, list[Any]] = {}
        """By axis, for a user's own Tuner that narrows the space. No variant outside them is offered."""
        self._dead_end: Ending | None = None
        self._begin(phase)

    def _begin(self, phase: Phase) -> None:
        self.phase, self.space = phase, phase.space
        self._availability: Availability | None = None
        self._estimator: Estimator | None = None
        self._strategy: Strategy | None = None
        self._link: StudyLink | None = None
        self._evidence: list[tuple[int, Measurement]] = []
        """What the strategies learn from, with each layout's position in the space."""
        self._offered_after: int | None = None
        """How many results there were when the variants on offer were chosen."""

    @property
    def evidence(self) -> list[tuple[int, Measurement]]:
        superseded = self.history.superseded()
        return [(index, run) for index, run in self._evidence if id(run) not in superseded]

    @property
    def is_probing(self) -> bool:
        return self.space.settings.global_batch_size is None

    @property
    def availability(self) -> Availability:
        if self._availability is None:
            prunes = not self.phase.is_fixed_list
            representatives = self.phase.representatives()
            self._availability = Availability(
                self.space, representatives, prunes, prunes and self.settings.prunes_slower
            )
            self._availability.take_new_variants()
        return self._availability

    @property
    def current_index(self) -> int | None:
        """The position of the user's current layout, or of the candidate that is launched for it."""
        if self.phase.current_layout is None or self.settings.name == "rule_based":
            return None
        return int(self.availability.representative[self.space.index_of(self.phase.current_layout)])

    @property
    def limit_reached(self) -> Ending | None:
        """Says so if the budget is spent. Pending trials count, as their results are still to come."""
        if self.is_probing or self.history.trials_left > len(self.availability.pending):
            return None
        return Ending(EndReason.TRIAL_LIMIT, f"the task_limit of {self.history.task_limit} trials is reached")

    @property
    def trials_to_go(self) -> int:
        """About how many more the strategy will ask for, apart from repeats and the confirmation."""
        left = min(int(self.availability.available.sum()), self.history.trials_left - len(self.availability.pending))
        guess = self._strategy.trials_to_go if self._strategy else None
        return max(left if guess is None else min(guess, left), 0)

    @property
    def chance_of_gain(self) -> float | None:
        return self._strategy.chance_of_gain if self._strategy else None

    def ask(self) -> Candidate | None:
        self.take_results_from_study()
        self.offer_variants()
        availability, index = self.availability, None
        if reason := self._dead_end or self.limit_reached:
            pass
        elif (current := self.current_index) is not None and availability.available[current]:
            index = current
        elif not availability.available.any():
            reason = EXHAUSTED
        elif self.settings.name != "optuna" and not availability.available[: len(self.space.candidates)].any():
            # Each change builds on the result of the last.
            index = None if availability.pending else int(np.argmax(availability.available))
        else:
            strategy = self.strategy()
            index, reason = strategy.choose(), strategy.ending
        self.ending = reason if index is None and not availability.pending else None
        return None if index is None else self._hand_out(index)

    def offer_variants(self) -> None:
        """Brings the variants on offer up to date with the results."""
        count, is_default = len(self.history.measurements), self.settings.name == "optuna"
        if not self.space.free_settings or self._offered_after == count:
            return
        self._offered_after, offers = count, Offers(self)
        if not is_default:
            self.availability.offer(self.admit(offers.one_at_a_time()))
            return
        leader, ran = None, [each.layout for each in self.history.ranking() if self.history.is_within_limit(each)]
        if ran:
            indices, estimator = self.admit(ran), self.estimator()
            leader = ran[int(estimator.typical_log_time(estimator.physics.take(indices)).argmin())]
        urgent = offers.urgent(leader) if leader else []
        self.availability.offer(self.admit(urgent or offers.for_the_posterior(leader)), is_exclusive=bool(urgent))
        if leader:
            self.availability.withhold_too_large(self.estimator().memory_shares)

    def admit(self, variants: Sequence[Candidate]) -> list[int]:
        """Their positions. Each must be a candidate, or one with settings that it can have."""
        known = len(self.space.variants)
        indices = cast(list[int], [*map(self.space.admit, variants)])
        if len(self.space.variants) > known:
            for part in (self._availability, self._estimator, self._link.parameters if self._link else None):
                if part:
                    part.take_new_variants()
        return indices

    def ask_for_something_different(self) -> Candidate:
        """The available candidate that is least like those tried so far."""
        tried = [index for index, _ in self._evidence]
        return self._hand_out(most_unlike(self.availability.columns, tried, self.availability.available))

    def tell(self, layout: Layout, outcome: Outcome) -> None:
        self.take_results_from_study()
        warn_of_guessed_context(layout, trial := self._trial_of(layout))
        self.record(measure(trial, outcome, self.history.objective.metric))

    def record(self, measurement: Measurement, is_in_study: bool = False) -> None:
        refused = {*self.history.training_check.refusals}
        self.admit([measurement.layout] if measurement.trial.kind in _IN_THE_SPACE and self.space.free_settings else [])
        self.history.add(measurement)
        if refused != {*self.history.training_check.refusals}:
            # The study starts afresh, so that its best trial is none that has been refused.
            self._strategy = self._link = None
        if (index := self._index_of(measurement.trial)) is not None:
            self.availability.close(index)
            if measurement.is_evidence:
                self.availability.prune(index, measurement.status)
                self._evidence.append((index, measurement))
            if self._link and not is_in_study:
                self._publish(index, measurement)
        elif measurement.trial.repeat_of and measurement.is_evidence:
            self._take_repeat(measurement)
        if self.phase.next_phase:
            try:
                if following := self.phase.next_phase(self.history):
                    self._begin(following)
            except InputError as error:
                self._dead_end = Ending(EndReason.FAILURES, str(error))

    def use_metric(self, metric: Metric) -> None:
        """Reads all results again as this metric. The study and the estimates start afresh from them."""
        self.history.use_metric(metric)
        read_again = {id(each.trial): each for each in self.history.measurements}
        self._evidence = [(index, read_again[id(each.trial)]) for index, each in self._evidence]
        self._estimator = self._strategy = self._link = self._offered_after = None

    def hand_out(self, layout: Candidate) -> None:
        """Marks an available layout as pending, as if `ask` had chosen it."""
        if (index := self.admit([layout])[0]) is not None:
            self.availability.hand_out(index)

    def abandon(self, layout: Layout) -> None:
        if (index := self._index_of(self._trial_of(layout))) is not None:
            self.availability.close(index)
            if self._link:
                self._link.abandon(index)

    def find(self, axes: dict[str, Any], global_batch_size: int) -> Candidate | None:
        """The candidate with these stored values, if the space has it."""
        # A setting that was not searched then had the command's own value.
        own = {setting.name: setting.own for setting in self.space.settings.axes.speed_settings}
        try:
            index = self._index_of(self._trial_of(own | axes | {"global_batch_size": global_batch_size}))
        except InputError:
            return None
        return None if index is None else self.space.at(index)

    def take_results_from_study(self) -> None:
        for parameters, outcome in self._link.results_from_user() if self._link else ():
            trial = self._trial_of(parameters)
            # The study's values already count optimizer steps.
            self.record(measure(trial, outcome, replace(self.history.objective.metric, per="step")), is_in_study=True)

    def study(self) -> "Study":
        # The default strategy gives the study its sampler.
        self.strategy()
        return self._the_link().study

    def estimator(self) -> "Estimator":
        """The estimator, calibrated on all results so far."""
        self.take_results_from_study()
        estimator = self._the_estimator()
        outside = self.history.of_kind(Kind.EARLIER, Kind.REHEARSAL, Kind.UNLISTED)
        estimator.learn([*outside, *(each for _, each in self.evidence)])
        return estimator

    def estimate(self, layout: Layout) -> "Estimate":
        candidate = self._trial_of(layout).layout
        return self.estimator().estimate(candidate)

    def ranked_by_estimate(self) -> list[Candidate]:
        return [self.space.candidates[index] for index in self._ranking()]

    def different_leaders(self, count: int) -> list[Candidate]:
        """The first is the best by estimate."""
        from raytuner.search.acquisition import different_leaders

        leaders = different_leaders(self.estimator(), self.availability.columns, self._ranking(), count)
        return [self.space.candidates[index] for index in leaders]

    def _ranking(self) -> list[int]:
        from raytuner.search.acquisition import rank_by_estimate

        # The twins of dp_estimation only serve to measure, and cannot win.
        eligible = self.availability.is_distinct & (self.availability.columns.overlap < 0)
        # Changed settings are never recommended unmeasured and unchecked.
        eligible[len(self.space.candidates) :] = False
        return rank_by_estimate(self.estimator(), eligible)

    def _hand_out(self, index: int) -> Candidate:
        self.availability.hand_out(index)
        return self.space.at(index)

    def _trial_of(self, layout: Layout) -> Trial:
        trial = trial_of(self.space, layout)
        if (
            trial.kind == Kind.UNLISTED
            and self.space.free_settings
            and VariantRules(self.space.settings).allows(trial.layout)
        ):
            self.admit([trial.layout])
            return trial_of(self.space, layout)
        return trial

    def _index_of(self, trial: Trial) -> int | None:
        """None for a layout outside the space. Also None for a repeat, which must not restart a search that ended."""
        return self.space.index_of(trial.layout) if trial.kind in _IN_THE_SPACE else None

    def _take_repeat(self, run: Measurement) -> None:
        """The study has one result for each layout, so it hears only of a longer run that changes that."""
        if (index := self.space.index_of(run.layout)) is not None:
            self._evidence.append((index, run))
            first = next(each for position, each in self._evidence if position == index)
            gap = self.history.objective.metric.slowdown(run.metric or 0, first.metric or 0)
            if self._link and run.trial.kind in LONG_KINDS and (first.trial.short_step or abs(gap) > DISAGREEMENT):
                self._link.publish(index, run)

    def _publish(self, index: int, run: Measurement) -> None:
        if run.status == "ok" and self.history.training_check.refusal_of(run.layout):
            run = Measurement(run.trial, replace(run.outcome, status="error", metric=None), None, None)
        self._the_link().publish(index, run)

    def _the_estimator(self) -> "Estimator":
        from raytuner.estimate.estimator import Estimator

        if self._estimator is None:
            settings = self.space.settings
            own = None if settings.trainer.is_known or settings.trainer.follows_the_job else self.phase.current_layout
            self._estimator = Estimator(
                self.space,
                self.availability.columns,
                self.history.objective,
                self.settings.seed,
                self.phase.traits_of,
                own,
            )
            if settings.model.missing and not is_unknown(settings.model):
                logger.warning(
                    "model_cfg has no %s, so memory and speed cannot be estimated; the search orders the layouts as "
                    "for a typical model, and learns the rest from its trials",
                    " or ".join(settings.model.missing),
                )
        return self._estimator

    def _the_link(self) -> "StudyLink":
        from raytuner.search.study_link import StudyLink

        if self._link is None:
            self._link = StudyLink(self.space, self.history.objective)
            for index, measurement in self._evidence:
                if measurement.trial.kind != Kind.REPEAT:
                    self._publish(index, measurement)
        return self._link

    def strategy(self) -> Strategy:
        if self._strategy is None:
            self._strategy = self._new_strategy()
        return self._strategy

    def _new_strategy(self) -> Strategy:
        if self.phase.strategy:
            return self.phase.strategy(self.availability, self.history)
        if self.settings.name == "optuna":
            from raytuner.search.study_strategy import StudyStrategy

            return StudyStrategy(
                self._the_link(), self.availability, self.history, self._the_estimator(), self.settings
            )
        if self.settings.name == "random":
            return RandomStrategy(self.availability, self.settings.seed)
        return RuleBasedStrategy() if self.settings.name == "rule_based" else GridStrategy(self.availability)
