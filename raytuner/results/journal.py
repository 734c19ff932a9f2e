"""The one record of a search: JSON lines, only ever appended to. docs/results.md describes the format."""

import contextlib
import json
import logging
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from raytuner.config.schema import Job
from raytuner.config.settings import strategy_name, winner_memory_limit_mib
from raytuner.errors import InputError
from raytuner.results.conversion import Conversion
from raytuner.results.files import write_failure
from raytuner.results.outcome import STATUSES, TrialResult

logger = logging.getLogger("raytuner")

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunInfo:
    """What is needed to rank and show the results. Each run over the folder appends its own."""

    metric: str
    maximize: bool
    cluster: dict[str, Any]
    strategy: str
    candidates: int
    memory_limit_mib: float | None = None
    """The most that the winner may use."""
    conversion: Conversion | None = None
    step_time_label: str | None = None
    current_layout: dict[str, Any] | None = None
    imported: str | None = None
    """The digest of a history CSV whose results were taken over."""
    outside_space: list[int] = field(default_factory=list)
    """Trials of layouts that the job no longer allows. They are kept, but not ranked."""
    forgotten: list[int] = field(default_factory=list)
    """Failed trials that are to be tried again."""


def describe_run(job: Job, cluster: dict[str, Any], candidates: int) -> RunInfo:
    metric, strategy, settings = job.metric_cfg.name or "metric", strategy_name(job), job.search_algo.conversion
    conversion = None
    # A replica's step time needs no conversion: it is already that of the large cluster.
    if strategy == "dp_estimation" and job.metric_cfg.maximize:
        conversion = Conversion(
            metric,
            bandwidths_gb_s=list(settings.comm_bw) if settings.step_time else [],
            gradients_gb=(int(settings.model_size_b) or settings.model_size_b) * (6 if settings.amp else 4),
            tokens_per_sample=None if settings.need_unify else job.model_cfg.max_seq_length or 2048,
        )
    step_time_label = settings.step_time if settings.step_time != metric else None
    limit_mib = winner_memory_limit_mib(job)
    return RunInfo(
        metric, job.metric_cfg.maximize, cluster, strategy, candidates, limit_mib, conversion, step_time_label
    )


@dataclass
class Record:
    """A journal's content."""

    fingerprint: dict[str, str] = field(default_factory=dict)
    run: RunInfo | None = None
    trials: list[TrialResult] = field(default_factory=list)
    forgotten: set[int] = field(default_factory=set)
    ending: dict[str, Any] = field(default_factory=dict)
    """Of the latest run, if it came to an end: `reason` and `best`."""

    def current_trials(self) -> list[TrialResult]:
        hidden = self.forgotten.union(self.run.outside_space if self.run else ())
        return [trial for trial in self.trials if trial.job_id not in hidden]

    def apply(self, entry: dict[str, Any]) -> None:
        kind = entry["type"]
        if kind == "header":
            self.fingerprint = dict(entry["fingerprint"])
        elif kind == "run":
            self.run, self.ending = _RUN_INFO.validate_python(entry), {}
            self.forgotten.update(self.run.forgotten)
        elif kind == "trial":
            trial = _TRIAL.validate_python(entry)
            has_metric = trial.outcome.metric is not None and math.isfinite(trial.outcome.metric)
            if trial.outcome.status not in STATUSES or has_metric != (trial.outcome.status == "ok"):
                raise ValueError("the status and the metric disagree")
            self.trials.append(trial)
        elif kind == "end":
            self.ending = entry


_RUN_INFO = TypeAdapter(RunInfo)
_TRIAL = TypeAdapter(TrialResult)


def read_journal(path: Path) -> Record:
    record = Record()
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    _read_line(record, line, f"{path}, line {number}")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    return record


def _read_line(record: Record, line: bytes, where: str) -> None:
    try:
        entry = json.loads(line)
        is_newer = entry["type"] == "header" and entry["format"] > FORMAT_VERSION
        if not is_newer:
            record.apply(entry)
    except (ValueError, KeyError, TypeError, RecursionError):
        logger.warning("%s: cut short or damaged, and passed over", where)
        return
    if is_newer:
        raise InputError(f"{where}: format {entry['format']} is from a newer raytuner; upgrade, or use another --out")


def _drop_torn_line(path: Path) -> None:
    """A crash or a full disk can leave half a line, which holds no result."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        last = data.rpartition(b"\n")[2]
        try:
            json.loads(last or b"{}")
        except (ValueError, RecursionError):
            logger.warning("%s: the last line was cut short, and is dropped", path)
            os.truncate(path, len(data) - len(last))


class Journal:
    """With no path, the record is only kept in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        if path and path.is_file():
            _drop_torn_line(path)
        self.record = read_journal(path) if path and path.exists() else Record()

    def start(self, fingerprint: dict[str, str]) -> None:
        self._append({"type": "header", "format": FORMAT_VERSION, "fingerprint": fingerprint})

    def begin_run(self, run: RunInfo) -> None:
        self._append({"type": "run", **asdict(run)})

    def add(self, trial: TrialResult) -> None:
        self._append({"type": "trial", **asdict(trial)})

    def end_run(self, reason: str, best: dict[str, Any] | None) -> None:
        self._append({"type": "end", "reason": reason, "best": best})

    def _append(self, entry: dict[str, Any]) -> None:
        self.record.apply(entry)
        if self.path is None:
            return
        line = json.dumps(entry, allow_nan=False).encode() + b"\n"
        try:
            with self.path.open("a+b") as file:
                # A last line without its line end must not swallow this one.
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    line = b"\n" + line
                file.write(line)
                file.flush()
                with contextlib.suppress(OSError):
                    os.fsync(file.fileno())
        except OSError as error:
            raise write_failure(self.path, error) from None
