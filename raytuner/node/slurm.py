"""The Slurm allocation that this process runs in, as its environment and Slurm's own commands describe it."""

import os
import re
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass

from raytuner.core.errors import RunError

_COMMAND_LIMIT_S = 60


@dataclass(frozen=True)
class Allocation:
    job_id: str
    hosts: tuple[str, ...]
    gpus_per_node: int | None

    @property
    def is_only_this_host(self) -> bool:
        own = {os.environ.get("SLURMD_NODENAME"), socket.gethostname(), socket.gethostname().partition(".")[0]}
        return len(self.hosts) == 1 and self.hosts[0] in own

    def seconds_left(self) -> float | None:
        """None without a time limit. Slurm itself is asked, as the limit may have changed since the job began."""
        try:
            left = _slurm("squeue", "--noheader", "--jobs", self.job_id, "--format", "%L").strip()
        except RunError:
            end = os.environ.get("SLURM_JOB_END_TIME", "")
            return int(end) - time.time() if end.isdecimal() else None
        match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left)
        return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1))) if match else None


def current_allocation() -> Allocation | None:
    """None outside one. Also None in a container that has Slurm's variables, but not its commands."""
    job_id, nodes = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if not (job_id and nodes and shutil.which("srun") and shutil.which("scontrol")):
        return None
    # The count may follow a type, as in `h100:8`.
    counts = (
        re.search(r"(?:^|:)(\d+)$", os.environ.get(name, "")) for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE")
    )
    gpus = next((int(match[1]) for match in counts if match), None)
    return Allocation(job_id, tuple(_slurm("scontrol", "show", "hostnames", nodes).split()), gpus or None)


def task_variables(rank: int, local_rank: int, node_rank: int, nodes: int, tasks_per_node: int) -> dict[str, object]:
    """What srun would tell this process, had it started the trial itself."""
    return {
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": node_rank,
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), nodes * tasks_per_node),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"), nodes),
        "SLURM_NTASKS_PER_NODE": tasks_per_node,
        **dict.fromkeys(
            ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"),
            f"{tasks_per_node}(x{nodes})" if nodes > 1 else tasks_per_node,
        ),
    }


def _slurm(*words: str) -> str:
    try:
        return subprocess.run(words, capture_output=True, text=True, timeout=_COMMAND_LIMIT_S, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise RunError(
            f"`{' '.join(words)}` failed: {reason}. To use only this machine, pass --address local"
        ) from None
