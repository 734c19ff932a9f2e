"""`dp_estimation`: each layout of a large cluster is cut down to one replica, which is timed and scaled up again."""

from dataclasses import replace
from functools import partial

import numpy as np

from raytuner.core.candidate import COLUMNS_OF_ROLE, Candidate
from raytuner.core.cluster import Cluster
from raytuner.core.errors import InputError
from raytuner.job.schema import Job
from raytuner.job.settings import SpaceSettings
from raytuner.results.history import History, Projection
from raytuner.results.measurement import Kind, Measurement
from raytuner.search.availability import Availability
from raytuner.search.strategies import Strategy
from raytuner.space.enumeration import AFTER_ALL_RULES
from raytuner.space.space import Space
from raytuner.store.entries import ConversionEntry


def target_nodes(settings: SpaceSettings, job: Job) -> int:
    """The nodes of the cluster that is to be predicted."""
    gpus, gpus_per_node = job.search_algo.estimated_num_gpus, settings.cluster.gpus_per_node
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
    twin = replace(scaled_up(replace(replica, estimated_dp_degree=copies), nodes), role="twin")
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


def conversion_of(job: Job) -> ConversionEntry | None:
    # A replica's step time needs no conversion, as it is already that of the large cluster.
    if job.search_algo.name != "dp_estimation" or not job.metric_cfg.maximize:
        return None
    keys = job.search_algo.conversion
    return ConversionEntry(
        job.metric_cfg.name or "metric",
        bandwidths_gb_s=list(keys.comm_bw) if keys.step_time else [],
        gradients_gb=(int(keys.model_size_b) or keys.model_size_b) * (6 if keys.amp else 4),
        tokens_per_sample=None if keys.need_unify else job.model_cfg.max_seq_length or 2048,
    )


def projection(conversion: ConversionEntry) -> Projection:
    """Replicas are ranked by their speed per GPU at the first bandwidth."""
    first = f"bw_{conversion.bandwidths_gb_s[0]:g}_" if conversion.bandwidths_gb_s else ""
    name = f"unified_{first}{conversion.metric}"
    return Projection(name, partial(_converted_column, conversion, name))


def _converted_column(conversion: ConversionEntry, name: str, replica: Measurement) -> float | None:
    return converted_columns(conversion, replica)[name]


def converted_columns(
    conversion: ConversionEntry, replica: Measurement, overlap_gain: float | None = None
) -> dict[str, float | None]:
    layout, copies = replica.layout, replica.layout.estimated_dp_degree or 1

    def per_gpu(value: float | None) -> float | None:
        return None if value is None else round(value / layout.num_gpus * (conversion.tokens_per_sample or 1), 2)

    # Each GPU sends only its own part of the model, and a single replica sends nothing.
    own_share = (copies - 1) / copies / (layout.mp_degree * layout.pp_degree)
    columns = {f"unified_{conversion.metric}": per_gpu(replica.metric)}
    for bandwidth in conversion.bandwidths_gb_s:
        name = f"bw_{bandwidth:g}_{conversion.metric}"
        slowed = _slowed(replica, conversion.gradients_gb / bandwidth)
        columns[name] = slowed
        columns[f"unified_{name}"] = per_gpu(slowed)
        columns[f"unified_split_{name}"] = per_gpu(_slowed(replica, own_share * conversion.gradients_gb / bandwidth))
        if overlap_gain and slowed is not None:
            columns[f"overlap_{name}"] = round(slowed * overlap_gain, 5)
    return columns


def _slowed(replica: Measurement, communication_s: float) -> float | None:
    value, step_s = replica.metric, replica.outcome.step_time_s
    if value is None or step_s is None or step_s <= 0:
        return None
    return round(value * step_s / (step_s + communication_s), 5)


def replica_key(layout: Candidate) -> str:
    """Equal for a replica and its twins."""
    differing = ("sharding_degree", *COLUMNS_OF_ROLE["twin"])
    return repr({name: value for name, value in layout.as_dict().items() if name not in differing})


def overlap_gains(history: History) -> dict[str, float]:
    """By `replica_key`: the speed of the twin with overlap over that of the twin without."""
    twins = {(replica_key(t.layout), t.layout.sharding_overlap): t.metric for t in history.of_kind(Kind.TWIN)}
    return {key: on / off for (key, is_on), on in twins.items() if is_on and on and (off := twins.get((key, False)))}
