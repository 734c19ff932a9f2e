"""AMD's GPUs, with amdsmi faked."""

import sys
from types import SimpleNamespace

import pytest

from raytuner.core.cluster import ClusterRequest
from raytuner.node import gpus
from raytuner.node.inspection import Needs, inspect_node
from tests.node.test_node import start


@pytest.fixture(autouse=True)
def used_mib(monkeypatch):
    """Of four cards, by their HIP numbers. amdsmi lists them in the opposite order."""
    used = [300] * 4
    fake = SimpleNamespace(
        AmdSmiException=LookupError,
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: [3, 2, 1, 0],
        amdsmi_get_gpu_enumeration_info=lambda card: {"hip_id": card, "hip_uuid": f"GPU-{card}f"},
        amdsmi_get_gpu_asic_info=lambda card: {"market_name": "AMD Instinct MI300X"},
        amdsmi_get_gpu_vram_usage=lambda card: {"vram_total": 196592, "vram_used": used[card]},
        amdsmi_get_gpu_process_list=lambda card: [{"pid": 77}],
    )
    monkeypatch.setitem(sys.modules, "amdsmi", fake)
    return used


def test_the_cards_are_detected_and_a_busy_one_is_named(used_mib):
    assert gpus.with_local_gpus(ClusterRequest()) == ClusterRequest(None, 4, "AMD Instinct MI300X", 192.0)
    used_mib[1] = 90_000
    assert "GPU 1 already holds 90,000 MiB (process 77)" in [each.what for each in inspect_node(Needs(), True).problems]


@pytest.mark.parametrize("listed", ["2,3", "GPU-2f,GPU-3f"])
def test_slurms_list_stays_and_ray_and_the_trainer_count_within_it(stub, used_mib, monkeypatch, listed):
    for name in ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, listed)
    assert gpus.ray_device_list()["HIP_VISIBLE_DEVICES"] == "0,1"
    used_mib[:] = [9000, 9000, 9000, 5000]
    script = "echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES"
    run = start(stub, devices=["1"], argv=["sh", "-c", script], logical_gpus=False)
    output, report = run.report(wait_s=100).output[0], run.stop()
    assert output.decode().split() == [listed, "1", "1"]
    assert report.peak_memory_mib == 5000


def test_an_amdsmi_that_does_not_know_hips_order_lists_the_cards_in_its_own():
    del sys.modules["amdsmi"].amdsmi_get_gpu_enumeration_info
    sys.modules["amdsmi"].amdsmi_get_gpu_device_uuid = str
    assert gpus.installed_uuids() == ["3", "2", "1", "0"]
