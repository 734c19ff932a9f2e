"""One rank alone against the same rank among real peers, and the verdicts of `raytuner rehearse`."""

import json
import os
import subprocess
import sys

import pytest

import raytuner
from raytuner import Candidate
from raytuner.build import JobParts
from raytuner.command.rendered import Purpose
from raytuner.rehearse.injection import RankReport
from raytuner.rehearse.results import Venue, judge_layout, judge_rank
from raytuner.results.measurement import Outcome
from tests.frameworks.support import job_for
from tests.rehearsals import real_peaks_bytes, rehearsed
from tests.support import ROOT, read_csv

LLAMA = ROOT / "examples/llama/cpu.yaml"
DDP_TRAINER = """
import sys, torch, torch.distributed as dist
batch = int(sys.argv[1])
dist.init_process_group("gloo")
dist.new_group(backend="gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for step in range(50):
    model(torch.randn(256 * batch, 512)).square().mean().backward()
    if batch == 4 and step == 3:
        raise ValueError("a crash after three good steps")
    if batch != 2:
        optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    "axes",
    [{"pp_degree": 2, "micro_batch_size": 4}, {"sharding_degree": 2, "sharding_stage": 3, "micro_batch_size": 4}],
)
@pytest.mark.slow
def test_the_example_trainer_reaches_its_real_peak_alone(tmp_path, axes):
    command = [word for word in raytuner.load_job(LLAMA).command if word not in ("--memory-cap-mib", "42")]
    job = raytuner.load_job(LLAMA, {"command": command, "gpus_per_node": 2, "current_layout": {}})
    layout = Candidate(**axes, use_recompute=False, recompute_granularity="full", global_batch_size=16)
    real = real_peaks_bytes(job, layout, tmp_path)
    for stage in range(layout.pp_degree):
        report, exit_code, output = rehearsed(job, layout, tmp_path, stage)
        assert (exit_code, report.steps) == (0, 5), output
        print(f"alone over real: {report.peak_bytes / real[stage]:.3f}")
        assert report.peak_bytes == pytest.approx(real[stage], rel=0.05)


@pytest.mark.slow
def test_a_job_for_512_gpus_is_rehearsed_through_ray_and_informs_the_plan(stub):
    (stub.folder / "train.py").write_text(DDP_TRAINER)
    model = {"num_layers": 4, "hidden_size": 512, "seq_length": 256, "global_batch_size": 2048, "precision": "fp32"}
    command = "torchrun --nnodes 64 --nproc-per-node 8 train.py {micro_batch_size}"
    stub.write(command=command, nodes=64, gpus_per_node=8, gpu_name="H100", model_cfg=model, mp_degree=1, env=stub.env)
    words = ["rehearse", stub.path, "--cpu", "--out", stub.out, *(f"--layout=mbs{size}" for size in (1, 2, 4))]
    done = subprocess.run(
        [sys.executable, "-m", "raytuner", *words], cwd=stub.folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    fits, never_steps, crashes = rows = read_csv(stub.out / "rehearsals.csv")
    assert [row["status"] for row in rows] == ["fits", "unknown", "unknown"]
    assert "made 0" in never_steps["note"] and "three good steps" in crashes["note"] and not crashes["peak_memory_mib"]
    # The weights, their gradients, DDP's buckets and the momentum are 4 MiB each.
    assert 16 < float(fits["peak_memory_mib"]) < 24

    layout = {"dp_degree": 512}
    before, after = (
        raytuner.Search(raytuner.load_job(stub.path, keys)) for keys in ({}, {"earlier_results": str(stub.out)})
    )
    assert after.estimate(layout).memory_mib < before.estimate(layout).memory_mib
    assert after.estimate(layout).step_time_s == before.estimate(layout).step_time_s
    assert len([*iter(after.ask, None)]) == 3 and after.best is None


WELL, H100, SMALL_GPU = RankReport(5, 2**30, True), Venue(False, 81559, 81920), Venue(False, 24564, 81920)


@pytest.mark.parametrize(
    ("report", "outcome", "venue", "status"),
    [
        (WELL, Outcome("no_metric"), H100, "fits"),
        (WELL._replace(peak_bytes=81 * 2**30), Outcome("ok"), Venue(True, None, 81920), "oom"),
        (WELL._replace(steps=1), Outcome("ok"), H100, "unknown"),
        (WELL._replace(has_joined=False), Outcome("ok"), H100, "unknown"),
        (WELL._replace(peak_bytes=0), Outcome("ok"), H100, "unknown"),
        (None, Outcome("ok"), H100, "unknown"),
        (WELL, Outcome("oom", exhausted="gpu"), H100, "oom"),
        (WELL, Outcome("oom", exhausted="gpu"), SMALL_GPU, "unknown"),
        (WELL, Outcome("oom", exhausted="host"), H100, "unknown"),
        (WELL, Outcome("oom", exhausted="host"), Venue(True, None, 81920), "unknown"),
    ],
)
def test_only_a_whole_rehearsal_fits_and_only_a_comparable_one_overflows(report, outcome, venue, status):
    layout = Candidate(dp_degree=2)
    rank = judge_rank(layout, report, outcome, outcome.status != "oom", venue)
    assert rank.status == judge_layout([judge_rank(layout, WELL, Outcome("ok"), True, H100), rank]).status == status


def test_a_rehearsal_has_the_layouts_settings_but_one_rank(tmp_path):
    (tmp_path / "ds.json").write_text("{}")
    job = job_for("deepspeed", f"deepspeed t.py --deepspeed_config {tmp_path}/ds.json", nodes=4)
    layout = Candidate(sharding_degree=32, sharding_stage=3, nodes=4, global_batch_size=64)
    command = JobParts(job).builder.render(layout, Purpose.REHEARSAL)
    assert "--no_ssh" not in command.argv and json.loads(command.files["ds.json"])["train_batch_size"] == 64
    job = job_for("megatron", "torchrun --nnodes 4 --nproc-per-node 8 p.py --save out", nodes=4)
    words = JobParts(job).builder.render(layout, Purpose.REHEARSAL).argv
    assert {"--nnodes=1", "--nproc_per_node=1", "--fake-process-group"} <= {*words} and "out" not in words


COLLECTIVES = """
import sys, torch, torch.distributed as dist, torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
# This fills every new tensor with NaN. And no generator can be made while a CUDA graph is captured.
torch.use_deterministic_algorithms(True)
torch.__version__, torch.Generator = type(torch.__version__)("2.12"), None
sys.path.insert(0, sys.argv[1])
import rehearsal_peers
rehearsal_peers.fake_peers(1, 4, lambda: None)
dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(64, 64), mesh=init_device_mesh("cpu", (4,)))
model(torch.ones(2, 64)).sum().backward()
counts, first, second = torch.empty(4, dtype=torch.long), torch.empty(300, 16), torch.empty(300, 16)
dist.all_to_all_single(counts, torch.full((4,), 5))
for received in (first, second):
    dist.recv(received, 0)
