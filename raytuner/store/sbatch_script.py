"""The best command as a script for sbatch."""

import math
import shlex
from pathlib import Path
from typing import Any

from raytuner.store.safe_writes import replace_file

_SCRIPT = """#!/bin/bash
# Written by raytuner, and written again by its next run here. Edit a copy, or give sbatch your --time and --partition.
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={gpus_per_node}
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail
{needed_variables}
cd {cwd}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
srun --kill-on-bad-exit=1 --cpu-bind=none bash -c {command}
"""


def write_sbatch(folder: Path, best: dict[str, Any]) -> Path:
    """`best` is the content of best.json. The job's `env` may hold secrets, so the script only asks for it."""
    names = [name for name in best["env_names"] if name.isidentifier() and name.isascii()]
    text = _SCRIPT.format(
        nodes=best["nodes"],
        gpus_per_node=math.prod(best["mesh"]["shape"]) // best["nodes"],
        needed_variables="".join(f': "${{{name}?export it as in the job file, and submit again}}"\n' for name in names),
        cwd=shlex.quote(best["cwd"]),
        command=shlex.quote(f'export NODE_RANK="$SLURM_NODEID"; {best["shell_command"]}'),
    )
    replace_file(path := folder / "train.sbatch", text)
    return path
