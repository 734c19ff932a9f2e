"""This machine's GPUs: NVIDIA's through NVML, or else AMD's. Without a driver there are none."""

import contextlib
import ctypes
import os
import socket
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from raytuner.core.cluster import ClusterRequest
from raytuner.core.errors import RunError
from raytuner.node import amd_gpus

_MIB = 1024 * 1024
_BUSY_SHARE = 0.15
BUSY_WAIT_S = 5.0
"""The driver takes a moment to free the memory of the trial before."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_mib: float
    handle: Any
    index: int | None = None
    """In NVML's order. A MIG slice has none."""
    is_numa_node: bool = False
    """The operating system manages its memory, as on a GB200, and may keep its own caches there."""

    def used_mib(self) -> float | None:
        try:
            if self.is_numa_node:
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
                return float(sum(process.usedGpuMemory or 0 for process in processes) / _MIB)
            return float(pynvml.nvmlDeviceGetMemoryInfo(self.handle).used / _MIB)
        except pynvml.NVMLError:
            return None

    def is_busy(self) -> bool:
        return self.held_mib() > _BUSY_SHARE * self.memory_mib > 0

    def held_mib(self) -> float:
        """What other computations hold. A desktop's memory is left out."""
        with contextlib.suppress(pynvml.NVMLError):
            sizes = [process.usedGpuMemory for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)]
            if None not in sizes and not self._hides_processes():
                return float(sum(sizes) / _MIB)
        return self.used_mib() or 0

    def process_ids(self) -> list[int]:
        with contextlib.suppress(pynvml.NVMLError):
            return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)]
        return []

    def _hides_processes(self) -> bool:
        """In a container NVML lists none from outside, so only a display explains memory that no process has."""
        with contextlib.suppress(pynvml.NVMLError):
            return not pynvml.nvmlDeviceGetGraphicsRunningProcesses(self.handle)
        return False

    def rack(self) -> str | None:
        """The same for all GPUs that reach each other by NVLink, where that spans nodes."""
        with contextlib.suppress(pynvml.NVMLError):
            fabric = pynvml.c_nvmlGpuFabricInfoV_t()
            pynvml.nvmlDeviceGetGpuFabricInfoV(self.handle, ctypes.byref(fabric))
            if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(fabric.clusterUuid):
                return f"{bytes(fabric.clusterUuid).hex()}.{fabric.cliqueId}"
        return None


class AmdGpu(Gpu):
    def used_mib(self) -> float | None:
        return amd_gpus.used_mib(self.handle)

    def held_mib(self) -> float:
        return self.used_mib() or 0

    def process_ids(self) -> list[int]:
        return amd_gpus.process_ids(self.handle)

    def rack(self) -> None:
        return None


def _describe(uuid: str, index: int | None) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    name, memory_mib, is_numa_node = "unknown", 0.0, False
    # Some devices (MIG slices, unified memory) do not answer these.
    with contextlib.suppress(pynvml.NVMLError):
        name = pynvml.nvmlDeviceGetName(handle)
        memory_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total / _MIB
    # Any other GPU answers that this is not supported.
    with contextlib.suppress(pynvml.NVMLError):
        is_numa_node = pynvml.nvmlDeviceGetNumaNodeId(handle) >= 0
    return Gpu(uuid, name, memory_mib, handle, index, is_numa_node)


def installed_uuids() -> list[str]:
    return _nvidia_uuids() or [card.uuid for card in amd_gpus.cards()]


def _nvidia_uuids() -> list[str]:
    """In NVML's order, which is that of nvidia-smi. NVML also counts GPUs that we may not open; CUDA does not."""
    uuids = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    return uuids


def _slice_uuids(uuid: str) -> list[str]:
    """Those of a GPU's MIG slices. A GPU in that mode cannot be used whole."""
    slices = []
    with contextlib.suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):
                    slices.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)))
    return slices


