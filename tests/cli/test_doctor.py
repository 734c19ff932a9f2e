"""What `raytuner doctor` finds, with NVML faked. tests/cluster has its all-reduce between hosts."""

import json
import shutil
import sys
from types import SimpleNamespace

import pynvml
import pytest

from raytuner.cli import main
from raytuner.cli.doctor import differences
from raytuner.node import inspection
from raytuner.node.gpus import Gpu
from raytuner.node.inspection import NodeFindings, pyarrow_problem


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**34))
    return tmp_path


def doctor(capsys, *words, code=1):
    assert main(["doctor", *words]) == code
    return capsys.readouterr().out


def test_a_sound_machine_and_job(folder, capsys):
    job = {"command": "python train.py", "model_cfg": {"num_layers": 1}, "metric_cfg": {"name": "tps"}}
    (folder / "job.json").write_text(json.dumps(job))
    assert "train.py is not in" in doctor(capsys, "job.json", "--cpu")
    (folder / "train.py").touch()
    assert "Found no problem" in doctor(capsys, "job.json", "--cpu", code=0)
    assert "'absent-launcher' was not found" in doctor(
        capsys, "job.json", "--cpu", "--set", "command=absent-launcher x"
    )


def test_no_driver_and_little_shared_memory(monkeypatch, capsys):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * 2**20))
    out = doctor(capsys)
    assert "NVML does not work" in out and "--shm-size" in out and "Found 2 problems" in out


def test_someone_elses_process_and_a_gpu_that_is_listed_twice(monkeypatch):
    answers = {
        "nvmlInit": None,
        "nvmlSystemGetDriverVersion": "580",
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=2**35),
    }
    for name, answer in (
        answers | {"nvmlDeviceGetComputeRunningProcesses": [SimpleNamespace(pid=77, usedGpuMemory=2**35)]}
    ).items():
        monkeypatch.setattr(pynvml, name, lambda *handle, answer=answer: answer)
    monkeypatch.setattr(inspection, "visible_devices", lambda: ["0", "0"])
    monkeypatch.setattr(inspection, "find_gpus", lambda devices: [Gpu("GPU-a", "H100", 81559, None, 0)] * 2)
    found = [problem.what for problem in inspection.inspect_node(inspection.Needs(), wants_gpus=True).problems]
    assert "twice" in found[0] and found[1] == "GPU 0 already holds 32,768 MiB (process 77)"


def test_versions_that_differ_between_nodes():
    nodes = [
        NodeFindings(host, versions={"ray": "2.61", "torch": torch}) for host, torch in (("a", "2.13"), ("b", "2.9"))
    ]
    assert [problem.what for problem in differences(nodes)] == ["the nodes differ in their torch: 2.13 on a, 2.9 on b"]


def test_a_pyarrow_that_cannot_be_imported_is_named_with_its_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'pyarrow<26'" in pyarrow_problem().fix


def test_the_fence_is_tried_and_leaves_nothing_behind(folder, capsys, monkeypatch):
    assert "isolation by " in doctor(capsys, "--cpu", code=0) and not [*folder.iterdir()]
    monkeypatch.setattr(inspection, "available_fence", lambda *_: None)
    assert "trials cannot be kept off your files" in doctor(capsys, "--cpu")
