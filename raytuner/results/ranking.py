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
        if trial.role != "probe" and not (trial.repeat_of and trial.outcome.fault):
            groups.setdefault(trial.repeat_of or trial.job_id, []).append(trial)
    sign = -1 if record.run is None or record.run.maximize else 1
    standings = [Standing(trials) for trials in groups.values()]
    return sorted(standings, key=lambda standing: (standing.metric is None, sign * (standing.metric or 0)))


def is_within_limit(record: Record, standing: Standing) -> bool:
    limit_mib = record.run.memory_limit_mib if record.run else None
    return limit_mib is None or (standing.peak_memory_mib or 0) <= limit_mib


def successes(record: Record) -> list[Standing]:
    """Best first. Replicas are ranked by what they predict for the large cluster."""
    ran = [standing for standing in rank_layouts(record) if standing.status == "ok" and standing.trial.role != "twin"]
    conversion = record.run.conversion if record.run else None
    if conversion is None:
        return ran

    def predicted(standing: Standing) -> tuple[float, float]:
        columns = conversion.columns(standing.trial)
        return columns[conversion.ranking_column] or 0, (standing.metric or 0) / standing.trial.num_gpus

    return sorted(ran, key=predicted, reverse=True)


def contenders(record: Record) -> list[Standing]:
    """The layouts that may win, best first. If all are over the memory limit, the one that is least so."""
    ran = successes(record)
    within = [standing for standing in ran if is_within_limit(record, standing)]
    return within or sorted(ran, key=lambda standing: standing.peak_memory_mib or 0)[:1]
