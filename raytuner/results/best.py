"""The winner, as best.json describes it."""

import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from raytuner.launch.command import CommandBuilder, starts_own_ranks
from raytuner.results.files import replace_file
from raytuner.results.journal import Record
from raytuner.results.ranking import Standing, is_within_limit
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


def measurements(record: Record, winner: Standing) -> dict[str, Any]:
    measured = {"metric": winner.metric, "peak_memory_mib": winner.peak_memory_mib, "job_id": winner.trial.job_id}
    if record.run and not is_within_limit(record, winner):
        measured["over_memory_limit"] = max((winner.peak_memory_mib or 0) - (record.run.memory_limit_mib or 0), 1)
    return measured


def export_command(
    builder: CommandBuilder, candidate: Candidate, files_dir: Path, is_paddle: bool = False
) -> dict[str, Any]:
    """The command for the real training. Its edited config files are written to `files_dir`."""
    command = builder.render(candidate, is_final=True)
    resolved = command.resolve(trial_dir=files_dir, **(_ALONE if candidate.nodes == 1 else {}))
    for name, text in resolved.files.items():
        replace_file(files_dir / name, text)
    per_node = starts_own_ranks(builder.job)
    is_paddle = is_paddle or bool(builder.framework and builder.framework.uses_paddle_launcher)
    words = _with_launcher(resolved.argv, candidate, per_node, is_paddle)
    if builder.framework and candidate.nodes == 1 and Path(words[0]).name == "deepspeed":
        # In a trial, the visible devices gave it the count.
        words.insert(1, f"--num_gpus={candidate.num_gpus}")
    needed_env = {name: resolved.env[name] for name in command.framework_env}
    # A variable that is one placeholder holds part of the layout, and nothing of the user's.
    needed_env |= {
        name: resolved.env[name] for name, text in builder.job.env.items() if re.fullmatch(r"\{[\w.-]+\}", text)
    }
    assignments = [f"{name}={_quote(value)}" for name, value in needed_env.items()]
    return {
        "command": resolved.argv,
        "launcher": "per_node" if per_node else "per_rank",
        "shell_command": " ".join([*assignments, *map(_quote, words)]),
        "nodes": candidate.nodes,
        "cwd": str(builder.cwd),
        "env_names": sorted(command.env.keys() - needed_env.keys()),
        **({"env": needed_env} if needed_env else {}),
    }


def _with_launcher(words: list[str], candidate: Candidate, per_node: bool, is_paddle: bool) -> list[str]:
    """What to run on every node: it adds a launcher, or the flags that torchrun took from the environment."""
    gpus, nodes = candidate.num_gpus // candidate.nodes, candidate.nodes
    if is_paddle and not per_node:
        meeting = [f"--nnodes={nodes}", "--master={master_addr}:{master_port}", "--rank={node_rank}"] * (nodes > 1)
        python, script = (words[0], words[1:]) if Path(words[0]).name.startswith("python") else ("python", words)
        script = script[script[:1] == ["-u"] :]
        return [python, "-m", "paddle.distributed.launch", f"--nproc_per_node={gpus}", *meeting, *script]
    flags = [f"--nproc-per-node={gpus}"]
    if nodes > 1:
        flags += [f"--nnodes={nodes}", *(f"--{name.replace('_', '-')}={{{name}}}" for name in _SHELL_VARIABLES)]
    if not per_node:
        return ["torchrun", *flags, "--no-python", *words]
    given = {word.partition("=")[0].replace("_", "-") for word in words}
    missing = [flag for flag in flags if flag.partition("=")[0] not in given and Path(words[0]).name == "torchrun"]
    return [words[0], *missing, *words[1:]]


def _quote(word: str) -> str:
    parts = re.split(r"\{(master_addr|master_port|node_rank)\}", word)
    quoted = [f'"${_SHELL_VARIABLES[p]}"' if i % 2 else p and shlex.quote(p) for i, p in enumerate(parts)]
    return "".join(quoted) or "''"
