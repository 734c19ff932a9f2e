"""Where the trials run: under a private Ray on this machine or on a Slurm allocation, or on a running cluster."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from raytuner.core.candidate import Candidate
from raytuner.core.cluster import LOGICAL_GPU_NAME, ClusterRequest
from raytuner.core.errors import InputError, RunError, counted, logger
from raytuner.job.settings import Isolation, Limits
from raytuner.node.gpus import find_gpus, of_main_model, slices_problem, visible_devices, with_local_gpus
from raytuner.node.inspection import pyarrow_problem
from raytuner.node.isolation import host_without_fence
from raytuner.node.slurm import Allocation, idle_nodes_problem
from raytuner.tune.connection import attached_ray, watching_the_head
from raytuner.tune.private_ray import local_ray, user_environment
from raytuner.tune.step_meeting import StepMeeting

NodeIds = tuple[str, ...]

_USUAL_CONCURRENCY = 4


@dataclass(frozen=True)
class Placement:
    node_ids: NodeIds = ()
    """The only nodes that may be used, on a cluster with several types of GPU."""
    racks: tuple[NodeIds, ...] = ()
    """The groups of nodes that share NVLink, fullest first. Empty unless there are several."""

    def bundles(self, candidate: Candidate) -> list[dict[str, float]]:
        return [{"GPU": float(candidate.num_gpus // candidate.nodes)} for _ in range(candidate.nodes)]

    def options(self, candidate: Candidate) -> dict[str, Any]:
        # The logical nodes of a private Ray all lie on this one machine.
        options: dict[str, Any] = {"strategy": "STRICT_SPREAD" if user_environment() is None else "PACK"}
        choices = self._rack_of_each(candidate.nodes) or [self.node_ids] * candidate.nodes
        if all(choices):
            options["bundle_label_selector"] = [{"ray.io/node-id": f"in({','.join(ids)})"} for ids in choices]
        return options

    def _rack_of_each(self, nodes: int) -> list[NodeIds]:
        """As few racks as can take equal shares, with neighbouring ranks together, so that all trials are alike."""
        if not 1 < nodes <= sum(map(len, self.racks)):
            return []
        for count, emptiest in enumerate(self.racks, start=1):
            if nodes % count == 0 and len(emptiest) >= nodes // count:
                return [rack for rack in self.racks[:count] for _ in range(nodes // count)]
        return [rack for rack in self.racks for _ in rack][:nodes]


def is_ray_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


class Site(contextlib.ExitStack):
    def __init__(
        self,
        cluster: ClusterRequest,
        limits: Limits,
        cpu: bool,
        address: str | None,
        devices: list[str] | None,
        allocation: Allocation | None = None,
        meeting: StepMeeting | None = None,
    ) -> None:
        super().__init__()
        self._meeting = meeting
        self.limits = limits
        self.cpu = cpu
        self.placement = Placement()
        self._cluster = cluster
        self._address = address
        self._devices = devices
        self._may_grow = limits.cluster_may_grow
        self._allocation = None if address or is_ray_running() else allocation
        self._spans_allocation = bool(self._allocation and not self._allocation.is_only_this_host and not devices)
        self._is_attached = bool(address) or is_ray_running() or self._spans_allocation

    @property
    def is_cluster(self) -> bool:
        return self._is_attached

    def survey(self) -> ClusterRequest:
        """Returns the request, with what it left open filled in from the GPUs at hand."""
        if self._allocation:
            self._take_allocation(self._allocation)
        if self._is_attached:
            self._survey_cluster()
        elif not self.cpu:
            self._cluster = with_local_gpus(self._cluster, self._devices)
            if self._cluster.gpus_per_node is None:
                self.check_capacity()
        if problem := slices_problem(self._cluster.gpu_name, self._cluster.gpus_per_node):
            logger.warning("%s; set gpus_per_node to 1, or use whole GPUs", problem)
        if self.cpu and not self._cluster.gpu_name:
            self._cluster = replace(self._cluster, gpu_name=LOGICAL_GPU_NAME)
        return self._cluster

    def check_capacity(self, largest: Candidate | None = None) -> None:
        """Fails at once where a trial could never be placed."""
        if self._is_attached:
            if largest and (shortage := self.shortage(largest)):
                raise InputError(f"{shortage}. Change --nodes or --gpus-per-node, or set autoscaling: true to wait")
        elif not self.cpu:
            if not (gpus := len(self._local_devices())):
                raise InputError(
                    "no NVIDIA GPU was found here, and no AMD GPU by amdsmi; "
                    "pass --address for a cluster, or --cpu to try things out"
                )
            if largest and (largest.nodes > 1 or largest.num_gpus > gpus):
                raise InputError(
                    f"{_wanted(largest)}, but this machine has {counted(gpus, 'GPU')} of one model to use. "
                    "Change --nodes or --gpus-per-node, or pass --address for a Ray cluster"
                )

    def shortage(self, candidate: Candidate) -> str | None:
        """Why the cluster can never hold the candidate. None if it can, or may yet grow to."""
        from raytuner.tune import inventory

        nodes = self._usable_nodes()
        if not self._is_attached or self._may_grow or inventory.trials_that_fit(nodes, *_shape(candidate)):
            return None
        return f"{_wanted(candidate)}, but the cluster has {inventory.describe(nodes)}"

    def hosts_without_fence(self, isolation: Isolation) -> list[str]:
        if not self._is_attached:
            return [*filter(None, [host_without_fence(isolation)])]
        from raytuner.tune import inventory

        self.connect()
        return [*filter(None, inventory.ask_each(self._usable_nodes(), lambda node: host_without_fence(isolation)))]

    def waiting_note(self, candidate: Candidate) -> str:
        import ray

        free, total = (
            int(resources.get("GPU", 0)) for resources in (ray.available_resources(), ray.cluster_resources())
        )
        return f"{_wanted(candidate)}, and {free} of the cluster's {total} are free"

    def has_room(self, running: list[Candidate], candidate: Candidate) -> bool:
        """Whether one more trial may start beside the running ones."""
        from raytuner.tune import inventory

        if not running or len(running) >= self.concurrency:
            return not running
        nodes = self._usable_nodes()
        if self._is_attached and all(_shape(other) == _shape(candidate) for other in running):
            return len(running) < inventory.trials_that_fit(nodes, *_shape(candidate))
        return sum(each.num_gpus for each in (*running, candidate)) <= sum(node.gpus for node in nodes)

    @property
    def concurrency(self) -> int:
        return self.limits.concurrent_trials or _USUAL_CONCURRENCY

    def connect(self) -> None:
        if problem := pyarrow_problem():
            raise RunError(f"{problem.what}; {problem.fix}")
        if self._allocation and self._spans_allocation and not is_ray_running():
            from raytuner.tune.slurm_ray import slurm_ray

            logical_gpus = max(self._allocation.gpus_per_node or 1, self._cluster.gpus_per_node or 1) * self.cpu
            self.enter_context(slurm_ray(self._allocation, logical_gpus, self._meeting))
        elif not is_ray_running():
            self.enter_context(
                attached_ray(self._address) if self._address else local_ray(devices=self._local_devices())
            )

    @contextlib.contextmanager
    def reserved(self, candidate: Candidate) -> Iterator[Any]:
        """A placement group outside Tune, for the final training, a rehearsal or the doctor."""
        import ray

        self.check_capacity(candidate)
        self.connect()
        group = ray.util.placement_group(self.placement.bundles(candidate), **self.placement.options(candidate))
        deadline = time.monotonic() + self.limits.gpu_wait_s
        try:
            if not group.wait(5):
                logger.warning("waiting for GPUs: %s", self.waiting_note(candidate))
            while not group.wait(1):
                if time.monotonic() > deadline:
                    raise RunError(f"no GPUs for the training within max_wait_time: {self.waiting_note(candidate)}")
            yield group
        finally:
            ray.util.remove_placement_group(group)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """For the search alone. The real training is left to save its checkpoint as it sees fit."""
        from raytuner.tune.slurm_ray import stopping_in_time

        in_time = stopping_in_time(self._allocation) if self._allocation else contextlib.nullcontext()
        with watching_the_head(is_ours=self._spans_allocation or not self._is_attached), in_time:
            yield

    def _take_allocation(self, allocation: Allocation) -> None:
        if problem := idle_nodes_problem(allocation):
            logger.warning("%s; start it with `srun --ntasks-per-node=1`", problem)
        if self._spans_allocation and (self._cluster.nodes or 1) > len(allocation.hosts):
            raise InputError(
                f"a trial wants {self._cluster.nodes} nodes, but the allocation has {len(allocation.hosts)}; "
                "change --nodes, or ask Slurm for more"
            )
        if self.cpu and not self._cluster.gpus_per_node:
            self._cluster = replace(self._cluster, gpus_per_node=allocation.gpus_per_node)

    def _local_devices(self) -> list[str]:
        devices = self._devices or visible_devices()
        if self.cpu:
            wanted = (
                (self._cluster.nodes or 1) * (self._cluster.gpus_per_node or 1) * (self.limits.concurrent_trials or 1)
            )
            return devices[:wanted] if len(devices) >= wanted else [str(index) for index in range(wanted)]
        gpus = find_gpus(devices)
        alike = {device: gpu for device, gpu in zip(devices, gpus) if gpu in of_main_model(gpus)}
        free = [device for device, gpu in alike.items() if not gpu.is_busy()]
        return free if len(free) >= (self._cluster.gpus_per_node or len(alike)) else [*alike]

    def _usable_nodes(self) -> list[Any]:
        from raytuner.tune import inventory

        allowed = self.placement.node_ids
        return [node for node in inventory.gpu_nodes() if not allowed or node.node_id in allowed]

    def _survey_cluster(self) -> None:
        self.connect()
        from raytuner.tune import inventory

        wanted, every = self._cluster, inventory.gpu_nodes()
        if self._devices:
            logger.warning("on a cluster, --devices only sets the GPU count; each node offers what `ray start` saw")
        every = every if self.cpu else inventory.with_nvml_details(every)
        nodes = inventory.of_one_type(every, wanted.gpu_name, (wanted.nodes or 1, wanted.gpus_per_node or 1))
        self.placement = Placement(racks=inventory.racks(nodes))
        self._may_grow = inventory.may_grow() if self._may_grow is None else self._may_grow
        if len(nodes) < len(every):
            self.placement = replace(self.placement, node_ids=tuple(node.node_id for node in nodes))
            logger.warning(
                "the GPUs are of several types; keeping to %s (choose with gpu_name)", inventory.describe(nodes)
            )
        if not (gpus_per_node := wanted.gpus_per_node or inventory.usual_gpus_per_node(nodes)):
            raise InputError("the cluster has no GPU node; if it will grow, pass --nodes and --gpus-per-node")
        self._cluster = ClusterRequest(
            nodes=wanted.nodes or sum(node.gpus >= gpus_per_node for node in nodes) or 1,
            gpus_per_node=gpus_per_node,
            gpu_name=wanted.gpu_name or (nodes[0].name if nodes else None),
            gpu_memory_gib=wanted.gpu_memory_gib or (nodes[0].memory_gib if nodes else None),
        )


def _shape(candidate: Candidate) -> tuple[int, int]:
    return candidate.nodes, candidate.num_gpus // candidate.nodes


def _wanted(candidate: Candidate) -> str:
    nodes, gpus_per_node = _shape(candidate)
    return f"a trial wants {counted(nodes, 'node')} with {counted(gpus_per_node, 'GPU')}"
