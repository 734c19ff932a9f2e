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
_NOT_PROFILED = "The parts are estimates, calibrated on the trials. They were not profiled."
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
        "step_time_s": own.step_time_s,
        "time_shares": {name: seconds / own.step_time_s for name, seconds in own.step_time_parts_s.items()},
        "memory_shares": {name: mib / own.memory_mib for name, mib in own.memory_parts_mib.items()},
        "mfu": estimator.mfu(winner, step_s) if step_s and estimator.hardware.is_known else None,
        "chance_of_gain": engine.chance_of_gain if is_untried.any() else 0,
        "untried": untried,
    }


def insights(history: History, explanation: dict[str, Any] | None, observed: dict[str, Any] | None) -> str:
    """`explanation` is the journal's, which a run that has not ended lacks. `observed` is the winner's."""
    cards = [_step_time(explanation or {}, observed)] if explanation or observed else []
    if explanation:
        cards.append(_card("Where its memory goes", _NOT_PROFILED, _share_rows(explanation["memory_shares"])))
    cards += [_leaders(history)] if history.contenders() else []
    return "".join([*cards, *([_certainty(explanation)] if explanation else [])])


def _step_time(explanation: dict[str, Any], observed: dict[str, Any] | None) -> str:
    step_s = explanation.get("step_time_s")
    rows = _share_rows(explanation.get("time_shares", {}), step_s)
    rows += [["<b>estimated step</b>", "", f"{step_s:.3g} s"]] if step_s else []
    if observed:
        seconds, waiting = observed["step_time_s"], observed["data_wait_share"] or 0
        rows.append(["<b>observed step</b>", "", f"{seconds:.3g} s"])
        rows.append(["observed wait for data", f"{waiting:.0%}", f"{waiting * seconds:.3g} s"])
    note = _NOT_PROFILED if explanation else "The model has no estimates, so only the observer's times are known."
    mfu = "" if explanation.get("mfu") is None else f" The measured speed is an MFU of {explanation['mfu']:.0%}."
    return _card("Where the winner's step time goes", note + mfu, rows)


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


def _share_rows(shares: dict[str, float], total_s: float | None = None) -> list[list[str]]:
    shown = sorted(((share, name) for name, share in shares.items() if share >= _SMALLEST_SHARE_SHOWN), reverse=True)
    return [
        [f'{escape(name.replace("_", " "))}<div class="bar" style="width: {share:.1%}"></div>', f"{share:.0%}"]
        + ([f"{share * total_s:.3g} s"] if total_s else [])
        for share, name in shown
    ]
