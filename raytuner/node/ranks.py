"""The variables that tell each process its rank, and the check that a command's launchers start the right number."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from raytuner.node.slurm import task_variables

_INHERITED_PLACEMENT = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RUN_ID", "CROSS_RANK"),
)

_WRONG_RANKS = "the ranks do not match the GPUs"
# torchrun sets the first for its ranks, and DeepSpeed's launcher the second.
_LAUNCHERS_MARKS = ("TORCHELASTIC_RUN_ID", "CROSS_RANK")
_IDENTITY = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", *_LAUNCHERS_MARKS)


@dataclass(frozen=True)
class Rendezvous:
    hosts: list[str]
    """The address of each node, by node rank."""
    master_port: int
    rank_ports: list[list[int]]
    """For each node, one free port per GPU; Paddle wants an endpoint for every rank."""
    slot: str = "0"
    """The same for all trials on the same GPUs, and different for those that run side by side."""


def process_environments(
    base: dict[str, str], meeting: Rendezvous, node_rank: int, per_node: bool, trial_dir: str
) -> list[dict[str, str]]:
    """One environment for each process of this node."""
    nodes, gpus = len(meeting.hosts), len(meeting.rank_ports[node_rank])
    defaults = {"PYTHONUNBUFFERED": "1"}
    if set(meeting.hosts) == {"127.0.0.1"}:
        # Otherwise gloo looks the host name up, and may pick an interface that leads nowhere.
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    place: dict[str, object] = {"MASTER_ADDR": meeting.hosts[0], "MASTER_PORT": meeting.master_port}
    place |= {"NODE_RANK": node_rank, "NNODES": nodes}
    inherited = {name: value for name, value in base.items() if name not in _INHERITED_PLACEMENT}
    is_under_slurm = "SLURM_JOB_ID" in base
    if per_node:
        # torchrun takes its defaults from PET_ variables, so it needs no flags.
        place |= {f"PET_{name}": value for name, value in (place | {"NPROC_PER_NODE": gpus}).items()}
        place |= task_variables(node_rank, 0, node_rank, nodes, 1) if is_under_slurm else {}
        return [defaults | inherited | _as_text(place)]
    if gpus > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    endpoints = [f"{host}:{port}" for host, ports in zip(meeting.hosts, meeting.rank_ports) for port in ports]
    environments = []
    for local_rank in range(gpus):
        rank = node_rank * gpus + local_rank
        own: dict[str, object] = {
            **dict.fromkeys(("RANK", "PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"), nodes * gpus),
            **dict.fromkeys(("LOCAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), local_rank),
            **dict.fromkeys(("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE"), gpus),
            "GROUP_RANK": node_rank,
            "FLAGS_selected_gpus": local_rank,
            "PADDLE_NNODES": nodes,
            "PADDLE_MASTER": f"{meeting.hosts[0]}:{meeting.master_port}",
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_LOG_DIR": trial_dir,
        }
        own |= task_variables(rank, local_rank, node_rank, nodes, gpus) if is_under_slurm else {}
        environments.append(defaults | inherited | _as_text(place | own))
    return environments


def _as_text(variables: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}


@dataclass(frozen=True)
class LaunchedRanks:
    count: int
    """On this node."""
    world_sizes: frozenset[int]


def launched_ranks(processes: Iterable[psutil.Process]) -> LaunchedRanks:
    """A rank's own children, such as its data loaders, inherit its variables and are not counted."""
    identities, parents = {}, {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            variables, parents[process.pid] = process.environ(), process.ppid()
            if any(mark in variables for mark in _LAUNCHERS_MARKS) and variables.get("WORLD_SIZE", "").isdecimal():
                identities[process.pid] = tuple(map(variables.get, _IDENTITY))
    # A helper that a rank has orphaned has the guardian for its parent, and not a launcher.
    ranks = [own for pid, own in identities.items() if parents[pid] in parents and identities.get(parents[pid]) != own]
    return LaunchedRanks(len(ranks), frozenset(int(own[_IDENTITY.index("WORLD_SIZE")] or 0) for own in ranks))


def mismatch(ranks: LaunchedRanks, node_gpus: int, all_gpus: int, may_be_fewer: bool) -> str | None:
    advice = "If a script starts them, `raytuner init --run-script` writes a job for the command inside it"
    if ranks.count > node_gpus:
        return f"{_WRONG_RANKS}: the command started {ranks.count} trainers on a node's {node_gpus} GPUs. {advice}"
    if wrong := [size for size in ranks.world_sizes if size > all_gpus or (size < all_gpus and not may_be_fewer)]:
        return f"{_WRONG_RANKS}: the command trains with a world size of {wrong[0]} on {all_gpus} GPUs. {advice}"
    return None
