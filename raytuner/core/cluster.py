"""The GPUs that a trial runs on."""

from dataclasses import dataclass, replace

from raytuner.core.candidate import Candidate

LOGICAL_GPU_NAME = "logical (CPU)"


@dataclass(frozen=True)
class Cluster:
    """The fields are the job's keys of the same names. The estimates look a speed that is None up by `gpu_name`."""

    nodes: int
    gpus_per_node: int
    gpu_name: str | None = None
    gpu_memory_gib: float | None = None
    gpu_tflops: float | None = None
    gpu_memory_gb_s: float | None = None
    intra_node_gb_s: float | None = None
    inter_node_gb_s: float | None = None
    nvlink_domain: int | None = None

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    def sized_for(self, layout: Candidate) -> "Cluster":
        """The same kind of GPUs and links, in the number that the layout takes."""
        return replace(self, nodes=layout.nodes, gpus_per_node=layout.num_gpus // layout.nodes)


@dataclass(frozen=True)
class ClusterRequest:
    """What is known of the cluster so far. Detection fills in what the job left as None."""

    nodes: int | None = None
    gpus_per_node: int | None = None
    gpu_name: str | None = None
    gpu_memory_gib: float | None = None
