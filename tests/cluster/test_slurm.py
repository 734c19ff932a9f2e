"""Searches on real Slurm with two hosts that share no /tmp. `make test-cluster` runs these on the first host."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.containers import container_words
from tests.quick_starts import commands_of
from tests.support import ROOT, is_alive, read_csv, wait_until

ALLOCATE = ["sbatch", "--parsable", "--nodes=2", "--gpus-per-node=2", "--mem=0"]
REPORTER = """
import json, os, socket, sys, time
seen = {name: os.environ[name] for name in os.environ if name.startswith("SLURM") or name.endswith(("RANK", "SIZE"))}
with open("ranks.jsonl", "a") as file:
    file.write(json.dumps(seen | {"host": socket.gethostname(), "pid": os.getpid()}) + "\\n")
while sys.argv[1] == "2" and os.path.exists("hold"):
    time.sleep(0.1)
print(f"tokens/s: {sys.argv[1]}00")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(REPORTER)
    job = {"command": "python train.py {micro_batch_size}", "model_cfg": {"num_layers": 2, "global_batch_size": 8}}
    job |= {"metric_cfg": {"name": "tokens/s"}, "dp_degree": "auto", "micro_batch_size": [1, 2], "search_algo": "grid"}
    (tmp_path / "job.json").write_text(json.dumps(job | {"remeasure": 0}))
    yield tmp_path
    subprocess.run(["scancel", "--me"], check=True)
    wait_until(lambda: not slurm("squeue", "--noheader") and not ray_processes())


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()


def submit(line, *options):
    return slurm(*ALLOCATE, *options, "--wrap", line)


def output_when_ended(folder, job_id):
    wait_until(lambda: job_id not in slurm("squeue", "--noheader", "--format=%i").split(), 400)
    return (folder / f"slurm-{job_id}.out").read_text()


def ray_processes():
    return [
        p
        for p in psutil.process_iter(["name", "status"])
        if re.match("ray|gcs_", p.info["name"]) and p.info["status"] != "zombie"
    ]


