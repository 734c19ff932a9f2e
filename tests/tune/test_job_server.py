"""`ray job submit`. One node, as Ray nodes on one machine would unpack the working directory over each other."""

import os
import subprocess

import pytest

from tests.ray_cluster import running_cluster


@pytest.mark.slow
def test_ray_job_submit(stub):
    stub.write(task_limit=2, gpus_per_node=None)
    with running_cluster({"num_gpus": 2, "devices": "0,1"}, job_server=True) as cluster:
        words = ["ray", "job", "submit", "--address", cluster.url, "--working-dir", stub.folder, "--"]
        words += ["python", "-m", "raytuner.run", "job.json", "--cpu"]
        result = subprocess.run(words, env=os.environ | cluster.env, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        assert f"results go to {cluster.home}/raytuner-results/job" in result.stdout
        assert (cluster.home / "raytuner-results/job/best.json").exists()
    assert len(stub.launches()) == 2 and "working_dir_files" in stub.launches()[0]["cwd"]
