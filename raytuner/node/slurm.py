"""The Slurm allocation that this process runs in, as its environment and Slurm's own commands describe it."""

import os
import re
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from itertools import product

from raytuner.command.containers import is_in_container
from raytuner.core.errors import RunError

_COMMAND_LIMIT_S = 60


@dataclass(frozen=True)
class Allocation:
    job_id: str
    hosts: tuple[str, ...]
    gpus_per_node: int | None
    is_step: bool = False
    """srun is out of reach, as in a container. Only the running step's own tasks then reach the nodes."""

    @property
    def is_only_this_host(self) -> bool:
        own = {os.environ.get("SLURMD_NODENAME"), socket.gethostname(), socket.gethostname().partition(".")[0]}
        return len(self.hosts) == 1 and (self.is_step or self.hosts[0] in own)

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
    job_id, nodes = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if not (job_id and nodes):
        return None
    # The count may follow a type, as in `h100:8`.
    counts = (
        re.search(r"(?:^|:)(\d+)$", os.environ.get(name, "")) for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE")
    )
    gpus = next((int(match[1]) for match in counts if match), None) or None
    if is_in_container() and not _may_call_srun():
        of_step = os.environ.get("SLURM_STEP_NODELIST") or socket.gethostname()
        return Allocation(job_id, host_names(of_step), gpus, is_step=True)
    return Allocation(job_id, host_names(nodes), _gpus_of_each_node(job_id) or gpus if has_gpus_per_task() else gpus)


def _may_call_srun() -> bool:
    """Some sites make it work inside Apptainer. A step on several nodes has its own tasks."""
    is_alone = os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1"
    return is_alone and "ENROOT_PID" not in os.environ and bool(shutil.which("srun"))


def host_names(node_list: str) -> tuple[str, ...]:
    """For Slurm's short form, such as `a[01-03,7],b`."""

    def choices(part: str) -> list[str]:
        ranges = (entry.partition("-") for entry in part[1:-1].split(","))
        return [f"{n:0{len(low)}}" for low, _, high in ranges for n in range(int(low), int(high or low) + 1)]

    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^]]*\])+", node_list):
        parts = [choices(part) if part.startswith("[") else [part] for part in re.split(r"(\[[^]]*\])", entry)]
        names += map("".join, product(*parts))
    return tuple(names)


def has_gpus_per_task() -> bool:
    """A step that names no GPUs then gets only one task's on each node, whatever its environment says."""
    return bool({"SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"} & os.environ.keys()) or "gpu" in os.environ.get(
        "SLURM_TRES_PER_TASK", ""
    )


def _gpus_of_each_node(job_id: str) -> int | None:
    """The fewest that any node has. On a login node, no variable tells."""
    counts = re.findall(r"Nodes=.*GRES=\S*?gpu\S*?:(\d+)\(IDX", _slurm("scontrol", "--details", "show", "job", job_id))
    return min(map(int, counts), default=None)


def idle_nodes_problem(allocation: Allocation) -> str | None:
    """For a container that was started on only some of the job's nodes."""
    count = len(host_names(os.environ["SLURM_JOB_NODELIST"]))
    if allocation.is_step and len(allocation.hosts) < count:
        return f"raytuner's container is on only {len(allocation.hosts)} of the job's {count} nodes"
    return None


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
