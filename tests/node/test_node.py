import ctypes
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from raytuner.command.rendered import Command, Purpose, late
from raytuner.core.cluster import ClusterRequest
from raytuner.core.errors import RunError
from raytuner.logs.formats import LogFormat
from raytuner.logs.verdict import judge
from raytuner.node import gpus
from raytuner.node.node_run import NodeRun
from raytuner.node.orders import NodeOrders
from raytuner.node.ranks import Rendezvous
from tests import launches
from tests.support import is_alive, make_job, wait_until

MIB = 1024 * 1024


def start(stub, devices=("0", "1"), argv=None, node_rank=0, is_final=False, **options):
    command = Command(argv or stub.command, {}, {}, purpose=Purpose.TRAINING if is_final else Purpose.TRIAL)
    options = {"logical_gpus": True, "user_env": os.environ | stub.env} | options
    orders = NodeOrders(command, LogFormat("tps"), str(stub.folder), str(stub.folder), **options)
    meeting = Rendezvous(["127.0.0.1"] * (node_rank + 1), 1234, [[1] * len(devices)] * (node_rank + 1))
    return NodeRun(orders, list(devices), meeting, node_rank)


def finish(run):
    run.report(wait_s=100)
    report = run.stop()
    return report, judge(report.findings, report.exit_codes, LogFormat("tps"))


@pytest.fixture
def fake_nvml(monkeypatch):
    """Four GPUs whose used memory the test sets, by UUID."""
    used_mib = dict.fromkeys(("GPU-aaa1", "GPU-bbb2", "GPU-ccc3", "GPU-ddd4"), 500)

    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    functions = {
        "nvmlDeviceGetNumaNodeId": unsupported,
        "nvmlDeviceGetGpuFabricInfoV": unsupported,
        "nvmlDeviceGetMigMode": unsupported,
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(used_mib),
        "nvmlDeviceGetHandleByIndex": lambda index: [*used_mib][index],
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetUUID": lambda handle: handle,
        "nvmlDeviceGetName": lambda handle: "NVIDIA L4" if handle == "GPU-ddd4" else "NVIDIA H100 80GB HBM3",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=used_mib[handle] * MIB, total=81559 * MIB),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    return used_mib


def test_each_rank_learns_its_place(stub):
    finish(start(stub, node_rank=1))
    for launch in stub.launches(rank=None):
        env = launch["env"]
        assert int(env["RANK"]) == int(env["PADDLE_TRAINER_ID"]) == 2 + int(env["LOCAL_RANK"])
        assert (env["WORLD_SIZE"], env["MASTER_PORT"], env["FLAGS_selected_gpus"]) == ("4", "1234", env["LOCAL_RANK"])
    assert len(stub.launches(rank=None)) == 2


def test_per_node_starts_one_process(stub):
    finish(start(stub, per_node=True))
    (launch,) = stub.launches(rank=None)
    assert launch["env"]["PET_NPROC_PER_NODE"] == "2" and "RANK" not in launch["env"]


def test_the_metric_may_come_from_the_last_rank(stub):
    stub.script(reporting_rank=1, speed=7)
    report, outcome = finish(start(stub))
    assert (outcome.metric, outcome.log) == (7, "workerlog.1")
    assert report.memory_source == "rss" and report.peak_memory_mib > 1


def test_the_whole_tree_dies_and_nothing_else(stub):
    stub.script(hang=True, daemon=True, ignore_sigterm=True)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        run = start(stub)
        wait_until(lambda: len([*stub.folder.glob("daemon-*")]) == 2)
        assert len(stub.processes()) == 4
        run.stop()
        assert not stub.processes() and is_alive(bystander.pid)
        bystander.communicate(b"\n")


def test_a_missing_program_is_an_error_with_a_cause(stub):
    _, outcome = finish(start(stub, argv=["no-such-trainer"]))
    assert outcome.status == "error" and "no-such-trainer" in outcome.cause


def test_out_of_memory_is_seen_without_a_line_end(stub):
    code = "import time; print('RuntimeError: CUDA out of memory', end=''); time.sleep(600)"
    assert finish(start(stub, argv=[sys.executable, "-c", code]))[1].status == "oom"


