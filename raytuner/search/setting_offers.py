"""Which variants of the layouts are on offer for the next trial, so that settings need not multiply the space.

A value that has never run is tried on a layout that has, where a crash or another loss can only be its own doing.
Other layouts get the values that have paid so far, and those that may make them fit.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from raytuner.core.candidate import Candidate, identity
from raytuner.core.speed_setting import Change, Option, Setting, changes_text
from raytuner.results.history import History
from raytuner.results.measurement import Measurement
from raytuner.space.variants import VariantRules, with_changes

if TYPE_CHECKING:
    from raytuner.search.engine import SearchEngine

_MOST_MIXES, _MOST_NEW_VALUES = 400, 4
_SIZE_BANDS, _LAYOUTS_PER_BAND, _MOST_PROMISING = 20, 5, 150
_WAIT_WORTH_HIDING = 0.05
CHANCE_THAT_A_NEW_VALUE_RUNS, _CHANCE_THAT_A_SUSPECT_RUNS = 0.95, 0.5


class Crashes:
    """What the trials so far show of which values can run at all."""

    def __init__(self, history: History) -> None:
        runs = [each for each in history.measurements if each.is_evidence]
        ran = [each.layout for each in runs if each.status == "ok"]
        self.proven = {change for layout in ran for change in layout.changed_settings}
        self.dropped: dict[Change, Measurement] = {}
        self.suspects: set[Change] = set()
        self.failed_layouts: set[tuple[object, ...]] = set()
        """Those that crashed with no doubtful value to blame."""
        sound, times = {identity(with_changes(layout, ())) for layout in ran}, Counter[Change]()
        crashes = [
            (each, {*each.layout.changed_settings} - self.proven) for each in runs if each.status not in ("ok", "oom")
        ]
        for run, unproven in sorted(crashes, key=lambda crash: len(crash[1])):
            layout = identity(with_changes(run.layout, ()))
            if unproven & self.dropped.keys():
                continue
            times.update(unproven)
            if len(unproven) == 1 and (layout in sound or times[min(unproven)] > 1):
                self.dropped[min(unproven)] = run
            elif not unproven and layout not in sound:
                self.failed_layouts.add(layout)
            self.suspects |= unproven

    def chance_to_run(self, layout: Candidate) -> float:
        unproven = {*layout.changed_settings} - self.proven
        return math.prod(
            _CHANCE_THAT_A_SUSPECT_RUNS if each in self.suspects else CHANCE_THAT_A_NEW_VALUE_RUNS for each in unproven
        )


def dropped_settings(history: History) -> dict[str, str]:
    """The reason for each value, or each set of values, that may not win."""
    crashed = {
        changes_text([change]): f"#{run.trial.number} failed with it: {run.outcome.cause or run.status}"
        for change, run in Crashes(history).dropped.items()
    }
    refusals = history.training_check.refusals.items()
    return crashed | {changes_text(changes): f"it changes the training: {found}" for changes, found in refusals}


class Offers:
    def __init__(self, engine: "SearchEngine") -> None:
        self._engine, self._history, self._space = engine, engine.history, engine.space
        self._rules, self._crashes = VariantRules(engine.space.settings), Crashes(engine.history)
        self._check = self._history.training_check
        self._values = {
            setting.name: [(setting.name, each.value) for each in setting.options[1:] if self._is_open(setting, each)]
            for setting in self._space.free_settings
        }
        self._settings = {setting.name: setting for setting in self._space.free_settings}

    def one_at_a_time(self) -> list[Candidate]:
        """For a strategy without a posterior, once its layouts are done: the best, with each value not yet tried."""
        if (best := self._history.best()) is None:
            return []
        tried = {change for run in self._history.measurements for change in run.layout.changed_settings}
        singles = self._allowed(self._singles(best.layout))
        return [*(self.urgent(best.layout) or (each for each in singles if not {*each.changed_settings} <= tried))]

    def urgent(self, leader: Candidate) -> list[Candidate]:
        """While the steps wait for data, every other gain is hidden."""
        tried = {name for run in self._history.measurements for name, _ in run.layout.changed_settings}
        names = {name for name, setting in self._settings.items() if setting.hides_data_wait} - tried
        found = [each for each in self._allowed(self._singles(leader)) if names & dict(each.changed_settings).keys()]
        return found[:1] if self._longest_wait() is not None else []

    def for_the_posterior(self, leader: Candidate | None) -> list[Candidate]:
        if leader is None:
            return self._ways_to_fit()
        believed, own = self._believed_best(leader), leader.changed_settings
        variants = [*self._mixes(leader)]
        # A value that the leader's layout cannot have gets its chance on the layouts that can.
        here = {change for each in variants if self._rules.allows(each) for change in each.changed_settings}
        elsewhere = [(c,) for values in self._values.values() for c in values if c not in here]
        for layout in self._shortlist(leader):
            mixes = (own, believed, *((*believed, *more) for more in (self._savers(), *elsewhere)))
            variants += [self._rules.under(layout, changes) for changes in dict.fromkeys(mixes)]
        return self._allowed(iter(variants))

    def _is_open(self, setting: Setting, option: Option) -> bool:
        change, wait = (setting.name, option.value), self._longest_wait()
        if change in self._crashes.dropped or frozenset([change]) in self._check.refusals:
            return False
        if option.repacks_samples and self._history.real_tokens_per_sample is None:
            return False
        return not setting.hides_data_wait or wait is None or wait >= _WAIT_WORTH_HIDING

    def _longest_wait(self) -> float | None:
        shares = ((run.outcome.observed or {}).get("data_wait_share") for run in self._history.measurements)
        return max((share for share in shares if share is not None), default=None)

    def _allowed(self, variants: Iterator[Candidate]) -> list[Candidate]:
        def is_allowed(variant: Candidate) -> bool:
            unproven = {*variant.changed_settings} - self._crashes.proven
            is_traceable = len(unproven) <= _MOST_NEW_VALUES and len(unproven & self._crashes.suspects) <= 1
            return is_traceable and self._is_valid(variant)

        return [each for each in dict.fromkeys(variants) if each.changed_settings and is_allowed(each)]

    def _is_valid(self, variant: Candidate) -> bool:
        is_wanted = all(variant.as_dict()[name] in values for name, values in self._engine.allowed_values.items())
        is_possible = self._space.has(variant) and self._rules.allows(variant)
        return is_wanted and is_possible and not self._check.refusal_of(variant)

    def _singles(self, layout: Candidate) -> Iterator[Candidate]:
        """With one setting other than it has."""
        for name, values in self._values.items():
            for change in (*values, (name, self._settings[name].reference.value)):
                yield with_changes(layout, [*layout.changed_settings, change])

    def _mixes(self, leader: Candidate) -> Iterator[Candidate]:
        choices = [[(name, self._settings[name].reference.value), *values] for name, values in self._values.items()]
        own = leader.changed_settings
        if math.prod(map(len, choices)) <= _MOST_MIXES:
            yield from (with_changes(leader, [*own, *mix]) for mix in product(*choices))
            return
        yield from self._singles(leader)
        yield with_changes(leader, believed := self._believed_best(leader))
        draw = random.Random(f"{self._engine.settings.seed} {len(self._history.measurements)}")
        for _ in range(_MOST_MIXES):
            yield with_changes(leader, [*believed, *map(draw.choice, draw.sample(choices, min(len(choices), 5)))])

    def _believed_best(self, leader: Candidate) -> tuple[Change, ...]:
        """For each setting, the value that should be fastest of those that have run."""
        singles = [each for each in self._singles(leader) if {*each.changed_settings} <= self._crashes.proven]
        singles = [leader, *filter(self._is_valid, singles)]
        indices, estimator = self._engine.admit(singles), self._engine.estimator()
        log_time, values = estimator.typical_log_time(estimator.physics.take(indices)), leader.settings
        for place in np.argsort(-log_time):
            if log_time[place] < log_time[0]:
                values |= dict(singles[place].settings.items() - leader.settings.items())
        return with_changes(leader, values.items()).changed_settings

    def _savers(self) -> tuple[Change, ...]:
        """The values that are known to free memory."""

        def saves(name: str, value: object) -> bool:
            option, reference = self._settings[name].option(value), self._settings[name].reference
            keys = ("has_fused_loss", "has_flash_attention")
            is_leaner = any(option.physics.get(key) and not reference.physics.get(key) for key in keys)
            return is_leaner or option.activations < reference.activations

        return tuple(change for values in self._values.values() for change in values[::-1] if saves(*change))

    def _ways_to_fit(self) -> list[Candidate]:
        """Once the reference has run out of memory, and nothing has run yet."""
        if not any(run.status == "oom" for run in self._history.measurements):
            return []
        mixes = [self._savers(), *((change,) for values in self._values.values() for change in values)]
        return self._allowed(self._rules.under(layout, mix) for layout in self._shortlist(None) for mix in mixes)

    def _shortlist(self, leader: Candidate | None) -> list[Candidate]:
        """The layouts that promise most under the reference settings, and the fastest of each size, fit or not."""
        from raytuner.search.acquisition import Situation, weigh

        engine, layouts = self._engine, self._space.candidates
        estimator, eligible = engine.estimator(), engine.availability.is_distinct.copy()
        eligible[len(layouts) :] = False
        indices = np.flatnonzero(eligible)
        if len(indices) > _MOST_PROMISING + _SIZE_BANDS * _LAYOUTS_PER_BAND:
            best = self._space.layout_index_of(leader) if leader else None
            weighed = weigh(estimator, Situation(eligible, np.ones(len(eligible)), [], best, [engine.settings.seed]))
            log_time = estimator.physical_log_time(estimator.physics)
            bands = np.array_split(indices[np.argsort(estimator.physics.peak_mib[indices])], _SIZE_BANDS)
            fastest = [band[np.argsort(log_time[band])[:_LAYOUTS_PER_BAND]] for band in bands]
            indices = np.unique(
                np.concatenate([weighed.indices[np.argsort(-weighed.promise)[:_MOST_PROMISING]], *fastest])
            )
        return [layouts[index] for index in indices if identity(layouts[index]) not in self._crashes.failed_layouts]
