"""report.html: one file that needs no network, and shows only what the journal holds."""

from html import escape
from pathlib import Path
from string import Template
from typing import Any

from raytuner.core.candidate import layout_label
from raytuner.core.errors import counted
from raytuner.core.secrets import hide_secrets
from raytuner.report import charts, formatting
from raytuner.report.answer import gain_sentence, settings_lines, shown_diff
from raytuner.report.costs import cost_sentences
from raytuner.report.drawing import Chart, svg
from raytuner.report.insights import insights
from raytuner.report.winner import Margin, margins
from raytuner.results.history import History, Standing
from raytuner.results.measurement import Kind, Measurement
from raytuner.store.entries import RunEntry
from raytuner.store.files import replace_file

_TEMPLATE = Path(__file__).with_name("page.html")


def write_report(history: History, run: RunEntry, ending: dict[str, Any], path: Path) -> None:
    """`ending` is the journal's entry for the end of the run, or empty if the run has not ended."""
    ran, winner = history.ranking(), next(iter(history.contenders()), None)
    overview = [charts.best_so_far(history, run), charts.speed_and_memory(history, run, ran, winner)]
    best, costs = ending.get("best") or {}, [*cost_sentences(history, run), *run.earlier_results]
    page = Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        summary=escape(_summary(history, run, ending.get("reason"))),
        winner=_winner(run, winner, margins(history, run), best, costs),
        insights=insights(history, ending.get("explanation"), best.get("observed")),
        metric=escape(run.metric),
        rows="\n".join(_row(trial) for trial in _table_order(history, run)),
        overview=_figures(overview + charts.predicted_and_measured(run, ran)),
        axes=_figures(charts.axis_effects(run, ran)) or "<p>No axis has run with more than one value.</p>",
    )
    replace_file(path, page)


def _figures(shown: list[Chart]) -> str:
    return "".join(f"<figure><h3>{escape(chart.title)}</h3>{svg(chart)}</figure>" for chart in shown)


def _summary(history: History, run: RunEntry, reason: str | None) -> str:
    trials, cluster, minutes = history.measurements, run.cluster, 60 * history.gpu_hours
    where = f"{cluster.get('nodes')} x {cluster.get('gpus_per_node')} {cluster.get('gpu_name') or ''} GPUs"
    return (
        f"{counted(len(trials), 'trial')} among {counted(run.candidates, 'valid layout')} on {where}, "
        f"{minutes:,.1f} GPU-minutes, strategy {run.strategy}. "
        + (f"The search ended: {reason}." if reason else "The search has not ended; these are the results so far.")
    )


def _winner(run: RunEntry, winner: Standing | None, leads: list[Margin], best: dict[str, Any], costs: list[str]) -> str:
    """In the order in which the terminal ends: the gain, the changes, the cost and the warnings."""
    if winner is None:
        return f"<h1>No layout has run</h1>{_paragraphs(costs)}"
    warnings = ["No layout kept within the memory limit"] * ("over_memory_limit" in best) + best.get("warnings", [])
    styles = {"+": "added", "-": "removed"}
    diff = [f'<span class="{styles.get(line[0], "")}">{escape(line)}</span>' for line in shown_diff(best, leads)]
    settings, command = "\n".join(settings_lines(best)), hide_secrets(best.get("shell_command", ""))
    notes = [*formatting.confidence_notes(best), formatting.removal_note(best), formatting.observation_note(best)]
    return "".join(
        [
            f'<h1 id="winner">{escape(layout_label(winner.layout))}</h1>',
            f'<p id="gain">{escape(gain_sentence(best, leads))}</p>',
            f'<h3>Change your command like this</h3><pre id="diff">{"<br>".join(diff)}</pre>' * bool(diff),
            f"<pre>{escape(settings)}</pre>" * bool(settings),
            _paragraphs(costs, "cost"),
            _paragraphs([f"Warning: {text}." for text in warnings], "oom"),
            _tiles(run, winner, leads, best),
            f'<h3>The whole command</h3><pre id="command">{escape(command)}</pre>' * bool(command),
            _paragraphs(notes, "note"),
        ]
    )


def _paragraphs(texts: list[str], style: str = "") -> str:
    return "".join(f'<p class="{style}">{escape(text)}</p>' for text in texts if text)


def _tiles(run: RunEntry, winner: Standing, leads: list[Margin], best: dict[str, Any]) -> str:
    facts = [(run.metric, formatting.metric(winner.metric), formatting.spread(winner.metrics))]
    if winner.peak_memory_mib:
        source = formatting.MEMORY_SOURCES.get(winner.deciding.outcome.memory_source or "", "")
        facts.append((f"peak {source} memory", formatting.memory(winner.peak_memory_mib), ""))
    if (spare_mib := best.get("memory_to_spare_mib")) is not None:
        facts.append(("memory to spare", formatting.memory(spare_mib), ""))
    facts += [(f"over {each.rival}", each.lead, each.rival_label) for each in leads]
    tiles = (
        f"<div><dt>{escape(name)}</dt><dd>{escape(value)}<small>{escape(note)}</small></dd></div>"
        for name, value, note in facts
    )
    return f"<dl>{''.join(tiles)}</dl>"


def _table_order(history: History, run: RunEntry) -> list[Measurement]:
    sign = -1 if run.maximize else 1
    return sorted(
        history.measurements,
        key=lambda t: (t.outcome.metric is None, t.trial.kind == Kind.PROBE, sign * (t.metric or 0)),
    )


def _row(measurement: Measurement) -> str:
    trial, outcome, metric = measurement.trial, measurement.outcome, measurement.metric
    notes = [
        hide_secrets(outcome.cause or ""),
        f"log: {trial.name}/{outcome.log}" if outcome.cause and outcome.log else None,
        formatting.ENDINGS.get(outcome.stopped) if outcome.status == "ok" else None,
        formatting.shortening(trial),
        formatting.repetition(trial),
        "batch-size probe" if trial.kind == Kind.PROBE else None,
    ]

    def number(value: float | None, text: str) -> str:
        return f'<td class="number" data-value="{"" if value is None else value}">{text}</td>'

    return (
        f'<tr id="trial-{trial.number}">{number(trial.number, str(trial.number))}'
        f"<td>{escape(layout_label(trial.layout))}</td>"
        f'<td class="{outcome.status}">{outcome.status}</td>{number(metric, formatting.metric(metric))}'
        f"{number(outcome.peak_memory_mib, formatting.memory(outcome.peak_memory_mib))}"
        f"{number(outcome.duration_s, f'{outcome.duration_s:.1f}')}"
        f'<td class="note">{"<br>".join(escape(note) for note in notes if note)}</td></tr>'
    )
