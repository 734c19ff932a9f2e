"""The winner on disk: best.json, its script for sbatch, and the saved plan. docs/results.md describes the formats."""

import contextlib
import json
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.core.documents import parse_json, read_text
from raytuner.core.errors import InputError, logger
from raytuner.core.secrets import MASK, hide_secrets, is_secret_name
from raytuner.results.history import History, Standing
from raytuner.store.entries import Fingerprint, cluster_facts, differences
from raytuner.store.files import replace_file

MEASURED_KEYS = (
    *("metric", "measurements", "estimate", "longest_run_steps", "warnings", "measured_by", "observed"),
    *("peak_memory_mib", "over_memory_limit", "memory_to_spare_mib", "confidence", "settings"),
)
"""The keys that a reused plan hands on to best.json. All others are made afresh."""

_SCRIPT = """#!/bin/bash
# Written by raytuner, and written again by its next run here. Edit a copy, or give sbatch your --time and --partition.
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={gpus_per_node}
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail
{needed_variables}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
srun --kill-on-bad-exit=1 --cpu-bind=none {options}bash -c {command}
"""

FORMAT_VERSION = 1
_MAX_PLAN_BYTES = 64 * 1024 * 1024


def rank_mesh(c: Candidate) -> dict[str, Any]:
    """Global ranks in the usual order: tensor-parallel ranks are neighbours, pipeline stages far apart."""
    sizes = {axis: getattr(c, f"{axis}_degree") for axis in ("pp", "dp", "sharding", "cp", "mp")}
    shape = {axis: size for axis, size in sizes.items() if size is not None}
    ranks = np.arange(c.num_gpus).reshape([*shape.values()])
    return {"axes": [*shape], "shape": [*shape.values()], "ranks": ranks.tolist()}


def measured_entries(history: History, winner: Standing) -> dict[str, Any]:
    peak_mib = winner.peak_memory_mib
    entries: dict[str, Any] = {"metric": winner.metric, "peak_memory_mib": peak_mib}
    entries["job_id"] = winner.first.trial.number
    if not history.is_within_limit(winner):
        entries["over_memory_limit"] = max((peak_mib or 0) - (history.objective.memory_limit_mib or 0), 1)
    # Resident memory says nothing of a GPU's, but the job's own limit applies to whatever was measured.
    gpu_gib = winner.deciding.trial.cluster.gpu_memory_gib if winner.deciding.gpu_peak_mib else None
    limits_mib = [limit for limit in (gpu_gib and gpu_gib * 1024, history.objective.memory_limit_mib) if limit]
    if peak_mib and limits_mib and history.is_within_limit(winner):
        entries["memory_to_spare_mib"] = round(min(limits_mib) - peak_mib)
    if (latest := winner.measurements[-1].outcome).measured_by:
        entries |= {"measured_by": latest.measured_by, "observed": latest.observed}
    return entries | {"measurements": winner.metrics, "longest_run_steps": winner.longest_run_steps}


def without_secrets(best: dict[str, Any], secrets: Sequence[str]) -> dict[str, Any]:
    """For the journal and the report. Only best.json itself has the command as it can be run."""
    words = best["command"]
    is_secret_flag = [word.startswith("-") and "=" not in word and is_secret_name(word) for word in words]
    follows_secret_flag = [False, *is_secret_flag]
    hidden = [
        MASK if is_secret and not word.startswith("-") else hide_secrets(word, secrets)
        for word, is_secret in zip(words, follows_secret_flag)
    ]
    env = {"env": {name: hide_secrets(value, secrets) for name, value in best["env"].items()}} if "env" in best else {}
    for key in {"settings", "changes"} & best.keys():
        env[key] = _hidden_in(best[key], secrets)
    return best | env | {"command": hidden, "shell_command": hide_secrets(best["shell_command"], secrets)}


def _hidden_in(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: _hidden_in(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        return [_hidden_in(each, secrets) for each in value]
    return hide_secrets(value, secrets) if isinstance(value, str) else value


def write_sbatch(folder: Path, best: dict[str, Any], srun_options: Sequence[str] = ()) -> Path:
    """`best` is the content of best.json. The job's `env` may hold secrets, so the script only asks for it."""
    names = [name for name in best["env_names"] if name.isidentifier() and name.isascii()]
    text = _SCRIPT.format(
        nodes=best["nodes"],
        gpus_per_node=math.prod(best["mesh"]["shape"]) // best["nodes"],
        needed_variables="".join(f': "${{{name}?export it as in the job file, and submit again}}"\n' for name in names),
        options="".join(f"{shlex.quote(word)} " for word in srun_options),
        # The folder may exist only inside a container.
        command=shlex.quote(
            f'cd {shlex.quote(best["cwd"])} && export NODE_RANK="$SLURM_NODEID" && {best["shell_command"]}'
        ),
    )
    replace_file(path := folder / "train.sbatch", text)
    return path


def save_plan(path: Path, best: dict[str, Any], fingerprint: Fingerprint) -> None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if not best["measured"] and json.loads(path.read_text())["measured"]:
            logger.warning("%s holds a measured plan, so the estimate is not saved over it", path)
            return
    replace_file(path, json.dumps({"format": FORMAT_VERSION, **best, "fingerprint": fingerprint}, indent=2) + "\n")


def load_plan(path: Path, fingerprint: Fingerprint, cluster: dict[str, Any]) -> dict[str, Any] | None:
    """The plan if it holds for this job and cluster. Otherwise a warning says why not."""
    if not path.exists():
        logger.warning("there is no saved plan at %s yet", path)
        return None
    try:
        plan = parse_json(read_text(path, _MAX_PLAN_BYTES), str(path))
        if plan["format"] > FORMAT_VERSION:
            logger.warning("the saved plan %s is not used: format %s is from a newer raytuner", path, plan["format"])
            return None
        changed = differences(plan["fingerprint"], fingerprint)
        parts_are_whole = {"model", "command", "GPU model", "GPU count"} <= set(plan["fingerprint"])
        if not (parts_are_whole and isinstance(plan["candidate"], dict) and plan["global_batch_size"] > 0):
            raise ValueError("parts of it are missing")
        if plan["metric"] is not None and not math.isfinite(plan["metric"]):
            raise ValueError("its metric is not a number")
        notes = [_describe(part, plan["cluster"], cluster) for part in changed]
    except (InputError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.warning("the saved plan %s is damaged and not used (%s)", path, error)
        return None
    if changed:
        logger.warning("the saved plan %s is not used: %s", path, "; ".join(notes))
    return None if changed else plan


def _describe(part: str, then: dict[str, Any], now: dict[str, Any]) -> str:
    before, after = cluster_facts(then), cluster_facts(now)
    if part not in after:
        return f"the job's {part} differs"
    return f"the {part} differs (was {before[part]}, is {after[part]})"
