"""The user's command, as an adapter edits it."""

import json
from collections.abc import MutableMapping, Sequence
from pathlib import Path
from typing import Any

from raytuner.command.config_files import ConfigFile, yaml_text
from raytuner.command.flags import Flags
from raytuner.command.launchers import split_command
from raytuner.command.rendered import Command, late
from raytuner.command.scripts import LaunchScript, launch_script
from raytuner.core.errors import InputError
from raytuner.job.documents import is_yaml, parse_json, parse_yaml
from raytuner.job.paths import JobFile
from raytuner.job.schema import Job
from raytuner.job.splitting import command_settings


class Sources:
    """The files that a command names, each read once: a trial may be rendered on a node that lacks them."""

    def __init__(self, job: Job, python_path: str = "") -> None:
        self._job = job
        self.python_path = python_path
        settings = command_settings(job)
        self.script = launch_script(settings.words, settings.working_directory)
        self.files: dict[str, ConfigFile | None] = {}
        """By the user's spelling; None for a file that does not exist."""

    def read(self, spelling: str) -> ConfigFile | None:
        if spelling not in self.files:
            path = command_settings(self._job).working_directory / Path(spelling).expanduser()
            self.files[spelling] = ConfigFile.read(path.resolve()) if path.is_file() else None
        return self.files[spelling]


class Invocation(Flags):
    """Its flag methods edit the script's arguments, and never those of a launcher in front of it."""

    def __init__(self, job: Job, words: Sequence[str], sources: Sources | None = None) -> None:
        parts = split_command(list(words))
        super().__init__(parts.script)
        self.job = job
        self.launcher_name = parts.kind
        """torchrun, accelerate, deepspeed, paddle or None."""
        self.launcher = Flags(parts.options)
        self.env: dict[str, str] = {}
        """Variables to set over the job's. They are shown with the best command."""
        self.trial_dir = late("trial_dir")
        """Stands for the trial's folder, in words, variables and files."""
        self.trial_steps = command_settings(job).trial_steps
        """How many steps `shorten` is to leave. The run that confirms the winner gets more than the others."""
        self._program = parts.program
        self._sources = sources or Sources(job)
        self._files: dict[str, Any] = {}
        self._copies: dict[Path, str] = {}

    def read(self, path: str) -> MutableMapping[str, Any]:
        """The keys of a JSON or YAML file that the command names. Changes to them go nowhere."""
        if (file := self._sources.read(path)) is None:
            return {}
        origin = str(file.path)
        document = parse_yaml(file.text, origin, True) if is_yaml(file.path) else parse_json(file.text, origin)
        if not isinstance(document, MutableMapping):
            raise InputError(f"{origin}: expected keys and values, got a {type(document).__name__}")
        return document

    def edit(self, path: str) -> tuple[str, MutableMapping[str, Any]]:
        """The path of the trial's own copy of a file, and its keys to change. Arguments now name the copy."""
        name = path.removeprefix(f"{self.trial_dir}/")
        if name != path and name in self._files:
            return path, self._files[name]
        document = self.read(path)
        copy = self.write(Path(path).name, document)
        if file := self._sources.read(path):
            self._copies[file.path] = copy.removeprefix(f"{self.trial_dir}/")
        self.words = [
            word.removesuffix(path) + copy if path in (word, word.partition("=")[2]) else word for word in self.words
        ]
        return copy, document

    def write(self, name: str, content: str | MutableMapping[str, Any]) -> str:
        """Adds a file to the trial's folder, and returns its path. Keys are written as JSON or YAML."""
        name = name if name not in self._files else f"{len(self._files)}-{name}"
        self._files[name] = content
        return f"{self.trial_dir}/{name}"

    def write_module(self, name: str, source: str) -> None:
        """Adds a Python module that the trainer can import."""
        self.write(f"{name}.py", source)
        self.env["PYTHONPATH"] = ":".join(filter(None, [self.trial_dir, self._sources.python_path]))

    def error(self, problem: str) -> InputError:
        """To raise for a command that the adapter cannot tune."""
        return InputError(f"{JobFile(self.job.source)}: framework {Path(self.job.framework or '').name}: {problem}")


def script_of(call: Invocation) -> LaunchScript | None:
    """The shell script that the command runs. A flag that it sets cannot be removed, but only given again."""
    return call._sources.script  # noqa: SLF001


def rendered(call: Invocation, keep_launcher: bool) -> Command:
    """The edited command. This is a function, as a method would become part of what adapters may rely on."""
    program, contents, copies = call._program, call._files, call._copies  # noqa: SLF001
    if call.launcher_name == "paddle" and not keep_launcher:
        words = [*program[:-2], *call.words]
    else:
        words = [*program, *call.launcher.words, *call.words]
    files = {name: _as_text(name, content) for name, content in contents.items()}
    return Command(words, call.env, files, tuple(call.env), copies)


def _as_text(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    return yaml_text(content) if is_yaml(Path(name)) else json.dumps(content, indent=2) + "\n"
