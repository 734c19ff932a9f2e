"""Slurm's variables as each process of a trial sees them, and the script for the winner."""

import os
import subprocess

from raytuner.node.ranks import Rendezvous, process_environments
from raytuner.store.best import write_sbatch

MEETING = Rendezvous(["10.0.0.1", "10.0.0.2"], 1, [[2, 3], [4, 5]])
OF_SRUN = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "9"}


def seen(base, per_node):
    names = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS")
    return [[env.get(name) for name in names] for env in process_environments(base, MEETING, 1, per_node, "/t")]


def test_each_process_is_the_task_that_srun_would_have_made_it():
    assert seen(OF_SRUN, per_node=False) == [["2", "0", "1", "4"], ["3", "1", "1", "4"]]
    assert seen(OF_SRUN, per_node=True) == [["1", "0", "1", "2"]]
    assert seen({}, per_node=True) == [[None] * 4]


def test_the_sbatch_script_keeps_text_as_text_and_asks_for_the_jobs_variables(tmp_path):
    (cwd := tmp_path / "it's $here").mkdir()
    for name, text in {"scontrol": "echo h1; echo h2", "srun": 'shift 2; SLURM_NODEID=1 exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    best = {"nodes": 2, "mesh": {"shape": [2, 8]}, "cwd": str(cwd), "env_names": ["HF_TOKEN"]}
    script = write_sbatch(tmp_path, best | {"shell_command": """echo "$MASTER_ADDR" "$NODE_RANK" '$(id)' "$PWD" """})
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "h[1-2]"}
    without, given = (
        subprocess.run(["bash", script], env=env | more, capture_output=True, text=True, check=False)
        for more in ({}, {"HF_TOKEN": "x"})
    )
    assert "HF_TOKEN: export it" in without.stderr and given.stdout == f"h1 1 $(id) {cwd}\n"
    assert "#SBATCH --gpus-per-node=8\n" in script.read_text()