def test_peak_memory_is_that_of_the_trials_own_gpus(stub, fake_nvml):
    stub.script(hang=True)
    run = start(stub, devices=("1", "GPU-ccc"), logical_gpus=False)
    fake_nvml.update({"GPU-aaa1": 70_000, "GPU-ccc3": 30_000})
    wait_until(lambda: run.report().peak_memory_mib == 30_000 and stub.launches())
    fake_nvml["GPU-ccc3"] = 600
    report = run.stop()
    assert (report.peak_memory_mib, report.memory_source) == (30_000, "nvml")
    assert stub.launches()[0]["env"]["CUDA_VISIBLE_DEVICES"] == "1,2"


def test_logical_gpus_hide_the_real_ones(stub, fake_nvml):
    finish(start(stub))
    assert stub.launches()[0]["env"]["CUDA_VISIBLE_DEVICES"] == ""


def test_the_cluster_is_detected_from_gpus_of_one_model(fake_nvml):
    assert gpus.with_local_gpus(ClusterRequest()) == ClusterRequest(None, 3, "NVIDIA H100 80GB HBM3", 79.6)


@pytest.mark.parametrize("device", ["4", "GPU-", "GPU-eee"])
def test_an_unknown_device_is_named(fake_nvml, device):
    with pytest.raises(RunError, match=f"'{device}' is not one of"):
        gpus.find_gpus([device])


def test_a_node_without_the_drivers_folder_gets_its_own_copy_of_the_files(stub):
    command = Command([*stub.command, f"{late('trial_dir')}/a.json"], {}, {"a.json": '{"out": "/no/such/trial/x"}'})
    orders = NodeOrders(command, LogFormat("tps"), "/no/such/trial", "/no/such/cwd", logical_gpus=True)
    finish(NodeRun(orders, ["0"], Rendezvous(["127.0.0.1"], 1, [[1]]), 0))
    ((path, text),) = stub.launches()[0]["files"].items()
    assert text == f'{{"out": "{Path(path).parent}/x"}}' and not Path(path).parent.exists()


def test_the_ranks_die_even_if_their_guardian_is_killed(stub):
    stub.script(hang=True)
    run = start(stub)
    wait_until(lambda: len(stub.launches(rank=None)) == 2)
    psutil.Process(stub.launches()[0]["pid"]).parent().kill()
    assert "guards the trial was killed" in finish(run)[0].fault
    wait_until(lambda: not stub.processes(), limit_s=5)


@pytest.mark.parametrize(
    ("name", "mode", "is_final", "stays"),
    [
        ("torch_extensions/fused_adam/lock", "x", False, False),
        ("torch_extensions/fused_adam/lock", "x", True, False),
        ("cache/0f3a-GPTDataset-train-shuffle_index.npy", "wb", False, False),
        ("cache/0f3a-GPTDataset-train-shuffle_index.npy", "r+b", False, True),
        ("cache/0f3a-GPTDataset-train-shuffle_index.npy", "wb", True, True),
        ("database/lock", "x", False, True),
    ],
)
def test_a_kill_leaves_no_build_lock_and_no_half_written_index(stub, name, mode, is_final, stays):
    (path := stub.folder / name).parent.mkdir(parents=True)
    if mode.startswith("r"):
        path.write_text("finished")
    code = f"import time; file = open({name!r}, {mode!r}); open('opened', 'w').close(); time.sleep(100)"
    run = start(stub, devices=["0"], argv=[sys.executable, "-S", "-c", code], is_final=is_final)
    wait_until((stub.folder / "opened").exists)
    run.stop()
    assert path.exists() is stays


def test_the_real_trainings_files_stay_on_a_node_without_the_drivers_folder(stub):
    command = Command(["sh", "-c", f"echo 50000 > {late('trial_dir')}/checkpoint"], {}, {})
    folder = stub.folder / "not-shared" / "best"
    orders = NodeOrders(
        replace(command, purpose=Purpose.TRAINING), LogFormat("tps"), str(folder), str(stub.folder), logical_gpus=True
    )
    finish(NodeRun(orders, ["0"], Rendezvous(["127.0.0.1"], 1234, [[1]]), 0))
    assert (folder / "checkpoint").read_text() == "50000\n"


