"""The report's charts, as Plotly figures in plain data."""

from html import escape
from typing import Any

from raytuner.core.axis_table import AXIS_BY_NAME, is_inert
from raytuner.core.candidate import Candidate, layout_label
from raytuner.results.history import History, Standing
from raytuner.results.measurement import Kind, Measurement
from raytuner.store.entries import RunEntry

Figure = dict[str, Any]

_BLUE, _GREEN, _AMBER, _RED, _GREY = "#2f6fde", "#12925b", "#d98a00", "#cf3f3f", "#8a93a3"
_MOST_AXIS_CHARTS = 16
_FAILED = "failed"


def _plain(value: object) -> str:
    """Plotly reads a few HTML tags in any text."""
    return escape(str(value), quote=False)


def _figure(title: str, x: str, y: str, traces: list[dict[str, Any]], **layout: Any) -> Figure:
    axes = {name: {"title": {"text": _plain(text)}, "zeroline": False} for name, text in (("xaxis", x), ("yaxis", y))}
    for name in axes:
        axes[name] |= {"automargin": True} | layout.pop(name, {})
    return {"title": title, "data": traces, "layout": axes | layout}


def _points(
    name: str, points: list[tuple[Any, Any, Measurement]], color: str, symbol: str = "circle", size: int = 9
) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [x for x, _, _ in points],
        "y": [y for _, y, _ in points],
        "text": [_plain(f"#{each.trial.number} {layout_label(each.layout)}") for _, _, each in points],
        "hovertemplate": "%{text}<br>%{x}, %{y}<extra></extra>",
        "marker": {"color": color, "symbol": symbol, "size": size},
    }


def _line(name: str, x: list[Any], y: list[Any], color: str, **style: Any) -> dict[str, Any]:
    line = {"color": color, **style}
    return {"type": "scatter", "mode": "lines", "name": name, "x": x, "y": y, "line": line, "hoverinfo": "skip"}


def _with_failure_band(figure: Figure, failures: list[dict[str, Any]]) -> Figure:
    """A failure has no speed, so failures get a strip of their own below the plot."""
    if not any(trace["x"] for trace in failures):
        return figure
    band = {"domain": [0, 0.08], "type": "category", "automargin": True, "fixedrange": True}
    figure["layout"]["yaxis"]["domain"], figure["layout"]["xaxis"]["anchor"] = [0.15, 1], "y2"
    strip = {"type": "rect", "xref": "paper", "yref": "paper", "x0": 0, "x1": 1, "y0": 0, "y1": 0.08, "layer": "below"}
    figure["layout"] |= {"yaxis2": band, "shapes": [strip | {"fillcolor": "#fbeeee", "line": {"width": 0}}]}
    figure["data"] += [trace | {"yaxis": "y2"} for trace in failures]
    return figure


def best_so_far(history: History, run: RunEntry) -> Figure:
    minutes, best = 0.0, None
    steps: list[tuple[float, float]] = []
    successes, failures = [], []
    for each in history.measurements:
        minutes = round(minutes + each.outcome.duration_s * each.layout.num_gpus / 60, 4)
        value = each.metric
        if value is None:
            failures.append((minutes, _FAILED, each))
        elif each.trial.kind != Kind.PROBE:
            successes.append((minutes, value, each))
            may_win = history.is_within_limit(Standing([each])) and not history.training_check.refusal_of(each.layout)
            if may_win and not each.trial.repeat_of:
                best = value if best is None else (max if run.maximize else min)(best, value)
        steps += [] if best is None else [(minutes, best)]
    line = _line("best so far", [x for x, _ in steps], [y for _, y in steps], _GREEN, shape="hv")
    traces = [line, _points("trial", successes, _BLUE)]
    figure = _figure("Best so far against GPU time", "GPU-minutes", run.metric, traces, xaxis={"rangemode": "tozero"})
    return _with_failure_band(figure, [_points("failed", failures, _RED, "x")])


