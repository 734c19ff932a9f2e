"""Where the trials run. Ray is started or joined only when it is first needed."""

import contextlib
from typing import Any

from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape
from raytuner.errors import InputError
from raytuner.estimate.hardware import LOGICAL_GPU_NAME
from raytuner.launch.gpus import find_gpus, visible_devices, with_local_gpus
from raytuner.space.candidate import Candidate
from raytuner.tune.cluster import connection, local_ray, user_environment


def placement(candidate: Candidate) -> tuple[list[dict[str, float]], dict[str, Any]]:
    """One GPU bundle per node, and the options of the placement group."""
    bundles = [{"GPU": float(candidate.num_gpus // candidate.nodes)} for _ in range(candidate.nodes)]
    # The logical nodes of a private Ray all lie on this one machine.
    return bundles, {"strategy": "STRICT_SPREAD" if user_environment() is None else "PACK"}


class Site(contextlib.ExitStack):
    def __init__(self, job: Job, cpu: bool, address: str | None, devices: list[str] | None) -> None:
        super().__init__()
        self.cpu = cpu
        self.address = address
        self._devices = devices
        self._is_connected = False
        if cpu:
            job = job.model_copy(update={"gpu_name": job.gpu_name or LOGICAL_GPU_NAME})
        elif not address:
            job = with_local_gpus(job, devices)
        self.job = job
        if job.gpus_per_node is None:
            self.require_gpus()

    def require_gpus(self) -> None:
        if not (self.cpu or self.address or find_gpus(self._devices or visible_devices())):
            raise InputError("no NVIDIA GPU was found here; pass --address for a cluster, or --cpu to try things out")

    def describe(self) -> dict[str, Any]:
        nodes, gpus_per_node = cluster_shape(self.job)
        gpu = {"gpu_name": self.job.gpu_name, "gpu_memory_gib": self.job.gpu_memory_gib}
        return {"nodes": nodes, "gpus_per_node": gpus_per_node, **gpu}

    def connect(self) -> None:
        if not self._is_connected:
            nodes, gpus_per_node = cluster_shape(self.job)
            devices = self._devices if nodes == 1 else None
            self.enter_context(
                connection(self.address)
                if self.address
                else local_ray(nodes * gpus_per_node if self.cpu else None, devices)
            )
            self._is_connected = True

    def reserve(self, candidate: Candidate) -> Any:
        import ray

        self.connect()
        bundles, options = placement(candidate)
        group = ray.util.placement_group(bundles, **options)
        ray.get(group.ready())
        return group
