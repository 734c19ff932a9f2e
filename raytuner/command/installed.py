"""Which release of a package a command would import, found without running anything."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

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
