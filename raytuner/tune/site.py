"""Where the trials run: this machine, under a private Ray that starts when first needed, or a running cluster."""

import contextlib
import logging
import sys
import time
from dataclasses import dataclass
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape
from raytuner.errors import InputError, RunError
from raytuner.estimate.hardware import LOGICAL_GPU_NAME
from raytuner.launch.gpus import find_gpus, visible_devices, with_local_gpus
from raytuner.report.labels import count
from raytuner.space.candidate import Candidate
from raytuner.tune.cluster import attached_ray, local_ray, user_environment

logger = logging.getLogger("raytuner")

_USUAL_CONCURRENCY = 4


@dataclass(frozen=True)
class Placement:
    node_ids: tuple[str, ...] = ()
    """The only nodes that may be used, on a cluster with several types of GPU."""

    def bundles(self, candidate: Candidate) -> list[dict[str, float]]:
        return [{"GPU": float(candidate.num_gpus // candidate.nodes)} for _ in range(candidate.nodes)]

    def options(self, candidate: Candidate) -> dict[str, Any]:
        # The logical nodes of a private Ray all lie on this one machine.
        options: dict[str, Any] = {"strategy": "STRICT_SPREAD" if user_environment() is None else "PACK"}
        if self.node_ids:
            options["bundle_label_selector"] = [{"ray.io/node-id": f"in({','.join(self.node_ids)})"}] * candidate.nodes
        return options


def is_ray_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


class Site(contextlib.ExitStack):
    """`job` has the cluster's keys filled in once `survey` has run."""

    def __init__(self, job: Job, cpu: bool, address: str | None, devices: list[str] | None) -> None:
        super().__init__()
        self.job = job
        self.cpu = cpu
        self.placement = Placement()
        self._address = address
        self._devices = devices
        self._is_attached = bool(address) or is_ray_running()

    def survey(self) -> None:
        if self._is_attached:
            self._survey_cluster()
        elif not self.cpu:
            self.job = with_local_gpus(self.job, self._devices)
            if self.job.gpus_per_node is None:
                self.check_capacity()
        if self.cpu and not self.job.gpu_name:
            self.job = self.job.model_copy(update={"gpu_name": LOGICAL_GPU_NAME})

    def describe(self) -> dict[str, Any]:
        nodes, gpus_per_node = cluster_shape(self.job)
        gpu = {"gpu_name": self.job.gpu_name, "gpu_memory_gib": self.job.gpu_memory_gib}
        return {"nodes": nodes, "gpus_per_node": gpus_per_node, **gpu}

    def check_capacity(self, largest: Candidate | None = None) -> None:
        """Fails at once where a trial could never be placed."""
        if self._is_attached:
            if largest and (shortage := self.shortage(largest)):
                raise InputError(f"{shortage}. Change --nodes or --gpus-per-node, or set autoscaling: true to wait")
        elif not self.cpu:
            if not (gpus := len(self._local_devices())):
                raise InputError(
                    "no NVIDIA GPU was found here; pass --address for a cluster, or --cpu to try things out"
                )
            if largest and (largest.nodes > 1 or largest.num_gpus > gpus):
                raise InputError(
                    f"{_wanted(largest)}, but this machine has {count(gpus, 'GPU')} of one model to use. "
                    "Change --nodes or --gpus-per-node, or pass --address for a Ray cluster"
                )

    def shortage(self, candidate: Candidate) -> str | None:
        """Why the cluster can never hold the candidate. None if it can, or may yet grow to."""
        from raytuner.tune import inventory

        nodes = self._usable_nodes()
        may_grow = inventory.may_grow() if self.job.autoscaling is None else self.job.autoscaling
        if not self._is_attached or may_grow or inventory.trials_that_fit(nodes, *_shape(candidate)):
            return None
        return f"{_wanted(candidate)}, but the cluster has {inventory.describe(nodes)}"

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
        return self.job.max_concurrent_trials or _USUAL_CONCURRENCY

    def connect(self) -> None:
        if not is_ray_running():
            self.enter_context(
                attached_ray(self._address) if self._address else local_ray(devices=self._local_devices())
            )

    def reserve(self, candidate: Candidate) -> Any:
        """A placement group outside Tune, for the final training."""
        import ray

        self.check_capacity(candidate)
        self.connect()
        group = ray.util.placement_group(self.placement.bundles(candidate), **self.placement.options(candidate))
        deadline = time.monotonic() + self.job.max_wait_time
        if not group.wait(5):
            logger.warning("waiting for GPUs: %s", self.waiting_note(candidate))
        while not group.wait(1):
            if time.monotonic() > deadline:
                ray.util.remove_placement_group(group)
                raise RunError(f"no GPUs for the training within max_wait_time: {self.waiting_note(candidate)}")
        return group

    def _local_devices(self) -> list[str]:
        devices = self._devices or visible_devices()
        if self.cpu:
            nodes, gpus_per_node = cluster_shape(self.job)
            wanted = nodes * gpus_per_node * (self.job.max_concurrent_trials or 1)
            return devices[:wanted] if len(devices) >= wanted else [str(index) for index in range(wanted)]
        gpus = find_gpus(devices)
        alike = {device: gpu for device, gpu in zip(devices, gpus) if gpu.name == gpus[0].name}
        free = [device for device, gpu in alike.items() if not gpu.is_busy()]
        return free if len(free) >= (self.job.gpus_per_node or len(alike)) else [*alike]

    def _usable_nodes(self) -> list[Any]:
        from raytuner.tune import inventory

        allowed = self.placement.node_ids
        return [node for node in inventory.gpu_nodes() if not allowed or node.node_id in allowed]

    def _survey_cluster(self) -> None:
        self.connect()
        from raytuner.tune import inventory

        job, every = self.job, inventory.gpu_nodes()
        if self._devices:
            logger.warning("on a cluster, --devices only sets the GPU count; each node offers what `ray start` saw")
        every = every if self.cpu else inventory.with_nvml_details(every)
        nodes = inventory.of_one_type(every, job.gpu_name, (job.nodes or 1, job.gpus_per_node or 1))
        if len(nodes) < len(every):
            self.placement = Placement(tuple(node.node_id for node in nodes))
            logger.warning(
                "the GPUs are of several types; keeping to %s (choose with gpu_name)", inventory.describe(nodes)
            )
        if not (gpus_per_node := job.gpus_per_node or inventory.usual_gpus_per_node(nodes)):
            raise InputError("the cluster has no GPU node; if it will grow, pass --nodes and --gpus-per-node")
        detected = {
            "gpus_per_node": gpus_per_node,
            "nodes": job.nodes or sum(n.gpus >= gpus_per_node for n in nodes) or 1,
        }
        if nodes:
            gpu = {
                "gpu_name": job.gpu_name or nodes[0].name,
                "gpu_memory_gib": job.gpu_memory_gib or nodes[0].memory_gib,
            }
            self.job = job.model_copy(update=detected | gpu)
        else:
            self.job = job.model_copy(update=detected)


def _shape(candidate: Candidate) -> tuple[int, int]:
    return candidate.nodes, candidate.num_gpus // candidate.nodes


def _wanted(candidate: Candidate) -> str:
    nodes, gpus_per_node = _shape(candidate)
    return f"a trial wants {count(nodes, 'node')} with {count(gpus_per_node, 'GPU')}"
