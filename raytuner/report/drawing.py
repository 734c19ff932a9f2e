"""Draws a chart as SVG, with matplotlib. Each point links to its trial's row in the table."""

import io
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a93a3",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef2",
}
_LONGEST_TICK_CHARS = 18


class Point(NamedTuple):
    x: Any
    y: float | None
    """None for a failure, which is drawn in a strip below the plot."""
    trial: int | None = None


class Series(NamedTuple):
    name: str
    points: list[Point]
    color: str
    marker: str = "o"
    """One of matplotlib's markers, or for a line `steps` or one of its line styles."""


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    categories: list[str] = field(default_factory=list)
    """If there are any, each x is a position among them, and the chart is small and has no legend."""


def svg(chart: Chart) -> str:
    from matplotlib import style
    from matplotlib.figure import Figure

    shown = [each for each in chart.series if each.points]
    failures = [each for each in shown if each.points[0].y is None]
    # The browser draws the text, so it does not matter that matplotlib's own font lacks a character.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(3.2, 2.1) if chart.categories else (5.0, 3.3), layout="constrained")
        rows = figure.subplots(
            1 + bool(failures), sharex=True, squeeze=False, height_ratios=[9, 1][: 1 + bool(failures)]
        )
        plot, lowest = rows[0, 0], rows[-1, 0]
        for series in shown:
            _draw(lowest if series in failures else plot, series)
        plot.grid()
        plot.set_ylabel(chart.y_label)
        lowest.set_xlabel(chart.x_label)
        if failures:
            lowest.set(yticks=[0], yticklabels=["failed"], facecolor="#fbeeee")
        if chart.categories:
            labels = [text[:_LONGEST_TICK_CHARS] for text in chart.categories]
            plot.set_xticks(range(len(labels)), labels, rotation=30 * (sum(map(len, labels)) > 30))
            plot.set_xlim(-0.5, len(labels) - 0.5)
        elif shown:
            figure.legend(loc="outside upper left", ncols=3, frameon=False)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def _draw(plot: Any, series: Series) -> None:
    x, y = [point.x for point in series.points], [point.y or 0 for point in series.points]
    look = {"color": series.color, "label": series.name}
    if series.marker == "steps":
        plot.step(x, y, where="post", **look)
    elif series.marker in ("--", ":"):
        plot.plot(x, y, series.marker, **look)
    else:
        dots = plot.scatter(x, y, marker=series.marker, s=150 if series.marker == "*" else 30, zorder=3, **look)
        dots.set_urls([f"#trial-{point.trial}" for point in series.points])
