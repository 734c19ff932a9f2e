"""Keeps trials from writing into the folders of the user's real training."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raytuner.command.builder import CommandEditor
from raytuner.command.flags import Flags
from raytuner.command.rendered import Command, late
from raytuner.command.scripts import LaunchScript, launch_script, shell_line
from raytuner.command.sources import CommandSettings
from raytuner.command.wrappers import split_at_container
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
_REMOTE = re.compile(r"[a-z][a-z0-9]*://")
_NO_PLACE = re.compile(r"true|false|yes|no|none|null|auto|best|last|all|epochs?|steps?|[\d.]+", re.IGNORECASE)
_IN_A_LINE = re.compile(r"""(?<!\S)(--[\w.-]+)([= ]+)('[^']*'|"[^"]*"|[^-\s;&|<>'"][^\s;&|<>]*)""")
_WITH_VALUE = re.compile(r"(?P<name>(?:--?|\+{0,2})[A-Za-z][\w.-]*)=(?P<value>.+)", re.DOTALL)


def is_output_flag(name: str, only_of_checkpoints: bool = False) -> bool:
    """For `--output_dir`, `--trainer.default-root-dir`, or the key in an override such as `hydra.run.dir=x`."""
    plain = re.sub(r"[.-]", "_", name.lower()).strip("_+")
    writes = _SAVES_A_TRAINING.search(plain) or (not only_of_checkpoints and _WRITES.search(plain))
    return bool(writes) and not _READS.search(plain)


def named_values(words: list[str] | tuple[str, ...]) -> Iterator[tuple[int, str, str]]:
    """For each `--flag value`, `--flag=value` and `key=value`: the value's position, the name and the value."""
    in_front, container, inside = split_at_container(words)
    of_container = range(len(in_front), len(words) - len(inside))
    for index, word in enumerate(words):
        # A container's options, such as --workdir, are none of the trainer's. The variables that it sets are.
        if container and index in of_container and not (words[index - 1] in ("-e", "--env") and "=" in word):
            continue
        if match := _WITH_VALUE.fullmatch(word):
            yield index, match["name"], match["value"]
        elif index and words[index - 1].startswith("--") and "=" not in words[index - 1] and not word.startswith("-"):
            yield index, words[index - 1], word