def ranks(folder):
    path = folder / "ranks.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_a_bare_run_takes_the_allocation_and_ends_its_ray(folder):
    # The job outlives the search, so that it is not Slurm that cleans up.
    job_id = submit("raytuner run job.json --cpu --out out; echo $? > ended; sleep 600")
    wait_until((folder / "ended").exists, 300)
    assert (folder / "ended").read_text() == "0\n", (folder / f"slurm-{job_id}.out").read_text()
    wait_until(lambda: not ray_processes(), 15)
    assert json.loads((folder / "out/best.json").read_text())["cluster"]["nodes"] == 2
    seen = ranks(folder)
    assert len(seen) == 8 and {rank["host"] for rank in seen} == {"h1", "h2"}
    for rank in seen:
        assert rank["host"] == ("h1", "h2")[int(rank["NODE_RANK"])]
        slurms = [rank[f"SLURM_{name}"] for name in ("PROCID", "LOCALID", "NODEID", "NTASKS")]
        assert slurms == [rank[name] for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")]


def lookups_without_a_route():
    """The hosts have a route only to each other, so the kernel counts any attempt to reach something else."""
    names, counts = slurm("on-host", "h1", "head", "-2", "/proc/net/snmp").splitlines()
    others = slurm("on-host", "h2", "sed", "-n", "2p", "/proc/net/snmp")
    return [int(line.split()[names.split().index("OutNoRoutes")]) for line in (counts, others)]


def test_its_ray_looks_for_no_host_outside_the_allocation(folder):
    before = lookups_without_a_route()
    assert "Best layout" in output_when_ended(folder, submit("raytuner run job.json --cpu --out out"))
    assert lookups_without_a_route() == before
    # The count does rise for an unused address next to the hosts' own network.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect_ex(("10.77.1.1", 9))
    assert lookups_without_a_route()[0] > before[0]


def test_a_preempted_search_resumes_when_it_is_submitted_again(folder):
    (folder / "hold").touch()
    job_id = submit("exec raytuner run job.json --cpu --out out")
    wait_until(lambda: len(ranks(folder)) == 8, 300)
    slurm("scancel", job_id)
    assert "Finished trials are kept" in output_when_ended(folder, job_id)
    (folder / "hold").unlink()
    assert "Resuming after 1 finished trial" in output_when_ended(
        folder, submit("raytuner run job.json --cpu --out out")
    )
    assert [row["status"] for row in read_csv(folder / "out/history.csv")] == ["ok", "ok"]


def test_a_search_that_srun_starts_on_every_node_runs_once(folder):
    output = output_when_ended(folder, submit("srun raytuner run job.json --cpu --out out; echo exit $?"))
    assert "task 1 ends" in output and "exit 0" in output and len(ranks(folder)) == 8, output


def test_from_a_login_node_and_killed_outright(folder):
    (folder / "hold").touch()
    line = "raytuner run job.json --cpu --out out & echo $! > pid; sleep 600"
    with subprocess.Popen(["salloc", "--nodelist=h2", "--gpus-per-node=2", "--mem=0", "sh", "-c", line]) as shell:
        try:
            wait_until(lambda: len(ranks(folder)) == 4, 300)
            psutil.Process(int((folder / "pid").read_text())).kill()
            wait_until(lambda: not ray_processes() and not any(is_alive(rank["pid"]) for rank in ranks(folder)), 30)
        finally:
            for process in psutil.Process(shell.pid).children(recursive=True):
                process.kill()
    assert {rank["host"] for rank in ranks(folder)} == {"h2"}


def test_a_search_stops_before_the_time_limit(folder):
    (folder / "hold").touch()
    output = output_when_ended(folder, submit("raytuner run job.json --cpu --out out; echo exit $?", "--time=2"))
    assert "Submit the job again to resume" in output and f"exit {128 + signal.SIGINT}" in output
    assert "TIME LIMIT" not in output and (folder / "out/report.html").exists()


def test_two_searches_share_the_nodes(folder):
    jobs = [submit(f"raytuner run job.json --cpu --out out{n}", "--gpus-per-node=1", "--mem=3000") for n in (1, 2)]
    wait_until(lambda: slurm("squeue", "--noheader", "--format=%t").split() == ["R", "R"])
    assert all("Best layout: dp2 mbs2" in output_when_ended(folder, job_id) for job_id in jobs)


def test_a_gloo_training_on_two_hosts_is_tuned_and_its_script_submitted(folder):
    trainer = f"{sys.executable} {ROOT}/examples/llama/train.py --layers 2 --hidden-size 64 --heads 4 --kv-heads 4"
    trainer += " --intermediate-size 128 --vocab-size 64 --seq-length 16 --steps 12 --global-batch-size 8"
    keys = "--gpus-per-node 1 --set metric_cfg.name=tokens_per_second --set env.GLOO_SOCKET_IFNAME=eth0"
    line = f"raytuner run job.json --cpu --out out {keys} -- {trainer}"
    line += " --dp {dp_degree} --micro-batch-size {micro_batch_size}"
    assert "train.sbatch" in output_when_ended(folder, submit(line))
    job_id = slurm("sbatch", "--parsable", "--export=ALL,GLOO_SOCKET_IFNAME=eth0", "out/best/train.sbatch")
    assert "step 12 |" in output_when_ended(folder, job_id)


def test_the_doctor_examines_both_hosts(folder):
    output = output_when_ended(
        folder,
        submit(
            "raytuner doctor job.json --cpu --gpus-per-node 1 --set isolation=auto --set env.GLOO_SOCKET_IFNAME=eth0"
        ),
    )
    assert "h1: " in output and "h2: " in output and "among 2 ranks on 2 nodes reached" in output, output
    assert output.count("isolation by") == 2


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "not shared"])
def test_trials_are_isolated_on_both_hosts(folder, is_shared):
    """As Megatron-LM does with its index, the first rank makes a file, which the others find if they share its disk."""
    place = f"{folder}/work" if is_shared else "/tmp/work"
    waits = "until [ -e index ]; do sleep 0.1; done" if is_shared else ""
    script = (
        f"[ $RANK != 0 ] || touch index\n{waits}\nrm -f ckpt; echo new > {place}/ckpt || echo tokens/s: $1 | tee log"
    )
    for host in ("h1", "h2"):
        write = 'mkdir -p $0; cd $0; echo weights > ckpt; echo "$1" > train.sh'
        slurm("on-host", host, "sh", "-c", write, place, script)
    line = f"cd {place}; raytuner run {folder}/job.json --cpu --out {place}-out --set isolation=required"
    output = output_when_ended(folder, submit(f"{line} -- bash train.sh {{micro_batch_size}}"))
    assert "Best layout: dp4 mbs2" in output and "Trials tried to make, change or remove ckpt, index, log" in output, (
        output
    )
    for host in ("h1", "h2"):
        assert slurm("on-host", host, "sh", "-c", f"cd {place}; cat ckpt; ls").split() == [
            "weights",
            "ckpt",
            "train.sh",
        ]
        assert not slurm("on-host", host, "find", "/tmp", str(folder), "-name", ".raytuner-mirror-*")


