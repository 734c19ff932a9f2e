"""The GPU nodes of a running cluster, and which of them a job uses."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytuner.core.errors import InputError, RunError
from raytuner.core.wording import counted
from raytuner.node.gpus import find_gpus, visible_devices

_TYPE_RESOURCE = "accelerator_type:"
_PROBE_LIMIT_S = 120


@dataclass(frozen=True)
class GpuNode:
    node_id: str
    gpus: int
    name: str | None
    memory_gib: float | None = None


def gpu_nodes() -> list[GpuNode]:
    nodes = []
    for node in ray.nodes():
        resources = node["Resources"]
        types = [key.removeprefix(_TYPE_RESOURCE) for key in resources if key.startswith(_TYPE_RESOURCE)]
        if node["Alive"] and resources.get("GPU", 0) >= 1:
            name = types[0] if types else node["Labels"].get("ray.io/accelerator-type")
            nodes.append(GpuNode(node["NodeID"], int(resources["GPU"]), name))
    return nodes


def may_grow() -> bool:
    """KubeRay and the autoscaler label each node with its group."""
    return any("ray.io/node-group" in node["Labels"] for node in ray.nodes())


def _first_gpu() -> tuple[str, float] | None:
    gpus = find_gpus(visible_devices()[:1])
    return (gpus[0].name, round(gpus[0].memory_mib / 1024, 1)) if gpus else None


def with_nvml_details(nodes: list[GpuNode]) -> list[GpuNode]:
    """Ray's accelerator type does not tell a 40 GB card from an 80 GB one."""
    probe = ray.remote(num_cpus=0)(_first_gpu)
    calls = [
        probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n.node_id, False)).remote() for n in nodes
    ]
    try:
        answers = ray.get(calls, timeout=_PROBE_LIMIT_S)
    except RayError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise RunError(f"a GPU node did not answer ({reason}); is raytuner installed on every node?") from None
    return [replace(node, name=gpu[0], memory_gib=gpu[1] or None) if gpu else node for node, gpu in zip(nodes, answers)]


def of_one_type(nodes: list[GpuNode], wanted: str | None, shape: tuple[int, int]) -> list[GpuNode]:
    """The type that the job names, or else the one with the most GPUs among those that can hold a trial."""
    groups: dict[tuple[str | None, int], list[GpuNode]] = {}
    for node in nodes:
        groups.setdefault((node.name, round(node.memory_gib or 0)), []).append(node)
    if len(groups) < 2:
        return nodes
    matching = [group for (name, _), group in groups.items() if not wanted or _is_named(name, wanted)]
    if not matching:
        raise InputError(f"gpu_name {wanted!r} matches none of the cluster's GPUs: {describe(nodes)}")
    return max(matching, key=lambda group: (trials_that_fit(group, *shape) > 0, sum(node.gpus for node in group)))


def _is_named(name: str | None, wanted: str) -> bool:
    found, asked = (set(re.findall(r"[a-z0-9]+", text.lower())) for text in (name or "", wanted))
    return bool(found) and (asked <= found or found <= asked)


def usual_gpus_per_node(nodes: list[GpuNode]) -> int | None:
    """The node size that puts the most GPUs to use."""
    sizes = {node.gpus for node in nodes}
    return max(sizes, key=lambda size: (size * sum(node.gpus >= size for node in nodes), size), default=None)


def trials_that_fit(nodes: list[GpuNode], nodes_per_trial: int, gpus_per_node: int) -> int:
    slots = [node.gpus // gpus_per_node for node in nodes]
    trials = sum(slots) // nodes_per_trial
    # A trial may use each node only once.
    while trials and sum(min(slot, trials) for slot in slots) < trials * nodes_per_trial:
        trials -= 1
    return trials


def describe(nodes: list[GpuNode]) -> str:
    kinds = Counter((node.gpus, node.name) for node in nodes)
    parts = [
        f"{counted(n, 'node')} with {counted(gpus, f'{name} GPU' if name else 'GPU')}"
        for (gpus, name), n in kinds.items()
    ]
    return ", ".join(parts) or "no GPU"
