"""What may stand in front of a training command: variables, `uv run` and its like, `srun`, or a container."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from raytuner.command.containers import Container, container_at_start
from raytuner.core.secrets import hide_secrets

PLACEMENT_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "NNODES"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)
"""Each trial sets these for itself."""
ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<value>.*)", re.DOTALL)
PYTHON = re.compile(r"python[\d.]*")
CLUSTER_LAUNCHERS = ("srun", "mpirun", "mpiexec")
_RUNNERS = ("uv", "poetry", "pdm", "pixi", "pipenv", "hatch", "conda", "mamba", "micromamba")
_OPTIONS_WITH_A_VALUE = {
    *("-u", "--unset", "-n", "--name", "-p", "--prefix", "--python", "-e", "--environment", "--cwd", "--directory"),
    *("--with", "--with-editable", "--with-requirements", "--extra", "--no-extra", "--group", "--no-group"),
    *("--only-group", "--project", "--package", "--env-file", "--index", "--index-url", "--manifest-path"),
}
_MAY_TAKE_A_VALUE = re.compile(r"-[^luKv]|-[a-z]{2,}|--(?!label$|unbuffered$|exclusive$|overlap$|exact$)[\w-]+")
_NAMING_OPTIONS = ("-J", "--job-name", "-p", "--partition", "-A", "--account")
_PROGRAM = re.compile(
    r"python[\d.]*|torchrun|(ba|z)?sh|env|uv|conda|numactl|singularity|apptainer|docker|podman|.*\.(py|sh)"
)


class Wrapper(NamedTuple):
    name: str
    """`env` also for variables that are set without it."""
    words: list[str]


def split_wrappers(words: Sequence[str], programs: Collection[str] = ()) -> tuple[list[Wrapper], list[str]]:
    """The wrappers, and the command that they start. `programs` names launchers, which end the options of srun."""
    wrappers, rest = [], [*words]
    while rest and 0 < (length := _wrapper_length(rest, programs)) < len(rest):
        wrappers.append(Wrapper("env" if ASSIGNMENT.fullmatch(rest[0]) else Path(rest[0]).name, rest[:length]))
        rest = rest[length:]
    return wrappers, rest


def _wrapper_length(words: list[str], programs: Collection[str]) -> int:
    name = Path(words[0]).name
    if ASSIGNMENT.fullmatch(words[0]) or name == "env":
        end = _after_options(words, 1) if name == "env" else 0
        return next((index for index in range(end, len(words)) if not ASSIGNMENT.fullmatch(words[index])), 0)
    if found := container_at_start(words):
        return found[1]
    if name in ("nohup", "time"):
        return _after_options(words, 1)
    if name in _RUNNERS and words[1:2] == ["run"]:
        return _after_options(words, 2)
    if name in CLUSTER_LAUNCHERS:
        # These have too many options to list. A word is the program if it looks like one, or follows no option.
        for index in range(1, len(words)):
            word, before = words[index], words[index - 1]
            is_second_value = words[max(index - 2, 0)] in ("-mca", "--mca", "-genv")
            is_value = is_second_value or bool(_MAY_TAKE_A_VALUE.fullmatch(before))
            name = Path(word).name
            is_program = before not in _NAMING_OPTIONS and (name in programs or _PROGRAM.fullmatch(name))
            if not word.startswith("-") and (is_program or not is_value):
                return index
    return 0


def _after_options(words: list[str], index: int) -> int:
    while index < len(words) and words[index].startswith("-") and words[index] != "-m":
        index += 2 if words[index] in _OPTIONS_WITH_A_VALUE else 1
    return index


def split_at_container(words: Sequence[str]) -> tuple[list[str], Container | None, list[str]]:
    """What stands in front of the command's container, that container, and the command inside it."""
    wrappers, rest = split_wrappers(words)
    start = 0
    for own in (*(wrapper.words for wrapper in wrappers), rest):
        if found := container_at_start(own):
            return [*words[:start]], found[0], [*words[start + found[1] :]]
        start += len(own)
    return [], None, [*words]


def on_host(spelling: str, words: Sequence[str], cwd: Path) -> Path:
    """Where a file that the command names lies on this machine, also if it has a container's path."""
    container = split_at_container(words)[1]
    return cwd / (container.on_host(Path(spelling)) if container else spelling)


def run_script_advice(words: Sequence[str]) -> str:
    return f"`raytuner init --run-script -- {hide_secrets(shlex.join(words))}` writes a job for the command inside it"


def assigned_variables(words: Sequence[str]) -> dict[str, str]:
    """Those that the command sets in front of its program."""
    in_front = [word for wrapper in split_wrappers(words)[0] if wrapper.name == "env" for word in wrapper.words]
    container = split_at_container(words)[1]
    assigned = {match["name"]: match["value"] for match in map(ASSIGNMENT.fullmatch, in_front) if match}
    return assigned | (container.variables if container else {})


def without_variables(words: Sequence[str], names: Sequence[str]) -> list[str]:
    """Variables that are set without `env` get it, as the command is never given to a shell."""
    wrappers, rest = split_wrappers(words)
    kept: list[str] = []
    for name, own in wrappers:
        if name == "env":
            has_program = not ASSIGNMENT.fullmatch(own[0])
            left = [word for word in own[has_program:] if word.partition("=")[0] not in names]
            own = [own[0] if has_program else "env", *left] if left else []
        kept += own
    return [*kept, *rest]
