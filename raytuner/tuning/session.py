"""A search as it is carried out: numbered trials, limits, and the journal. Knows nothing of Ray."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from raytuner.config.settings import strategy_name
from raytuner.estimate.estimator import Estimate
from raytuner.estimate.shape import shape_of
from raytuner.launch.metric import SECONDS_PER_UNIT
from raytuner.results.folder import trial_name
from raytuner.results.journal import Journal, describe_run
from raytuner.results.leaders import next_to_remeasure
from raytuner.results.outcome import Outcome, TrialResult
from raytuner.results.ranking import contenders
from raytuner.search.crashes import most_unlike
from raytuner.search.search import Search
from raytuner.space.candidate import Candidate
from raytuner.tuning.failures import SUSPICIOUS_FAILURES, alike_failures, deserves_another_try, reason_to_give_up


@dataclass(frozen=True)
class Trial:
    job_id: int
    name: str
    candidate: Candidate
    time_limit_s: float = 0
    repeat_of: int | None = None
    """The job_id of the trial that this one measures again."""
    estimate: Estimate | None = None
    attempt: int = 1


class Listener:
    def started(self, trial: Trial) -> None: ...

    def finished(self, result: TrialResult) -> None: ...

    def note(self, message: str) -> None: ...


class Session:
    def __init__(self, search: Search, journal: Journal | None = None, listener: Listener | None = None) -> None:
        self.search = search
        self.state = search._state
        self.journal = journal or Journal()
        self.running: dict[int, Trial] = {}
        self.stop_reason: str | None = None
        self.listener = listener or Listener()
        self._queued: list[tuple[Candidate, int | None]] = []
        self._retries: list[Trial] = []
        self.failure: Exception | None = None
        """Set by whoever could not record a result. The search must end on it."""
        self.has_room: Callable[[list[Candidate], Candidate], bool] = lambda running, candidate: True
        self._results: list[TrialResult] = []
        self._next_id = max((trial.job_id for trial in self.journal.record.trials), default=0) + 1
        self._started_at = time.monotonic()
        if journal is None:
            self.resume({})

    def resume(self, cluster: dict[str, Any], imported: str | None = None, retry_failed: bool = False) -> None:
        """Tells the search all that the journal holds, and opens a new run in it."""
        record = self.journal.record
        outside, forgotten = [], []
        for trial in record.trials:
            if trial.job_id in record.forgotten:
                continue
            if deserves_another_try(trial, record.trials, retry_failed):
                forgotten.append(trial.job_id)
            elif (candidate := self.state.find(trial.candidate, trial.global_batch_size)) is None:
                outside.append(trial.job_id)
            elif not trial.repeat_of:
                self._tell(candidate, trial.outcome)
        run = describe_run(self.search.job, cluster, len(self.search.candidates))
        if (current := self.state.current_index) is not None:
            run = replace(run, current_layout=self.search.candidates[current].as_dict())
        self.journal.begin_run(replace(run, imported=imported, outside_space=outside, forgotten=forgotten))

    def take_over(self, results: Iterable[tuple[Candidate, Outcome]]) -> int:
        """Adds results from elsewhere, for the layouts of this space that have none. Returns how many."""
        known = {
            self.state.find(trial.candidate, trial.global_batch_size) for trial in self.journal.record.current_trials()
        }
        count = 0
        for layout, outcome in results:
            candidate = self.state.find(layout.as_dict(), layout.global_batch_size)
            if candidate is not None and candidate not in known:
                known.add(candidate)
                self._record(Trial(self._take_id(), "", candidate), outcome)
                count += 1
        return count

    @property
    def time_unit(self) -> str | None:
        """A trainer may print one layout's step as 950ms and another's as 1.05s. The first unit serves for all."""
        return next((trial.outcome.time_unit for trial in self.journal.record.trials if trial.outcome.time_unit), None)

    def has_work(self) -> bool:
        """Whether Ray is needed at all."""
        if not self._queued and (candidate := self._next_candidate()):
            self._queued.append((candidate, None))
        if not self._queued and self._may_remeasure():
            self._queue_repeat()
        return bool(self._queued)

    def next_trial(self) -> Trial | None:
        """None if there is nothing to start now; `stop_reason` is then set if there never will be."""
        running = [trial.candidate for trial in self.running.values()]
        # Asking while there is no room would choose without the results that are about to come.
        if running and not self.has_room(running, running[0] if running[0].role == "layout" else Candidate()):
            return None
        if not self._retries and not self.has_work():
            return None
        if not self.has_room(running, self._retries[0].candidate if self._retries else self._queued[0][0]):
            return None
        trial = self._retries.pop(0) if self._retries else self._new_trial(*self._queued.pop(0))
        self.running[trial.job_id] = trial
        self.listener.started(trial)
        return trial

    def complete(self, trial: Trial, outcome: Outcome) -> None:
        del self.running[trial.job_id]
        attempts = 1 + self.search.job.max_retries
        if outcome.fault and trial.attempt < attempts:
            self.listener.note(f"#{trial.job_id} attempt {trial.attempt} of {attempts} is void: {outcome.cause}")
            self._retries.append(replace(trial, attempt=trial.attempt + 1))
            return
        if outcome.metric and outcome.time_unit and (unit := self.time_unit) and unit != outcome.time_unit:
            metric = outcome.metric * SECONDS_PER_UNIT[outcome.time_unit] / SECONDS_PER_UNIT[unit]
            outcome = replace(outcome, metric=float(f"{metric:.10g}"), time_unit=unit)
        self._results.append(self._record(trial, outcome))
        self.listener.finished(self._results[-1])

    def _new_trial(self, candidate: Candidate, repeat_of: int | None) -> Trial:
        job, job_id = self.search.job, self._take_id()
        limit_s = job.max_time_per_task if self._results else job.warmup_time or job.max_time_per_task
        estimate = self.search.estimate(candidate) if candidate.role == "layout" and not shape_of(job).missing else None
        return Trial(job_id, trial_name(job_id, candidate), candidate, limit_s, repeat_of, estimate)

    def _take_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def _record(self, trial: Trial, outcome: Outcome) -> TrialResult:
        c = trial.candidate
        result = TrialResult(
            trial.job_id,
            trial.name,
            c.as_dict(),
            c.gradient_accumulation_steps,
            c.global_batch_size,
            c.num_gpus,
            outcome,
            c.role,
            repeat_of=trial.repeat_of,
            tool_memory_mib=self.state.space.tool_memory_mib.get(c),
            predicted_metric=trial.estimate.metric if trial.estimate else None,
            predicted_memory_mib=round(trial.estimate.memory_mib, 1) if trial.estimate else None,
        )
        self.journal.add(result)
        # Repeats only settle the ranking. The search has ended by then, and must do so again on resume.
        if not trial.repeat_of:
            self._tell(c, outcome)
        return result

    def _next_candidate(self) -> Candidate | None:
        if self.stop_reason:
            return None
        job, ledger = self.search.job, self.state.ledger
        has_run_before = any(trial.outcome.status == "ok" for trial in self.journal.record.trials)
        alike = [] if has_run_before else alike_failures(self._results)
        self.stop_reason = reason_to_give_up(self._results, alike) or self._limit_reached()
        is_suspicious = len(alike) == SUSPICIOUS_FAILURES and strategy_name(job) not in ("customize", "dp_estimation")
        candidate = None
        if not self.stop_reason and is_suspicious and ledger.available.any():
            candidate = None if self.running else ledger.hand_out(most_unlike(ledger))
        elif not self.stop_reason:
            candidate, self.stop_reason = self.search.ask(), self.search.stop_reason
        return candidate

    def _limit_reached(self) -> str | None:
        job = self.search.job
        if self._trials_left() <= 0 and not self.state.is_probing:
            return f"the task_limit of {job.task_limit} trials is reached"
        if self._results and job.max_search_time and time.monotonic() - self._started_at > job.max_search_time:
            return f"the max_search_time of {job.max_search_time:g} s is over"
        return None

    def _trials_left(self) -> int:
        used = sum(trial.role != "probe" for trial in self.journal.record.current_trials())
        return self.search.job.task_limit - used - len(self.running) - len(self._retries)

    def _may_remeasure(self) -> bool:
        """Repeats run last and alone, where no neighbour can disturb them."""
        is_idle = self.stop_reason is not None and not (self.running or self._retries)
        is_healthy = not any(result.outcome.fault for result in self._results[-1:])
        return (
            is_idle and is_healthy and not self._limit_reached() and strategy_name(self.search.job) != "dp_estimation"
        )

    def _queue_repeat(self) -> None:
        job = self.search.job
        # The other strategies promise a list of trials, so they repeat only on evidence of noise.
        unknown_noise = 0.01 if strategy_name(job) == "optuna" else 0
        if leader := next_to_remeasure(contenders(self.journal.record), job.remeasure, unknown_noise):
            first = leader.trials[0]
            if candidate := self.state.find(first.candidate, first.global_batch_size):
                self._queued.append((candidate, first.job_id))

    def _tell(self, candidate: Candidate, outcome: Outcome) -> None:
        # The host's memory says nothing of the GPU's, unless the GPUs are logical and the host is all there is.
        is_host_oom = outcome.exhausted == "killed" or (outcome.exhausted == "host" and outcome.memory_source == "nvml")
        if outcome.fault or (is_host_oom and candidate.role != "probe"):
            self.search.abandon(candidate)
            return
        # Resident memory is not what an estimate of GPU memory describes.
        memory_mib = outcome.peak_memory_mib if outcome.memory_source != "rss" else None
        self.search.tell(candidate, outcome.status, outcome.metric, memory_mib)
