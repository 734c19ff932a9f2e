"""Programs that take the place of the launchers and of Slurm while a launch script is run for its command."""

import shlex
import sys
from pathlib import Path

RELEASE_SIGNAL = "USR1"
"""Ends a waiting stand-in as if its program had succeeded."""
LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "trl", "swift", "llamafactory-cli", "lmf", "axolotl", "tune", "uv")
ELSEWHERE = ("ssh", "pdsh", "docker", "podman", "singularity", "apptainer", "enroot")
"""These would run their command on another machine or in a container."""

_WAIT = f"trap 'exit 0' {RELEASE_SIGNAL}\nwhile :; do sleep 0.05; done\n"
# Scripts ask Python for small things, such as the number of GPUs or a free port.
_PYTHON = 'case "$1" in -c|-V|--version|-|"") exec {python} "$@";; esac\n' + _WAIT
_START_HERE = """exec {python} -c '
import os, sys
from raytuner.command.wrappers import split_wrappers
wrappers, words = split_wrappers(sys.argv[1:])
with open(os.path.join({folder}, "cluster-options"), "a") as options:
    print(*(wrappers[0].words if wrappers else ()), file=options)
words = sys.argv[1 + len(wrappers[0].words) :] if wrappers else ["true"]
os.execvpe(words[0], words, os.environ | {{"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}})
' {name} "$@"
"""
_SCONTROL = 'if [ "$2" = hostnames ] || [ "$2" = hostname ]; then seq "${SLURM_NNODES:-1}" | sed s/.*/localhost/; fi\n'


def write_stand_ins(folder: Path) -> None:
    """A launcher's stand-in only waits, so that its arguments and variables can be read from outside."""
    python = shlex.quote(sys.executable)
    scripts = dict.fromkeys((*LAUNCHERS, *ELSEWHERE, "sbatch"), _WAIT)
    scripts |= dict.fromkeys(("python", "python3"), _PYTHON.format(python=python))
    for name in ("srun", "mpirun", "mpiexec"):
        scripts[name] = _START_HERE.format(python=python, name=name, folder=f'"{folder}"')
    scripts |= {"scontrol": _SCONTROL, "scancel": "", "squeue": ""}
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o700)
