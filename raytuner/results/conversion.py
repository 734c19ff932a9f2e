"""dp_estimation: from one replica's speed to the speed per GPU of a large cluster."""

from dataclasses import dataclass
from typing import Any

from raytuner.results.outcome import TrialResult

_REPLICA_KEYS = ("sharding_degree", "estimated_dp_degree", "num_gpus", "nodes", "global_batch_size", "sharding_overlap")


@dataclass(frozen=True)
class Conversion:
    metric: str
    bandwidths_gb_s: list[float]
    """Empty if the job names no step time."""
    gradients_gb: float
    """Paddle's measure of one step's traffic: billions of parameters times 4, or 6 with amp."""
    tokens_per_sample: int | None
    """None under need_unify, which leaves the metric's unit alone."""

    @property
    def ranking_column(self) -> str:
        first = f"bw_{self.bandwidths_gb_s[0]:g}_" if self.bandwidths_gb_s else ""
        return f"unified_{first}{self.metric}"

    def columns(self, replica: TrialResult, overlap_gain: float | None = None) -> dict[str, float | None]:
        value, copies = replica.outcome.metric, replica.candidate["estimated_dp_degree"]
        # Each GPU sends only its own part of the model, and a single replica sends nothing.
        own_share = (copies - 1) / copies / (replica.candidate["mp_degree"] * replica.candidate["pp_degree"])
        columns = {f"unified_{self.metric}": self._per_gpu(value, replica)}
        for bandwidth in self.bandwidths_gb_s:
            name = f"bw_{bandwidth:g}_{self.metric}"
            slowed = _slowed(replica, self.gradients_gb / bandwidth)
            columns[name] = slowed
            columns[f"unified_{name}"] = self._per_gpu(slowed, replica)
            split = _slowed(replica, own_share * self.gradients_gb / bandwidth)
            columns[f"unified_split_{name}"] = self._per_gpu(split, replica)
            if overlap_gain and slowed is not None:
                columns[f"overlap_{name}"] = round(slowed * overlap_gain, 5)
        return columns

    def _per_gpu(self, value: float | None, replica: TrialResult) -> float | None:
        return None if value is None else round(value / replica.num_gpus * (self.tokens_per_sample or 1), 2)


def _slowed(replica: TrialResult, traffic_s: float) -> float | None:
    value, step_s = replica.outcome.metric, replica.outcome.step_time_s
    if value is None or step_s is None or step_s <= 0:
        return None
    return round(value * step_s / (step_s + traffic_s), 5)


def replica_key(trial: TrialResult) -> str:
    """Equal for a replica and its twins."""
    shared: dict[str, Any] = {name: value for name, value in trial.candidate.items() if name not in _REPLICA_KEYS}
    return repr(shared)


def overlap_gains(trials: list[TrialResult]) -> dict[str, float]:
    """By `replica_key`: the twin with overlap over the twin without."""
    twins = {(replica_key(t), t.candidate["sharding_overlap"]): t.outcome.metric for t in trials if t.role == "twin"}
    return {key: on / off for (key, is_on), on in twins.items() if is_on and on and (off := twins.get((key, False)))}