LAUNCHER = """
import os, subprocess, sys
trainer = "import subprocess; print('tps: 5', flush=True); subprocess.run(['sleep', '1.5'])"
count, world = sys.argv[1:]
marks = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": world}
envs = [os.environ | marks | {"RANK": str(rank)} for rank in range(int(count))]
ranks = [subprocess.Popen([sys.executable, "-c", trainer], env=env) for env in envs]
[rank.wait() for rank in ranks]
"""


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [
        ("2 2", {"per_node": True}, None),
        ("2 2", {}, "trainers on a node's 2 GPUs"),
        ("1 1", {"per_node": True}, "a world size of 1 on 2 GPUs"),
        ("1 1", {"per_node": True, "may_have_fewer_ranks": True}, None),
    ],
)
def test_ranks_are_counted_while_the_trial_runs(stub, ranks, options, message):
    report, _ = finish(start(stub, argv=[sys.executable, "-c", LAUNCHER, *ranks.split()], **options))
    assert (message in report.wrong_ranks) if message else report.wrong_ranks is None


def test_a_gpu_that_cannot_be_opened_hides_no_other(fake_nvml, monkeypatch):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return [*fake_nvml][index]

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    assert [(gpu.uuid, gpu.index) for gpu in gpus.find_gpus(["GPU-ccc"])] == [("GPU-ccc3", 1)]


def test_where_gpus_are_numa_nodes_the_page_cache_is_nobodys_work(fake_nvml, monkeypatch):
    fake_nvml["GPU-aaa1"] = 60_000
    processes = [SimpleNamespace(usedGpuMemory=700 * MIB), SimpleNamespace(usedGpuMemory=None)]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: processes)
    assert gpus.find_gpus(["0"])[0].is_busy()
    monkeypatch.setattr(pynvml, "nvmlDeviceGetNumaNodeId", lambda handle: 2)
    (gpu,) = gpus.find_gpus(["0"])
    assert gpu.used_mib() == 700 and not gpu.is_busy()


def test_gpus_are_in_one_rack_if_their_fabric_and_clique_agree(fake_nvml, monkeypatch):
    fabrics = {"GPU-aaa1": (0xFE, 7), "GPU-bbb2": (0xFE, 7), "GPU-ccc3": (0xFE, 8), "GPU-ddd4": (0, 0)}

    def describe(handle, pointer):
        fabric = ctypes.cast(pointer, ctypes.POINTER(pynvml.c_nvmlGpuFabricInfoV_t)).contents
        fabric.clusterUuid[3], fabric.cliqueId = fabrics[handle]
        fabric.state = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED

    assert gpus.find_gpus(["0"])[0].rack() is None
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGpuFabricInfoV", describe)
    first, second, other_clique, alone = (gpu.rack() for gpu in gpus.find_gpus([*fabrics]))
    assert first == second != other_clique and first and alone is None


def test_a_scripts_pipe_holds_no_line_back(tmp_path):
    (tmp_path / "train.sh").write_text("{ echo tps: 5; sleep 600; } | grep -v noise")
    job = make_job(command="bash train.sh", cwd=str(tmp_path), gpus_per_node=1)
    assert launches.launch(job, tmp_path / "trial", until=lambda text: "\n" in text).outcome.metric == 5


@pytest.mark.parametrize(
    ("computing_mib", "has_desktop", "is_busy"), [([], True, False), ([30_000], True, True), ([], False, True)]
)
def test_a_desktop_is_nobodys_work_but_a_hidden_process_is(fake_nvml, monkeypatch, computing_mib, has_desktop, is_busy):
    fake_nvml["GPU-aaa1"] = 40_000
    computing = [SimpleNamespace(usedGpuMemory=mib * MIB) for mib in computing_mib]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: computing)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda handle: [object()] * has_desktop)
    assert gpus.find_gpus(["0"])[0].is_busy() == is_busy


def test_a_display_card_in_the_first_place_displaces_no_compute_card(fake_nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0,1")
    assert gpus.with_local_gpus(ClusterRequest()).gpus_per_node == 2 and gpus.main_devices() == ["0", "1"]


def test_mig_slices_are_found_and_a_trial_takes_one(fake_nvml, monkeypatch):
    fake_nvml.clear()
    fake_nvml["GPU-aaa1"] = 0
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda handle: [1, 1])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda handle: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", lambda handle, index: f"MIG-{index}")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda handle: "NVIDIA A100-SXM4-40GB MIG 3g.20gb")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(total=20480 * MIB))
    found = gpus.with_local_gpus(ClusterRequest())
    assert (gpus.visible_devices(), found.gpus_per_node, found.gpu_memory_gib) == (["MIG-0", "MIG-1"], 1, 20)
    assert gpus.slices_problem(found.gpu_name, 2) and not gpus.slices_problem(found.gpu_name, 1)
