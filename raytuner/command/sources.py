"""A job's command, and what it takes from this machine: its files, its variables and the releases of its packages."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from raytuner.command.config_files import ConfigFile
from raytuner.command.containers import Container, container_obstacle, container_options, is_in_container, srun_line
from raytuner.command.launchers import Parts, has_rank_starter, programs_of, split_command
from raytuner.command.scripts import launch_script, shell_line, text_of
from raytuner.command.wrappers import (
    CLUSTER_LAUNCHERS,
    PLACEMENT_VARIABLES,
    assigned_variables,
    on_host,
    run_script_advice,
    split_at_container,
    split_wrappers,
    without_variables,
)
from raytuner.job.settings import JobFile

Version = tuple[int, ...]

_CONTAINER_LIMIT_S = 60
_LIST_PACKAGES = (
    "import importlib.metadata as m, json; "
    "print('packages', json.dumps({str(d.metadata['Name']): d.version for d in [*m.distributions()][::-1]}))"
)


@dataclass(frozen=True)
class CommandSettings:
    file: JobFile
    words: tuple[str, ...]
    """Empty if the job has no command, which is enough for a plan."""
    env: Mapping[str, str]
    cwd: str | None
    launcher: str | None
    framework: str | None
    custom_axes: tuple[str, ...]
    """These and the refined ops are placeholders too."""
    refined_ops: tuple[str, ...]
    setting_defaults: Mapping[str, Any]
    """The speed settings for which the job lists values, each with its first. They are placeholders too."""
    config_edits: Mapping[str, Mapping[str, Any]]
    constants: Mapping[str, int]
    """The numbers of model_cfg, and gpus_per_node if it is known. Arithmetic in a placeholder may use them."""
    trial_args: tuple[str, ...]
    launchers: tuple[Any, ...]
    """Every `Launcher` that the command may use."""
    is_length_set: bool
    trial_steps: int
    """How many steps a trial is asked to run, unless it is one of the long ones."""

    @cached_property
    def named_variables(self) -> list[str]:
        """Those of the `{env.NAME}` placeholders."""
        return re.findall(r"(?<!\$)\{env\.([A-Za-z_]\w*)\}", " ".join((*self.texts, *self.trial_args)))

    @cached_property
    def inherited(self) -> dict[str, str]:
        """Their values in this shell. They are kept, as a trial may be rendered on a node that lacks them."""
        return {name: os.environ[name] for name in self.named_variables if name in os.environ}

    @property
    def has_pipe(self) -> bool:
        """Whether a shell sends the trainer's output through another program."""
        script = launch_script(self.words, self.working_directory)
        return bool(re.search(r"(?<!\|)\|(?!\|)", shell_line(self.words) or (script and script.text) or ""))

    @cached_property
    def working_directory(self) -> Path:
        """It is kept, as a trial is rendered in a Ray worker, which has another."""
        return self.file.find("cwd", self.cwd).resolve() if self.cwd else Path.cwd()

    @property
    def texts(self) -> tuple[str, ...]:
        """Every text that may hold a placeholder or a file's name."""
        edited = (value for keys in self.config_edits.values() for value in keys.values() if isinstance(value, str))
        return (*self.words, *self.env.values(), *edited)

    @property
    def parts(self) -> Parts:
        return split_command([*self.words], self.launchers)

    @property
    def container(self) -> Container | None:
        return split_at_container(self.words)[1]

    @property
    def starts_own_ranks(self) -> bool:
        """Whether the command is to be started once per node, instead of once per GPU."""
        if self.launcher:
            return self.launcher == "per_node"
        return has_rank_starter([*self.words], self.working_directory, self.launchers)


def command_environment(settings: CommandSettings) -> Mapping[str, str]:
    return {**os.environ, **settings.env, **assigned_variables(settings.words)}


def programs_folder(settings: CommandSettings) -> Path | None:
    """The `bin` folder of the Python environment that the command runs in. None if that cannot be told."""
    wrappers, words = split_wrappers(settings.words, programs_of(settings.launchers))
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

    if settings.container:
        found = _packages_in_container(settings).get(_plain_name(package))
    elif programs := programs_folder(settings):
        folders = [*filter(None, command_environment(settings).get("PYTHONPATH", "").split(":"))]
        folders += map(str, programs.parent.glob("lib/python3*/*-packages"))
        folders += sys.path if programs == Path(sys.executable).parent else []
        found = next((each.version for each in distributions(name=package, path=folders)), None)
    else:
        return None
    numbers = re.match(r"\d+(\.\d+)*", found or "")
    return tuple(map(int, numbers[0].split("."))) if numbers else None


def are_packages_known(settings: CommandSettings) -> bool:
    return bool(_packages_in_container(settings) if settings.container else programs_folder(settings))


