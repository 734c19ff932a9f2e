"""The user's command, as an adapter reads and edits it, with the files that go with it."""

import subprocess
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from raytuner.command.config_files import config_text, flattened, quote_new_values
from raytuner.command.flags import Flags, flag_name
from raytuner.command.launchers import LauncherSyntax, split_command
from raytuner.command.rendered import Command, late
from raytuner.command.scripts import python_source
from raytuner.command.sources import (
    CommandSettings,
    Sources,
    are_packages_known,
    command_environment,
    programs_folder,
    python_in_container,
)
from raytuner.command.wrappers import assigned_variables, without_variables
from raytuner.core.cluster import LOGICAL_GPU_NAME
from raytuner.core.documents import is_yaml, parse_config
from raytuner.core.errors import InputError
from raytuner.estimate.hardware import compute_capability
from raytuner.frameworks.arguments import Arguments
from raytuner.job.chosen_settings import listed_values
from raytuner.job.schema import Job
from raytuner.job.settings import JobFile
from raytuner.job.splitting import is_length_set, trial_steps

_PYTHON_LIMIT_S = 180


class Invocation(Flags):
    """Its flag methods edit the script's arguments, and never those of a launcher in front of it."""

    trial_loss_scale = 1024
    """Under fp16, trainers start far higher and skip their first steps, in which Adam's state does not exist yet."""

    def __init__(self, job: Job, words: Sequence[str], sources: Sources | None = None) -> None:
        if sources is None:
            from raytuner.frameworks.registry import job_framework, known_launchers

            sources = Sources(command_settings(job, known_launchers(job_framework(job))))
        self._sources, self._parts = sources, split_command([*words], sources.settings.launchers)
        super().__init__(self._parts.script)
        self.job = job
        self.launcher_name = self._parts.launcher.name if self._parts.launcher else None
        self.launcher = Flags(self._parts.options)
        self.script = Flags(sources.script.flag_words) if sources.script else None
        """The flags in the shell script that the command runs. They cannot be removed, but only given again."""
        self.env: dict[str, str] = {}
        """Variables to set over the job's. They are shown with the best command."""
        self.trial_steps = sources.settings.trial_steps
        """How many steps `shorten` is to leave. The run that confirms the winner gets more than the others."""
        self.trial_dir = late("trial_dir")
        """Stands for the trial's folder, in words, variables and files."""
        self.rendezvous = {name: late(name) for name in ("node_rank", "master_addr", "master_port")}
        """What stands for each of these values, which only the node knows."""
        self.devices = late("devices")
        """Stands for the numbers of the trial's GPUs on its node, with commas between them."""
        self._files: dict[str, Any] = {}
        self._copies: dict[Path, str] = {}
        self._originals: dict[str, dict[str, Any]] = {}
        """For each copy of a user's file, its values by dotted key before any edit."""

    @cached_property
    def arguments(self) -> Arguments:
        """All that the command tells its trainer, as the user wrote it."""
        edits = self._sources.settings.config_edits
        return Arguments(
            self._parts.script,
            self._sources.script,
            lambda path: flattened(self.read(path, optional=True)) | dict(edits.get(path, {})),
        )

    @cached_property
    def source(self) -> str:
        """The text of the Python script that the command runs. Empty if it has none on this machine."""
        return python_source(self._parts.script, self._sources.cwd)

    @property
    def compute_capability(self) -> float | None:
        """Of the job's GPUs, such as 7.0 for a V100 and 9.0 for an H100. None if it is not known."""
        return compute_capability(self.job.gpu_name)

    def lacks(self, *packages: str, gpu: float | None = None) -> str | None:
        """For `Option.lacks`: what is known to be missing of these packages, and of a GPU of this compute capability.

        A package may be given as `name>=1.2`, and as `one|other` if either will do.
        """
        has_gpu = self.job.gpu_name != LOGICAL_GPU_NAME and not self.arguments.switched_on("use_cpu")
        if gpu is not None and not (has_gpu and (self.compute_capability or gpu) >= gpu):
            return f"use a GPU of compute capability {gpu:g} or more" if gpu else "use a GPU"
        for package in packages if are_packages_known(self._sources.settings) else ():
            names, _, oldest = package.partition(">=")
            found = next(filter(None, map(self.version, names.split("|"))), None)
            if found is None or found < tuple(map(int, filter(None, oldest.split(".")))):
                return f"install {names.partition('|')[0]}" + f" {oldest} or later" * bool(oldest)
        return None

    def variable(self, name: str, inherited: bool = False) -> str | None:
        """As the job or its command sets it. With `inherited`, the shell that raytuner runs in counts too."""
        own = {**self.job.env, **assigned_variables(self.job.command or ())}
        return own.get(name, self._sources.inherited(name) if inherited else None)

    def version(self, package: str) -> tuple[int, ...] | None:
        """The release that the command would import. None if that cannot be told on this machine."""
        return self._sources.version(package)

    def text(self, path: str) -> str | None:
        """Of a file that trials do not need. None if it cannot be read."""
        return self._sources.text(path)

    def read(self, path: str, optional: bool = False) -> MutableMapping[str, Any]:
        """The keys of a JSON, YAML or TOML file that the command names. Changes to those of a user's file go nowhere.

        An `optional` file may be none of the adapter's business, so nothing about it is an error.
        """
        if optional:
            return self._read_if_possible(path)
        if (own := self._own_name(path)) is not None:
            return self._files[own]
        if (file := self._sources.read(path)) is None:
            return {}
        document = parse_config(file.text, file.path)
        if not isinstance(document, MutableMapping):
            raise InputError(f"{file.path}: expected keys and values, got a {type(document).__name__}")
        return document

    def edit(self, path: str) -> tuple[str, MutableMapping[str, Any]]:
        """The path of the trial's own copy of a file, and its keys to change. Arguments now name the copy."""
        document = self.read(path)
        if self._own_name(path) is not None:
            return path, document
        copy = self.write(Path(path).name, document)
        if file := self._sources.read(path):
            self._copies[file.path] = name = copy.removeprefix(f"{self.trial_dir}/")
            self._originals[name] = flattened(document)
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

    def run_python(self, source: str, *arguments: str) -> str:
        """Returns what the code prints under the trainer's interpreter, or raises InputError with its last words."""
        settings, programs = self._sources.settings, programs_folder(self._sources.settings)
        python = python_in_container(settings) if settings.container else [str((programs or Path()) / "python3")]
        try:
            return subprocess.run(
                [*python, "-c", source, *arguments],
                cwd=self._sources.cwd,
                env=command_environment(self._sources.settings),
                capture_output=True,
                text=True,
                timeout=_PYTHON_LIMIT_S,
                check=True,
            ).stdout
        except (OSError, subprocess.SubprocessError) as error:
            reason = getattr(error, "stderr", None) or getattr(error, "strerror", "it took too long")
            raise InputError(str(reason).strip().rpartition("\n")[2]) from None

    def error(self, problem: str) -> InputError:
        """To raise for a command that the adapter cannot tune."""
        return InputError(f"{JobFile(self.job.source)}: framework {Path(self.job.framework or '').name}: {problem}")

    def _own_name(self, path: str) -> str | None:
        name = path.removeprefix(f"{self.trial_dir}/")
        return name if name != path and name in self._files else None

    def _read_if_possible(self, path: str) -> MutableMapping[str, Any]:
        try:
            keys = {} if path in self._sources.passed_over else self.read(path)
        except (InputError, OSError):
            keys = {}
        if not keys:
            self._sources.passed_over.add(path)
            self._sources.files.pop(path, None)
        return keys


