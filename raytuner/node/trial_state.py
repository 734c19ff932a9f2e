"""What the reports of all its nodes say of a running trial, and the verdict if it ended now."""

import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from raytuner.logs.follower import Findings, printable
from raytuner.logs.observation import Observation
from raytuner.logs.verdict import has_finished_training, judge, metric_rank, refused_path, with_observation
from raytuner.node.node_run import NodeReport
from raytuner.node.orders import NodeOrders
from raytuner.results.measurement import Outcome, StopReason

_TAIL_BYTES = 2000
_SMALLEST_GROWTH = 0.003
_TIME_TO_IMPORT_TORCH_S = 30


def memory_growth_mib(peak_mib_by_step: Mapping[int, float]) -> float:
    """For each step, if the peak rose in every third of the steps after the first quarter. Otherwise 0."""
    points = [(step, mib) for step, mib in peak_mib_by_step.items() if step > max(max(peak_mib_by_step) / 4, 1)]
    if len(points) < 4:
        return 0.0
    steps, peaks = zip(*(points[round(third * (len(points) - 1) / 3)] for third in range(4)))
    is_growing = all(after > (1 + _SMALLEST_GROWTH) * before > 0 for before, after in pairwise(peaks))
    return round((peaks[-1] - peaks[0]) / (steps[-1] - steps[0]), 2) if is_growing else 0.0


class TrialState:
    def __init__(self, orders: NodeOrders) -> None:
        self._orders, self._started_at = orders, time.monotonic()
        self.observation = Observation(orders.layout.dp_degree * orders.layout.sharding_degree)
        self._reports: list[NodeReport] = []
        self._exit_codes: dict[int, int] = {}
        self._findings: dict[int, Findings] = {}
        self._tail = b""
        self._peak_mib_by_step: dict[int, float] = {}

    def absorb(self, reports: list[NodeReport]) -> dict[int, bytes]:
        """Returns each rank's new output."""
        self._reports, orders = reports or self._reports, self._orders
        for report in reports:
            self._exit_codes |= report.exit_codes
            for process, records in report.records.items():
                self.observation.add(f"{process}-{report.host}", records)
        if found := {rank: each for report in self._reports for rank, each in report.findings.items()}:
            batch = orders.layout.global_batch_size
            self._findings = with_observation(found, self.observation, orders.log_format, batch)
            step = max(self.observation.steps, self._findings[self.reporting_rank].metric.steps)
            self._peak_mib_by_step.setdefault(step, max(report.peak_memory_mib or 0 for report in self._reports))
        output = {rank: data for report in reports for rank, data in report.output.items()}
        self._tail = b"".join([self._tail, *(data[-_TAIL_BYTES:] for data in output.values())])[-_TAIL_BYTES:]
        return output

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def silent_s(self) -> float:
        return min(report.silent_s for report in self._reports)

    @property
    def last_line(self) -> str:
        """The last that is more than a rule of dashes or stars."""
        lines = [line for line in self._tail.decode(errors="replace").splitlines() if any(map(str.isalnum, line))]
        return printable(lines[-1]) if lines else ""

    @property
    def has_exited(self) -> bool:
        return len(self._exit_codes) == len(self._findings)

    @property
    def has_failed_rank(self) -> bool:
        return any(self._exit_codes.values()) or any(report.fault or report.wrong_ranks for report in self._reports)

    @property
    def has_finished_training(self) -> bool:
        planned_steps = self._orders.command.steps if self._orders.is_length_set else 0
        return has_finished_training(self._findings, self._exit_codes, planned_steps)

    @property
    def has_made_its_steps(self) -> bool:
        """By the observer's count. A trainer that is told how many steps to make is left to end by itself."""
        is_ours_to_end = self._orders.log_format.is_observed or not self._orders.is_length_set
        return is_ours_to_end and self.observation.steps >= self._orders.command.steps

    @property
    def is_unobservable(self) -> bool:
        """The job needs the observer, but the command prints speeds without having imported PyTorch under it."""
        is_blind = self._orders.log_format.is_observed and not self.observation.imports_torch
        prints_speeds = any(each.speed_labels for each in self._findings.values())
        return is_blind and prints_speeds and (self.has_exited or self.elapsed_s > _TIME_TO_IMPORT_TORCH_S)

    @property
    def is_hopeless(self) -> bool:
        return self._findings[self.reporting_rank].health.is_hopeless

    @property
    def reporting_rank(self) -> int:
        return metric_rank(self._findings)

    @property
    def recent_readings(self) -> tuple[float, ...]:
        return self._findings[self.reporting_rank].metric.recent[-20:]

    def outcome(self, stopped: StopReason | None = None) -> Outcome:
        """The verdict if the trial ended now."""
        if fault := next((report.fault for report in self._reports if report.fault), None):
            return Outcome("error", cause=fault, fault=True, duration_s=self.elapsed_s)
        if wrong_ranks := next((report.wrong_ranks for report in self._reports if report.wrong_ranks), None):
            return Outcome("error", cause=wrong_ranks, stopped=StopReason.WRONG_RANKS, duration_s=self.elapsed_s)
        outcome = self._judged(stopped)
        if outcome.fault and outcome.stopped not in (StopReason.REFUSED_WRITE, StopReason.UNOBSERVED):
            hosts = (r.host for r in self._reports if any(outcome.log == f"workerlog.{rank}" for rank in r.findings))
            outcome = replace(outcome, cause=f"{outcome.cause} (on {next(hosts, self._reports[0].host)})")
        source = self._reports[0].memory_source
        # The device's own measurement is the best, and the trainer's report beats resident memory.
        if source == "nvml" or outcome.peak_memory_mib is None:
            peak_mib = max(report.peak_memory_mib or 0 for report in self._reports) or None
            return replace(outcome, peak_memory_mib=peak_mib, memory_source=source)
        return outcome

    def _judged(self, stopped: StopReason | None) -> Outcome:
        log_format = self._orders.log_format
        outcome = judge(self._findings, self._exit_codes, log_format, stopped)
        if outcome.status == "no_metric" and self.is_unobservable:
            outcome = replace(outcome, stopped=StopReason.UNOBSERVED, fault=True)
        elif outcome.status != "ok" and log_format.is_observed and self.observation.failure:
            outcome = replace(outcome, cause=f"{outcome.cause} (the observer gave up on {self.observation.failure})")
        refused = (refused_path(each.refused_write) for each in self._findings.values() if each.refused_write)
        changes = [*(path for report in self._reports for path in report.changes), *filter(None, refused)]
        return replace(
            outcome,
            duration_s=round(self.elapsed_s, 3),
            measured_by="observer" if log_format.is_observed else "log",
            observed=self.observation.summary(log_format.averaging.warmup_steps),
            first_steps=self.observation.first_steps(),
            memory_growth_mib=memory_growth_mib(self._peak_mib_by_step),
            tried_to_change=tuple(dict.fromkeys(changes)),
        )
