"""What is shown and written as each trial starts and ends."""

import contextlib

from raytuner.launch.command import CommandBuilder
from raytuner.report.terminal import Terminal
from raytuner.results.folder import OutputFolder
from raytuner.results.history import write_histories
from raytuner.results.journal import Record
from raytuner.results.outcome import TrialResult
from raytuner.tuning.session import Listener, Trial


class Progress(Listener):
    def __init__(self, terminal: Terminal, record: Record, folder: OutputFolder, builder: CommandBuilder) -> None:
        self._terminal = terminal
        self._record = record
        self._folder = folder
        self._builder = builder

    def started(self, trial: Trial) -> None:
        self._terminal.started(trial)
        if self._folder.paddle_history and self._builder.job.run_cmd.get("generate_launch_cfg", True):
            self._leave_copies_as_paddle_does(trial)

    def finished(self, result: TrialResult) -> None:
        self._terminal.finished(result)
        write_histories(self._record, self._folder)

    def note(self, message: str) -> None:
        self._terminal.say(message, "yellow")

    def _leave_copies_as_paddle_does(self, trial: Trial) -> None:
        for file, text in zip(self._builder.files, self._builder.render(trial.candidate).files.values()):
            joint = "_" if file.path.suffix == ".json" else ""
            # Only for the record: the trainer reads the copy in the trial's folder.
            with contextlib.suppress(OSError):
                file.path.with_stem(f"{file.path.stem}{joint}{trial.name}").write_text(text, encoding="utf-8")
