"""The winner, as best.json describes it."""

import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from raytuner.launch.command import Command, CommandBuilder, starts_own_ranks
from raytuner.results.files import replace_file
from raytuner.space.candidate import Candidate

_SHELL_VARIABLES = {"master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT", "node_rank": "NODE_RANK"}
_ALONE = {"master_addr": "127.0.0.1", "master_port": 29500, "node_rank": 0}


def rank_mesh(c: Candidate) -> dict[str, Any]:
    """Global ranks in the usual order: tensor-parallel ranks are neighbours, pipeline stages far apart."""
    sizes = {
        "pp": c.pp_degree,
        "dp": c.dp_degree,
        "sharding": c.sharding_degree,
        "cp": c.cp_degree,
        "mp": c.mp_degree,
    }
    shape = {axis: size for axis, size in sizes.items() if size is not None}
    ranks = np.arange(c.num_gpus).reshape([*shape.values()])
    return {"axes": [*shape], "shape": [*shape.values()], "ranks": ranks.tolist()}


def export_command(builder: CommandBuilder, candidate: Candidate, files_dir: Path) -> dict[str, Any]:
    """The command for the real training. Its edited config files are written to `files_dir`."""
    command = builder.render(candidate, is_final=True)
    for name, text in command.files.items():
        replace_file(files_dir / name, text)
    resolved = command.resolve(trial_dir=files_dir, **(_ALONE if candidate.nodes == 1 else {}))
    per_node = starts_own_ranks(builder.job)
    return {
        "command": resolved.argv,
        "launcher": "per_node" if per_node else "per_rank",
        "shell_command": _shell_line(resolved, candidate, per_node),
        "cwd": str(builder.cwd),
        "env_names": sorted(command.env),
    }


def _shell_line(command: Command, candidate: Candidate, per_node: bool) -> str:
    """To paste on every node. It adds torchrun, or the flags that torchrun took from the environment."""
    words = command.argv
    flags = [f"--nproc-per-node={candidate.num_gpus // candidate.nodes}"]
    if candidate.nodes > 1:
        flags.append(f"--nnodes={candidate.nodes}")
        flags += [f"--{name.replace('_', '-')}={{{name}}}" for name in _SHELL_VARIABLES]
    if not per_node:
        words = ["torchrun", *flags, "--no-python", *words]
    elif Path(words[0]).name == "torchrun":
        given = {word.partition("=")[0].replace("_", "-") for word in words}
        words = [words[0], *(flag for flag in flags if flag.partition("=")[0] not in given), *words[1:]]
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    parts = re.split(r"\{(master_addr|master_port|node_rank)\}", word)
    quoted = [f'"${_SHELL_VARIABLES[p]}"' if i % 2 else p and shlex.quote(p) for i, p in enumerate(parts)]
    return "".join(quoted) or "''"
