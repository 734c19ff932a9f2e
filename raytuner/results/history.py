"""history.csv: Paddle's columns, best first, plus `status`."""

import json
from pathlib import Path
from typing import Any

from raytuner.config.tables import escape_formula
from raytuner.results.conversion import overlap_gains, replica_key
from raytuner.results.files import replace_file
from raytuner.results.folder import OutputFolder, enhanced_path
from raytuner.results.journal import Record
from raytuner.results.ranking import Standing, rank_layouts, successes


def _row(standing: Standing, metric_name: str, extra: dict[str, Any]) -> dict[str, Any]:
    trial, outcome = standing.trial, standing.trial.outcome
    is_gpu_oom = outcome.status == "oom" and outcome.exhausted in ("gpu", None)
    memory_mib = standing.peak_memory_mib
    return {
        "job_id": trial.job_id,
        **trial.candidate,
        **({} if trial.tool_memory_mib is None else {"estimated_memory_usage": trial.tool_memory_mib}),
        "acc_steps": trial.acc_steps,
        "global_batch_size": trial.global_batch_size,
        "exec_time": round(outcome.duration_s, 2),
        metric_name: standing.metric,
        "max_mem_usage": "OOM" if outcome.status == "oom" else memory_mib and round(memory_mib),
        **extra,
        "error_info": str(["Out of memory" if is_gpu_oom else outcome.cause]) if outcome.status != "ok" else None,
        "status": outcome.status,
    }


def history_rows(record: Record, standings: list[Standing]) -> list[dict[str, Any]]:
    run = record.run
    assert run is not None
    gains = overlap_gains(record.current_trials())
    first_id = min((standing.trial.job_id for standing in standings), default=0)
    rows = []
    for standing in standings:
        trial = standing.trial
        extra: dict[str, Any] = {run.step_time_label: trial.outcome.step_time_s} if run.step_time_label else {}
        if len(standing.measurements) > 1:
            extra |= {
                "runs": len(standing.measurements),
                "spread": round(max(standing.measurements) - min(standing.measurements), 5),
            }
        if run.conversion and trial.role == "replica":
            extra |= run.conversion.columns(trial, gains.get(replica_key(trial)))
            extra["additional_metric_key"] = run.conversion.ranking_column if trial.job_id == first_id else None
        rows.append(_row(standing, run.metric, extra))
    return rows


def write_histories(record: Record, folder: OutputFolder) -> None:
    probes = [Standing([trial]) for trial in record.current_trials() if trial.role == "probe"]
    if probes:
        write_csv(folder.probe_history, history_rows(record, probes))
    rows = history_rows(record, rank_layouts(record))
    for path in folder.histories if rows else ():
        write_csv(path, rows)
        if record.run and record.run.strategy == "dp_estimation":
            write_csv(enhanced_path(path), history_rows(record, successes(record)), columns=[*rows[0]])


def write_csv(path: Path, rows: list[dict[str, Any]], columns: list[str] | None = None) -> None:
    """`columns` is the header to use if there are no rows."""
    import pandas as pd

    cells = [{_cell(key): _cell(value) for key, value in row.items()} for row in rows]
    table = pd.DataFrame(cells, columns=None if rows else columns, dtype=object)
    last = [name for name in ("error_info", "status") if name in table]
    table = table[[*(name for name in table if name not in last), *last]]
    replace_file(path, table.to_csv(index=False, lineterminator="\n"))


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return escape_formula(value) if isinstance(value, str) else value
