"""What a command takes from this machine: its files, its variables and the releases of its packages."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from raytuner.command.config_files import ConfigFile
from raytuner.command.scripts import launch_script, text_of
from raytuner.command.wrappers import assigned_variables, split_wrappers
from raytuner.job.settings import CommandSettings

Version = tuple[int, ...]


def command_environment(settings: CommandSettings) -> Mapping[str, str]:
    return {**os.environ, **settings.env, **assigned_variables(settings.words)}


def programs_folder(settings: CommandSettings) -> Path | None:
    """The `bin` folder of the Python environment that the command runs in. None if that cannot be told."""
    wrappers, words = split_wrappers(settings.words)
    cwd, runners = settings.working_directory, {each.name for each in wrappers} - {"env", "nohup", "time"}
    if runners:
        return cwd / ".venv/bin" if runners == {"uv"} and (cwd / ".venv/bin").is_dir() else None
    if not words or words[0].endswith(".sh") or Path(words[0]).name in ("bash", "sh", "zsh"):
        return None
    program = str(cwd / words[0]) if os.sep in words[0] else words[0]
    found = shutil.which(program, path=command_environment(settings).get("PATH"))
    return Path(found).parent if found else None


def installed_version(settings: CommandSettings, package: str) -> Version | None:
    from importlib.metadata import distributions

    if (programs := programs_folder(settings)) is None:
        return None
    folders = [*filter(None, command_environment(settings).get("PYTHONPATH", "").split(":"))]
    folders += map(str, programs.parent.glob("lib/python3*/*-packages"))
    folders += sys.path if programs == Path(sys.executable).parent else []
    found = next(iter(distributions(name=package, path=folders)), None)
    numbers = re.match(r"\d+(\.\d+)*", found.version or "") if found else None
    return tuple(map(int, numbers[0].split("."))) if numbers else None


class Sources:
    """What a command takes from this machine, each read once: a trial may be rendered on a node that lacks it."""

    def __init__(self, settings: CommandSettings) -> None:
        self._settings, self._cwd = settings, settings.working_directory
        environment = command_environment(settings)
        self.python_path = environment.get("PYTHONPATH", "")
        self.script = launch_script(settings.words, self._cwd)
        self.files: dict[str, ConfigFile | None] = {}
        """By the user's spelling; None for a file that does not exist."""
        self.passed_over: set[str] = set()
        cache = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        default = Path(cache).expanduser() / "accelerate/default_config.yaml"
        self.default_accelerate_config = str(default) if default.is_file() else None
        self._existing: dict[str, bool] = {}
        self._versions: dict[str, Version | None] = {}

    def read(self, spelling: str) -> ConfigFile | None:
        if spelling not in self.files:
            path = self._cwd / Path(spelling).expanduser()
            self.files[spelling] = ConfigFile.read(path.resolve()) if path.is_file() else None
        return self.files[spelling]

    def text(self, spelling: str) -> str:
        """Of a file that trials do not need. Empty if it cannot be read."""
        return text_of(self._cwd / Path(spelling).expanduser()) or ""

    def exists(self, spelling: str) -> bool:
        return self._existing.setdefault(spelling, os.path.exists(self._cwd / spelling))  # noqa: PTH110

    def version(self, package: str) -> Version | None:
        if package not in self._versions:
            self._versions[package] = installed_version(self._settings, package)
        return self._versions[package]

    def missing_files(self) -> list[str]:
        """A message for each."""
        absent = [spelling for spelling, file in self.files.items() if file is None]
        return [f"the file {spelling!r} in the command does not exist in {self._cwd}" for spelling in absent]