def find_gpus(devices: list[str]) -> list[Gpu]:
    """The GPUs behind entries of CUDA_VISIBLE_DEVICES: indices, UUIDs or the start of one."""
    uuids = installed_uuids()
    if not uuids:
        return []
    found: list[Gpu] = []
    cards = {} if _nvidia_uuids() else {card.uuid: card for card in amd_gpus.cards()}
    for device in devices:
        if device.isdecimal():
            matches = uuids[int(device) : int(device) + 1]
        else:
            matches = [device] if device.startswith("MIG-") else [u for u in uuids if u.startswith(device)]
        try:
            (uuid,) = matches
            index = uuids.index(uuid) if uuid in uuids else None
            found.append(AmdGpu(*cards[uuid], index) if cards else _describe(uuid, index))
        except (ValueError, KeyError, pynvml.NVMLError):
            tool = "amd-smi list" if cards else "nvidia-smi -L"
            raise RunError(
                f"the device {device!r} is not one of this machine's {len(uuids)} GPUs; see `{tool}`"
            ) from None
    return found


def await_free_memory(gpus: list[Gpu]) -> None:
    """Ray cannot see work that it did not place. Beside it, a layout would be blamed for running out of memory."""
    deadline = time.monotonic() + BUSY_WAIT_S
    while busy := next((gpu for gpu in gpus if gpu.is_busy()), None):
        if time.monotonic() > deadline:
            held = f"{busy.held_mib():,.0f} MiB"
            raise RunError(f"{busy.uuid} on {socket.gethostname()} already holds {held} of someone else's work")
        time.sleep(0.1)


def visible_devices() -> list[str]:
    listed, uuids = os.environ.get("CUDA_VISIBLE_DEVICES"), _nvidia_uuids()
    if is_amd():
        # Slurm may give every list the same numbers, but HIP's count within that of ROCr.
        lists = (os.environ.get(amd_gpus.HIP_LIST), listed)
        listed = next((each for each in lists if each not in (None, os.environ.get(amd_gpus.ROCR_LIST))), None)
        listed = ",".join(map(str, range(len(installed_uuids())))) if listed is None else listed
    if listed is None:
        return [device for index, uuid in enumerate(uuids) for device in _slice_uuids(uuid) or [str(index)]]
    return [entry.strip() for entry in listed.split(",") if entry.strip() not in ("", "-1")]


def is_amd() -> bool:
    return not _nvidia_uuids() and bool(amd_gpus.cards())


def device_variables(devices: list[str]) -> dict[str, str]:
    """Those that show a process only these devices."""
    listed = ",".join(devices)
    return {"CUDA_VISIBLE_DEVICES": listed} | ({amd_gpus.HIP_LIST: listed or "-1"} if is_amd() else {})


def ray_device_list() -> dict[str, str]:
    """Ray refuses to start on AMD's GPUs if only ROCR_VISIBLE_DEVICES is set, which is how Slurm hands them out."""
    return device_variables(visible_devices()) if amd_gpus.ROCR_LIST in os.environ and is_amd() else {}


def of_main_model(gpus: list[Gpu]) -> list[Gpu]:
    """Those of the model with the most memory in all, which leaves a display card out."""
    memory_mib = Counter[str]()
    for gpu in gpus:
        memory_mib[gpu.name] += round(gpu.memory_mib) or 1
    return [gpu for gpu in gpus if gpu.name == memory_mib.most_common(1)[0][0]]


def main_devices() -> list[str]:
    """The visible devices of that model. Without a driver, all that are listed."""
    gpus = find_gpus(devices := visible_devices())
    return [device for device, gpu in zip(devices, gpus) if gpu in of_main_model(gpus)] or devices


def slices_problem(gpu_name: str | None, gpus_per_node: int | None) -> str | None:
    is_shared = "MIG" in (gpu_name or "").split() and (gpus_per_node or 1) > 1
    return "a trial would span several MIG slices, between which NCCL cannot communicate" if is_shared else None


def with_local_gpus(request: ClusterRequest, devices: list[str] | None = None) -> ClusterRequest:
    """Fills in what the request leaves open from this machine's GPUs, keeping to one model."""
    if request.gpus_per_node and request.gpu_name:
        return request
    if not (gpus := of_main_model(find_gpus(devices or visible_devices()))):
        return request
    first = gpus[0]
    request = replace(request, gpus_per_node=request.gpus_per_node or (1 if first.index is None else len(gpus)))
    if request.gpu_name:
        return request
    memory_gib = request.gpu_memory_gib or round(first.memory_mib / 1024, 1) or None
    return replace(request, gpu_name=first.name, gpu_memory_gib=memory_gib)
