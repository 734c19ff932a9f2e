import os

import pytest

from raytuner.node.gpus import installed_uuids


@pytest.fixture
def on_cpu():
    """With RAYTUNER_CPU_STAND_INS set, the CPU and resident memory stand in for the GPU and NVML."""
    if os.environ.get("RAYTUNER_CPU_STAND_INS"):
        return True
    if not (os.environ.get("RAYTUNER_GPU_TESTS") and installed_uuids()):
        pytest.skip("needs an NVIDIA GPU and `make test-gpu`")
    return False
