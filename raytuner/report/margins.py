"""How far the winner is ahead."""

from typing import NamedTuple

from raytuner.core.history import History, Objective, Standing
from raytuner.core.labels import layout_label
from raytuner.report import formatting
from raytuner.store.entries import RunEntry


class Margin(NamedTuple):
    rival: str
    lead: str
    rival_label: str


def margins(history: History, run: RunEntry) -> list[Margin]:
    """Over the runner-up, and over the user's current layout."""
    if not (ranked := history.contenders()):
        return []
    rivals = {"the runner-up": ranked[1]} if len(ranked) > 1 else {}
    for standing in history.standings():
        if standing.layout.as_dict() == run.current_layout:
            rivals["your current layout"] = standing
    return [
        Margin(name, _lead(history.objective, ranked[0], rival), layout_label(rival.layout))
        for name, rival in rivals.items()
    ]


def _lead(objective: Objective, winner: Standing, rival: Standing) -> str:
    if rival == winner:
        return "it is the winner"
    if rival.metric is None or winner.metric is None:
        return f"which failed: {rival.status}"
    ours, theirs = winner.metric, rival.metric
    if objective.projection:
        ours, theirs = (objective.projection.of(each.deciding) or 0 for each in (winner, rival))
    if min(ours, theirs) <= 0:
        return f"{formatting.figure(ours)} against {formatting.figure(theirs)}"
    return f"{(ours / theirs if objective.metric.maximize else theirs / ours) - 1:+.1%}"
