"""The files that Paddle's tuner writes, under its names. All but history.csv belong to a mode or to the drop-in."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytuner.command.builder import CommandBuilder
from raytuner.core.secrets import hide_secrets
from raytuner.paddle.dp_estimation import converted_columns, overlap_gains, projection, replica_key
from raytuner.paddle.run_cmd import RunCmdEditor
from raytuner.results.history import History, Standing
from raytuner.results.measurement import Kind, Trial
from raytuner.store.entries import RunEntry
from raytuner.store.files import write_csv
from raytuner.store.folder import OutputFolder

_PROBE_HISTORY = "tuner_gbs_history.csv"


@dataclass(frozen=True)
class PaddleFiles:
    folder: OutputFolder
    probe_history: Path
    history: Path | None = None
    """The copy of history.csv beside the job file. Only the drop-in has this and the log."""
    log: Path | None = None

    @classmethod
    def within(cls, folder: OutputFolder) -> "PaddleFiles":
        return cls(folder, folder.root / _PROBE_HISTORY)

    @classmethod
    def beside(cls, job_file: Path, root: Path | None) -> "PaddleFiles":
        """For the drop-in: Paddle's files where Paddle puts them, and ours in a folder of their own."""
        home, stem = job_file.absolute().parent, job_file.name.partition(".")[0]
        folder = OutputFolder(root.absolute() if root else home / f"{stem}_raytuner", home, home / "best_cfg")
        return cls(folder, Path.cwd() / _PROBE_HISTORY, home / f"{stem}_history.csv", home / f"{stem}_auto_tuner.log")

    @property
    def histories(self) -> list[Path]:
        return [self.folder.history, *filter(None, [self.history])]

    @property
    def tables(self) -> list[Path]:
        """Every CSV that `write_tables` may write."""
        return [*self.histories, *map(_enhanced_path, self.histories), self.probe_history]

    def write_tables(self, history: History, run: RunEntry) -> None:
        if probes := [Standing([probe]) for probe in history.of_kind(Kind.PROBE)]:
            write_csv(self.probe_history, _rows(history, run, probes))
        rows = _rows(history, run, history.standings())
        for path in self.histories if rows else ():
            write_csv(path, rows)
            if run.strategy == "dp_estimation":
                write_csv(_enhanced_path(path), _rows(history, run, history.ranking()), columns=[*rows[0]])

    def leave_config_copies(self, builder: CommandBuilder, trial: Trial) -> None:
        """Paddle leaves each trial's edited files beside the originals. Here they are only for the record."""
        for editor in builder.editors if self.history else ():
            if isinstance(editor, RunCmdEditor) and editor.leaves_copies:
                command = builder.render(trial.layout)
                for file in editor.files:
                    joint = "_" if file.path.suffix == ".json" else ""
                    copy = file.path.with_stem(f"{file.path.stem}{joint}{trial.name}")
                    with contextlib.suppress(OSError):
                        copy.write_text(command.files[command.copies[file.path]], encoding="utf-8")


def _enhanced_path(history: Path) -> Path:
    return history.with_name(f"{history.stem}_enhanced.csv")


def _rows(history: History, run: RunEntry, standings: list[Standing]) -> list[dict[str, Any]]:
    gains = overlap_gains(history)
    first_number = min((standing.deciding.trial.number for standing in standings), default=0)
    rows = []
    for standing in standings:
        replica, columns = standing.deciding, dict[str, Any]()
        if run.conversion and replica.trial.kind == Kind.REPLICA:
            columns |= converted_columns(run.conversion, replica, gains.get(replica_key(replica.layout)))
            is_first = replica.trial.number == first_number
            columns["additional_metric_key"] = projection(run.conversion).name if is_first else None
        rows.append(history_row(standing, run, columns))
    return rows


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
        **({} if standing.is_measured else {"scaled_from_batch_size": trial.launched_layout.global_batch_size}),
        **more_columns,
        "error_info": str(["Out of memory" if is_gpu_oom else hide_secrets(standing.refusal or outcome.cause or "")])
        if standing.status != "ok"
        else None,
        "status": standing.status,
    }
