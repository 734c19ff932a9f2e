"""`raytuner report`: the page for the history in a journal, read without its job."""

import argparse
from pathlib import Path

from raytuner.core.cluster import Cluster
from raytuner.core.errors import InputError
from raytuner.model.keys import ModelKeys, model_of
from raytuner.paddle.dp_estimation import projection
from raytuner.report.page import write_report
from raytuner.results.history import History, Objective, metric_by_evidence
from raytuner.results.measurement import measure
from raytuner.results.metric import Metric
from raytuner.store.entries import RunEntry
from raytuner.store.files import require_ours
from raytuner.store.folder import OutputFolder
from raytuner.store.journal import JournalContent, read_journal


def main(arguments: argparse.Namespace) -> int:
    folder = OutputFolder.at(Path(arguments.folder))
    content = read_journal(folder.journal) if folder.journal.is_file() else None
    if content is None or content.run is None:
        raise InputError(f"{arguments.folder} holds no search; give the --out folder of a run, with its journal.jsonl")
    require_ours([folder.report])
    write_report(stored_history(content, content.run), content.run, content.ending, folder.report)
    print(folder.report)
    return 0


def stored_history(content: JournalContent, run: RunEntry) -> History:
    metric = Metric(run.metric, run.maximize, run.metric_unit, run.metric_per, run.is_per_in_doubt)
    ranked_by = projection(run.conversion) if run.conversion else None
    history = History(Objective(metric, run.memory_limit_mib, ranked_by, run.allow_numerics))
    model = model_of(ModelKeys.model_validate(run.model_cfg)) if run.model_cfg else None
    described = run.cluster
    cluster = Cluster(
        described["nodes"], described["gpus_per_node"], described["gpu_name"], described["gpu_memory_gib"]
    )
    for entry in content.trials:
        measurement = measure(entry.trial(model, cluster, reference_settings=run.settings), entry.outcome, metric)
        if entry.job_id in content.forgotten or entry.job_id in run.outside_space:
            history.set_aside.append(measurement)
        else:
            history.add(measurement)
    history.current_layout = run.current_layout
    history.use_metric(metric_by_evidence(history))
    if sure := (best := content.ending.get("best") or {}).get("confidence"):
        history.disturbed = sure["disturbed_trials"]
        history.winner = next(
            (each.layout for each in history.measurements if each.trial.number == best["job_id"]), None
        )
    return history
