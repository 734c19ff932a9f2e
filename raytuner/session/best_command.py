"""The winner's command for the real training, as a line that the user can paste into a shell on every node."""

import re
import shlex
from pathlib import Path
from typing import Any

from raytuner.command.builder import CommandBuilder
from raytuner.command.containers import Mount
from raytuner.command.flags import flag_name
from raytuner.command.launchers import Parts, split_command
from raytuner.command.placeholders import BRACES, is_placeholder
from raytuner.command.rendered import Purpose
from raytuner.command.scripts import launch_script
from raytuner.command.wrappers import split_at_container
from raytuner.core.candidate import Candidate
from raytuner.frameworks.launcher import Ranks, Torchrun, ranks_of
from raytuner.paddle.launch_flags import under_paddles_launcher
from raytuner.store.files import replace_file

_ALONE = {"master_addr": "127.0.0.1", "master_port": 29500, "node_rank": 0}


def export_command(
    builder: CommandBuilder, candidate: Candidate, files_dir: Path, uses_paddle_launcher: bool = False
) -> dict[str, Any]:
    """The command for the real training. Its edited config files are written to `files_dir`."""
    command = builder.render(candidate, Purpose.TRAINING)
    resolved = command.resolve(trial_dir=files_dir, **(_ALONE if candidate.nodes == 1 else {}))
    for name, text in resolved.files.items():
        replace_file(files_dir / name, text)
    parts, ranks = split_command(resolved.argv, builder.settings.launchers), ranks_of(candidate)
    words = _completed(parts, ranks) if builder.is_per_node else _with_launcher(parts, ranks, uses_paddle_launcher)
    needed_env = {name: resolved.env[name] for name in command.framework_env}
    # A variable that is one placeholder holds part of the layout, and nothing of the user's.
    needed_env |= {
        name: resolved.env[name]
        for name, text in builder.settings.env.items()
        if BRACES.fullmatch(text) and is_placeholder(builder.settings, text[1:-1])
    }
    script = launch_script(builder.settings.words, builder.cwd)
    if builder.is_per_node and script and "torch" in (script.text or "") and not script.has("--nproc-per-node"):
        needed_env |= _torchrun_defaults(ranks)
    assignments = [f"{name}={_quote(value)}" for name, value in needed_env.items()]
    if builder.settings.container:
        given = {name: f"{{env.{name}}}" for name in command.env if name.isidentifier()} | needed_env
        words, assignments = _in_container(words, given, files_dir if resolved.files else None, ranks), []
    return {
        "command": resolved.argv,
        "launcher": "per_node" if builder.is_per_node else "per_rank",
        "shell_command": " ".join([*assignments, *map(_quote, words)]),
        "nodes": candidate.nodes,
        "cwd": str(builder.cwd),
        "env_names": sorted(command.env.keys() - needed_env.keys()),
        **({"env": needed_env} if needed_env else {}),
        **({"removed_settings": removed} if (removed := builder.removed_settings(candidate)) else {}),
    }


def _in_container(words: list[str], variables: dict[str, str], files_dir: Path | None, ranks: Ranks) -> list[str]:
    """It gets the job's variables, the folder of the edited files, and on several nodes the host's network."""
    in_front, container, inside = split_at_container(words)
    assert container
    if files_dir:
        container = container.with_mounts([*container.mounts, Mount(str(files_dir), str(files_dir))])
    if container.has_engine and ranks.nodes > 1:
        container = container.on_the_hosts_network().without_terminal()
    handed_on = [f"{name}={value}" for name, value in variables.items()]
    return [*in_front, *container.words, *(["env", *handed_on] if handed_on else []), *inside]


def _completed(parts: Parts, ranks: Ranks) -> list[str]:
    """With the options that the command's launcher took from a trial's environment."""
    needed, given = parts.launcher.standalone_options(ranks) if parts.launcher else [], {*map(flag_name, parts.options)}
    return [*parts.program, *(each for each in needed if flag_name(each) not in given), *parts.options, *parts.script]


def _with_launcher(parts: Parts, ranks: Ranks, is_paddle: bool) -> list[str]:
    """For a command that raytuner started once per GPU."""
    in_front, rest = (
        ([], [*parts.program, *parts.options, *parts.script]) if parts.launcher else (parts.program, parts.script)
    )
    if is_paddle:
        return [*in_front, *under_paddles_launcher(rest, *ranks)]
    # `uv run` takes a script or a module without `python`, and so does torchrun.
    is_python = bool(in_front) and (rest[0] == "-m" or rest[0].endswith(".py"))
    return [*in_front, "torchrun", *Torchrun().standalone_options(ranks), *["--no-python"] * (not is_python), *rest]


def _torchrun_defaults(ranks: Ranks) -> dict[str, str]:
    """The variables from which a torchrun inside a script takes what its flags do not say, as it does in a trial."""
    options = (option.removeprefix("--").partition("=") for option in Torchrun().standalone_options(ranks))
    return {f"PET_{name.upper().replace('-', '_')}": value for name, _, value in options}


def _quote(word: str) -> str:
    parts = re.split(r"\{(master_addr|master_port|node_rank|env\.\w+)\}", word)
    names = [part.removeprefix("env.") if "." in part else part.upper() for part in parts]
    quoted = [f'"${names[i]}"' if i % 2 else p and shlex.quote(p) for i, p in enumerate(parts)]
    return "".join(quoted) or "''"
