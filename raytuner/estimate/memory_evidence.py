"""What one measurement shows of the memory on this search's GPUs."""

import math

from raytuner.core.measurement import KINDS_FROM_ELSEWHERE, Kind, Measurement
from raytuner.estimate.hardware import hardware_of
from raytuner.estimate.memory_posterior import MemoryObservation

_SAME_SIZE = 0.05
"""NVML gives a GPU's memory as a little less than its name does."""


def memory_observation(measurement: Measurement, own_mib: float | None) -> MemoryObservation | None:
    """`own_mib` is the size of this search's GPUs."""
    fitted, kind = measurement.status == "ok", measurement.trial.kind
    if not fitted and measurement.status != "oom":
        return None
    if kind == Kind.REHEARSAL and measurement.gpu_peak_mib:
        # A rank that runs alone has no buffers for its peers, so only its peak counts, and not that it fitted.
        return MemoryObservation(None, measurement.gpu_peak_mib, is_certain=True)
    peak_mib = measurement.gpu_peak_mib if fitted else None
    if kind not in KINDS_FROM_ELSEWHERE or _carries(fitted, hardware_of(measurement.trial.cluster).memory_mib, own_mib):
        return MemoryObservation(fitted, peak_mib)
    return MemoryObservation(None, peak_mib) if peak_mib else None


def _carries(fitted: bool, their_mib: float | None, own_mib: float | None) -> bool:
    """A fit carries to a GPU that is no smaller, and an overflow to one that is no larger."""
    if their_mib and own_mib and abs(math.log(their_mib / own_mib)) > _SAME_SIZE:
        return (their_mib < own_mib) == fitted
    return bool(their_mib) == bool(own_mib)
