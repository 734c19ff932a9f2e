"""Keeps trials from writing into the folders of the user's real training."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raytuner.command.builder import CommandEditor
from raytuner.command.flags import Flags
from raytuner.command.rendered import Command, late
from raytuner.command.scripts import launch_script
from raytuner.command.sources import CommandSettings
from raytuner.core.candidate import Candidate, safe_name

_PLACE = r"(?:dir|directory|folder|path|root)"
_SAVES_A_TRAINING = re.compile(
    rf"(?:^|_)(?:(?:save|saving|output|out|checkpoints?|ckpts?|work|run|exp|experiment|dump|results?|default_root)_?{_PLACE}"
    rf"|save|dirpath|(?:checkpoint|ckpt|model)_(?:save|output)|save_(?:model|checkpoint|ckpt|to))$"
)
_WRITES = re.compile(
    rf"(?:^|_)(?:output|out|(?:log|logs|logging|tensorboard|tb|wandb)_?{_PLACE}|(?:output|out|log)_file)$"
)
_READS = re.compile(r"(?:^|_)(?:load|resume|init|pretrained|from|input|data|dataset|teacher|ref|base)_")
_WITH_VALUE = re.compile(r"(?P<name>(?:--?|\+{0,2})[A-Za-z][\w.-]*)=(?P<value>.+)", re.DOTALL)


def is_output_flag(name: str, only_of_checkpoints: bool = False) -> bool:
    """For `--output_dir`, `--trainer.default-root-dir`, or the key in an override such as `hydra.run.dir=x`."""
    plain = re.sub(r"[.-]", "_", name.lower()).strip("_+")
    writes = _SAVES_A_TRAINING.search(plain) or (not only_of_checkpoints and _WRITES.search(plain))
    return bool(writes) and not _READS.search(plain)


def named_values(words: list[str] | tuple[str, ...]) -> Iterator[tuple[int, str, str]]:
    """For each `--flag value`, `--flag=value` and `key=value`: the value's position, the name and the value."""
    for index, word in enumerate(words):
        if match := _WITH_VALUE.fullmatch(word):
            yield index, match["name"], match["value"]
        elif index and words[index - 1].startswith("--") and "=" not in words[index - 1] and not word.startswith("-"):
            yield index, words[index - 1], word


class OutputGuard(CommandEditor):
    """Points an output flag at the trial's folder, if the place that it names already holds something."""

    def __init__(self, settings: CommandSettings, example: Command) -> None:
        """`example` is a trial's command as the other editors leave it."""
        super().__init__()
        self._cwd, words = settings.working_directory, example.argv
        chosen_for_trials = Flags(settings.trial_args)
        self._redirected = {
            (name, value): self._is_file(value)
            for _, name, value in named_values(words)
            if is_output_flag(name) and not chosen_for_trials.has(name) and self._is_occupied(value)
        }
        self.warnings = [
            f"{name} {value} names existing files, so each trial gets a place in its own folder instead. "
            f"If trials have to read from there, put {name} in trial_args"
            for name, value in self._redirected
        ]
        self._overridden: list[str] = []
        if script := launch_script(settings.words, self._cwd):
            given = Flags([*words, *settings.trial_args])
            hidden = {f: v for f, v in script.flags.items() if is_output_flag(f, only_of_checkpoints=True)}
            if script.passes_arguments_on:
                with_values = (flag for flag, value in hidden.items() if value and not value.startswith("-"))
                self._overridden = [flag for flag in with_values if not given.has(flag)]
                self.warnings += [
                    f"{script.name} has {flag}, so each trial adds {flag} with a place in its own folder"
                    for flag in self._overridden
                ]
            else:
                self._warn_of_unreachable(script.name, hidden)

    def edit(self, command: Command, candidate: Candidate) -> Command:
        if command.is_final:
            return command
        argv = [*command.argv]
        for index, name, value in named_values(command.argv):
            if (name, value) in self._redirected:
                file_name = f"-{safe_name(Path(value).name)}" if self._redirected[name, value] else ""
                argv[index] = argv[index].removesuffix(value) + _own_place(name) + file_name
        return replace(command, argv=argv + [word for flag in self._overridden for word in (flag, _own_place(flag))])

    def _warn_of_unreachable(self, script_name: str, hidden: dict[str, str]) -> None:
        for flag, value in hidden.items():
            problem = (
                f'{script_name} has {flag} {value}, which trials cannot override, as it does not pass "$@" on. '
                'End its training command with "$@"'
            )
            if self._is_occupied(value):
                self.obstacles.append(f"{problem}, or they would write into that folder")
            elif value.startswith("$"):
                self.warnings.append(f"{problem}, or set that variable under `env` to {{trial_dir}}")

    def _is_occupied(self, value: str) -> bool:
        if not value or "\0" in value or value.startswith(("/dev/", "$")):
            return False
        path = self._cwd / os.path.expanduser(value)  # noqa: PTH111
        try:
            if path.is_dir():
                return any(path.iterdir())
            # A path whose whole tree is missing here may well exist on the nodes of a cluster, so it is not risked.
            return path.is_file() or (Path(value).is_absolute() and not path.parent.exists())
        except OSError:
            return Path(value).is_absolute()

    def _is_file(self, value: str) -> bool:
        return os.path.isfile(self._cwd / os.path.expanduser(value))  # noqa: PTH111, PTH113


def _own_place(name: str) -> str:
    return f"{late('trial_dir')}/{safe_name(name.strip('-+'))}"
