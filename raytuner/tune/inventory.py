"""The GPU nodes of a running cluster, and which of them a job uses."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytuner.core.errors import InputError, RunError, counted
from raytuner.node.gpus import find_gpus, of_main_model, visible_devices

_TYPE_RESOURCE = "accelerator_type:"
_RACK_LABEL = "ray.io/gpu-domain"
_PROBE_LIMIT_S = 120


@dataclass(frozen=True)
class GpuNode:
    node_id: str
    gpus: int
    name: str | None
    memory_gib: float | None = None
    rack: str | None = None
    """The same for nodes whose GPUs share NVLink."""


def gpu_nodes() -> list[GpuNode]:
    nodes = []
    for node in ray.nodes():
        resources = node["Resources"]
        types = [key.removeprefix(_TYPE_RESOURCE) for key in resources if key.startswith(_TYPE_RESOURCE)]
        if node["Alive"] and resources.get("GPU", 0) >= 1:
            name = types[0] if types else node["Labels"].get("ray.io/accelerator-type")
            nodes.append(GpuNode(node["NodeID"], int(resources["GPU"]), name, rack=node["Labels"].get(_RACK_LABEL)))
    return nodes


def on_node(node_id: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Starts the function there as a Ray task."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there)(function).remote(*arguments)


def may_grow() -> bool:
    """An autoscaler labels each node with its group. KubeRay does that even without one, so its head is asked."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if not any("ray.io/node-group" in node["Labels"] for node in nodes):
        return False
    heads = [node["NodeID"] for node in nodes if "node:__internal_head__" in node["Resources"]]
    with contextlib.suppress(RayError, IndexError):
        if start := ray.get(on_node(heads[0], os.getenv, "KUBERAY_GEN_RAY_START_CMD"), timeout=_PROBE_LIMIT_S):
            # KubeRay's autoscaler takes the place of Ray's own monitor.
            return "--no-monitor" in start
    return True


def _described_by_nvml(node: GpuNode) -> GpuNode:
    if not (gpus := of_main_model(find_gpus(visible_devices()))):
        return node
    memory_gib = round(gpus[0].memory_mib / 1024, 1) or None
    return replace(node, name=gpus[0].name, memory_gib=memory_gib, rack=node.rack or gpus[0].rack())


def with_nvml_details(nodes: list[GpuNode]) -> list[GpuNode]:
    """Ray's accelerator type does not tell a 40 GB card from an 80 GB one."""
    return ask_each(nodes, _described_by_nvml)


def ask_each(nodes: list[GpuNode], function: Callable[[GpuNode], Any]) -> list[Any]:
    try:
        return [*ray.get([on_node(node.node_id, function, node) for node in nodes], timeout=_PROBE_LIMIT_S)]
    except RayError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise RunError(f"a GPU node did not answer ({reason}); is raytuner installed on every node?") from None


def racks(nodes: list[GpuNode]) -> tuple[tuple[str, ...], ...]:
    """The ids of each rack's nodes, fullest rack first. None at all where it cannot matter which nodes a trial gets."""
    by_rack: dict[str, list[str]] = {}
    for node in nodes:
        by_rack.setdefault(node.rack or node.node_id, []).append(node.node_id)
    groups = sorted(map(tuple, by_rack.values()), key=len, reverse=True)
    return tuple(groups) if 1 < len(groups) < len(nodes) else ()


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
