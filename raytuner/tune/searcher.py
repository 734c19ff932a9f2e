"""A job's axes as a Tune search space, and the Tune Searcher over raytuner's search."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.sample import Categorical, Domain

from raytuner.api import Search, queue_of
from raytuner.build import JobParts, search_engine
from raytuner.core.axis_table import AXES_IN_COLUMN_ORDER
from raytuner.core.errors import InputError
from raytuner.job.schema import Job
from raytuner.results.measurement import Outcome
from raytuner.search.orders import TrialOrders
from raytuner.search.trial_queue import TrialQueue
from raytuner.space.enumeration import axis_values
from raytuner.space.space import Space
from raytuner.tune.layout_trial import outcome_of


class QueueSearcher(Searcher):
    """Suggests a trial queue's attempts to Tune, and hands the queue their outcomes."""

    def __init__(self, queue: TrialQueue) -> None:
        self._queue = queue
        self._attempts: dict[str, TrialOrders] = {}
        self._searched: list[str] = []
        super().__init__(metric="metric", mode="max" if queue.engine.history.objective.metric.maximize else "min")

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        self._searched = [name for name, domain in config.items() if isinstance(domain, Domain)]
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._queue.failure:
            raise self._queue.failure
        if (attempt := self._queue.next_attempt()) is None:
            return None if self._queue.running else str(Searcher.FINISHED)
        self._attempts[trial_id] = attempt
        layout = attempt.trial.layout
        # Every key of param_space needs a value, or the trial would get the tune.choice object in its place.
        # A batch-size probe lacks some keys of the later layouts, and they lack one of its own.
        others = {name: getattr(layout, name, None) for name in self._searched}
        return others | attempt.as_config()

    def on_trial_complete(self, trial_id: str, result: Mapping[str, Any] | None = None, error: bool = False) -> None:
        if (attempt := self._attempts.pop(trial_id, None)) is None:
            return
        if error or not result or "status" not in result:
            outcome = Outcome("error", cause="the trial's Ray worker or its node died", fault=True)
        else:
            outcome = outcome_of({**result, "stopped": self._queue.early_stops.get(trial_id, result.get("stopped"))})
        try:
            self._queue.complete(attempt, outcome)
        except Exception as failure:
            # Tune would take this for the trial's failure, and go on.
            self._queue.failure = failure

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its settings for Tuner.restore, which the journal replaces.
        return {"_metric": self._metric, "_mode": self._mode}


class LayoutSearcher(QueueSearcher):
    """Suggests the valid layouts in the order of the job's strategy, and tells it each result.

    Use it with `num_samples=-1`: it says when it has finished. If the `param_space` lists fewer values
    for an axis than the job does, it keeps to them.
    """

    def __init__(self, search: Search) -> None:
        self._search = search
        super().__init__(queue := queue_of(search))
        # A trainable of the user's own may ignore the batch in its config.
        queue.may_shorten &= "short_steps" in search.job.model_fields_set

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        axes = self._search.candidates[0].as_dict()
        allowed = {}
        for name, domain in config.items():
            if isinstance(domain, Domain | dict) and not (name in axes and isinstance(domain, Categorical)):
                raise InputError(f"param_space: {name} must be an axis of the job, given as tune.choice or a value")
            if name in axes:
                allowed[name] = list(domain.categories) if isinstance(domain, Categorical) else [domain]
        self._queue.engine.allowed_values = allowed
        for candidate in self._search.candidates if allowed else ():
            layout = candidate.as_dict()
            if any(layout[name] not in options for name, options in allowed.items()):
                self._search.abandon(candidate)
        return super().set_search_properties(metric, mode, config, **spec)


def param_space(job: Job) -> dict[str, Any]:
    """For each axis, a `tune.choice` of the values that some valid candidate has.

    Not every mix of them is valid. `LayoutSearcher` draws only the valid ones; under another searcher
    the trainable turns an invalid mix down without launching it.
    """
    return _choices(search_engine(JobParts(job).with_gpus_detected()).space.values_by_axis)


def live_param_space(space: Space) -> dict[str, Any]:
    """The same for a whole run, in which batch-size probes may be followed by a space that is not known yet."""
    settings, values = space.settings, dict(space.values_by_axis)
    if settings.global_batch_size is None:
        # Every batch that the probes can find divides the largest, so its micro batches cover them all.
        later = axis_values(replace(settings, global_batch_size=max(values["global_batch_size"])))
        later = {axis.name: later[axis.name] for axis in AXES_IN_COLUMN_ORDER if later[axis.name] != (None,)}
        later |= {name: axis.values for name, axis in settings.axes.custom.items()}
        later |= {each.name: tuple(option.value for option in each.options) for each in settings.axes.speed_settings}
        later |= {op: tuple(range(settings.model.layer_count + 1)) for op in settings.axes.refined_ops}
        values |= {name: [*dict.fromkeys([*values.get(name, [None]), *more])] for name, more in later.items()}
    return _choices(values)


def _choices(values: dict[str, list[Any]]) -> dict[str, Any]:
    return {name: tune.choice(options) for name, options in values.items()}
