"""What is shown and written as each trial starts, runs and ends."""

from dataclasses import dataclass

from raytuner.command.builder import CommandBuilder
from raytuner.core.history import History
from raytuner.core.measurement import Measurement, Trial
from raytuner.paddle.output_files import PaddleFiles
from raytuner.report.live_lines import search_line, trial_line
from raytuner.report.terminal import Terminal
from raytuner.search.engine import SearchEngine
from raytuner.search.trial_queue import Listener, TrialProgress
from raytuner.store.entries import RunEntry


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
