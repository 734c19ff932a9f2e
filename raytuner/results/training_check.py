"""Whether changed speed settings still train the same model, going by the first steps' loss and gradient norm.

Two runs can be compared if they have the same layout, batch and planned length. The length matters, as a learning
rate's schedule often follows from it.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple

from raytuner.core.candidate import Candidate, identity
from raytuner.core.speed_setting import LOADER_WORKERS, Change
from raytuner.results.measurement import Measurement

_FEWEST_STEPS = 2
_TIMES_THE_SPREAD = 5
_GAP_BEYOND_CHANCE = 0.1
"""Other dropout masks do not move the loss by this share."""


class Gap(NamedTuple):
    """The root mean square of two runs' differences, as a share of the values."""

    loss: float
    grad_norm: float

    def exceeds(self, other: "Gap") -> bool:
        return self.loss > other.loss or self.grad_norm > other.grad_norm


_ROUNDING, _ROUNDING_WITH_EXPERTS = Gap(3e-4, 0.01), Gap(3e-3, 0.03)
"""What another order of the same operations may cause. Among experts, that also sends some tokens elsewhere."""
_MOST_USEFUL_SPREAD = Gap(3e-3, 0.05)


class Verdict(Enum):
    SAME = auto()
    DIFFERS = auto()
    OTHER_RANDOM_NUMBERS = auto()
    NOT_REPEATABLE = auto()


class Comparison(NamedTuple):
    run: Measurement
    reference: Measurement
    changes: frozenset[Change]
    gap: Gap
    verdict: Verdict

    def __str__(self) -> str:
        steps = min(len(each.outcome.first_steps) for each in (self.run, self.reference))
        has_norm = all(each.outcome.first_steps[0][1] is not None for each in (self.run, self.reference))
        norm = f" and the gradient norm by {_percent(self.gap.grad_norm)}" * has_norm
        return (
            f"over the first {steps} steps of #{self.run.trial.number} and the reference "
            f"#{self.reference.trial.number}, the loss differs by {_percent(self.gap.loss)}{norm}"
        )


class TrainingCheck:
    def __init__(self, measurements: Sequence[Measurement], exempt: Collection[str]) -> None:
        """`exempt` names the settings that the job allows to change the numerics. A reference has those too."""
        self._exempt = exempt
        self.groups: dict[tuple[Any, ...], list[Measurement]] = {}
        for run in measurements:
            if run.layout.reference_settings and run.status == "ok":
                self.groups.setdefault(self.group_of(run), []).append(run)
        repeats = (pair for runs in self.groups.values() for pair in pairwise(self._references(runs)))
        gaps = [_gap(*pair) for pair in repeats]
        self.spread = Gap(*map(max, zip(*gaps))) if gaps else None
        """Between two runs of a reference. None until one has been repeated."""
        self.comparisons = [*self._compare()]
        self.refusals = self._blame()
        """Each smallest set of changes that is known to alter the training, with the comparison that shows it."""

    def checked_changes(self, layout: Candidate) -> frozenset[Change]:
        return frozenset(each for each in layout.changed_settings if each[0] not in self._exempt)

    def reference_of(self, layout: Candidate) -> Candidate:
        return replace(layout, changed_settings=tuple(c for c in layout.changed_settings if c[0] in self._exempt))

    def group_of(self, run: Measurement) -> tuple[Any, ...]:
        batch = run.trial.launched_layout.global_batch_size
        return identity(self.reference_of(run.layout)), batch, run.outcome.planned_steps

    def refusal_of(self, layout: Candidate) -> Comparison | None:
        return next((found for blamed, found in self.refusals.items() if blamed <= {*layout.changed_settings}), None)

    def covering(self, layout: Candidate) -> list[Comparison]:
        """The comparisons that have all the layout's changes, and that do not refuse it. Those that pass come first."""
        changes = self.checked_changes(layout)
        found = [each for each in self.comparisons if changes <= each.changes and each.verdict != Verdict.DIFFERS]
        return sorted(found, key=lambda each: (each.verdict != Verdict.SAME, not is_same_layout(each.run, layout)))

    def _references(self, runs: list[Measurement]) -> list[Measurement]:
        return [run for run in runs if has_losses(run) and not self.checked_changes(run.layout)]

    def _compare(self) -> Iterator[Comparison]:
        for runs in self.groups.values():
            for reference in self._references(runs)[:1]:
                for run in filter(has_losses, runs):
                    if changes := self.checked_changes(run.layout):
                        gap = _gap(reference, run)
                        yield Comparison(run, reference, changes, gap, self._verdict(reference, run, gap))

    def _verdict(self, reference: Measurement, run: Measurement, gap: Gap) -> Verdict:
        has_experts = bool(run.trial.model and run.trial.model.stated.get("num_experts", 1) > 1)
        rounding = _ROUNDING_WITH_EXPERTS if has_experts else _ROUNDING
        if not gap.exceeds(rounding):
            return Verdict.SAME
        # Each loader worker has a seed of its own, so another number of them augments the data differently.
        has_other_workers = LOADER_WORKERS in dict(run.layout.changed_settings)
        if (has_other_workers or _drew_other_numbers(reference, run)) and gap.loss < _GAP_BEYOND_CHANCE:
            return Verdict.OTHER_RANDOM_NUMBERS
        spread = self.spread or Gap(0, 0)
        if gap.exceeds(Gap(*(max(least, _TIMES_THE_SPREAD * own) for least, own in zip(rounding, spread)))):
            return Verdict.DIFFERS
        return Verdict.NOT_REPEATABLE if spread.exceeds(_MOST_USEFUL_SPREAD) else Verdict.SAME

    def _blame(self) -> dict[frozenset[Change], Comparison]:
        blamed: dict[frozenset[Change], Comparison] = {}
        for failed in (each for each in self.comparisons if each.verdict == Verdict.DIFFERS):
            beside = (each for each in self.comparisons if each.reference is failed.reference)
            cleared = {change for each in beside if each.verdict != Verdict.DIFFERS for change in each.changes}
            blamed.setdefault(failed.changes - cleared or failed.changes, failed)
        return {changes: found for changes, found in blamed.items() if not any(other < changes for other in blamed)}


def has_losses(run: Measurement) -> bool:
    return sum(step[0] is not None for step in run.outcome.first_steps) >= _FEWEST_STEPS


def is_same_layout(run: Measurement, layout: Candidate) -> bool:
    """Whatever their settings."""
    return identity(replace(run.layout, changed_settings=())) == identity(replace(layout, changed_settings=()))


def _gap(reference: Measurement, run: Measurement) -> Gap:
    def of(column: int) -> float:
        steps = zip(reference.outcome.first_steps, run.outcome.first_steps)
        pairs: list[Any] = [(a[column], b[column]) for a, b in steps if None not in (a[column], b[column])]
        return math.hypot(*(a - b for a, b in pairs)) / (math.hypot(*(a for a, _ in pairs)) or 1)

    return Gap(of(0), of(1))


def _drew_other_numbers(reference: Measurement, run: Measurement) -> bool:
    """The observer sees the generators' state after each step. Without it, only the job can tell of dropout."""
    ours, theirs = zip(*((a[2], b[2]) for a, b in zip(reference.outcome.first_steps, run.outcome.first_steps)))
    if None in ours:
        return bool(run.trial.model and run.trial.model.stated.get("has_dropout"))
    return ours != theirs and 2 * len({*ours}) > len(ours) + 1


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.01 else f"{share:.3%}"