class OutputGuard(CommandEditor):
    """Points the outputs that it knows by their names at the trial's folder.

    Without isolation that is all that protects them. With it, this lets trials succeed where the fence would refuse
    them, and keeps them from resuming the user's checkpoints.
    """

    def __init__(self, settings: CommandSettings, example: Command, is_isolated: bool) -> None:
        """`example` is a trial's command as the other editors leave it."""
        super().__init__()
        self._cwd, self._is_isolated = settings.working_directory, is_isolated
        line = _IN_A_LINE.findall(shell_line(example.argv) or "")
        given = [*((name, value) for _, name, value in named_values(example.argv)), *example.env.items()]
        given += [(name, value.strip("'\"")) for name, _, value in line]
        chosen_for_trials = Flags(settings.trial_args)
        outputs = [(name, value) for name, value in given if is_output_flag(name) and not chosen_for_trials.has(name)]
        outputs = [(name, value) for name, value in outputs if self._needs_own_place(name, value)]
        self._redirected = {name: self._is_file(name, value) for name, value in outputs}
        self.warnings = [
            f"{name} {value} names existing files, so each trial gets a place in its own folder instead. "
            f"If trials have to read from there, put {name} in trial_args"
            for name, value in outputs
            if self._is_occupied(value)
        ]
        self._overridden: list[str] = []
        if script := launch_script(settings.words, self._cwd):
            self._guard_script(script, Flags([*example.argv, *settings.trial_args]))

    def edit(self, command: Command, candidate: Candidate) -> Command:
        if command.is_final:
            return command
        argv, line = [*command.argv], shell_line(command.argv)
        for index, name, value in named_values(command.argv):
            argv[index] = argv[index].removesuffix(value) + self._place(name, value)
        if line in argv:
            argv[argv.index(line)] = _IN_A_LINE.sub(self._in_line, line)
        argv += [word for flag in self._overridden for word in (flag, _own_place(flag))]
        return replace(command, argv=argv, env={name: self._place(name, value) for name, value in command.env.items()})

    def _place(self, name: str, value: str) -> str:
        if name not in self._redirected or "\0" in value:
            return value
        return _own_place(name) + f"-{safe_name(Path(value).name)}" * self._redirected[name]

    def _in_line(self, match: re.Match[str]) -> str:
        name, joint, value = match.groups()
        place = self._place(name, value.strip("'\""))
        return f"{name}{joint}'{place}'" if name in self._redirected and "\0" not in value else match[0]

    def _guard_script(self, script: LaunchScript, given: Flags) -> None:
        for flag, spelled in script.flags.items():
            if not is_output_flag(flag, only_of_checkpoints=True) or not spelled or spelled.startswith("-"):
                continue
            value = script.value_of(spelled)
            if script.passes_arguments_on and not script.has_after_arguments(flag):
                if not given.has(flag) and not _NO_PLACE.fullmatch(value):
                    self._overridden.append(flag)
                    self.warnings.append(
                        f"{script.name} has {flag}, so each trial adds {flag} with a place in its own folder"
                    )
            elif not (self._is_isolated and _is_in_mirror(value)):
                self._report_unreachable(script, flag, spelled, value)

    def _report_unreachable(self, script: LaunchScript, flag: str, spelled: str, value: str) -> None:
        reason = 'it follows "$@"' if script.passes_arguments_on else 'it does not pass "$@" on'
        problem = (
            f"{script.name} has {flag} {spelled}, which trials cannot override, as {reason}. "
            'End its training command with "$@"'
        )
        if self._is_occupied(value) or _REMOTE.match(value):
            way_out = ", or add `isolation: auto` to the job" * _is_in_mirror(value)
            self.obstacles.append(f"{problem}{way_out}, or they would write into that folder")
        elif value.startswith("$") and not self._is_isolated:
            self.warnings.append(f"{problem}, or set that variable under `env` to {{trial_dir}}")

    def _needs_own_place(self, name: str, value: str) -> bool:
        if "\0" in value or value.startswith(("/dev/", "$", "-")) or not value:
            return False
        if self._is_occupied(value):
            return True
        # `--output json` names a format, and `--save best` a policy.
        is_bare_word = re.search(r"(?:output|out)$", name, re.IGNORECASE) and value.isalpha()
        return not (is_bare_word or _NO_PLACE.fullmatch(value))

    def _is_occupied(self, value: str) -> bool:
        if not value or "\0" in value or value.startswith(("/dev/", "$")) or _REMOTE.match(value):
            return False
        path = self._cwd / os.path.expanduser(value)  # noqa: PTH111
        try:
            if path.is_dir():
                return any(path.iterdir())
            # A path whose whole tree is missing here may well exist on the nodes of a cluster, so it is not risked.
            return path.is_file() or (Path(value).is_absolute() and not path.parent.exists())
        except OSError:
            return Path(value).is_absolute()

    def _is_file(self, name: str, value: str) -> bool:
        path = self._cwd / os.path.expanduser(value)  # noqa: PTH111
        if os.path.exists(path):  # noqa: PTH110
            return path.is_file()
        return bool(re.fullmatch(r"\.[a-z]{2,11}", path.suffix)) and not re.search(r"dir|folder|root", name.lower())


def _is_in_mirror(value: str) -> bool:
    return not (value.startswith(("/", "~", "..", "$")) or _REMOTE.match(value))


def _own_place(name: str) -> str:
    return f"{late('trial_dir')}/{safe_name(name.strip('-+'))}"
