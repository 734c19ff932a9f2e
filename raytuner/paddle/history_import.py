"""Takes results over from a history CSV, such as one that Paddle wrote."""

import ast
import contextlib
import itertools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from raytuner.core import values
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError, logger
from raytuner.core.tables import Row, read_table
from raytuner.job.schema import Job
from raytuner.job.settings import CustomAxis, JobFile, SpaceSettings
from raytuner.logs.follower import printable
from raytuner.paddle.output_files import PaddleFiles
from raytuner.results.measurement import STATUSES, Outcome
from raytuner.space.given_layouts import candidate_from_values, custom_value
from raytuner.store.entries import digest
from raytuner.store.files import write_failure

_RESULT_COLUMNS = ("job_id", "exec_time", "max_mem_usage", "error_info", "status")
_CLUSTER_COLUMNS = ("global_batch_size", "nodes", "estimated_dp_degree", "sharding_overlap")


@dataclass(frozen=True)
class OutsideCsv:
    path: Path
    digest: str
    needs_copy: bool
    """The run may write its own history over it."""

    def results(self, settings: SpaceSettings, metric: str, step_time: str | None) -> list[tuple[Candidate, Outcome]]:
        wanted = [*settings.axes.names, *_CLUSTER_COLUMNS, *_RESULT_COLUMNS, metric, *filter(None, [step_time])]
        table, results = read_table(self.path, wanted), []
        if metric not in table.columns and table.rows:
            raise InputError(
                f"{self.path}: no column {metric!r}, so it is not this job's history; move it away to start afresh"
            )
        for row in table.rows:
            try:
                outcome = _outcome(row, metric, step_time or "", table.decimal_comma)
                # A value that the job no longer lists belongs to a layout outside its space.
                if all(_is_listed(row.cells.get(name), axis) for name, axis in settings.axes.custom.items()):
                    results.append((candidate_from_values(settings, row.cells), outcome))
            except ValueError as error:
                raise InputError(f"{self.path}, line {row.line}: {error}") from None
        if self.needs_copy:
            _keep_copy(self.path)
        return results


def history_to_take_over(job: Job, files: PaddleFiles, has_results: bool) -> OutsideCsv | None:
    path = files.history
    if job.resume_csv_file_path:
        path = JobFile(job.source).output_path(job.resume_csv_file_path)
        if not path.exists():
            logger.warning("resume_csv_file_path: %s does not exist, so nothing is taken from it", path)
    # Once the journal has results, our own history is only a view of them.
    if path is None or not path.is_file() or (has_results and path in files.histories):
        return None
    if not job.resume_csv_file_path and path.read_bytes().partition(b"\n")[0].endswith(b",status"):
        # We wrote this file, but its journal is elsewhere or gone, so nothing says that it belongs to this job.
        _keep_copy(path)
        return None
    csv = OutsideCsv(path, digest(path.read_bytes()), needs_copy=bool(files.history) or path in files.histories)
    if files.folder.was_imported_earlier(csv.digest):
        logger.warning("%s belongs to the results that were set apart, and is not used", path)
        return None
    return csv


def _keep_copy(path: Path) -> None:
    numbered = (path.with_stem(f"{path.stem}_copy{number if number > 1 else ''}") for number in itertools.count(1))
    copy = next(each for each in numbered if not each.exists() or each.read_bytes() == path.read_bytes())
    try:
        shutil.copyfile(path, copy)
    except OSError as error:
        raise write_failure(copy, error) from None


def _is_listed(cell: str | None, axis: CustomAxis) -> bool:
    try:
        custom_value(cell, axis)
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
    measured = Outcome("ok", value, step_time_s=number(step_time), duration_s=duration_s)
    return replace(measured, peak_memory_mib=memory_mib, memory_source="nvml") if memory_mib else measured
