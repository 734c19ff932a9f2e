"""Capping a rank's memory, and measuring its peak."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch

BYTES_PER_MIB = 2**20
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
MMAP_THRESHOLD_BYTES = 64 * 1024


def _data_segment_bytes() -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmData"].split()[0]) * 1024


def _reserve_blas_workspace() -> None:
    """BLAS keeps 10 MiB or more of scratch buffers after its first products; a small cap would feel that."""
    for size in (512, 1024):
        square = torch.ones(size, size)
        torch.mm(square, square.T)
        torch.mm(square.T, square)


@contextmanager
def memory_cap(cap_mib: int, device: torch.device) -> Iterator[None]:
    """Make allocations fail once they would take `cap_mib` more than is in use now. Needs Linux on CPU."""
    cap_bytes = cap_mib * BYTES_PER_MIB
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap_bytes / total_bytes), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
        return

    # Giving each tensor its own mapping returns it when freed, so the cap meets live bytes, not heap holes.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
    _reserve_blas_workspace()
    soft_bytes, hard_bytes = resource.getrlimit(resource.RLIMIT_DATA)
    limit_bytes = _data_segment_bytes() + cap_bytes
    if hard_bytes != resource.RLIM_INFINITY:
        limit_bytes = min(limit_bytes, hard_bytes)
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, hard_bytes))
    try:
        yield
    finally:
        # Printing the traceback of a failed allocation takes memory too.
        resource.setrlimit(resource.RLIMIT_DATA, (soft_bytes, hard_bytes))


@dataclass
class Peak:
    mib: float = 0.0


@contextmanager
def measure_peak(device: torch.device) -> Iterator[Peak]:
    """The peak of live tensor bytes inside the block, filled in when it ends. Slow on CPU."""
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield peak
        peak.mib = torch.cuda.max_memory_allocated(device) / BYTES_PER_MIB
        return

    # The CPU allocator keeps no statistics, but it reports each call to a running profiler.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        yield peak
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak.mib = max(accumulate((event.nbytes() for event in events), initial=0)) / BYTES_PER_MIB
