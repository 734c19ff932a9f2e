"""history.csv: one row per layout, in Paddle's columns, plus `status`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytuner.core.history import Standing
from raytuner.core.secrets import hide_secrets
from raytuner.job.tables import escape_formula
from raytuner.store.entries import RunEntry
from raytuner.store.safe_writes import replace_file


def history_row(standing: Standing, run: RunEntry, more_columns: Mapping[str, Any]) -> dict[str, Any]:
    trial, outcome, layout = standing.deciding.trial, standing.deciding.outcome, standing.layout
    is_gpu_oom = outcome.status == "oom" and outcome.exhausted in ("gpu", None)
    memory_mib, tool_mib, metrics = standing.peak_memory_mib, trial.prediction.tool_memory_mib, standing.metrics
    return {
        "job_id": standing.first.trial.number,
        **layout.as_dict(),
        **({} if tool_mib is None else {"estimated_memory_usage": tool_mib}),
        "acc_steps": layout.gradient_accumulation_steps,
        "global_batch_size": layout.global_batch_size,
        "exec_time": round(outcome.duration_s, 2),
        run.metric: standing.metric,
        "max_mem_usage": "OOM" if outcome.status == "oom" else memory_mib and round(memory_mib),
        **({run.step_time_label: outcome.step_time_s} if run.step_time_label else {}),
        **({"runs": len(metrics), "spread": round(max(metrics) - min(metrics), 5)} if len(metrics) > 1 else {}),
        **more_columns,
        "error_info": str(["Out of memory" if is_gpu_oom else hide_secrets(outcome.cause or "")])
        if outcome.status != "ok"
        else None,
        "status": outcome.status,
    }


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
