"""The history in a journal, read without its job."""

from raytuner.core.cluster import Cluster
from raytuner.core.history import History, Objective
from raytuner.core.measurement import measure
from raytuner.core.metric import Metric
from raytuner.job.model_blocks import model_of
from raytuner.job.model_keys import ModelKeys
from raytuner.paddle.conversion import projection
from raytuner.search.counted_unit import metric_by_evidence
from raytuner.store.entries import RunEntry
from raytuner.store.journal import JournalContent


def stored_history(content: JournalContent, run: RunEntry) -> History:
    metric = Metric(run.metric, run.maximize, run.metric_unit, run.metric_per, run.is_per_in_doubt)
    history = History(Objective(metric, run.memory_limit_mib, projection(run.conversion) if run.conversion else None))
    model = model_of(ModelKeys.model_validate(run.model_cfg)) if run.model_cfg else None
    described = run.cluster
    cluster = Cluster(
        described["nodes"], described["gpus_per_node"], described["gpu_name"], described["gpu_memory_gib"]
    )
    for entry in content.trials:
        measurement = measure(entry.trial(model, cluster), entry.outcome, metric)
        if entry.job_id in content.forgotten or entry.job_id in run.outside_space:
            history.set_aside.append(measurement)
        else:
            history.add(measurement)
    history.use_metric(metric_by_evidence(history))
    return history
