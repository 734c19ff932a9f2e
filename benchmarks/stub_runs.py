"""Shared by the benchmarks that run the stub trainer through Ray."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support import StubJob


@contextmanager
def stub_job() -> Iterator[StubJob]:
    with tempfile.TemporaryDirectory() as folder:
        stub = StubJob(Path(folder))
        yield stub
        stub.assert_nothing_is_left()
