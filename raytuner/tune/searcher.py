"""The Tune Searcher over `raytuner.Search`."""

from collections.abc import Mapping
from typing import Any

from ray.tune.search import Searcher
from ray.tune.search.sample import Categorical, Domain

from raytuner.errors import InputError
from raytuner.results.outcome import Outcome
from raytuner.search.search import Search
from raytuner.tune.trial import outcome_of
from raytuner.tuning.session import Session, Trial


class LayoutSearcher(Searcher):
    """Suggests the valid layouts in the order of the job's strategy, and tells it each result.

    Use it with `num_samples=-1`: it says when it has finished. If the `param_space` lists fewer values
    for an axis than the job does, it keeps to them.
    """

    def __init__(self, search: Search | Session) -> None:
        self._session = search if isinstance(search, Session) else Session(search)
        self._trials: dict[str, Trial] = {}
        self._faults = 0
        self._stop_reasons: Mapping[str, str] = {}
        super().__init__(metric="metric", mode="max" if self._session.search.job.metric_cfg.maximize else "min")

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        search = self._session.search
        axes = search.candidates[0].as_dict()
        allowed = {}
        for name, domain in config.items():
            if isinstance(domain, Domain | dict) and not (name in axes and isinstance(domain, Categorical)):
                raise InputError(f"param_space: {name} must be an axis of the job, given as tune.choice or a value")
            if name in axes:
                allowed[name] = list(domain.categories) if isinstance(domain, Categorical) else [domain]
        for candidate in search.candidates if allowed else ():
            layout = candidate.as_dict()
            if any(layout[name] not in options for name, options in allowed.items()):
                search.abandon(candidate)
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._session.failure:
            raise self._session.failure
        trial = self._session.next_trial()
        if trial is None:
            return None if self._session.running else str(Searcher.FINISHED)
        self._trials[trial_id] = trial
        c = trial.candidate
        orders = {"name": trial.name, "time_limit_s": trial.time_limit_s, "global_batch_size": c.global_batch_size}
        return c.as_dict() | {"trial": orders | {"faults_so_far": self._faults, "time_unit": self._session.time_unit}}

    def on_trial_complete(self, trial_id: str, result: Mapping[str, Any] | None = None, error: bool = False) -> None:
        if (trial := self._trials.pop(trial_id, None)) is None:
            return
        if error or not result or "status" not in result:
            outcome = Outcome("error", cause="the trial's Ray worker or its node died", fault=True)
        else:
            outcome = outcome_of({**result, "stopped": self._stop_reasons.get(trial_id, result["stopped"])})
        self._faults += outcome.fault
        try:
            self._session.complete(trial, outcome)
        except Exception as failure:
            # Tune would take this for the trial's failure, and go on.
            self._session.failure = failure

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its settings for Tuner.restore, which the journal replaces.
        return {"_metric": self._metric, "_mode": self._mode}