def test_the_final_trainings_files_stay_on_both_hosts(folder):
    command = "sh -c 'echo weights > {trial_dir}/checkpoint; echo tokens/s: {micro_batch_size}'"
    keys = "--set run_best=true --set best_cfg_dir=/tmp/final"
    output = output_when_ended(folder, submit(f"raytuner run job.json --cpu --out out {keys} -- {command}"))
    assert [slurm("on-host", host, "cat", "/tmp/final/checkpoint") for host in ("h1", "h2")] == ["weights"] * 2, output


def held_search(folder):
    """One that has a result, and is in the middle of its second trial."""
    (folder / "hold").touch()
    job_id = submit("raytuner run job.json --cpu --out out; echo exit $?")
    wait_until(lambda: len(ranks(folder)) == 8, 300)
    return job_id


def set_link_of_h2(state):
    slurm("on-host", "h2", "ip", "link", "set", "eth0", state)


def test_a_link_that_is_cut_for_five_seconds_costs_nothing(folder):
    job_id = held_search(folder)
    set_link_of_h2("down")
    time.sleep(5)
    set_link_of_h2("up")
    (folder / "hold").unlink()
    assert "exit 0" in output_when_ended(folder, job_id) and len(ranks(folder)) == 8


def test_a_killed_head_ends_the_search_with_the_way_to_resume(folder):
    job_id = held_search(folder)
    (head,) = (process for process in ray_processes() if process.info["name"] == "gcs_server")
    head.kill()
    output = output_when_ended(folder, job_id)
    assert "head at" in output and "the same command resumes" in output and "exit 1" in output


def test_a_link_that_is_cut_for_good_ends_the_search_and_blames_no_layout(folder):
    job_id = held_search(folder)
    set_link_of_h2("down")
    try:
        wait_until(lambda: "exit " in (folder / f"slurm-{job_id}.out").read_text(), 500)
    finally:
        set_link_of_h2("up")
    output = (folder / f"slurm-{job_id}.out").read_text()
    assert "the same command resumes" in output and "exit 1" in output, output
    assert [row["status"] for row in read_csv(folder / "out/history.csv")] == ["ok"]


def test_each_node_offers_the_gpus_of_all_its_tasks(folder):
    """Under --cpu Ray is given logical GPUs, so this reads what Slurm itself gave the step."""
    words = ["sbatch", "--parsable", "--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1", "--mem=0", "--wrap"]
    output = output_when_ended(folder, slurm(*words, "raytuner run job.json --cpu --out out"))
    assert "dp4 mbs2" in output and {rank["SLURM_STEP_GPUS"] for rank in ranks(folder)} == {"0,1"}, output


