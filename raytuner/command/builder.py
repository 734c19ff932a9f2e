"""Renders the command, environment and files of one layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from raytuner.command.config_files import ConfigFile
from raytuner.command.placeholders import filled_command, filled_trial_args, passed_names, slips
from raytuner.command.rendered import Command, Purpose, unescape_late
from raytuner.command.sources import CommandSettings
from raytuner.core.candidate import Candidate


class CommandEditor(ABC):
    """Puts a layout into the command by other means than placeholders, as a framework or Paddle's run_cmd does."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.files: list[ConfigFile] = []
        """The user's files that it has read."""
        self.obstacles: list[str] = []
        """A message for each thing that must be mended before a trial can run."""
        self.missing_files: list[str] = []
        """The same for files that are not on this machine. They may be on the one where the job is to run."""
        self.passed_names: set[str] = set()
        """The values of a layout that it hands to the trainer."""
        self.cpu_env: dict[str, str] = {}
        """The variables that the command needs only on logical GPUs."""

    @abstractmethod
    def edit(self, command: Command, candidate: Candidate) -> Command: ...

    def removed_settings(self, candidate: Candidate) -> list[str]:
        """The user's flags and keys that the real training's command lacks in this layout."""
        return []

    def cautions(self, winner: Candidate) -> list[str]:
        """What the user should know before training with this layout."""
        return []

    def variant(self, candidate: Candidate) -> str:
        """Any part of the edit that does not follow from `passed_names`, as text by which to tell commands apart."""
        return ""


class CommandBuilder:
    def __init__(self, settings: CommandSettings, editors: Sequence[CommandEditor] = ()) -> None:
        self.settings = settings
        self.editors = editors
        self.cwd = settings.working_directory
        self.is_per_node = settings.starts_own_ranks
        problems = (message for editor in editors for message in (*editor.obstacles, *editor.missing_files))
        self.obstacles = [f"{settings.file}: {message}" for message in problems]
        """A plan shows these as warnings. They are errors for whatever launches the command."""
        self.warnings = [*(each for editor in editors for each in editor.warnings), *self.obstacles, *slips(settings)]
        self.passed_names = passed_names(settings).union(*(editor.passed_names for editor in editors))
        """The values of a layout that reach the trainer."""
        self.cpu_env = {name: value for editor in editors for name, value in editor.cpu_env.items()}

    def render(self, candidate: Candidate, purpose: Purpose = Purpose.TRIAL, steps: int | None = None) -> Command:
        """`steps` is the length of a trial that is to be longer than usual."""
        steps = 0 if purpose is Purpose.TRAINING else steps or self.settings.trial_steps
        command = replace(filled_command(self.settings, candidate, steps), purpose=purpose)
        for editor in self.editors:
            command = editor.edit(command, candidate)
        argv = command.argv + ([] if command.is_final else filled_trial_args(self.settings, candidate, steps))
        return replace(command, argv=argv, files={name: unescape_late(text) for name, text in command.files.items()})

    def removed_settings(self, candidate: Candidate) -> list[str]:
        return [name for editor in self.editors for name in editor.removed_settings(candidate)]
