"""What users and machines do to a running search. The `stub` fixture checks that no process is left."""

import json
import os
import re
import resource
import signal

import psutil
import pytest
from ray.exceptions import OutOfMemoryError

from raytuner.tune.gang import outcome_of_error
from tests.support import is_alive, wait_until

RAY_STOCK_PORTS = {6379, 8265, 52365}
"""Another Ray on this machine needs them."""
FAKE_NVML = """
from pathlib import Path
from types import SimpleNamespace
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 4
def nvmlDeviceGetHandleByIndex(index): return f"GPU-{index}"
def nvmlDeviceGetHandleByUUID(uuid): return uuid
def nvmlDeviceGetUUID(handle): return handle
def nvmlDeviceGetName(handle): return "NVIDIA H100 80GB HBM3"
def nvmlDeviceGetMemoryInfo(handle):
    is_busy = handle == "GPU-0" or Path(__file__).with_name("busy").exists()
    return SimpleNamespace(used=(70_000 if is_busy else 900) << 20, total=80 << 30)
def __getattr__(name): raise NVMLError(name)
"""


def kill_and_find_nothing_left(stub, number, code):
    daemons = len([*stub.folder.glob("daemon-*")])
    search = stub.start(start_new_session=True)
    wait_until(lambda: len([*stub.folder.glob("daemon-*")]) == daemons + 2)
    ours = stub.processes()
    assert any("ray::DashboardAgent" in " ".join(psutil.Process(pid).cmdline()) for pid in ours)
    ports = {each.laddr.port for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in ours}
    assert ports and not ports & RAY_STOCK_PORTS
    os.killpg(search.pid, number)
    assert search.wait(60) == code and "Traceback" not in search.stderr.read()
    wait_until(lambda: not any(map(is_alive, ours)) and not stub.processes(), limit_s=10)


def test_a_killed_search_leaves_nothing_and_resumes(stub):
    stubborn = {"hang": True, "daemon": True, "ignore_sigterm": True}
    stub.script(*({"when": {"mp": mp, "mbs": mbs, "attempt": 1}} | stubborn for mp, mbs in ((2, 2), (2, 4), (1, 1))))
    for number, code in ((signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)):
        kill_and_find_nothing_left(stub, number, code)
    with (stub.out / "journal.jsonl").open("a") as journal:
        journal.write('{"type": "trial", "job_id": 4, "na')
    assert "cut short" in stub.run().stderr
    assert [launch["flags"]["mbs"] for launch in stub.launches()] == ["1", "2", "2", "4", "4", "1", "1", "2"]
    assert [trial["job_id"] for trial in stub.trials()] == [1, 2, 3, 4, 5]


@pytest.mark.usefixtures("on_shared_ray")
@pytest.mark.slow
def test_a_taken_port_is_retried_and_failures_are_retried_on_request(stub):
    stub.write(mp_degree=2, max_retries=1)
    stub.script(
        {"when": {"mbs": 1, "attempt": 1}, "fail": "port"},
        {"when": {"mbs": 2, "attempt": 1}, "fail": "crash"},
        *({"when": {"mbs": 4, "attempt": attempt}, "fail": "port"} for attempt in (1, 2)),
        {"when": {"rank": 1}, "fail": None},
    )
    stub.run()
    assert [launch["flags"]["mbs"] for launch in stub.launches()] == ["1", "1", "2", "4", "4"]
    assert [(trial["outcome"]["status"], trial["outcome"]["fault"]) for trial in stub.trials()] == [
        ("ok", False),
        ("error", False),
        ("error", True),
    ]
    stub.run("--retry-failed")
    assert [row["status"] for row in stub.history()] == ["ok"] * 3 and len(stub.launches()) == 7


@pytest.mark.slow
def test_busy_gpus_and_host_memory_are_not_held_against_a_layout(stub):
    (stub.folder / "fake").mkdir()
    (stub.folder / "fake/pynvml.py").write_text(FAKE_NVML)
    (busy := stub.folder / "fake/busy").touch()
    stub.env["PYTHONPATH"] = str(stub.folder / "fake")
    stub.write(gpus_per_node=None, mp_degree=2)
    stub.script({"when": {"mbs": 1}, "fail": "host_oom"})
    search = stub.start(words=[stub.path, "--out", stub.out, "--devices", "3,2"])
    assert any("already holds 70,000 MiB of someone else's work" in line for line in search.stdout)
    assert not stub.launches()
    busy.unlink()
    assert "out of host memory" in search.stdout.read() and search.wait() == 0
    assert [(row["status"], row["max_mem_usage"]) for row in stub.history()] == [
        ("ok", "900"),
        ("ok", "900"),
        ("oom", "OOM"),
    ]
    assert {launch["env"]["CUDA_VISIBLE_DEVICES"] for launch in stub.launches()} == {"2,3"}
    too_many = stub.run(words=[stub.path, "--out", stub.out, "--gpus-per-node", 8, "--set", "mp_degree=8"], code=2)
    assert "wants 1 node with 8 GPUs, but this machine has 4 GPUs" in too_many.stderr


