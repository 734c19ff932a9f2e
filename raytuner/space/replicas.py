"""dp_estimation: layouts of a large cluster, cut down to one replica that a small cluster can time."""

from dataclasses import replace

from raytuner.config.schema import Job
from raytuner.config.settings import cluster_shape, job_label
from raytuner.errors import InputError
from raytuner.space.candidate import Candidate
from raytuner.space.grid import Tally


def target_job(job: Job) -> Job:
    """The job on the cluster that is to be predicted. Sharding stands in for all data parallelism."""
    gpus, gpus_per_node = job.search_algo.estimated_num_gpus, cluster_shape(job)[1]
    if gpus is None or gpus % gpus_per_node:
        raise InputError(
            f"{job_label(job)}: dp_estimation needs search_algo.estimated_num_gpus, a multiple of {gpus_per_node}"
        )
    return job.model_copy(update={"nodes": gpus // gpus_per_node, "dp_degree": None})


def _nodes_for(job: Job, gpus: int) -> int | None:
    """The fewest of the real nodes that share `gpus` evenly."""
    nodes, gpus_per_node = cluster_shape(job)
    return next((n for n in range(1, nodes + 1) if gpus % n == 0 and gpus // n <= gpus_per_node), None)


def replicas_and_twins(job: Job, layouts: list[Candidate], tally: Tally) -> list[Candidate]:
    replicas: dict[Candidate, None] = {}
    for layout in layouts:
        copies = layout.sharding_degree
        nodes = _nodes_for(job, layout.num_gpus // copies)
        replica = replace(
            layout,
            sharding_degree=1,
            sharding_stage=1,
            global_batch_size=layout.global_batch_size // copies,
            nodes=nodes or 1,
            role="replica",
            estimated_dp_degree=copies,
        )
        if nodes is None or (layout.ep_degree or 1) > (layout.cp_degree or 1):
            tally.remove("replica_size", "one replica must fit the GPUs at hand", 1, rank=10**6)
        elif replica in replicas:
            tally.remove("same_replica", "differs from another only in its sharding stage", 1)
        else:
            replicas[replica] = None
    twins = [twin for replica in replicas for twin in twins_of(job, replica)]
    return [*replicas, *twins]


def twins_of(job: Job, replica: Candidate) -> list[Candidate]:
    """The replica sharded over the real cluster, without and with overlapped communication."""
    nodes, gpus_per_node = cluster_shape(job)
    copies = nodes * gpus_per_node // replica.num_gpus
    twin_nodes = _nodes_for(job, copies * replica.num_gpus)
    if not job.search_algo.sharding_overlap or copies < 2 or twin_nodes is None:
        return []
    twin = replace(
        replica,
        sharding_degree=copies,
        global_batch_size=replica.global_batch_size * copies,
        nodes=twin_nodes,
        role="twin",
        estimated_dp_degree=None,
    )
    return [replace(twin, sharding_overlap=overlap) for overlap in (False, True)]


def scaled_up(job: Job, replica: Candidate) -> Candidate:
    """The layout on the large cluster that a replica stands for."""
    copies = replica.estimated_dp_degree or 1
    return replace(
        replica,
        sharding_degree=copies,
        global_batch_size=replica.global_batch_size * copies,
        nodes=target_job(job).nodes or 1,
        role="layout",
        estimated_dp_degree=None,
    )
