"""Reads a spreadsheet of earlier runs, as people keep one."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from raytuner.core import values
from raytuner.core.axis_table import AXES, AXIS_BY_NAME, GRANULARITIES
from raytuner.core.candidate import Candidate
from raytuner.core.cluster import Cluster
from raytuner.core.errors import InputError, brief
from raytuner.core.tables import read_table
from raytuner.job.settings import SpaceSettings
from raytuner.results.measurement import STATUSES, Kind, Measurement, Outcome, Trial, measure
from raytuner.results.metric import Metric
from raytuner.space.given_layouts import candidate_from_values, column_meanings

_OTHER_NAMES = {
    "num_gpus": ("gpus", "world_size"),
    "nodes": ("num_nodes",),
    "global_batch_size": ("gbs", "global_batch"),
    "seq_length": ("seq_len", "sequence_length"),
    "gpu_name": ("gpu",),
    "peak_memory_mib": ("max_mem_usage",),
    "peak_memory_gib": (),
    "status": ("result",),
}
_OUR_OTHER_COLUMNS = (
    *("job_id", "acc_steps", "exec_time", "error_info", "runs", "spread"),
    *("model", "rehearsed_on", "note"),
)
_STATUS_WORDS = {
    "ok": r"ok|success\w*|succeeded|done|completed?|finished|pass\w*|fits",
    "oom": r".*(\boom\b|out.of.memory).*",
}
_NO_NUMBER = ("-", "nan", "inf", "oom", "\u2013", "\u2014")


class UnreadColumn(NamedTuple):
    header: str


class PassedOverError(ValueError):
    """A result that is of no use to this job. The message says why, and completes `3 results, as ...`."""


def table_results(
    path: Path, settings: SpaceSettings, metric: Metric, kind: Kind = Kind.EARLIER
) -> Iterator[Measurement | str | UnreadColumn]:
    """The columns that are not understood, and then for each row its measurement or the reason to pass it over."""
    meanings = {spelling: name for name, others in _OTHER_NAMES.items() for spelling in (name, *others)}
    meanings |= column_meanings(settings) | {"metric": "metric", metric.name: "metric"}
    table = read_table(path, meanings)
    named = table.columns
    if not {*named} & {*settings.axes.names, *AXIS_BY_NAME}:
        raise InputError(f"{path}: no column names an axis, such as mp_degree or micro_batch_size")
    if "metric" not in named and kind == Kind.EARLIER:
        others = f"; it has {', '.join(table.other_columns[:10])}" if table.other_columns else ""
        raise InputError(f"{path}: no column has the speed; name it {metric.name!r} or 'metric'{others}")
    yield from (UnreadColumn(header) for header in table.other_columns if header not in _OUR_OTHER_COLUMNS)
    for row in table.rows:
        cells = {name: text for name, text in row.cells.items() if text}
        try:
            outcome = _outcome(cells, table.decimal_comma)
            trial = _trial(cells, settings, kind)
            yield measure(trial, outcome, replace(metric, per="step") if path.name == "history.csv" else metric)
        except PassedOverError as reason:
            yield str(reason)
        except ValueError as error:
            yield f"line {row.line} cannot be read ({error})"


def _outcome(cells: dict[str, str], decimal_comma: bool) -> Outcome:
    def number(name: str) -> float | None:
        if values.is_blank(text := cells.get(name, "")) or text.lower() in _NO_NUMBER:
            return None
        if decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise ValueError(
                f"{name}: {text} could be a decimal or thousands; write it with a comma, or without the point"
            )
        try:
            return values.parse_cell_number(re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", text), decimal_comma)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    word = cells.get("status", "").lower()
    status = next((name for name, words in _STATUS_WORDS.items() if re.fullmatch(words, word)), word)
    if any(cells.get(name, "").lower() == "oom" for name in ("metric", "peak_memory_mib", "peak_memory_gib")):
        status = "oom"
    if status not in ("ok", "oom", ""):
        raise PassedOverError(
            "they failed for another reason than memory" if status in STATUSES else f"their status is {brief(word)}"
        )
    value = number("metric") if status != "oom" else None
    peak_mib = number("peak_memory_mib") or 1024 * (number("peak_memory_gib") or 0)
    if status != "oom" and not (value and value > 0) and peak_mib <= 0:
        raise PassedOverError("they have no metric")
    value = value if value and value > 0 else None
    return Outcome(status or "ok", value, peak_memory_mib=peak_mib if peak_mib > 0 else None)


def _trial(cells: dict[str, str], settings: SpaceSettings, kind: Kind) -> Trial:
    def whole(name: str) -> int | None:
        try:
            return None if values.is_blank(cells.get(name)) else values.parse_whole(cells[name])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    if (granularity := cells.get("use_recompute", "").lower()) in GRANULARITIES:
        cells = cells | {"use_recompute": "true", "recompute_granularity": granularity}
    layout = _on_gpus(layout_in(settings, cells), cells, whole("num_gpus"), whole("nodes"), settings.cluster)
    if layout.global_batch_size % (layout.dp_degree * layout.sharding_degree * layout.micro_batch_size):
        raise PassedOverError(
            "dp x sharding x micro batch does not divide their global batch; if it was not this job's, give it a column"
        )
    cluster = settings.cluster.sized_for(layout)
    if (gpu := cells.get("gpu_name")) and gpu != cluster.gpu_name:
        cluster = Cluster(cluster.nodes, cluster.gpus_per_node, gpu)
    return Trial(layout, replace(settings.model, tokens=whole("seq_length") or settings.model.tokens), cluster, kind)


def layout_in(settings: SpaceSettings, cells: dict[str, Any]) -> Candidate:
    """Unlike `candidate_from_values`, it keeps an axis that this job does not search, as the result did use it."""
    unsearched = [axis for axis in AXES if not settings.axes.has(axis) and axis.name not in settings.axes.custom]
    if settings.global_batch_size is None and values.is_blank(cells.get("global_batch_size")):
        raise PassedOverError("they give no global_batch_size, and neither does the job")
    if any(
        values.is_blank(cells.get(name)) and None not in axis.values
        for name, axis in settings.axes.custom.items()
        if len(axis.values) > 1
    ):
        raise PassedOverError("they give no value for one of the job's custom axes")
    layout = replace(candidate_from_values(settings, cells), role="layout")
    given = [axis for axis in unsearched if not values.is_blank(cells.get(axis.name))]
    return replace(layout, **{axis.name: axis.kind.parse(cells[axis.name]) for axis in given})


def _on_gpus(layout: Candidate, cells: dict[str, str], gpus: int | None, nodes: int | None, here: Cluster) -> Candidate:
    """The data parallelism, where a row leaves it out, takes up the other GPUs."""
    is_open = values.is_blank(cells.get("dp_degree"))
    gpus = gpus or (((nodes or here.nodes) * here.gpus_per_node) if is_open else layout.num_gpus)
    if is_open and gpus % layout.num_gpus == 0:
        layout = replace(layout, dp_degree=gpus // layout.num_gpus)
    if "sharding_degree" not in cells and "sharding_stage" in cells and layout.sharding_stage:
        # People write a ZeRO stage, and mean that all their data-parallel ranks share the state.
        layout = replace(layout, dp_degree=1, sharding_degree=layout.dp_degree)
    if layout.num_gpus != gpus:
        raise PassedOverError("their degrees do not multiply to their number of GPUs")
    nodes = nodes or math.ceil(gpus / here.gpus_per_node)
    return replace(layout, nodes=nodes if gpus % nodes == 0 else 1)
