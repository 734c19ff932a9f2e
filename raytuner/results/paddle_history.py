"""Takes results over from a history CSV, such as one that Paddle wrote."""

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path

from raytuner.config import values
from raytuner.config.schema import Job
from raytuner.config.tables import Row, read_table
from raytuner.errors import InputError
from raytuner.launch.logs import printable
from raytuner.results.outcome import STATUSES, Outcome
from raytuner.space.candidate import Candidate
from raytuner.space.rows import axis_names, candidate_from_values, custom_value

_RESULT_COLUMNS = ("job_id", "exec_time", "max_mem_usage", "error_info", "status")
_CLUSTER_COLUMNS = ("global_batch_size", "nodes", "estimated_dp_degree", "sharding_overlap")


def read_history(path: Path, job: Job) -> Iterator[tuple[Candidate, Outcome]]:
    metric = job.metric_cfg.name or ""
    step_time = job.search_algo.conversion.step_time or ""
    table = read_table(
        path, [*axis_names(job), *_CLUSTER_COLUMNS, *_RESULT_COLUMNS, metric, *filter(None, [step_time])]
    )
    if metric not in table.columns and table.rows:
        raise InputError(f"{path}: no column {metric!r}, so it is not this job's history; move it away to start afresh")
    for row in table.rows:
        try:
            outcome = _outcome(row, metric, step_time, table.decimal_comma)
            # A value that the job no longer lists belongs to a layout outside its space.
            if all(_is_listed(job, name, row) for name in job.custom_search_dim):
                yield candidate_from_values(job, row.cells), outcome
        except ValueError as error:
            raise InputError(f"{path}, line {row.line}: {error}") from None


def _is_listed(job: Job, name: str, row: Row) -> bool:
    try:
        custom_value(row.cells.get(name), job.custom_search_dim[name])
    except ValueError:
        return False
    return True


def _outcome(row: Row, metric: str, step_time: str, decimal_comma: bool) -> Outcome:
    def number(column: str) -> float | None:
        text = row.cells.get(column, "")
        if values.is_blank(text) or text.lower() in ("oom", "nan", "inf", "-"):
            return None
        try:
            return values.parse_cell_number(text, decimal_comma)
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None

    value, cause = number(metric), row.cells.get("error_info", "")
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        cause = ", ".join(ast.literal_eval(cause[:5000])) if cause.startswith("[") else cause
    status = row.cells.get("status", "").lower()
    if row.cells.get("max_mem_usage", "").upper() == "OOM" or cause == "Out of memory":
        status = "oom"
    elif status not in STATUSES or status == "ok":
        status = "error" if value is None else "ok"
    duration_s = number("exec_time") or 0.0
    if status != "ok":
        return Outcome(status, cause=printable(cause) or "failed in the imported history", duration_s=duration_s)
    memory_mib = number("max_mem_usage") or None
    return Outcome(
        "ok",
        value,
        step_time_s=number(step_time),
        peak_memory_mib=memory_mib,
        memory_source="nvml" if memory_mib else None,
        duration_s=duration_s,
    )