def speed_and_memory(history: History, run: RunEntry, ran: list[Standing], winner: Standing | None) -> Figure:
    is_resident = any(standing.deciding.outcome.memory_source == "rss" for standing in ran)
    capacity_mib = None if is_resident else run.cluster.get("gpu_memory_gib") and run.cluster["gpu_memory_gib"] * 1024
    limit_mib = run.memory_limit_mib or capacity_mib
    most_mib = max([limit_mib or 0, *(standing.peak_memory_mib or 0 for standing in ran)])
    unit, unit_mib = ("GiB", 1024) if most_mib >= 2048 else ("MiB", 1)

    def at(standings: list[Standing]) -> list[tuple[Any, Any, Measurement]]:
        return [(round(s.peak_memory_mib / unit_mib, 2), s.metric, s.deciding) for s in standings if s.peak_memory_mib]

    failed = [standing.deciding for standing in history.standings() if standing.status != "ok"]
    # What a failed trial would have needed is unknown; it is drawn at the most that it was seen to hold.
    points = [(round((t.outcome.peak_memory_mib or most_mib) / unit_mib, 2), _FAILED, t) for t in failed]
    out_of_memory, other = ([p for p in points if (p[2].status == "oom") == is_oom] for is_oom in (True, False))
    measured, scaled = (at([each for each in ran if each.is_measured == is_full]) for is_full in (True, False))
    traces = [_points("ran", measured, _BLUE), _points("winner", at([winner] if winner else []), _GREEN, "star", 16)]
    traces += [_points("scaled from short steps", scaled, _BLUE, "circle-open")] if scaled else []
    if limit_mib and ran:
        span = [(standing.metric or 0) * factor for standing in ran for factor in (0.98, 1.02)]
        traces.append(_line("limit", [limit_mib / unit_mib] * 2, [min(span), max(span)], _RED, dash="dash"))
    figure = _figure("Speed against memory", f"peak {'resident ' * is_resident}memory, {unit}", run.metric, traces)
    failures = [_points("out of memory", out_of_memory, _AMBER, "x"), _points("other failure", other, _RED, "x")]
    return _with_failure_band(figure, failures)


def predicted_and_measured(run: RunEntry, ran: list[Standing]) -> list[Figure]:
    firsts = [standing.deciding for standing in ran if standing.is_measured]
    speed = [(m.trial.prediction.metric, m.metric, m) for m in firsts if m.trial.prediction.metric]
    memory = [(m.trial.prediction.memory_mib, m.gpu_peak_mib, m) for m in firsts if m.gpu_peak_mib]
    memory = [point for point in memory if point[0]]
    figures = []
    for what, unit, points in (("Speed", run.metric, speed), ("Memory", "MiB", memory)):
        if values := [value or 0 for x, y, _ in points for value in (x, y)]:
            ends = [min(values), max(values)]
            traces = [_line("exact", ends, ends, _GREY, dash="dot"), _points("trial", points, _BLUE)]
            title = f"{what}: predicted against measured"
            figures.append(_figure(title, f"predicted {unit}", f"measured {unit}", traces))
    return figures


def axis_effects(run: RunEntry, ran: list[Standing]) -> list[Figure]:
    figures = []
    for axis in ran[0].layout.as_dict() if ran else ():
        groups: dict[Any, list[Standing]] = {}
        for standing in ran:
            if (value := _shown_value(standing.layout, axis)) is not None:
                groups.setdefault(value, []).append(standing)
        if len(groups) < 2:
            continue
        order = sorted(groups, key=lambda v: (0, v, "") if isinstance(v, int | float) else (1, 0, v))
        points = [(_plain(value), s.metric, s.deciding) for value in order for s in groups[value]]
        tops = [(_plain(value), groups[value][0].metric, groups[value][0].deciding) for value in order]
        traces = [_points("trial", points, _BLUE, size=7), _points("best", tops, _GREEN, "diamond", 11)]
        bests = [metric or 0 for _, metric, _ in tops]
        figure = _figure(axis, "", run.metric, traces, xaxis={"type": "category"}, showlegend=False)
        figures.append((max(bests) - min(bests), figure))
    return [figure for _, figure in sorted(figures, key=lambda pair: -pair[0])[:_MOST_AXIS_CHARTS]]


def _shown_value(layout: Candidate, name: str) -> Any:
    """None where the axis is inert."""
    value = None if name in AXIS_BY_NAME and is_inert(AXIS_BY_NAME[name], layout) else layout.as_dict().get(name)
    return str(value) if isinstance(value, list | dict) else value
