"""Renders the command, environment and files of one layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from raytuner.command.config_files import ConfigFile
from raytuner.command.launchers import starts_own_ranks
from raytuner.command.placeholders import filled_command, filled_trial_args, passed_names
from raytuner.command.rendered import Command, unescape_late
from raytuner.command.typos import slips
from raytuner.core.candidate import Candidate
from raytuner.core.errors import InputError
from raytuner.job.settings import CommandSettings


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
        self.uses_paddle_launcher = False
        self.prepares_data_once = False

    @abstractmethod
    def edit(self, command: Command, candidate: Candidate, is_final: bool) -> Command:
        """`is_final` marks the real training, as opposed to a trial."""

    def edit_for_one_rank(self, command: Command, candidate: Candidate) -> Command:
        """For a rehearsal: a trial of the layout, whose launcher starts only one of its ranks."""
        return self.edit(command, candidate, is_final=False)

    def cautions(self, winner: Candidate) -> list[str]:
        """What the user should know before training with this layout."""
        return []

    def variant(self, candidate: Candidate) -> str:
        """Any part of the edit that does not follow from `passed_names`, as text by which to tell commands apart."""
        return ""


class CommandBuilder:
    def __init__(
        self, settings: CommandSettings, editors: Sequence[CommandEditor] = (), for_launch: bool = False
    ) -> None:
        """With `for_launch`, an obstacle is an error. Otherwise it is a warning, so that a plan can be shown."""
        self.settings = settings
        self.editors = editors
        self.cwd = settings.working_directory
        self.is_per_node = starts_own_ranks(settings)
        obstacles = [
            f"{settings.file}: {message}"
            for editor in editors
            for message in (*editor.obstacles, *editor.missing_files)
        ]
        if obstacles and for_launch:
            raise InputError(obstacles[0])
        self.warnings = [*(warning for editor in editors for warning in editor.warnings), *obstacles, *slips(settings)]
        self.passed_names = passed_names(settings).union(*(editor.passed_names for editor in editors))
        """The values of a layout that reach the trainer."""
        self.cpu_env = {name: value for editor in editors for name, value in editor.cpu_env.items()}

    def render(
        self, candidate: Candidate, is_final: bool = False, steps: int | None = None, is_rehearsal: bool = False
    ) -> Command:
        """`steps` is the length of a trial that is to be longer than usual."""
        steps = 0 if is_final else steps or self.settings.trial_steps
        command = filled_command(self.settings, candidate, steps)
        for editor in self.editors:
            command = (
                editor.edit_for_one_rank(command, candidate)
                if is_rehearsal
                else editor.edit(command, candidate, is_final)
            )
        argv = command.argv + ([] if is_final else filled_trial_args(self.settings, candidate, steps))
        return replace(command, argv=argv, files={name: unescape_late(text) for name, text in command.files.items()})
