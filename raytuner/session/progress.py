"""What is shown and written as each trial starts, runs and ends."""

from dataclasses import dataclass, replace

from raytuner.command.builder import CommandBuilder
from raytuner.core.candidate import layout_label
from raytuner.core.errors import counted
from raytuner.paddle.output_files import PaddleFiles
from raytuner.report import formatting
from raytuner.report.terminal import Terminal
from raytuner.results.history import History
from raytuner.results.measurement import Measurement, Trial, measure
from raytuner.search.engine import SearchEngine
from raytuner.search.orders import TrialProgress
from raytuner.search.trial_queue import Listener
from raytuner.store.entries import RunEntry

_SILENT_FROM_S = 15
_LONGEST_QUOTE_CHARS = 160


@dataclass(frozen=True)
class Progress(Listener):
    terminal: Terminal
    files: PaddleFiles
    builder: CommandBuilder
    engine: SearchEngine
    run: RunEntry

    @property
    def history(self) -> History:
        return self.engine.history

    def started(self, trial: Trial) -> None:
        self.terminal.search_so_far = search_line(self.history, self.engine.trials_to_go)
        self.terminal.started(trial)
        self.files.leave_config_copies(self.builder, trial)

    def advanced(self, trial: Trial, progress: TrialProgress) -> None:
        self.terminal.advanced(trial, trial_line(trial, progress, self.history))

    def finished(self, measurement: Measurement) -> None:
        self.terminal.finished(measurement)
        self.files.write_tables(self.history, self.run)

    def note(self, message: str) -> None:
        self.terminal.say(message, "yellow")


def trial_line(trial: Trial, progress: TrialProgress, history: History) -> str:
    so_far, metric, best = progress.so_far, history.objective.metric, history.best()
    phase = "measuring" if so_far.settled_readings else "warming up" if so_far.readings else "starting"
    parts = [phase, *([f"step {so_far.steps or so_far.readings}"] if so_far.readings else [])]
    if value := measure(trial, replace(so_far, metric=so_far.metric or progress.latest_reading), metric).metric:
        parts.append(f"{metric.name} {formatting.metric(value)}")
        if best and best.metric and min(value, best.metric) > 0:
            parts[-1] += f" ({value / best.metric if metric.maximize else best.metric / value:.0%} of the best)"
    parts += [formatting.memory(so_far.peak_memory_mib)] if so_far.peak_memory_mib else []
    if progress.silent_s > _SILENT_FROM_S:
        quote = f", after: {progress.last_line[:_LONGEST_QUOTE_CHARS]}" if progress.last_line else ""
        parts.append(f"silent for {progress.silent_s:.0f} s{quote}")
    return f"{', '.join(parts)} | {trial.reason}"


def search_line(history: History, trials_to_go: int) -> str:
    left = (
        f"about {counted(trials_to_go, 'more trial')} to go"
        if trials_to_go
        else "only repeats and the confirmation are left"
    )
    if (best := history.best()) is None:
        return left
    speed = f"{history.objective.metric.name} {formatting.metric(best.metric)}"
    return f"best so far: #{best.first.trial.number} {layout_label(best.layout)}, {speed}; {left}"