@pytest.mark.usefixtures("on_shared_ray")
@pytest.mark.slow
def test_a_flood_of_output_leaves_the_memory_flat(stub):
    stub.write(gpus_per_node=1, model_cfg={"num_layers": 1, "global_batch_size": 4}, max_stall_time=5)
    stub.script(
        {"when": {"mbs": 1}, "flood_mib": 512},
        {"when": {"mbs": 2}, "flood_mib": 256, "flood_end": "x"},
        {"when": {"mbs": 4}, "steps": 0, "hang": True},
    )
    search, peak_mib = stub.start(), 0

    def has_ended():
        nonlocal peak_mib
        for process in psutil.process_iter(["cmdline", "memory_info"]):
            if process.pid == search.pid or "ray::NodeAgent" in " ".join(process.info["cmdline"] or ()):
                peak_mib = max(peak_mib, process.info["memory_info"].rss >> 20)
        return search.poll() is not None

    wait_until(has_ended, limit_s=300)
    assert [row["status"] for row in stub.history()] == ["ok", "ok", "timeout"]
    assert peak_mib < 400
    log = next(stub.out.glob("trials/Job1_*/workerlog.0")).read_text()
    assert len(log) < 20 << 20 and "were read but not kept" in log and log.endswith("step_time: 2\n")


@pytest.mark.usefixtures("on_shared_ray")
@pytest.mark.slow
def test_a_full_disk_ends_the_search_with_its_results_kept(stub):
    stub.script({"when": {"mp": 2, "mbs": 2}, "start_s": 1})
    search = stub.start()
    wait_until(lambda: len(stub.launches()) == 2)
    # To the driver, a file size limit is a full disk: part of the next line fits, and the rest does not.
    room_bytes = (stub.out / "journal.jsonl").stat().st_size + 50
    resource.prlimit(search.pid, resource.RLIMIT_FSIZE, (room_bytes, room_bytes))
    _, stderr = search.communicate(timeout=100)
    assert search.returncode == 1 and "cannot write" in stderr and "Traceback" not in stderr, stderr
    stub.run()
    assert len(stub.trials()) == 5 and len(stub.launches()) == 6


def test_an_output_folder_that_cannot_be_made(stub):
    assert "choose another --out" in stub.run(words=[stub.path, "--cpu", "--out", stub.path / "out"], code=2).stderr


def test_hostile_values_stay_text(stub):
    values = ["a b", "'\"", "$(touch pwned)", "../../escape", "=1+1", "{master_port}", "<b>[red]"]
    keys = {"custom_search_dim": {"text": values}, "mp_degree": 2, "micro_batch_size": 1}
    stub.write(command=[*stub.command, "--text", "{text}"], env={"STUB_SECRET": "hunter2"}, **keys)
    stub.env["STUB_OTHER_SECRET"] = "hunter3"
    stub.run()
    assert [launch["flags"]["text"] for launch in stub.launches()] == values
    assert stub.launches()[0]["env"]["STUB_SECRET"] == "hunter2"
    assert len([*stub.out.glob("trials/Job*/workerlog.0")]) == len(values) and not [*stub.folder.rglob("pwned")]
    assert "'=1+1" in [row["text"] for row in stub.history()]
    assert not any("hunter" in path.read_text() for path in stub.out.rglob("*") if path.is_file())
    assert json.loads((stub.out / "best.json").read_text())["env_names"] == ["STUB_SECRET"]


@pytest.mark.usefixtures("on_shared_ray")
def test_a_run_keeps_the_users_checkpoint_and_tokens_to_itself(stub):
    (checkpoint := stub.folder / "ckpt" / "latest.txt").parent.mkdir()
    checkpoint.write_text("50000")
    (stub.folder / "train.sh").write_text(
        'mkdir -p "$3"; echo 20 > "$3/latest.txt"\n'
        '[ "$1" = 1 ] && { echo "ValueError: refused $5 and $HF_TOKEN"; exit 1; }\n'
        'for step in $(seq 12); do echo "step $step/12 tps: ${1}00"; done\n'
        "sleep 100\n"
    )
    command = "sh train.sh {micro_batch_size} --save ckpt --hub_token flag-secret"
    keys = {"gpus_per_node": 1, "micro_batch_size": [1, 2], "max_stall_time": 2, "early_stop": False}
    stub.write(command=command, env={"HF_TOKEN": "env-secret"}, **keys)
    assert "--save ckpt names existing files" in stub.run().stderr
    assert checkpoint.read_text() == "50000"
    assert [(trial["outcome"]["status"], trial["outcome"]["stopped"]) for trial in stub.trials()] == [
        ("error", None),
        ("ok", "hung_at_exit"),
    ]
    assert stub.trials()[0]["outcome"]["cause"] == "ValueError: refused <hidden> and <hidden>"
    assert stub.best()["command"][-4:] == ["--save", "ckpt", "--hub_token", "flag-secret"]
    passed_on = [stub.out / "report.html", stub.out / "journal.jsonl", *stub.out.glob("*.csv")]
    assert [path.name for path in passed_on if re.search("(flag|env)-secret", path.read_text())] == []


def test_a_kill_by_rays_memory_monitor_is_a_lack_of_host_memory():
    outcome = outcome_of_error(OutOfMemoryError("1 worker(s) were killed due to the node running low on memory."))
    assert (outcome.status, outcome.exhausted, outcome.fault) == ("oom", "host", False)
