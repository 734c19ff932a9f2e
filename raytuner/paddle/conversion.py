"""dp_estimation: from one replica's speed to the speed per GPU of a large cluster."""

from functools import partial

from raytuner.core.candidate import COLUMNS_OF_ROLE, Candidate
from raytuner.core.history import History, Projection
from raytuner.core.measurement import Kind, Measurement
from raytuner.store.entries import ConversionEntry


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


def _slowed(replica: Measurement, traffic_s: float) -> float | None:
    value, step_s = replica.metric, replica.outcome.step_time_s
    if value is None or step_s is None or step_s <= 0:
        return None
    return round(value * step_s / (step_s + traffic_s), 5)


def replica_key(layout: Candidate) -> str:
    """Equal for a replica and its twins."""
    differing = ("sharding_degree", *COLUMNS_OF_ROLE["twin"])
    return repr({name: value for name, value in layout.as_dict().items() if name not in differing})


def overlap_gains(history: History) -> dict[str, float]:
    """By `replica_key`: the speed of the twin with overlap over that of the twin without."""
    twins = {(replica_key(t.layout), t.layout.sharding_overlap): t.metric for t in history.of_kind(Kind.TWIN)}
    return {key: on / off for (key, is_on), on in twins.items() if is_on and on and (off := twins.get((key, False)))}
