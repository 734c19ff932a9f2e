"""How far the winner is ahead."""

from raytuner.report import labels
from raytuner.results.journal import Record
from raytuner.results.ranking import Standing, contenders, rank_layouts


def _lead(record: Record, winner: Standing, other: Standing) -> str:
    if other.metric is None or winner.metric is None:
        return f"which failed: {other.status}"
    ours, theirs = winner.metric, other.metric
    if record.run and (conversion := record.run.conversion):
        ours, theirs = (conversion.columns(each.trial)[conversion.ranking_column] or 0 for each in (winner, other))
    if min(ours, theirs) <= 0:
        return f"{labels.figure(ours)} against {labels.figure(theirs)}"
    ratio = ours / theirs if record.run is None or record.run.maximize else theirs / ours
    return f"{ratio - 1:+.1%}"


def margins(record: Record) -> list[tuple[str, str, str]]:
    """For the runner-up and for the user's current layout: who it is, the winner's lead, and its layout."""
    ranked = contenders(record)
    if not ranked or record.run is None:
        return []
    others = {"the runner-up": ranked[1]} if len(ranked) > 1 else {}
    for standing in rank_layouts(record):
        if standing.trial.candidate == record.run.current_layout:
            others["your current layout"] = standing
    return [
        (
            who,
            "it is the winner" if other == ranked[0] else _lead(record, ranked[0], other),
            labels.layout_label(other.trial.candidate),
        )
        for who, other in others.items()
    ]
