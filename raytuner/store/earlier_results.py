"""Takes results from the output folders and spreadsheets that a job names, and says what it took."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from raytuner.core.cluster import LOGICAL_GPU_NAME, Cluster
from raytuner.core.errors import InputError, brief, counted, short_path
from raytuner.core.tables import read_table
from raytuner.job.settings import SpaceSettings
from raytuner.model.description import Model
from raytuner.model.keys import ModelKeys, model_of
from raytuner.results.batch_check import checked, right_batch
from raytuner.results.measurement import Kind, Measurement, Trial, measure
from raytuner.results.metric import Metric
from raytuner.store.earlier_table import PassedOverError, UnreadColumn, layout_in, table_results
from raytuner.store.entries import RunEntry, TrialEntry, digest
from raytuner.store.folder import OutputFolder
from raytuner.store.journal import read_journal

_MOST_REASONS_SHOWN = 5

REHEARSALS_FILE = "rehearsals.csv"


@dataclass(frozen=True)
class Source:
    path: Path
    taken: list[Measurement]
    passed_over: Counter[str]
    """By reason."""
    unread_columns: list[str]

    def summary(self) -> str:
        contexts = sorted({(each.layout.num_gpus, each.layout.global_batch_size) for each in self.taken})
        where = ", ".join(f"{counted(gpus, 'GPU')} with a batch of {batch}" for gpus, batch in contexts[:4])
        where += ", and others" * (len(contexts) > 4)
        noun = "rehearsal" if {each.trial.kind for each in self.taken} == {Kind.REHEARSAL} else "result"
        text = f"Took {counted(len(self.taken), noun)} from {short_path(self.path)}{f' ({where})' if where else ''}."
        if self.unread_columns:
            text += (
                f"\n  These columns were not read: {', '.join(map(brief, self.unread_columns[:20]))}. If one is an "
                "axis, give it that axis's name, such as mp_degree; an axis without a column is taken to be unused."
            )
        reasons = self.passed_over.most_common()
        for reason, count in reasons[:_MOST_REASONS_SHOWN]:
            text += f"\n  Passed over {count}: {reason}."
        if rest := sum(count for _, count in reasons[_MOST_REASONS_SHOWN:]):
            text += f"\n  Passed over {rest} more."
        return text


def read_source(path: Path, settings: SpaceSettings, metric: Metric) -> Source:
    found = [*_results_in(path, settings, metric)]
    reasons = Counter(each for each in found if isinstance(each, str))
    unread = [each.header for each in found if isinstance(each, UnreadColumn)]
    return Source(path, [each for each in found if isinstance(each, Measurement)], reasons, unread)


def _results_in(path: Path, settings: SpaceSettings, metric: Metric) -> Iterator[Measurement | str | UnreadColumn]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: save the spreadsheet as CSV first")
    journal, rehearsals = OutputFolder.at(path).journal, path / REHEARSALS_FILE
    if not path.is_dir():
        journal, rehearsals = (
            path.with_name(each.name) if path.name == each.name else each for each in (journal, rehearsals)
        )
    if journal.is_file():
        yield from _journal_results(journal, settings, metric)
    if rehearsals.is_file():
        yield from _rehearsals(rehearsals, settings, metric)
    if journal.is_file() or rehearsals.is_file():
        return
    if path.is_dir():
        raise InputError(f"{path} holds no results; give the --out folder of a run or a rehearsal, or a CSV file")
    yield from table_results(path, settings, metric)


def _rehearsals(path: Path, settings: SpaceSettings, metric: Metric) -> Iterator[Measurement | str]:
    models, own = rehearsed_models(path), model_digest(settings)
    for result in table_results(path, settings, metric, Kind.REHEARSAL):
        if not isinstance(result, UnreadColumn):
            yield result if models <= {own} else "they are of another model, or of another way to train it"


def _journal_results(path: Path, settings: SpaceSettings, metric: Metric) -> Iterator[Measurement | str]:
    content = read_journal(path)
    if (run := content.run) is None:
        raise InputError(f"{path} holds no search; give the --out folder of a run")
    # A longer run that went well takes the place of the trial that it checked.
    overruled = {entry.repeat_of for entry in content.trials if entry.long_run and entry.outcome.status == "ok"}
    measurements = []
    for entry in content.trials:
        try:
            if entry.job_id in overruled and entry.outcome.status != "oom":
                raise PassedOverError("a longer run measured their layout again")
            measurements.append(_measurement(entry, run, settings, metric))
        except PassedOverError as reason:
            yield str(reason)
        except ValueError:
            yield "they have a value that this job's axes lack"
    right = right_batch(measurements, None)
    yield from (each if checked(each, right) is each else "they trained on another batch" for each in measurements)


def _measurement(entry: TrialEntry, run: RunEntry, settings: SpaceSettings, metric: Metric) -> Measurement:
    outcome, described, here = entry.outcome, run.cluster, settings.cluster
    model = _model_of(run, settings)
    if outcome.status not in ("ok", "oom") or outcome.fault:
        raise PassedOverError("they failed for another reason than memory")
    if here.gpu_name and (described["gpu_name"] == LOGICAL_GPU_NAME) != (here.gpu_name == LOGICAL_GPU_NAME):
        raise PassedOverError("only one of the two searches is on real GPUs")
    of_a_replica = ("estimated_dp_degree", "sharding_overlap")
    cells = {name: value for name, value in entry.candidate.items() if name not in of_a_replica}
    layout = layout_in(settings, cells | {"global_batch_size": entry.global_batch_size})
    layout = replace(layout, nodes=entry.candidate.get("nodes", described["nodes"]))
    # The journal lacks the job's own bandwidths for its links, so those of this job serve for the same GPU.
    is_same_gpu = described["gpu_name"] in (here.gpu_name, None) or here.gpu_name is None
    cluster = here if is_same_gpu else Cluster(1, 1, described["gpu_name"], described["gpu_memory_gib"])
    # The earliest journals have no units.
    unit = run.metric_unit or (metric.unit if run.metric == metric.name else None)
    own_metric = Metric(run.metric, run.maximize, unit, run.metric_per)
    trial = Trial(layout, model, cluster.sized_for(layout), Kind.EARLIER, short_step=entry.short_step)
    measurement = measure(trial, outcome, own_metric)
    if not measurement.is_evidence:
        raise PassedOverError("they ran out of host memory")
    if outcome.status == "ok" and not (measurement.seconds_per_step or measurement.gpu_peak_mib):
        raise PassedOverError(f"the name {run.metric!r} gives no unit by which to convert them")
    return measurement


def _model_of(run: RunEntry, settings: SpaceSettings) -> Model:
    """A journal that does not record its model is taken at the user's word."""
    own = settings.model
    try:
        model = settings.model_with(ModelKeys.model_validate(run.model_cfg)) if run.model_cfg else own
    except ValidationError:
        raise PassedOverError("their model_cfg cannot be read") from None
    if (model.layers, model.hidden, model.vocabulary) != (own.layers, own.hidden, own.vocabulary):
        raise PassedOverError("they are of another model")
    return model


def model_digest(settings: SpaceSettings) -> str:
    """Equal for one model that is trained in one way, whatever the batch and the sequence length."""
    # Stored digests are of the job's own keys, without those that its command implies.
    model = model_of(settings.model_keys)
    sizes = (model.layer_count, model.hidden, model.vocabulary, round(model.parameters))
    return "m" + digest(
        [*sizes, model.value_bytes, model.gradient_bytes, model.optimizer_bytes, model.layer_weight_bytes]
    )


def rehearsed_models(path: Path) -> set[str]:
    return {row.cells.get("model", "") for row in read_table(path, ["model", "status"]).rows} - {""}