scattered = functional.reduce_scatter_tensor(torch.ones(8), "sum", 0, dist.group.WORLD)
assert model.weight.grad.to_local().isfinite().all() and counts.tolist() == [5] * 4 and scattered.tolist() == [1, 1]
assert first.equal(second) and len(first.unique(dim=0)) == 300
"""


def test_what_a_single_rank_receives_is_written_without_a_generator():
    """RAYTUNER_OLD_TORCH_PYTHON may name a Python with a torch before 2.13, whose fake backend writes nothing."""
    python = os.environ.get("RAYTUNER_OLD_TORCH_PYTHON", sys.executable)
    subprocess.run([python, "-c", COLLECTIVES, ROOT / "raytuner/injected"], check=True)


@pytest.mark.parametrize(("minor", "flag"), [(14, "--disable-gloo-process-groups"), (16, "--fake-process-group")])
def test_megatron_is_rehearsed_with_the_flags_of_its_release(tmp_path, minor, flag):
    (tmp_path / "megatron/core").mkdir(parents=True)
    (tmp_path / "megatron/core/package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\n")
    builder = JobParts(job_for("megatron", cwd=str(tmp_path))).builder
    assert [word for word in builder.render(Candidate(), Purpose.REHEARSAL).argv if "process-group" in word] == [flag]
