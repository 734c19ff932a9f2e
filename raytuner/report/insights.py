"""What explains the winner in the report: where its time and memory go, and how sure the search is."""

from html import escape
from typing import Any

from raytuner.core.candidate import layout_label
from raytuner.report import formatting
from raytuner.results.history import History
from raytuner.search.engine import SearchEngine
from raytuner.space.variants import VariantRules

_UNTRIED_SHOWN = 5

_LEADERS_SHOWN = 5
_SMALLEST_SHARE_SHOWN = 0.005


def explanation(engine: SearchEngine) -> dict[str, Any] | None:
    """None where there is no winner, or the job does not describe its model."""
    leaders = engine.history.contenders()
    if not leaders or leaders[0].layout.role != "layout" or engine.space.settings.model.missing:
        return None
    winner, estimator = leaders[0].layout, engine.estimator()
    own, metric = estimator.estimate(winner), engine.history.objective.metric
    step_s = metric.seconds_per_step(leaders[0].metric, winner, estimator.model)
    is_untried, rules = engine.availability.available, VariantRules(engine.space.settings)
    tried = {engine.space.layout_index_of(run.layout) for run in engine.history.measurements}
    untried: list[list[Any]] = []
    for layout in engine.ranked_by_estimate():
        if len(untried) == _UNTRIED_SHOWN:
            break
        if is_untried[index := engine.space.index_of(layout)] and index not in tried:
            other = engine.estimate(rules.under(layout, winner.changed_settings) if winner.changed_settings else layout)
            share = own.step_time_s / other.step_time_s
            untried.append([layout_label(layout), share, other.step_time_uncertainty, other.chance_to_fit])
    return {
        "time_shares": {name: seconds / own.step_time_s for name, seconds in own.step_time_parts_s.items()},
        "memory_shares": {name: mib / own.memory_mib for name, mib in own.memory_parts_mib.items()},
        "mfu": estimator.mfu(winner, step_s) if step_s and estimator.hardware.is_known else None,
        "chance_of_gain": engine.chance_of_gain if is_untried.any() else 0,
        "untried": untried,
    }


def insights(history: History, explanation: dict[str, Any] | None) -> str:
    """`explanation` is the journal's, which a run that has not ended lacks."""
    cards = [_leaders(history)] if history.contenders() else []
    if explanation:
        mfu = "" if explanation["mfu"] is None else f" The measured speed is an MFU of {explanation['mfu']:.0%}."
        note = "By the estimates, calibrated on the trials. It was not profiled."
        cards += [
            _certainty(explanation),
            _shares("Where the winner's step time goes", explanation["time_shares"], note + mfu),
            _shares("Where its memory goes", explanation["memory_shares"], note),
        ]
    return "".join(cards)


def _card(title: str, note: str, rows: list[list[str]]) -> str:
    """The cells are HTML already. The first of each row is text, and the others are numbers."""
    body = "".join(
        f"<tr><td>{first}</td>" + "".join(f'<td class="number">{cell}</td>' for cell in rest) + "</tr>"
        for first, *rest in rows
    )
    return f'<section><h3>{escape(title)}</h3><p class="note">{escape(note)}</p><table>{body}</table></section>'


def _leaders(history: History) -> str:
    rows = []
    for leader in history.contenders()[:_LEADERS_SHOWN]:
        error = "" if leader.error is None else f"&plusmn; {2 * leader.error:.1%}"
        rows.append([escape(layout_label(leader.layout)), formatting.metric(leader.metric), error])
    return _card("The leaders", "With two standard errors, from the logged values within their runs.", rows)


def _certainty(explanation: dict[str, Any]) -> str:
    chance, rows = explanation["chance_of_gain"], explanation["untried"]
    note = "Every layout was tried or ruled out."
    if rows:
        note = "" if chance is None else f"The most promising one has a {chance:.0%} chance to be over 2% better. "
        note += "Their speeds are estimates, as shares of the winner's."
    cells = [[escape(label), f"{share:.0%} &plusmn; {error:.0%}", f"{fits:.0%}"] for label, share, error, fits in rows]
    return _card("The best untried layouts", note, [["layout", "speed", "fits"], *cells] if cells else [])


def _shares(title: str, shares: dict[str, float], note: str) -> str:
    shown = sorted(((share, name) for name, share in shares.items() if share >= _SMALLEST_SHARE_SHOWN), reverse=True)
    rows = [
        [f'{escape(name.replace("_", " "))}<div class="bar" style="width: {share:.1%}"></div>', f"{share:.0%}"]
        for share, name in shown
    ]
    return _card(title, note, rows)
