"""The winner, as best.json describes it."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from raytuner.command.builder import CommandBuilder
from raytuner.command.placeholders import BRACES, is_placeholder
from raytuner.command.placement import torchrun_defaults, with_launcher
from raytuner.command.scripts import launch_script
from raytuner.core.candidate import Candidate
from raytuner.core.history import History, Standing
from raytuner.core.secrets import MASK, hide_secrets, is_secret_name
from raytuner.store.safe_writes import replace_file

MEASURED_KEYS = (
    "metric",
    "measurements",
    "peak_memory_mib",
    "over_memory_limit",
    "estimate",
    "longest_run_steps",
    "memory_to_spare_mib",
    "warnings",
)
"""The keys that a reused plan hands on to best.json. All others are made afresh."""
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


def measured_entries(history: History, winner: Standing) -> dict[str, Any]:
    peak_mib = winner.peak_memory_mib
    entries: dict[str, Any] = {
        "metric": winner.metric,
        "peak_memory_mib": peak_mib,
        "job_id": winner.first.trial.number,
    }
    if not history.is_within_limit(winner):
        entries["over_memory_limit"] = max((peak_mib or 0) - (history.objective.memory_limit_mib or 0), 1)
    # Resident memory says nothing of a GPU's, but the job's own limit applies to whatever was measured.
    gpu_gib = winner.deciding.trial.cluster.gpu_memory_gib if winner.deciding.gpu_peak_mib else None
    limits_mib = [limit for limit in (gpu_gib and gpu_gib * 1024, history.objective.memory_limit_mib) if limit]
    if peak_mib and limits_mib and history.is_within_limit(winner):
        entries["memory_to_spare_mib"] = round(min(limits_mib) - peak_mib)
    return entries | {"measurements": winner.metrics, "longest_run_steps": winner.longest_run_steps}


def export_command(
    builder: CommandBuilder, candidate: Candidate, files_dir: Path, uses_paddle_launcher: bool = False
) -> dict[str, Any]:
    """The command for the real training. Its edited config files are written to `files_dir`."""
    command = builder.render(candidate, is_final=True)
    resolved = command.resolve(trial_dir=files_dir, **(_ALONE if candidate.nodes == 1 else {}))
    for name, text in resolved.files.items():
        replace_file(files_dir / name, text)
    uses_paddle_launcher |= any(editor.uses_paddle_launcher for editor in builder.editors)
    words = with_launcher(resolved.argv, candidate, builder.is_per_node, uses_paddle_launcher)
    needed_env = {name: resolved.env[name] for name in command.framework_env}
    # A variable that is one placeholder holds part of the layout, and nothing of the user's.
    needed_env |= {
        name: resolved.env[name]
        for name, text in builder.settings.env.items()
        if BRACES.fullmatch(text) and is_placeholder(builder.settings, text[1:-1])
    }
    script = launch_script(builder.settings.words, builder.cwd)
    if builder.is_per_node and script and "torch" in (script.text or "") and not script.has("--nproc-per-node"):
        needed_env |= torchrun_defaults(candidate)
    assignments = [f"{name}={_quote(value)}" for name, value in needed_env.items()]
    return {
        "command": resolved.argv,
        "launcher": "per_node" if builder.is_per_node else "per_rank",
        "shell_command": " ".join([*assignments, *map(_quote, words)]),
        "nodes": candidate.nodes,
        "cwd": str(builder.cwd),
        "env_names": sorted(command.env.keys() - needed_env.keys()),
        **({"env": needed_env} if needed_env else {}),
    }


def _quote(word: str) -> str:
    parts = re.split(r"\{(master_addr|master_port|node_rank)\}", word)
    quoted = [f'"${p.upper()}"' if i % 2 else p and shlex.quote(p) for i, p in enumerate(parts)]
    return "".join(quoted) or "''"


def without_secrets(best: dict[str, Any], secrets: Sequence[str]) -> dict[str, Any]:
    """For the journal and the report. Only best.json itself has the command as it can be run."""
    words = best["command"]
    follows_secret_flag = [
        False,
        *(word.startswith("-") and "=" not in word and is_secret_name(word) for word in words),
    ]
    hidden = [
        MASK if is_secret and not word.startswith("-") else hide_secrets(word, secrets)
        for word, is_secret in zip(words, follows_secret_flag)
    ]
    env = {"env": {name: hide_secrets(value, secrets) for name, value in best["env"].items()}} if "env" in best else {}
    return best | env | {"command": hidden, "shell_command": hide_secrets(best["shell_command"], secrets)}
