"""What the report's charts show."""

from typing import Any

from raytuner.core.axis_table import AXIS_BY_NAME, is_inert
from raytuner.core.candidate import Candidate
from raytuner.report.drawing import Chart, Point, Series
from raytuner.results.history import History, Standing
from raytuner.results.measurement import Kind
from raytuner.store.entries import RunEntry

_BLUE, _GREEN, _AMBER, _RED, _GREY = "#2f6fde", "#12925b", "#d98a00", "#cf3f3f", "#8a93a3"
_MOST_AXIS_CHARTS = 16


def best_so_far(history: History, run: RunEntry) -> Chart:
    minutes, best = 0.0, None
    steps, successes, failures = [], [], []
    for each in history.measurements:
        minutes += each.outcome.duration_s * each.layout.num_gpus / 60
        value = each.metric
        if value is None:
            failures.append(Point(minutes, None, each.trial.number))
        elif each.trial.kind != Kind.PROBE:
            successes.append(Point(minutes, value, each.trial.number))
            may_win = history.is_within_limit(Standing([each])) and not history.training_check.refusal_of(each.layout)
            if may_win and not each.trial.repeat_of:
                best = value if best is None else (max if run.maximize else min)(best, value)
        if best is not None:
            steps.append(Point(minutes, best))
    series = [
        Series("best so far", steps, _GREEN, "steps"),
        Series("trial", successes, _BLUE),
        Series("failed", failures, _RED, "x"),
    ]
    return Chart("Best so far against GPU time", "GPU-minutes", run.metric, series)


def speed_and_memory(history: History, run: RunEntry, ran: list[Standing], winner: Standing | None) -> Chart:
    is_resident = any(standing.deciding.outcome.memory_source == "rss" for standing in ran)
    capacity_mib = None if is_resident else run.cluster.get("gpu_memory_gib") and run.cluster["gpu_memory_gib"] * 1024
    limit_mib = run.memory_limit_mib or capacity_mib
    most_mib = max([limit_mib or 0, *(standing.peak_memory_mib or 0 for standing in ran)])
    unit, unit_mib = ("GiB", 1024) if most_mib >= 2048 else ("MiB", 1)

    def at(standings: list[Standing]) -> list[Point]:
        return [
            Point(s.peak_memory_mib / unit_mib, s.metric, s.deciding.trial.number)
            for s in standings
            if s.peak_memory_mib
        ]

    def failed(is_oom: bool) -> list[Point]:
        """What a failed trial would have needed is unknown, so it is drawn at the most that it was seen to hold."""
        runs = (s.deciding for s in history.standings() if s.status != "ok" and (s.status == "oom") == is_oom)
        return [Point((each.outcome.peak_memory_mib or most_mib) / unit_mib, None, each.trial.number) for each in runs]

    metrics = sorted(standing.metric or 0 for standing in ran)
    limit = [Point(limit_mib / unit_mib, each) for each in (*metrics[:1], *metrics[-1:])] if limit_mib else []
    series = [
        Series("ran", at([each for each in ran if each.is_measured]), _BLUE),
        Series("scaled from short steps", at([each for each in ran if not each.is_measured]), _GREY),
        Series("winner", at([winner] if winner else []), _GREEN, "*"),
        Series("limit", limit, _RED, "--"),
        Series("out of memory", failed(is_oom=True), _AMBER, "x"),
        Series("other failure", failed(is_oom=False), _RED, "x"),
    ]
    return Chart("Speed against memory", f"peak {'resident ' * is_resident}memory, {unit}", run.metric, series)


def predicted_and_measured(run: RunEntry, ran: list[Standing]) -> list[Chart]:
    firsts = [standing.deciding for standing in ran if standing.is_measured]
    speed = [Point(m.trial.prediction.metric, m.metric, m.trial.number) for m in firsts]
    memory = [Point(m.trial.prediction.memory_mib, m.gpu_peak_mib, m.trial.number) for m in firsts]
    found = []
    for what, unit, every in (("Speed", run.metric, speed), ("Memory", "MiB", memory)):
        if points := [point for point in every if point.x and point.y]:
            values = [float(value or 0) for point in points for value in point[:2]]
            exact = [Point(end, end) for end in (min(values), max(values))]
            series = [Series("exact", exact, _GREY, ":"), Series("trial", points, _BLUE)]
            found.append(Chart(f"{what}: predicted against measured", f"predicted {unit}", f"measured {unit}", series))
    return found


def axis_effects(run: RunEntry, ran: list[Standing]) -> list[Chart]:
    found = []
    for axis in ran[0].layout.as_dict() if ran else ():
        groups: dict[Any, list[Standing]] = {}
        for standing in ran:
            if (value := _shown_value(standing.layout, axis)) is not None:
                groups.setdefault(value, []).append(standing)
        if len(groups) < 2:
            continue
        order = sorted(groups, key=lambda v: (0, v, "") if isinstance(v, int | float) else (1, 0, v))
        columns = [
            [Point(x, s.metric, s.deciding.trial.number) for s in groups[value]] for x, value in enumerate(order)
        ]
        tops, others = [column[0] for column in columns], [point for column in columns for point in column[1:]]
        series = [Series("trial", others, _BLUE), Series("best", tops, _GREEN, "D")]
        bests = [point.y or 0 for point in tops]
        found.append((max(bests) - min(bests), Chart(axis, "", run.metric, series, [*map(str, order)])))
    return [chart for _, chart in sorted(found, key=lambda pair: -pair[0])[:_MOST_AXIS_CHARTS]]


def _shown_value(layout: Candidate, name: str) -> Any:
    """None where the axis is inert."""
    value = None if name in AXIS_BY_NAME and is_inert(AXIS_BY_NAME[name], layout) else layout.as_dict().get(name)
    return str(value) if isinstance(value, list | dict) else value
