"""From trials to a ranking of layouts."""

import statistics
from dataclasses import dataclass

from raytuner.results.journal import Record
from raytuner.results.outcome import TrialResult


@dataclass(frozen=True)
class Standing:
    """A layout with all its measurements."""

    trials: list[TrialResult]

    @property
    def trial(self) -> TrialResult:
        """The one that speaks for it: a layout that failed even once is no winner."""
        return next((trial for trial in self.trials if trial.outcome.status != "ok"), self.trials[0])

    @property
    def status(self) -> str:
        return self.trial.outcome.status

    @property
    def measurements(self) -> list[float]:
        return [trial.outcome.metric for trial in self.trials if trial.outcome.metric is not None]

    @property
    def metric(self) -> float | None:
        if self.status != "ok":
            return None
        return self.measurements[0] if len(self.trials) == 1 else float(f"{statistics.fmean(self.measurements):.10g}")

    @property
    def peak_memory_mib(self) -> float | None:
        return max((trial.outcome.peak_memory_mib or 0 for trial in self.trials), default=0) or None


def rank_layouts(record: Record) -> list[Standing]:
    """Best first; failures last, in the order in which they ran."""
    groups: dict[int, list[TrialResult]] = {}
    for trial in record.current_trials():
        if not (trial.repeat_of and trial.outcome.fault):
            groups.setdefault(trial.repeat_of or trial.job_id, []).append(trial)
    sign = -1 if record.run is None or record.run.maximize else 1
    standings = [Standing(trials) for trials in groups.values()]
    return sorted(standings, key=lambda standing: (standing.metric is None, sign * (standing.metric or 0)))


def contenders(record: Record) -> list[Standing]:
    """The layouts that may win, best first."""
    return [standing for standing in rank_layouts(record) if standing.status == "ok"]
