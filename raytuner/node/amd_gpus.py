"""AMD's GPUs, through ROCm's optional package amdsmi. Without it there are none."""

import contextlib
import io
import os
from importlib import import_module
from typing import Any, NamedTuple

ROCR_LIST, HIP_LIST = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


class Card(NamedTuple):
    uuid: str
    name: str
    memory_mib: float
    handle: Any


def cards() -> list[Card]:
    """In the order that HIP counts them, which is within ROCR_VISIBLE_DEVICES. That list is Slurm's, and stays."""
    try:
        # Without ROCm's library, the import prints two lines and raises a KeyError.
        with contextlib.redirect_stdout(io.StringIO()):
            smi = import_module("amdsmi")
        smi.amdsmi_init()
        handles = smi.amdsmi_get_processor_handles()
    except Exception:
        return []
    numbered = []
    for position, handle in enumerate(handles):
        # A card that is not ours to open does not answer.
        with contextlib.suppress(smi.AmdSmiException):
            ids, name = _ids_of(smi, handle), smi.amdsmi_get_gpu_asic_info(handle)["market_name"]
            card = Card(ids["hip_uuid"], name, float(smi.amdsmi_get_gpu_vram_usage(handle)["vram_total"]), handle)
            numbered.append((ids["hip_id"] if isinstance(ids["hip_id"], int) else position, card))
    found = [card for _, card in sorted(numbered, key=lambda pair: pair[0])]
    if (listed := os.environ.get(ROCR_LIST)) is None:
        return found
    by_entry = {entry: card for index, card in enumerate(found) for entry in (str(index), card.uuid)}
    return [by_entry[entry.strip()] for entry in listed.split(",") if entry.strip() in by_entry]


def _ids_of(smi: Any, handle: Any) -> dict[str, Any]:
    """An older amdsmi does not tell HIP's order, so its own has to do."""
    if hasattr(smi, "amdsmi_get_gpu_enumeration_info"):
        return dict(smi.amdsmi_get_gpu_enumeration_info(handle))
    return {"hip_id": None, "hip_uuid": smi.amdsmi_get_gpu_device_uuid(handle)}


def used_mib(handle: Any) -> float | None:
    smi = import_module("amdsmi")
    try:
        return float(smi.amdsmi_get_gpu_vram_usage(handle)["vram_used"])
    except smi.AmdSmiException:
        return None


def process_ids(handle: Any) -> list[int]:
    smi = import_module("amdsmi")
    try:
        return [process["pid"] for process in smi.amdsmi_get_gpu_process_list(handle)]
    except smi.AmdSmiException:
        return []