# These are functions, as a method would become part of what adapters may rely on.


def launcher_of(call: Invocation) -> Any:
    """The command's `Launcher`, or None."""
    return call._parts.launcher


def rendered(call: Invocation, command: Command, keep_launcher: bool) -> Command:
    """`command` is the one that the call was made from."""
    parts = call._parts
    if parts.launcher and not (parts.starts_ranks or keep_launcher):
        words = [*parts.program[:-2], *call.words]
    else:
        words = [*parts.program, *call.launcher.words, *call.words]
    return replace(
        command,
        # A variable in front of the command would win over the one that was set for this layout.
        argv=without_variables(words, [*call.env]),
        env=command.env | call.env,
        files={name: _as_text(name, content, call._originals.get(name, {})) for name, content in call._files.items()},
        framework_env=tuple(call.env),
        copies=call._copies,
    )


def _as_text(name: str, content: Any, original: Mapping[str, Any]) -> str:
    if isinstance(content, str):
        return content
    if is_yaml(Path(name)):
        quote_new_values(content, original)
    return config_text(content, Path(name))


def removed_settings(call: Invocation) -> Iterator[str]:
    """The user's flags and keys that the edits have taken out, and have not put anywhere else."""

    def named(words: list[str]) -> list[str]:
        return [*(word.partition("=")[0] for word in words if word.startswith("--")), *Flags(words).overrides()]

    def plain(name: str) -> str:
        return flag_name(name).lstrip("-")

    in_files = {name: flattened(keys) for name, keys in call._files.items() if isinstance(keys, Mapping)}
    left = {*map(plain, named([*call.launcher.words, *call.words]))}
    left |= {plain(key.rpartition(".")[2]) for keys in in_files.values() for key in keys}
    yield from dict.fromkeys(n for n in named([*call._parts.options, *call._parts.script]) if plain(n) not in left)
    for path, name in call._copies.items():
        gone = [key for key, value in call._originals[name].items() if value and key not in in_files[name]]
        yield from (f"{key} in {path.name}" for key in gone if key.rpartition(".")[0] not in gone)


def command_settings(job: Job, launchers: Sequence[LauncherSyntax]) -> CommandSettings:
    return CommandSettings(
        file=JobFile(job.source),
        words=job.command or (),
        env=job.env,
        cwd=job.cwd,
        launcher=job.launcher,
        framework=job.framework,
        custom_axes=tuple(job.custom_search_dim),
        refined_ops=job.refined_recompute,
        setting_defaults={name: values[0] for name, values in listed_values(job).items()},
        config_edits=job.config_edits,
        constants=job.model_cfg.whole_numbers | ({"gpus_per_node": job.gpus_per_node} if job.gpus_per_node else {}),
        trial_args=job.trial_args or (),
        launchers=tuple(launchers),
        trial_steps=trial_steps(job),
        is_length_set=is_length_set(job),
    )
