import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import StubJob

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The examples' jobs call `python`, and no test may reach a cluster that happens to be configured here.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("CUDA_VISIBLE_DEVICES", None)


@pytest.fixture
def stub(tmp_path):
    """A job for the stub trainer. Afterwards, no process that the test caused may be left."""
    job = StubJob(tmp_path)
    yield job
    job.assert_nothing_is_left()
