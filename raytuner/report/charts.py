"""The report's charts, as Plotly figures in plain data."""

from html import escape
from typing import Any

from raytuner.report import labels
from raytuner.results.journal import Record, RunInfo
from raytuner.results.outcome import TrialResult
from raytuner.results.ranking import Standing, is_within_limit, rank_layouts

Figure = dict[str, Any]

_BLUE, _GREEN, _AMBER, _RED, _GREY = "#2f6fde", "#12925b", "#d98a00", "#cf3f3f", "#8a93a3"
_MOST_AXIS_CHARTS = 16


def _plain(value: object) -> str:
    """Plotly reads a few HTML tags in any text."""
    return escape(str(value), quote=False)


def _figure(title: str, x: str, y: str, traces: list[dict[str, Any]], **layout: Any) -> Figure:
    axes = {
        "xaxis": {"title": {"text": _plain(x)}, "zeroline": False},
        "yaxis": {"title": {"text": _plain(y)}, "zeroline": False},
    }
    for name in axes:
        axes[name] |= {"automargin": True} | layout.pop(name, {})
    return {"title": title, "data": traces, "layout": axes | layout}


def _points(
    name: str, points: list[tuple[Any, Any, TrialResult]], color: str, symbol: str = "circle", size: int = 9
) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [x for x, _, _ in points],
        "y": [y for _, y, _ in points],
        "text": [_plain(f"#{trial.job_id} {labels.layout_label(trial.candidate)}") for _, _, trial in points],
        "hovertemplate": "%{text}<br>%{x}, %{y}<extra></extra>",
        "marker": {"color": color, "symbol": symbol, "size": size},
    }


def _line(name: str, x: list[Any], y: list[Any], color: str, **style: Any) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "x": x,
        "y": y,
        "line": {"color": color, **style},
        "hoverinfo": "skip",
    }


def _floor(run: RunInfo, ran: list[Standing]) -> float:
    """Where failures are drawn: beyond the worst result."""
    metrics = [standing.metric or 0 for standing in ran] or [0]
    return min(0, *metrics) if run.maximize else 1.15 * max(metrics)


def best_so_far(record: Record, run: RunInfo, ran: list[Standing]) -> Figure:
    minutes, best = 0.0, None
    steps: list[tuple[float, float]] = []
    successes, failures = [], []
    for trial in record.current_trials():
        minutes = round(minutes + trial.outcome.duration_s * trial.num_gpus / 60, 4)
        value = trial.outcome.metric
        if value is None:
            failures.append((minutes, _floor(run, ran), trial))
        elif trial.role != "probe":
            successes.append((minutes, value, trial))
            if not trial.repeat_of and is_within_limit(record, Standing([trial])):
                best = value if best is None else (max if run.maximize else min)(best, value)
        steps += [] if best is None else [(minutes, best)]
    line = _line("best so far", [x for x, _ in steps], [y for _, y in steps], _GREEN, shape="hv")
    traces = [line, _points("trial", successes, _BLUE), _points("failed", failures, _RED, "x")]
    return _figure("Best so far against GPU time", "GPU-minutes", run.metric, traces, xaxis={"rangemode": "tozero"})


def speed_and_memory(record: Record, run: RunInfo, ran: list[Standing], winner: Standing | None) -> Figure:
    is_resident = any(standing.trial.outcome.memory_source == "rss" for standing in ran)
    capacity_mib = None if is_resident else run.cluster.get("gpu_memory_gib") and run.cluster["gpu_memory_gib"] * 1024
    limit_mib = run.memory_limit_mib or capacity_mib
    most_mib = max([limit_mib or 0, *(standing.peak_memory_mib or 0 for standing in ran)])
    unit, unit_mib = ("GiB", 1024) if most_mib >= 2048 else ("MiB", 1)

    def at(standings: list[Standing]) -> list[tuple[Any, Any, TrialResult]]:
        return [(round(s.peak_memory_mib / unit_mib, 2), s.metric, s.trial) for s in standings if s.peak_memory_mib]

    floor = _floor(run, ran)
    failed = [standing.trial for standing in rank_layouts(record) if standing.status != "ok"]
    # What a failed trial would have needed is unknown; it is drawn at the most that it was seen to hold.
    out_of_memory, other = (
        [
            (round((t.outcome.peak_memory_mib or most_mib) / unit_mib, 2), floor, t)
            for t in failed
            if (t.outcome.status == "oom") == is_oom
        ]
        for is_oom in (True, False)
    )
    traces = [
        _points("ran", at(ran), _BLUE),
        _points("winner", at([winner] if winner else []), _GREEN, "star", 16),
        _points("out of memory", out_of_memory, _AMBER, "x"),
        _points("other failure", other, _RED, "x"),
    ]
    if limit_mib:
        span = [floor, *(standing.metric or 0 for standing in ran)]
        traces.append(_line("limit", [limit_mib / unit_mib] * 2, [min(span), max(span)], _RED, dash="dash"))
    return _figure("Speed against memory", f"peak {'resident ' * is_resident}memory, {unit}", run.metric, traces)


def predicted_and_measured(run: RunInfo, ran: list[Standing]) -> list[Figure]:
    trials = [standing.trial for standing in ran]
    speed = [(t.predicted_metric, t.outcome.metric, t) for t in trials if t.predicted_metric]
    comparable = [t for t in trials if t.outcome.peak_memory_mib and t.outcome.memory_source != "rss"]
    memory = [(t.predicted_memory_mib, t.outcome.peak_memory_mib, t) for t in comparable if t.predicted_memory_mib]
    figures = []
    for what, unit, points in (("Speed", run.metric, speed), ("Memory", "MiB", memory)):
        if values := [value or 0 for x, y, _ in points for value in (x, y)]:
            ends = [min(values), max(values)]
            traces = [_line("exact", ends, ends, _GREY, dash="dot"), _points("trial", points, _BLUE)]
            figures.append(
                _figure(
                    f"{what}: predicted against measured",
                    f"predicted {unit}",
                    f"measured {unit}",
                    traces,
                )
            )
    return figures


def axis_effects(run: RunInfo, ran: list[Standing]) -> list[Figure]:
    figures = []
    for axis in ran[0].trial.candidate if ran else ():
        groups: dict[Any, list[Standing]] = {}
        for standing in ran:
            if (value := _effective_value(standing.trial.candidate, axis)) is not None:
                groups.setdefault(value, []).append(standing)
        if len(groups) < 2:
            continue
        order = sorted(groups, key=lambda v: (0, v, "") if isinstance(v, int | float) else (1, 0, v))
        points = [(_plain(value), s.metric, s.trial) for value in order for s in groups[value]]
        tops = [(_plain(value), groups[value][0].metric, groups[value][0].trial) for value in order]
        traces = [_points("trial", points, _BLUE, size=7), _points("best", tops, _GREEN, "diamond", 11)]
        figures.append(_figure(axis, "", run.metric, traces, xaxis={"type": "category"}, showlegend=False))
    return figures[:_MOST_AXIS_CHARTS]


def _effective_value(axes: dict[str, Any], axis: str) -> Any:
    """None where the axis is inert."""
    is_inert = {"sharding_stage": axes["sharding_degree"] == 1, "recompute_granularity": not axes["use_recompute"]}
    value = axes.get(axis)
    return None if is_inert.get(axis) else str(value) if isinstance(value, list | dict) else value
