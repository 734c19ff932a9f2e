"""history.csv: Paddle's columns, best first, plus `status`."""

import json
from pathlib import Path
from typing import Any

from raytuner.config.tables import escape_formula
from raytuner.results.files import replace_file
from raytuner.results.ranking import Standing


def history_row(standing: Standing, metric_name: str) -> dict[str, Any]:
    trial, outcome = standing.trial, standing.trial.outcome
    is_gpu_oom = outcome.status == "oom" and outcome.exhausted in ("gpu", None)
    memory_mib = standing.peak_memory_mib
    return {
        "job_id": trial.job_id,
        **trial.candidate,
        "acc_steps": trial.acc_steps,
        "global_batch_size": trial.global_batch_size,
        "exec_time": round(outcome.duration_s, 2),
        metric_name: standing.metric,
        "max_mem_usage": "OOM" if outcome.status == "oom" else memory_mib and round(memory_mib),
        "error_info": str(["Out of memory" if is_gpu_oom else outcome.cause]) if outcome.status != "ok" else None,
        "status": outcome.status,
    }


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    import pandas as pd

    table = pd.DataFrame([{_cell(key): _cell(value) for key, value in row.items()} for row in rows], dtype=object)
    replace_file(path, table.to_csv(index=False, lineterminator="\n"))


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return escape_formula(value) if isinstance(value, str) else value