def python_in_container(settings: CommandSettings) -> list[str]:
    """The words that start the Python of the command's container. They never download an image."""
    in_front, container, inside = split_at_container(settings.words)
    assert container
    container = container.for_one_short_run()
    container = container.with_options(("--pull", "never")) if container.has_engine else container
    wrappers, (program, *_) = split_wrappers(inside or ["python3"])
    python = str(Path(program).with_name("python3")) if program.startswith("/") else "python3"
    return [*in_front, *container.words, *(word for each in wrappers for word in each.words), python]


def _packages_in_container(settings: CommandSettings) -> dict[str, str]:
    """Empty if the image is not on this machine, or has no Python."""
    container = settings.container
    if container is None or "://" in container.image or container_obstacle(container, ["python3"]):
        return {}
    return _listed_packages(tuple(python_in_container(settings)), settings.working_directory)


@cache
def _listed_packages(python: tuple[str, ...], cwd: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        done = subprocess.run(
            [*python, "-c", _LIST_PACKAGES],
            cwd=cwd,
            input=b"",
            capture_output=True,
            timeout=_CONTAINER_LIMIT_S,
            check=True,
        )
        # An image's entrypoint may print a banner first.
        listed = json.loads(done.stdout.rpartition(b"packages {")[2].partition(b"}")[0].join([b"{", b"}"]))
        return {_plain_name(name): version for name, version in listed.items()}
    return {}


def _plain_name(package: str) -> str:
    return re.sub(r"[_.]", "-", package.lower())


class Sources:
    """Each thing is read once, as a trial may be rendered on a node that lacks it."""

    def __init__(self, settings: CommandSettings) -> None:
        self.settings, self.cwd = settings, settings.working_directory
        self.python_path = "" if settings.container else command_environment(settings).get("PYTHONPATH", "")
        self.script = launch_script(settings.words, self.cwd)
        self.files: dict[str, ConfigFile | None] = {}
        """By the user's spelling; None for a file that does not exist."""
        self.passed_over: set[str] = set()
        self._answers: dict[tuple[str, str], Any] = {}

    def read(self, spelling: str) -> ConfigFile | None:
        if spelling not in self.files:
            path = self._on_host(spelling)
            self.files[spelling] = ConfigFile.read(path.resolve()) if path.is_file() else None
        return self.files[spelling]

    def text(self, spelling: str) -> str | None:
        return self._once("text", spelling, lambda: text_of(self._on_host(spelling)))

    def version(self, package: str) -> Version | None:
        return self._once("version", package, lambda: installed_version(self.settings, package))

    def inherited(self, name: str) -> str | None:
        return self._once("variable", name, lambda: os.environ.get(name))

    def missing_files(self) -> list[str]:
        """A message for each."""
        absent = [spelling for spelling, file in self.files.items() if file is None]
        return [f"the file {spelling!r} in the command does not exist in {self.cwd}" for spelling in absent]

    def _on_host(self, spelling: str) -> Path:
        return on_host(str(Path(spelling).expanduser()), self.settings.words, self.cwd)

    def _once(self, kind: str, name: str, look_up: Callable[[], Any]) -> Any:
        if (kind, name) not in self._answers:
            self._answers[kind, name] = look_up()
        return self._answers[kind, name]


class Runnable(NamedTuple):
    settings: CommandSettings
    warnings: list[str]
    obstacles: list[str]


def runnable(settings: CommandSettings) -> Runnable:
    """The command without what would take a trial off the GPUs that were reserved for it."""
    wrappers, rest = split_wrappers(settings.words, programs_of(settings.launchers))
    warnings, obstacles = [], []
    # A job that sets `launcher` has said how it wants its srun or mpirun to be started.
    dropped = [each for each in wrappers if each.name in CLUSTER_LAUNCHERS and not settings.launcher]
    for name, words in dropped:
        warnings.append(f"`{' '.join(words)}` is left out, as raytuner starts each trial on its own nodes and GPUs")
        if (options := container_options(words)) and not is_in_container():
            obstacles.append(
                f"{name} starts a container, which trials would lack. Run raytuner inside it: "
                f"{srun_line(options, str(settings.file))}"
            )
    if rest and Path(rest[0]).name == "sbatch":
        obstacles.append(f"sbatch would only put each trial in Slurm's queue; {run_script_advice(rest)}")
    words = [*(word for each in wrappers if each not in dropped for word in each.words), *rest]
    in_front, container, inside = split_at_container(words)
    if container and (entrypoint := "".join(container.values("--entrypoint")[-1:])):
        # The trial's own script has to come first, so the entrypoint becomes the command's program.
        container, inside = container.with_options(("--entrypoint", "")), [entrypoint, *inside]
        words = [*in_front, *container.words, *inside]
    obstacles += filter(None, [container_obstacle(container, split_wrappers(inside)[1])])
    own = assigned_variables([*in_front, "true"]) | assigned_variables(inside)
    fixed = [name for name, value in own.items() if name in PLACEMENT_VARIABLES and "{" not in value]
    warnings += [f"{name} in the command is left out, as each trial sets its own" for name in fixed]
    return Runnable(replace(settings, words=tuple(without_variables(words, fixed))), warnings, obstacles)
