"""Progress and the closing summary. A terminal gets a live line and colour; a pipe gets plain lines."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from raytuner.core.candidate import Candidate, layout_label
from raytuner.core.errors import counted, short_path
from raytuner.core.secrets import hide_secrets
from raytuner.report import formatting
from raytuner.report.answer import gain_sentence, settings_lines, shown_diff
from raytuner.report.winner import CURRENT_LAYOUT, Margin
from raytuner.results.history import History
from raytuner.results.measurement import Measurement, Trial

DIFF_STYLES = {"+": "green", "-": "red"}

_STYLES = {"ok": "green", "oom": "yellow"}
_EXHAUSTED = {"gpu": "out of GPU memory", "host": "out of host memory", "killed": "killed, as when out of host memory"}
_MOST_ROWS = 15
_PIPED_INTERVAL_S = 60


def make_console(stderr: bool = False) -> Console:
    """Markup is off, as most of what is shown comes from users and their logs."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 400
    return console


def print_table(console: Console, headers: list[str], rows: list[list[Any]], numeric: set[int]) -> None:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    if console.is_terminal:
        console.print(table)
        return
    for line in console.render_lines(table, pad=False):
        console.print("".join(segment.text for segment in line).rstrip(), soft_wrap=True)


class Terminal:
    def __init__(
        self, metric_name: str, trials_dir: Path, log: Path | None = None, secrets: Sequence[str] = ()
    ) -> None:
        self._console = make_console()
        self._log, self._secrets = log, secrets
        self._metric_name = metric_name
        self._trials_dir = trials_dir
        self._running: dict[int, tuple[str, float]] = {}
        self._news: dict[int, str] = {}
        self._last_said_at = time.monotonic()
        self.search_so_far = ""
        self._spinner = Spinner("dots")
        self._live = Live(console=self._console, transient=True, get_renderable=self._status, refresh_per_second=4)

    def __enter__(self) -> "Terminal":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def say(self, text: str | Text = "", style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)
        self._last_said_at = time.monotonic()
        if self._log:
            with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8", errors="replace") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {hide_secrets(str(text), self._secrets)}\n")

    def end_live_display(self) -> None:
        self._live.stop()

    def started(self, trial: Trial) -> None:
        label = layout_label(trial.layout)
        self._running[trial.number] = (label, time.monotonic())
        self._news.pop(trial.number, None)
        if not self._console.is_terminal:
            self.say(f"#{trial.number} started: {label}")

    def advanced(self, trial: Trial, news: str) -> None:
        self._news[trial.number] = hide_secrets(news, self._secrets)
        if not self._console.is_terminal and time.monotonic() - self._last_said_at > _PIPED_INTERVAL_S:
            for line in self._status_lines():
                self.say(f"  {line}")

    def finished(self, measurement: Measurement) -> None:
        trial, outcome = measurement.trial, measurement.outcome
        self._running.pop(trial.number, None)
        notes = [f"{outcome.duration_s:.1f} s"]
        if outcome.status == "ok":
            notes.insert(0, f"{self._metric_name} {formatting.metric(measurement.metric)}")
            if outcome.peak_memory_mib:
                source = formatting.MEMORY_SOURCES.get(outcome.memory_source or "", "peak")
                notes.insert(1, f"{formatting.memory(outcome.peak_memory_mib)} {source} memory")
            notes += [formatting.ENDINGS[outcome.stopped]] if outcome.stopped in formatting.ENDINGS else []
        elif outcome.exhausted:
            notes = [_EXHAUSTED[outcome.exhausted], f"stopped after {notes[0]}"]
        notes += filter(None, [formatting.shortening(trial), formatting.repetition(trial)])
        status = (outcome.status, _STYLES.get(outcome.status, "red"))
        self.say(Text.assemble(f"#{trial.number} ", status, f": {layout_label(trial.layout)} | {', '.join(notes)}"))
        if outcome.status != "ok":
            self.say(f"    {outcome.cause}", "dim")
            self.say(f"    log: {short_path(self._trials_dir / trial.name / (outcome.log or ''))}", "dim")

    def show_ranking(self, history: History) -> None:
        projection = history.objective.projection
        standings = history.ranking() if projection else history.standings()
        if not standings:
            return
        sources = {standing.deciding.outcome.memory_source for standing in standings} - {None}
        source = formatting.MEMORY_SOURCES[str(sources.pop())] if len(sources) == 1 else "peak"
        column = projection.name if projection else self._metric_name
        rows = [
            [
                standing.first.trial.number,
                layout_label(standing.layout),
                Text(standing.status, _STYLES.get(standing.status, "red")),
                formatting.metric(projection.of(standing.deciding))
                if projection
                else formatting.with_spread(standing.metric, standing.metrics)
                if standing.is_measured
                else f"about {formatting.metric(standing.metric)} (short steps)",
                formatting.memory(standing.peak_memory_mib if standing.status == "ok" else None),
            ]
            for standing in standings[:_MOST_ROWS]
        ]
        self.say()
        print_table(self._console, ["#", "layout", "status", column, f"{source} memory"], rows, {0, 3, 4})
        if len(standings) > _MOST_ROWS:
            self.say(f"... and {len(standings) - _MOST_ROWS} more in the history")
        ran = history.ranking()
        if over := [f"#{each.first.trial.number}" for each in ran if not history.is_within_limit(each)]:
            self.say(f"Over the job's memory limit: {', '.join(over)}", "yellow")

    def show_best(self, layout: Candidate, best: dict[str, Any], margins: Sequence[Margin]) -> None:
        self.say()
        self.say(f"Best layout: {layout_label(layout)}", "bold green")
        if not best["measured"]:
            estimate = best["estimate"]
            self.say(
                f"  This is unmeasured. The estimate is {estimate['step_time_s']:.3g} s per step and "
                f"{formatting.memory(estimate['memory_mib'])}, with a {estimate['chance_to_fit']:.0%} chance to fit"
            )
        else:
            self.say(f"  {self._metric_name}: {formatting.with_spread(best['metric'], best.get('measurements', []))}")
        for margin in (each for each in margins if each.rival != CURRENT_LAYOUT):
            self.say(f"  over {margin.rival} ({margin.rival_label}): {margin.lead}")
        if best.get("longest_run_steps"):
            spare = best.get("memory_to_spare_mib")
            room = "" if spare is None else f", with {formatting.memory(spare)} of memory to spare"
            self.say(f"  Its longest run was {counted(best['longest_run_steps'], 'step')}{room}.")
        for note in filter(None, [*formatting.confidence_notes(best), formatting.observation_note(best)]):
            self.say(f"  {note}")
        where = f" on each of {best['nodes']} nodes" if best["nodes"] > 1 else ""
        where += f" in {best['cwd']}" if best["cwd"] != str(Path.cwd()) else ""
        where += f", with {', '.join(best['env_names'])} set as in the job" if best["env_names"] else ""
        self.say(f"Its command, to run{where}:" if where else "Its command:")
        self.say(f"  {best['shell_command']}")
        if note := formatting.removal_note(best):
            self.say(note, "yellow")

    def show_answer(self, best: dict[str, Any], margins: Sequence[Margin], costs: Sequence[str]) -> None:
        """What a run ends with. `costs` is empty where no trial was needed."""
        self.say()
        if costs:
            self.say(gain_sentence(best, margins), "bold")
        for line in settings_lines(best):
            self.say(hide_secrets(line, self._secrets))
        if lines := shown_diff(best, margins):
            self.say("Change your command like this:")
        for line in lines:
            self.say(f"  {line}", DIFF_STYLES.get(line[0]))
        for sentence in costs:
            self.say(sentence)
        if over := best.get("over_memory_limit"):
            self.say(
                f"warning: No layout kept within the memory limit; this one is the smallest, {over:,.0f} MiB over",
                "yellow",
            )
        for warning in best.get("warnings", ()):
            self.say(f"warning: {warning}", "yellow")

    def _status_lines(self) -> list[str]:
        now = time.monotonic()
        lines = [
            f"#{number} {label} | {now - since:.0f} s, {self._news.get(number, 'being placed')}"
            for number, (label, since) in [*self._running.items()]
        ]
        return [*lines, *filter(None, [self.search_so_far])] if lines else []

    def _status(self) -> Spinner:
        idle = "choosing the next trial" if self._news else "getting ready"
        self._spinner.update(text=Text("\n  ".join(self._status_lines()) or idle))
        return self._spinner
