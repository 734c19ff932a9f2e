"""Finds what starts the ranks of a command: a launcher such as torchrun, a trainer's own program, or a script."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from raytuner.command.flags import flag_name
from raytuner.command.scripts import launch_script, python_source, shell_line
from raytuner.command.wrappers import split_wrappers

_COMMAND_START = r"""(?:^|[;&|("']|\b(?:exec|nohup|time|run|then|else|do)\s)\s*(?:\w+=\S*\s+)*(?:\S*/)?"""
_CLUSTER_LAUNCHER_IN_SHELL = re.compile(rf"{_COMMAND_START}(srun|sbatch|mpirun|mpiexec)\s", re.MULTILINE)
_ENGINE_IN_SHELL = re.compile(rf"{_COMMAND_START}(?:sudo\s+)?(docker|podman)\s+(?:run|exec|compose)\s", re.MULTILINE)


class LauncherSyntax:
    """How a launcher is written in a command. Adapters know its subclass, `Launcher`."""

    name: ClassVar[str] = ""
    commands: ClassVar[tuple[str, ...]] = ()
    """Each way to call it: `program`, `program subcommand` or `-m module`."""
    switches: ClassVar[tuple[str, ...]] = ()
    """Its options that take no value. Any other takes one, and the first word that is neither is the script."""
    is_trainer: ClassVar[bool] = False
    """It is a trainer's own program, so no script follows it, and its options stand among the trainer's."""
    starts_ranks: ClassVar[bool] = True
    """False for one that a framework takes out of a trial's command, so that raytuner starts each rank."""


_Launcher = TypeVar("_Launcher", bound=LauncherSyntax)


@dataclass(frozen=True)
class Parts(Generic[_Launcher]):
    launcher: _Launcher | None
    program: list[str]
    """The wrappers, and the launcher if there is one."""
    options: list[str]
    script: list[str]
    """The script and its arguments. A trainer's own program counts as the script."""

    @property
    def starts_ranks(self) -> bool:
        return self.launcher is not None and self.launcher.starts_ranks


def programs_of(launchers: Sequence[LauncherSyntax]) -> set[str]:
    return {command.split()[0] for launcher in launchers for command in launcher.commands} - {"-m"}


def split_command(words: list[str], launchers: Sequence[_Launcher]) -> Parts[_Launcher]:
    by_command = {command: launcher for launcher in launchers for command in launcher.commands}
    first = len(words) - len(split_wrappers(words, programs_of(launchers))[1])
    for index in range(first, len(words)):
        word, before = words[index], words[index - 1] if index > first else ""
        name, after = Path(word).name, "".join(words[index + 1 : index + 2])
        with_subcommand = by_command.get(f"{name} {after}") if name != "-m" else None
        is_a_flags_value = before.startswith("-") and "=" not in before
        alone = by_command.get(f"-m {name}") if before == "-m" else None
        if launcher := with_subcommand or alone or (by_command.get(name) if after and not is_a_flags_value else None):
            if launcher.is_trainer:
                return Parts(launcher, words[:index], [], words[index:])
            start = end = index + 1 + bool(with_subcommand)
            while end < len(words) and words[end].startswith("-"):
                end += 1 if "=" in words[end] or flag_name(words[end]) in map(flag_name, launcher.switches) else 2
            return Parts(launcher, words[:start], words[start:end], words[end:])
        if before == "-m" or word.endswith((".py", ".sh")):
            break
    return Parts(None, words[:first], [], words[first:])


def other_subcommand(words: list[str], launchers: Sequence[LauncherSyntax]) -> str | None:
    """The program with its subcommand, if it is a trainer's and is told to do something else than training."""
    script = split_command(words, launchers).script
    name, verb = Path(script[0]).name if script else "", "".join(script[1:2])
    is_known = re.fullmatch(r"export|merge.lora|chat|webchat|web-?ui|api|infer\w*|deploy|eval\w*|vllm-serve|env", verb)
    return (
        f"{name} {verb}" if is_known and name in programs_of([each for each in launchers if each.is_trainer]) else None
    )


def has_launcher(shell_text: str, launchers: Sequence[LauncherSyntax]) -> bool:
    patterns = [pattern for launcher in launchers if launcher.starts_ranks for pattern in _shell_patterns(launcher)]
    return bool(re.search("|".join(patterns), _without_messages(shell_text), re.MULTILINE))


def _shell_patterns(launcher: LauncherSyntax) -> Iterator[str]:
    for command in launcher.commands:
        spelled = r"[\s\\]+".join(map(re.escape, command.removeprefix("-m ").split()))
        if any(other.startswith(f"-m {command}.") for other in launcher.commands):
            # A program that is named after its package turns up in flags and paths too, so it has to be called.
            yield rf"""{_COMMAND_START}{spelled}(?:\s+[-$"\\]|\s+\S+\.py)"""
        else:
            yield rf"(?<![\w-]){spelled}(?![\w.-])"


def cluster_launcher_in(shell_text: str) -> str | None:
    """srun or its like, which would start processes outside the trial's GPUs."""
    match = _CLUSTER_LAUNCHER_IN_SHELL.search(_without_messages(shell_text))
    return match[1] if match else None


def container_engine_in(shell_text: str) -> str | None:
    """docker or podman, whose container would get no ranks from a trial, and would outlive it."""
    match = _ENGINE_IN_SHELL.search(_without_messages(shell_text))
    return match[1] if match else None


def _without_messages(shell_text: str) -> str:
    return re.sub(r"(?m)^\s*(?:echo|printf|pip3? install)\b[^;&|\n]*", "", shell_text)


def has_rank_starter(words: list[str], cwd: Path, launchers: Sequence[LauncherSyntax]) -> bool:
    if (parts := split_command(words, launchers)).launcher:
        return parts.starts_ranks
    if script := launch_script(words, cwd):
        return has_launcher(script.text or "", launchers)
    if line := shell_line(words):
        return has_launcher(line, launchers)
    source = python_source(words, cwd)
    # A script that reads its rank from the environment spawns only when it is started without a launcher.
    spawns = re.search(r"\b(?:mp|multiprocessing)\.spawn\(", source) and not re.search(
        r"""(?:environ\.get\(|getenv\(|int\(os\.environ\[)\s*["'](?:LOCAL_)?RANK|RANK["'] (?:not )?in os\.environ""",
        source,
    )
    return bool(spawns)
