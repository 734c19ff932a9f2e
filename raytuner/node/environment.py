"""The variables that tell each process its place in the trial."""

from dataclasses import dataclass

from raytuner.node.slurm import task_variables

_INHERITED_PLACEMENT = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_RUN_ID",
    "CROSS_RANK",
)


@dataclass(frozen=True)
class Rendezvous:
    hosts: list[str]
    """The address of each node, by node rank."""
    master_port: int
    rank_ports: list[list[int]]
    """For each node, one free port per GPU; Paddle wants an endpoint for every rank."""


def process_environments(
    base: dict[str, str], meeting: Rendezvous, node_rank: int, per_node: bool, trial_dir: str
) -> list[dict[str, str]]:
    """One environment for each process of this node."""
    nodes, gpus = len(meeting.hosts), len(meeting.rank_ports[node_rank])
    defaults = {"PYTHONUNBUFFERED": "1"}
    if set(meeting.hosts) == {"127.0.0.1"}:
        # Otherwise gloo looks the host name up, and may pick an interface that leads nowhere.
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    place: dict[str, object] = {
        "MASTER_ADDR": meeting.hosts[0],
        "MASTER_PORT": meeting.master_port,
        "NODE_RANK": node_rank,
        "NNODES": nodes,
    }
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