@pytest.fixture
def pyxis(folder):
    """A stand-in for pyxis: each task gets a /tmp of its own, and none of Slurm's commands."""
    if not shutil.which("bwrap"):
        pytest.skip("bwrap is not on PATH")
    hidden = " ".join(f"--ro-bind /dev/null {shutil.which(name)}" for name in ("srun", "scontrol", "squeue"))
    return f"srun --ntasks-per-node=1 bwrap --dev-bind / / --tmpfs /tmp {hidden}"


def test_a_search_inside_a_container_on_each_node_uses_them_all(folder, pyxis):
    line = f"{pyxis} raytuner run job.json --cpu --out out --set isolation=required --set writable=[ranks.jsonl]"
    (folder / "ranks.jsonl").touch()
    output = output_when_ended(folder, submit(f"{line}; echo exit $?"))
    assert "dp4 mbs2" in output and "exit 0" in output and {rank["host"] for rank in ranks(folder)} == {"h1", "h2"}, (
        output
    )
    assert not [*folder.glob("out/.raytuner-meeting-*")]


def test_bad_input_inside_containers_ends_every_task(folder, pyxis):
    output = output_when_ended(folder, submit(f"{pyxis} raytuner run absent.json --cpu; echo exit $?"))
    assert output.count("error: absent.json") == 1 and "exit 2" in output, output


def trainers():
    return [each for each in psutil.process_iter(["cmdline"]) if "train.py" in (each.info["cmdline"] or ())]


@pytest.mark.parametrize("engine", ["pyxis", "podman", "apptainer"])
def test_a_search_in_containers_that_is_killed_leaves_nothing_and_resumes(folder, engine, request):
    line = "raytuner run job.json --cpu --out out"
    if engine == "pyxis":
        line = f"{request.getfixturevalue('pyxis')} {line}"
    else:
        options = (
            ["-v", f"{folder}:/w", "-w", "/w"] if engine == "podman" else ["-C", "-B", f"{folder}:/w", "--pwd", "/w"]
        )
        words = container_words(engine, folder, *options)
        line += f" -- {shlex.join(words)} {sys.executable} train.py {{micro_batch_size}}"
    (folder / "hold").touch()
    # The job outlives the search, so that it is not Slurm that cleans up.
    job_id = submit(f"{line}; sleep 600")
    wait_until(lambda: len(ranks(folder)) == 8, 300)
    (driver,) = (p for p in psutil.process_iter(["open_files"]) if "out/.lock" in str(p.info["open_files"]))
    driver.kill()
    wait_until(lambda: not ray_processes() and not trainers(), 60)
    slurm("scancel", job_id)
    (folder / "hold").unlink()
    output = output_when_ended(folder, submit(line))
    assert "Resuming after 1 finished trial" in output and "dp4 mbs2" in output, output
    assert {rank["host"] for rank in ranks(folder)} == {"h1", "h2"}


MEGATRON_SCRIPT = """#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
export GLOO_SOCKET_IFNAME=eth0
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 1 {example}/pretrain_gpt.py $(cat {example}/tiny.args)
"""


def test_the_quick_start_for_megatron(folder):
    if not (programs := ROOT / ".venv-megatron/bin").exists():
        pytest.skip("`make demo-megatron` installs Megatron-LM")
    (folder / "train.sbatch").write_text(MEGATRON_SCRIPT.format(example=ROOT / "examples/megatron"))
    smaller = {"--gpus-per-node=8": "--gpus-per-node=1", "doctor job.yaml": "doctor job.yaml --cpu"}
    smaller |= {"run job.yaml": "run job.yaml --cpu --set cp_degree=1 --set settings=false --set task_limit=3"}
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "eth0"}
    for block in commands_of("quick-start-megatron.md", smaller):
        subprocess.run(["bash", "-c", block], env=env, check=True)
    assert "your current layout" in (folder / "search.log").read_text()
    assert re.search(r"iteration +100/", (folder / "train.log").read_text())
