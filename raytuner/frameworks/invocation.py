"""The user's command, as an adapter edits it."""

from collections.abc import Sequence
from pathlib import Path

from raytuner.command.draft import Draft, sources_of
from raytuner.command.scripts import LaunchScript
from raytuner.command.sources import Sources
from raytuner.core.errors import InputError
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile
from raytuner.job.splitting import command_settings


class Invocation(Draft):
    """Its flag methods edit the script's arguments, and never those of a launcher in front of it."""

    def __init__(self, job: Job, words: Sequence[str], sources: Sources | None = None) -> None:
        settings = command_settings(job)
        super().__init__(words, sources or Sources(settings))
        self.job = job
        self.trial_steps = settings.trial_steps
        """How many steps `shorten` is to leave. The run that confirms the winner gets more than the others."""

    def error(self, problem: str) -> InputError:
        """To raise for a command that the adapter cannot tune."""
        return InputError(f"{JobFile(self.job.source)}: framework {Path(self.job.framework or '').name}: {problem}")


def script_of(call: Draft) -> LaunchScript | None:
    """The shell script that the command runs. A flag that it sets cannot be removed, but only given again."""
    return sources_of(call).script
