"""How long a run should take, and how far its steps can be shortened."""

import statistics
from typing import NamedTuple

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.estimate.step_time import NOMINAL_MULTIPLIERS, TERMS, log_step_time
from raytuner.job.settings import Limits
from raytuner.results.history import History
from raytuner.results.measurement import ShortStep
from raytuner.search.early_stop import FEWEST_STEPS, USUAL_STEPS
from raytuner.search.engine import SearchEngine
from raytuner.space.columns import Columns
from raytuner.space.space import Space

USUAL_LAUNCH_S, _USUAL_RUNS = 90.0, 14
_LEAST_PATIENCE_S = 20.0
_FEWEST_MICRO_BATCHES = 8
"""For each micro-batch's worth of once-per-step work."""
_LEAST_ONCE_PER_STEP = 0.5
"""In micro-batches. Trainers also log, clip and synchronise, which the physics leaves out."""


class Pace(NamedTuple):
    launch_s: float
    """All of a run that is not its settled steps."""

    @classmethod
    def of(cls, history: History) -> "Pace":
        ran = [each for each in history.measurements if each.status == "ok" and each.outcome.duration_s]
        rests_s = [each.outcome.duration_s - each.outcome.steps * (each.launched_step_s or 0) for each in ran]
        return cls(max(statistics.median(rests_s), 1) if rests_s else USUAL_LAUNCH_S)

    @property
    def patience_s(self) -> float:
        """Steps that take less than this in all are not worth saving."""
        return max(self.launch_s / 3, _LEAST_PATIENCE_S)

    def long_run_s(self, limits: Limits, step_s: float, confirms: bool = True) -> float:
        return self.launch_s + step_s * limits.steps_of_long_run(step_s, confirms)

    def trial_s(self, step_s: np.ndarray) -> np.ndarray:
        return np.asarray(self.launch_s + np.clip(self.patience_s, FEWEST_STEPS * step_s, USUAL_STEPS * step_s))


def likely_search_s(engine: SearchEngine, limits: Limits, may_shorten: bool) -> tuple[int, float]:
    """How many runs a search should take, and for how long they should hold their GPUs in all."""
    estimator, pace, is_default = engine.estimator(), Pace(USUAL_LAUNCH_S), engine.settings.name == "optuna"
    count = min(limits.trials, _USUAL_RUNS if is_default and engine.settings.stops_when_converged else limits.trials)
    indices = np.array([engine.space.index_of(layout) for layout in engine.ranked_by_estimate()[:count]])
    physics = estimator.physics.take(indices)
    step_s, confirms = np.exp(estimator.physical_log_time(physics)), is_default and limits.repeats > 0
    may_shorten &= confirms and limits.allows_short_steps
    short = ShortSteps.of(engine.availability.columns.take(indices), physics.speed.terms_s, step_s * may_shorten, pace)
    trials_s, options = (
        pace.trial_s(step_s / short.time_factor),
        [o for s in engine.space.free_settings for o in s.options[1:]],
    )
    # Each value takes about one run, and the check of the training another.
    for_settings = min(len(options) + bool(options), limits.trials - len(indices))
    settings_s = for_settings * (trials_s[0] + sum(option.startup_s for option in options))
    total_s = trials_s.sum() + settings_s + confirms * pace.long_run_s(limits, step_s[0])
    return len(indices) + for_settings + confirms, float(total_s)


def startup_s(space: Space, layout: Candidate) -> float:
    """What the layout's settings add to its launch."""
    values = layout.settings
    return sum(each.option(values[each.name]).startup_s for each in space.settings.axes.speed_settings if values)


class ShortSteps(NamedTuple):
    """For each of some layouts. Where shortening does not pay, its batch is 0 and its factor is 1."""

    batch: np.ndarray
    time_factor: np.ndarray
    doubt: np.ndarray

    @classmethod
    def of(cls, c: Columns, terms_s: np.ndarray, step_s: np.ndarray, pace: Pace) -> "ShortSteps":
        """A step is its micro-batches, a pipeline bubble and some once-per-step work. Only the first are cut."""
        term, bubble, full = dict(zip(TERMS, terms_s)), (c.pp - 1) / c.vpp, c.micro_batches
        once_s = sum(term[name] for name in ("optimizer", "pipeline_ramp", "replica_transfer", "replica_latency"))
        once_s += (term["shard_transfer"] + term["shard_latency"]) * (c.stage < 2)
        repeated_s = np.maximum(np.exp(log_step_time(NOMINAL_MULTIPLIERS[None], terms_s)[0]) - once_s, 1e-12)
        once = np.maximum(once_s / repeated_s * (full + bubble), _LEAST_ONCE_PER_STEP)
        # Interleaving needs whole rounds through the stages, and reaches its peak memory only in the second.
        fewest = np.maximum(_FEWEST_MICRO_BATCHES * np.maximum(once, 1), c.pp * (1 + (c.vpp > 1)))
        affordable = full * pace.patience_s / (FEWEST_STEPS + 1) / np.maximum(step_s, 1e-9)
        count = np.minimum(np.ceil(np.maximum(fewest, affordable) / c.pp) * c.pp, full)
        factor = (full + bubble + once) / (count + bubble + once)
        pays = (FEWEST_STEPS + 1) * step_s * (1 - 1 / factor) > 1.5 * pace.patience_s
        doubt = np.log((full + bubble) / (count + bubble) / factor)
        return cls(np.rint(c.batch * count / full * pays).astype(int), np.where(pays, factor, 1), doubt * pays)

    def at(self, row: int) -> ShortStep | None:
        batch, factor, doubt = (each[row].item() for each in self)
        return ShortStep(batch, round(factor, 5), round(doubt, 4)) if batch else None
