"""report.html: one file that needs no network, made from the journal alone."""

import json
from html import escape
from pathlib import Path
from string import Template

from raytuner.report import charts, labels
from raytuner.report.margins import margins
from raytuner.results.files import replace_file
from raytuner.results.journal import Record, RunInfo
from raytuner.results.outcome import TrialResult
from raytuner.results.ranking import Standing, contenders, successes

_TEMPLATE = Path(__file__).with_name("page.html")


def write_report(record: Record, path: Path) -> None:
    from plotly.offline import get_plotlyjs

    run = record.run
    assert run is not None
    ran, winner = successes(record), next(iter(contenders(record)), None)
    figures = {
        "overview": [
            charts.best_so_far(record, run, ran),
            charts.speed_and_memory(record, run, ran, winner),
            *charts.predicted_and_measured(run, ran),
        ],
        "axes": charts.axis_effects(run, ran),
    }
    page = Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        summary=escape(_summary(record, run)),
        winner=_winner(record, run, winner),
        metric=escape(run.metric),
        rows="\n".join(_row(trial) for trial in _table_order(record, run)),
        # No text from a log can then close the script element.
        figures=json.dumps(figures).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
    )
    replace_file(path, page)


def _summary(record: Record, run: RunInfo) -> str:
    trials, cluster = record.current_trials(), run.cluster
    minutes = sum(trial.outcome.duration_s * trial.num_gpus for trial in trials) / 60
    where = f"{cluster.get('nodes')} x {cluster.get('gpus_per_node')} {cluster.get('gpu_name') or ''} GPUs"
    reason = record.ending.get("reason")
    return (
        f"{labels.count(len(trials), 'trial')} among {labels.count(run.candidates, 'valid layout')} on {where}, "
        f"{minutes:,.1f} GPU-minutes, strategy {run.strategy}. "
        + (f"The search ended: {reason}." if reason else "The search has not ended; these are the results so far.")
    )


def _winner(record: Record, run: RunInfo, winner: Standing | None) -> str:
    if winner is None:
        return "<h1>No layout has run</h1>"
    facts = [(run.metric, labels.figure(winner.metric), labels.spread(winner.measurements))]
    if winner.peak_memory_mib:
        source = labels.MEMORY_SOURCES.get(winner.trial.outcome.memory_source or "", "")
        facts.append((f"peak {source} memory", labels.memory(winner.peak_memory_mib), ""))
    facts += [(f"over {who}", lead, layout) for who, lead, layout in margins(record)]
    tiles = "".join(
        f"<div><dt>{escape(name)}</dt><dd>{escape(value)}<small>{escape(note)}</small></dd></div>"
        for name, value, note in facts
    )
    best = record.ending.get("best") or {}
    command = f'<pre id="command">{escape(best["shell_command"])}</pre>' if "shell_command" in best else ""
    warning = '<p class="oom">No layout kept within the memory limit.</p>' * ("over_memory_limit" in best)
    return (
        f'<h1 id="winner">{escape(labels.layout_label(winner.trial.candidate))}</h1>{warning}<dl>{tiles}</dl>{command}'
    )


def _table_order(record: Record, run: RunInfo) -> list[TrialResult]:
    sign = -1 if run.maximize else 1
    return sorted(
        record.current_trials(),
        key=lambda t: (t.outcome.metric is None, t.role == "probe", sign * (t.outcome.metric or 0)),
    )


def _row(trial: TrialResult) -> str:
    outcome = trial.outcome
    notes = [
        outcome.cause,
        f"log: {trial.name}/{outcome.log}" if outcome.cause and outcome.log else None,
        labels.ENDINGS.get(outcome.stopped or "") if outcome.status == "ok" else None,
        f"repeats #{trial.repeat_of}" if trial.repeat_of else None,
        "batch-size probe" if trial.role == "probe" else None,
    ]

    def number(value: float | None, text: str) -> str:
        return f'<td class="number" data-value="{"" if value is None else value}">{text}</td>'

    return (
        f"<tr>{number(trial.job_id, str(trial.job_id))}<td>{escape(labels.layout_label(trial.candidate))}</td>"
        f'<td class="{outcome.status}">{outcome.status}</td>{number(outcome.metric, labels.figure(outcome.metric))}'
        f"{number(outcome.peak_memory_mib, labels.memory(outcome.peak_memory_mib))}"
        f"{number(outcome.duration_s, f'{outcome.duration_s:.1f}')}"
        f'<td class="note">{"<br>".join(escape(note) for note in notes if note)}</td></tr>'
    )
