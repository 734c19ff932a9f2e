"""What isolation adds to a trial, from its start until its mirror is removed.

python benchmarks/isolation.py
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import raytuner
from tests.launches import launch

# name: (folders, files in each, bytes of each file)
PROJECTS = {
    "10 files": (1, 10, 4000),
    "2,000 files of 16 kB, the most that is copied": (100, 20, 16000),
    "a million files in 2,500 folders": (2500, 400, 0),
    "a million files in one folder": (1, 10**6, 0),
}
ROUNDS = 7


def fill(project: Path, folders: int, files: int, size_bytes: int) -> None:
    for folder in range(folders):
        (place := project / str(folder)).mkdir(parents=True)
        for number in range(files):
            # Links need no inodes, of which a small disk may not have a million.
            if number % 50000 == 0 or size_bytes:
                (first := place / str(number)).write_bytes(bytes(size_bytes))
            else:
                os.link(first, f"{place}/{number}")


def trial_s(project: Path, isolation: str) -> float:
    keys = {"command": "echo tps: 1", "model_cfg": {"num_layers": 1, "global_batch_size": 1}, "gpus_per_node": 1}
    keys |= {"metric_cfg": {"name": "tps", "OptimizationDirection": "Maximize"}}
    job, start = raytuner.load_job(keys | {"cwd": str(project), "isolation": isolation}), time.perf_counter()
    assert launch(job, project.parent / "out/trial").outcome.status == "ok"
    return time.perf_counter() - start


if __name__ == "__main__":
    for name, shape in PROJECTS.items():
        with tempfile.TemporaryDirectory() as root:
            fill(project := Path(root, "project"), *shape)
            os.sync()
            added_s = [trial_s(project, "required") - trial_s(project, "none") for _ in range(ROUNDS)]
            print(f"{name}: median {statistics.median(added_s):.2f} s, most {max(added_s):.2f} s", flush=True)
