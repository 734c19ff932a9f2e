"""`dp_estimation`: the layouts of a large cluster, each cut down to one replica that a small cluster can time."""

from dataclasses import replace

import numpy as np

from raytuner.core.candidate import Candidate
from raytuner.core.cluster import Cluster
from raytuner.core.errors import InputError
from raytuner.core.history import History
from raytuner.core.measurement import Kind
from raytuner.job.settings import SpaceSettings
from raytuner.paddle.mode_settings import PaddleSettings
from raytuner.search.availability import Availability
from raytuner.search.strategies import Strategy
from raytuner.space.space import Space
from raytuner.space.tally import AFTER_ALL_RULES


def target_nodes(settings: SpaceSettings, paddle: PaddleSettings) -> int:
    """The nodes of the cluster that is to be predicted."""
    gpus, gpus_per_node = paddle.estimated_num_gpus, settings.cluster.gpus_per_node
    if gpus is None or gpus % gpus_per_node:
        raise InputError(
            f"{settings.file}: dp_estimation needs search_algo.estimated_num_gpus, a multiple of {gpus_per_node}"
        )
    return gpus // gpus_per_node


def replica_space(target: Space, settings: SpaceSettings, has_twins: bool) -> Space:
    """From the large cluster's layouts to their replicas and twins on the cluster of `settings`."""
    replicas: dict[Candidate, None] = {}
    for layout in target.candidates:
        copies = layout.sharding_degree
        nodes = _nodes_for(settings.cluster, layout.num_gpus // copies)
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
            target.tally.remove("replica_size", "one replica must fit the GPUs at hand", 1, AFTER_ALL_RULES + 1)
        elif replica in replicas:
            target.tally.remove("same_replica", "differs from another only in its sharding stage", 1)
        else:
            replicas[replica] = None
    twins = [twin for replica in replicas for twin in _twins_of(settings.cluster, replica)] if has_twins else []
    return replace(target, settings=settings, candidates=[*replicas, *twins])


def scaled_up(replica: Candidate, nodes: int) -> Candidate:
    """The layout on the large cluster that a replica stands for."""
    copies = replica.estimated_dp_degree or 1
    batch = replica.global_batch_size * copies
    return replace(
        replica, sharding_degree=copies, global_batch_size=batch, nodes=nodes, role="layout", estimated_dp_degree=None
    )


def _nodes_for(cluster: Cluster, gpus: int) -> int | None:
    """The fewest of the real nodes that share `gpus` evenly."""
    return next((n for n in range(1, cluster.nodes + 1) if gpus % n == 0 and gpus // n <= cluster.gpus_per_node), None)


def _twins_of(cluster: Cluster, replica: Candidate) -> list[Candidate]:
    """The replica sharded over the real cluster, without and with overlapped communication."""
    copies = cluster.gpus // replica.num_gpus
    if copies < 2 or (nodes := _nodes_for(cluster, copies * replica.num_gpus)) is None:
        return []
    batch = replica.global_batch_size * copies
    twin = replace(
        replica, sharding_degree=copies, global_batch_size=batch, nodes=nodes, role="twin", estimated_dp_degree=None
    )
    return [replace(twin, sharding_overlap=overlap) for overlap in (False, True)]


class ReplicaStrategy(Strategy):
    """Every replica, and then the twins of those that ran."""

    def __init__(self, availability: Availability, history: History) -> None:
        self._availability, self._history = availability, history
        self._is_worthwhile = np.array([candidate.role == "replica" for candidate in availability.space.candidates])
        self._replicas_seen = 0

    def choose(self) -> int | None:
        space, replicas = self._availability.space, self._history.of_kind(Kind.REPLICA)
        for replica in replicas[self._replicas_seen :]:
            twins = _twins_of(space.settings.cluster, replica.layout) if replica.status == "ok" else []
            self._is_worthwhile[[index for index in map(space.index_of, twins) if index is not None]] = True
        self._replicas_seen = len(replicas)
        ready = self._availability.available & self._is_worthwhile
        return int(np.argmax(ready)) if ready.any() else None
