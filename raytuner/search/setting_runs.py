"""The runs that a winner's changed settings need: to show that it trains the same, and what each change is worth."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raytuner.core.candidate import Candidate, identity, layout_label
from raytuner.core.speed_setting import Change, changes_text
from raytuner.results.history import Standing
from raytuner.results.measurement import Kind, Measurement
from raytuner.results.training_check import Verdict, has_losses, is_same_layout
from raytuner.search.engine import SearchEngine
from raytuner.search.orders import Plan
from raytuner.search.setting_offers import dropped_settings
from raytuner.space.variants import VariantRules, with_changes

_SIGMAS_OF_A_GAIN = 3
_LOSS_WORTH_FEWER_CHANGES = 0.008
_LEAST_CHANCE_TO_FIT, _MOST_LAYOUTS_LOOKED_AT = 0.2, 50


class Worth(NamedTuple):
    """How much faster the winner is for a change, in natural logarithms."""

    gain: float
    error: float
    chance_to_fit_without: float

    @property
    def is_gain(self) -> bool:
        return self.gain > _SIGMAS_OF_A_GAIN * self.error


class SettingRuns:
    def __init__(self, engine: SearchEngine, trial_steps: int) -> None:
        self._engine, self._history, self._trial_steps = engine, engine.history, trial_steps
        self._check, self._rules = engine.history.training_check, VariantRules(engine.space.settings)

    def to_find_a_culprit(self) -> Plan | None:
        """After a run has trained differently from its reference."""
        for blamed, found in self._check.refusals.items():
            reference = found.reference
            if self._check.spread is None and len(self._runs_like(reference.layout, reference)) < 2:
                return self._plan(reference.layout, reference, "to see how closely the reference repeats its loss")
            suspects = sorted(blamed, key=str)
            for part in [suspects[: len(suspects) // 2], *([each] for each in suspects)] if len(blamed) > 1 else ():
                variant = with_changes(reference.layout, [*reference.layout.changed_settings, *part])
                if self._is_missing(variant, reference):
                    return self._plan(variant, reference, f"to see whether {changes_text(part)} changes the training")
        return None

    def plainer(self, leader: Standing) -> Candidate | None:
        """The leader without the changes that gain nothing, if that is still to be run."""
        layout, lost = leader.layout, 0.0
        worths = {change: self._worth(layout, change) for change in layout.changed_settings}
        for change, worth in sorted(worths.items(), key=lambda item: item[1].gain):
            if lost + max(worth.gain, 0) < _LOSS_WORTH_FEWER_CHANGES and worth.chance_to_fit_without > 0.5:
                layout, lost = self._without(layout, change), lost + max(worth.gain, 0)
        return layout if self._engine.space.has(layout) and not self._runs_of(layout) else None

    def findings(self, winner: Standing) -> dict[str, Any]:
        """What best.json has under `settings`."""
        layout, reference = winner.layout, dict(winner.layout.reference_settings)
        changed = [
            {"name": name, "from": reference[name], "to": value, **self._worth_entry(layout, (name, value))}
            for name, value in layout.changed_settings
        ]
        found: dict[str, Any] = {"changed": changed, "dropped": dropped_settings(self._history)}
        current = self._engine.phase.current_layout
        if changed and current and not is_same_layout(winner.first, current):
            worth = self._against(self._rules.under(current, layout.changed_settings), layout)
            found["layout"] = {"from": layout_label(current), "to": layout_label(with_changes(layout, ()))}
            found["layout"] |= _numbers(worth)
        return found | ({"same_training": self._verdict(winner)} if changed else {})

    def to_compare(self, leader: Standing) -> Plan | None:
        check, layout = self._check, leader.layout
        if not check.checked_changes(layout) or not any(map(has_losses, leader.runs)):
            return None
        for place in self._places_to_compare(layout):
            if any(is_same_layout(each.run, place) for each in check.covering(layout)):
                return None
            pair = (check.reference_of(place), place)
            if not all(map(self._can_run, pair)):
                continue
            # The cheapest runs that are there already need only their partner.
            like = min(
                (run for each in pair for run in self._runs_of(each) if has_losses(run)), key=_cost, default=None
            )
            missing = [each for each in pair if not (like and self._runs_like(each, like))]
            reason = "checking that the changed settings train the same model"
            return self._plan(missing[0], like, reason) if missing else None
        return None

    def _places_to_compare(self, layout: Candidate) -> Iterator[Candidate]:
        """Its own layout, and then the nearest others, as far as the reference may fit there."""
        engine, count = self._engine, len(self._engine.space.candidates)
        reference = self._check.reference_of(layout)
        (own,), estimator = engine.admit([reference if engine.space.has(reference) else layout]), engine.estimator()
        physics = estimator.physics
        chance = estimator.forecast_memory(physics).chance_to_fit
        if chance[own] > _LEAST_CHANCE_TO_FIT or any(run.status == "ok" for run in self._runs_of(engine.space.at(own))):
            yield layout
        features = physics.speed.features
        nearness = features.take([own]).nearness(features)[0, :count] * engine.availability.is_distinct[:count]
        for index in np.argsort(-nearness * (chance[:count] > 0.5), kind="stable")[:_MOST_LAYOUTS_LOOKED_AT]:
            variant = with_changes(engine.space.at(index), layout.changed_settings)
            if chance[index] > 0.5 and self._rules.allows(variant):
                yield variant

    def to_weigh(self, leader: Standing) -> Plan | None:
        """A change that only ever ran together with others may be one that the trainer ignores."""
        like = min(leader.runs, key=_cost)
        for change in leader.layout.changed_settings:
            without = self._without(leader.layout, change)
            is_spent = len(runs := self._runs_of(without)) > 1 or not all(map(self._is_disturbed, runs))
            if self._is_measured_apart(leader.layout, change) or is_spent or not self._can_run(without):
                continue
            if self._worth(leader.layout, change).chance_to_fit_without > _LEAST_CHANCE_TO_FIT:
                plan = self._plan(without, like, f"to tell what {changes_text([change])} is worth")
                return plan._replace(long_run_steps=None)
        return None

    def _is_measured_apart(self, layout: Candidate, change: Change) -> bool:
        """Whether the differences between runs of equal layouts determine the change's effect, with no prior."""
        runs = [run for run in self._history.measurements if run.status == "ok" and not self._is_disturbed(run)]
        changes = [
            *dict.fromkeys([*layout.changed_settings, *(c for run in runs for c in run.layout.changed_settings)])
        ]
        layouts = [identity(with_changes(run.layout, ())) for run in runs]
        design = [
            [*(each in run.layout.changed_settings for each in changes), *(each == own for each in layouts)]
            for run, own in zip(runs, layouts)
        ]
        removed = {*layout.changed_settings} - {*self._without(layout, change).changed_settings}
        contrast = [*(each in removed for each in changes), *(False for _ in layouts)]
        ranks = [np.linalg.matrix_rank(np.array(rows, dtype=float)) for rows in (design, [*design, contrast])]
        return bool(ranks[0] == ranks[1])

    def _is_disturbed(self, run: Measurement) -> bool:
        """A large gain can pass for a straggler in the run before it."""
        return run.trial.number in (self._history.disturbed or ())

    def _worth(self, layout: Candidate, change: Change) -> Worth:
        return self._against(self._without(layout, change), layout)

    def _against(self, other: Candidate, layout: Candidate) -> Worth:
        indices, estimator = self._engine.admit([other, layout]), self._engine.estimator()
        physics = estimator.physics_here(other, layout) if None in indices else estimator.physics.take(indices)
        behind, deviation = (each[:, 0] for each in estimator.forecast_speed(physics, 255).against_last())
        statuses = {run.status for run in self._runs_of(other)}
        chance = 0 if "oom" in statuses else 1 if statuses else estimator.forecast_memory(physics).chance_to_fit[0]
        spread = np.subtract(*np.quantile(behind, [0.84, 0.16])) / 2
        return Worth(float(np.median(behind)), float(np.hypot(spread, np.median(deviation))), float(chance))

    def _worth_entry(self, layout: Candidate, change: Change) -> dict[str, Any]:
        worth = self._worth(layout, change)
        measured = _numbers(worth) if self._is_measured_apart(layout, change) else {"gain": None, "is_gain": False}
        return measured | {"is_needed_to_fit": worth.chance_to_fit_without <= _LEAST_CHANCE_TO_FIT}

    def _verdict(self, winner: Standing) -> dict[str, Any]:
        check, layout = self._check, winner.layout
        exempt = changes_text(check.reference_of(layout).changed_settings)
        found = next(iter(check.covering(layout)), None) if check.checked_changes(layout) else None
        if found and found.verdict == Verdict.SAME:
            where = "" if is_same_layout(found.run, layout) else f", on {layout_label(found.reference.layout)}"
            both = f". Both had {exempt}, which may change the numerics" * bool(exempt)
            return {"is_checked": True, "detail": f"{found}{where}{both}"}
        if not check.checked_changes(layout):
            why = f"allow_numerics lets {exempt} change the training"
        elif found and found.verdict == Verdict.OTHER_RANDOM_NUMBERS:
            why = f"the training draws random numbers, as for dropout, and the settings draw others ({found})"
        elif found:
            why = f"the reference does not repeat its own loss; give the trainer a fixed seed ({found})"
        elif not any(map(has_losses, winner.runs)):
            why = "no loss was observed in its trials"
        elif self.to_compare(winner):
            why = "the search's limits left no room for a run of the reference; raise them, and run again"
        else:
            why = "no layout was found on which the reference runs too"
        return {"is_checked": False, "detail": why}

    def _without(self, layout: Candidate, change: Change) -> Candidate:
        """Without the changes that need it, too."""
        return self._rules.under(layout, [each for each in layout.changed_settings if each != change])

    def _runs_of(self, layout: Candidate) -> list[Measurement]:
        own = identity(layout)
        return [run for run in self._history.measurements if run.layout_identity == own]

    def _runs_like(self, layout: Candidate, like: Measurement) -> list[Measurement]:
        """Those of the layout that have the batch and the length of `like`."""
        form = self._check.group_of(like)[1:]
        return [run for run in self._runs_of(layout) if self._check.group_of(run)[1:] == form]

    def _is_missing(self, layout: Candidate, like: Measurement) -> bool:
        return self._can_run(layout) and not self._runs_like(layout, like)

    def _can_run(self, layout: Candidate) -> bool:
        has_failed = any(run.status != "ok" for run in self._runs_of(layout))
        return self._engine.space.has(layout) and self._rules.allows(layout) and not has_failed

    def _plan(self, layout: Candidate, like: Measurement | None, reason: str) -> Plan:
        first = next((run.trial.number for run in self._runs_of(layout)), None)
        plan = Plan(layout, Kind.REPEAT if first else Kind.SEARCH, first or None, reason)
        if like is None:
            return plan
        steps = like.outcome.planned_steps
        return plan._replace(
            short_step=like.trial.short_step, long_run_steps=None if steps in (0, self._trial_steps) else steps
        )


def _numbers(worth: Worth) -> dict[str, Any]:
    """As shares of the speed. The error is two standard errors."""
    gain = float(np.expm1(worth.gain))
    return {"gain": round(gain, 4), "error": round(2 * worth.error * (1 + gain), 4), "is_gain": worth.is_gain}


def _cost(run: Measurement) -> tuple[int, int]:
    return run.outcome.planned_steps, run.trial.launched_layout.global_batch_size
