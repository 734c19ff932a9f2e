"""report.html: one file that needs no network, and shows only what the journal holds."""

import json
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from raytuner.core.candidate import layout_label
from raytuner.core.errors import counted
from raytuner.core.secrets import hide_secrets
from raytuner.report import charts, formatting
from raytuner.report.changes import diff_lines, settings_lines
from raytuner.report.costs import cost_sentences
from raytuner.report.insights import insights
from raytuner.report.winner import Margin, margins
from raytuner.results.history import History, Standing
from raytuner.results.measurement import Kind, Measurement
from raytuner.store.entries import RunEntry
from raytuner.store.files import replace_file

_TEMPLATE = Path(__file__).with_name("page.html")


def write_report(history: History, run: RunEntry, ending: dict[str, Any], path: Path) -> None:
    """`ending` is the journal's entry for the end of the run, or empty if the run has not ended."""
    from plotly.offline import get_plotlyjs

    ran, winner = history.ranking(), next(iter(history.contenders()), None)
    overview = [charts.best_so_far(history, run), charts.speed_and_memory(history, run, ran, winner)]
    figures = {"overview": overview + charts.predicted_and_measured(run, ran), "axes": charts.axis_effects(run, ran)}
    page = Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        summary=escape(_summary(history, run, ending.get("reason"))),
        winner=_winner(run, winner, margins(history, run), ending.get("best") or {})
        + "".join(
            f'<p class="cost">{escape(text)}</p>' for text in (*cost_sentences(history, run), *run.earlier_results)
        ),
        insights=insights(history, ending.get("explanation")),
        metric=escape(run.metric),
        rows="\n".join(_row(trial) for trial in _table_order(history, run)),
        # No text from a log can then close the script element.
        figures=json.dumps(figures).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
    )
    replace_file(path, page)


def _summary(history: History, run: RunEntry, reason: str | None) -> str:
    trials, cluster, minutes = history.measurements, run.cluster, 60 * history.gpu_hours
    where = f"{cluster.get('nodes')} x {cluster.get('gpus_per_node')} {cluster.get('gpu_name') or ''} GPUs"
    return (
        f"{counted(len(trials), 'trial')} among {counted(run.candidates, 'valid layout')} on {where}, "
        f"{minutes:,.1f} GPU-minutes, strategy {run.strategy}. "
        + (f"The search ended: {reason}." if reason else "The search has not ended; these are the results so far.")
    )


def _winner(run: RunEntry, winner: Standing | None, leads: list[Margin], best: dict[str, Any]) -> str:
    if winner is None:
        return "<h1>No layout has run</h1>"
    facts = [(run.metric, formatting.metric(winner.metric), formatting.spread(winner.metrics))]
    if winner.peak_memory_mib:
        source = formatting.MEMORY_SOURCES.get(winner.deciding.outcome.memory_source or "", "")
        facts.append((f"peak {source} memory", formatting.memory(winner.peak_memory_mib), ""))
    if (spare_mib := best.get("memory_to_spare_mib")) is not None:
        facts.append(("memory to spare", formatting.memory(spare_mib), ""))
    facts += [(f"over {who}", lead, layout) for who, lead, layout in leads]
    tiles = "".join(
        f"<div><dt>{escape(name)}</dt><dd>{escape(value)}<small>{escape(note)}</small></dd></div>"
        for name, value, note in facts
    )
    command = (
        f'<pre id="command">{escape(hide_secrets(best["shell_command"]))}</pre>' if "shell_command" in best else ""
    )
    notes = filter(
        None, [*formatting.confidence_notes(best), formatting.removal_note(best), formatting.observation_note(best)]
    )
    command += "".join(f'<p class="note">{escape(note)}</p>' for note in notes)
    for lines in (settings_lines(best), diff_lines(best["changes"]) if "changes" in best else ()):
        command += f"<pre>{escape(text)}</pre>" if (text := "\n".join(lines)) else ""
    warning = '<p class="oom">No layout kept within the memory limit.</p>' * ("over_memory_limit" in best)
    warning += "".join(f'<p class="oom">Warning: {escape(text)}.</p>' for text in best.get("warnings", ()))
    return f'<h1 id="winner">{escape(layout_label(winner.layout))}</h1>{warning}<dl>{tiles}</dl>{command}'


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
        f"<tr>{number(trial.number, str(trial.number))}<td>{escape(layout_label(trial.layout))}</td>"
        f'<td class="{outcome.status}">{outcome.status}</td>{number(metric, formatting.metric(metric))}'
        f"{number(outcome.peak_memory_mib, formatting.memory(outcome.peak_memory_mib))}"
        f"{number(outcome.duration_s, f'{outcome.duration_s:.1f}')}"
        f'<td class="note">{"<br>".join(escape(note) for note in notes if note)}</td></tr>'
    )
