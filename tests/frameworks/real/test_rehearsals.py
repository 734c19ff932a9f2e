"""Real trainers as one rank alone, against the same rank among real gloo peers."""

import subprocess

import pytest

import raytuner
from raytuner import Candidate
from raytuner.build import JobParts
from tests.rehearsals import real_peaks_bytes, rehearsed
from tests.support import ROOT

EXAMPLES = ROOT / "examples/huggingface"
FSDP2_TRAINER = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()) for _ in range(8)))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(6):
    model(torch.randn(4096, 512)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def assert_same_peak(job, layout, folder):
    report, exit_code, output = rehearsed(job, layout, folder)
    assert (exit_code, report and report.steps) == (0, 5), output
    real = real_peaks_bytes(job, layout, folder, steps=5, counts_gloos_copies=layout.sharding_degree == 1)[0]
    print(f"alone over real: {report.peak_bytes / real:.3f}")
    assert report.peak_bytes == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("stage", [None, 1, 2, 3])
def test_the_trainer_with_ddp_and_zero(tmp_path, stage):
    file = EXAMPLES / ("deepspeed.yaml" if stage else "ddp.yaml")
    job = raytuner.load_job(file, {"command": ["python", *raytuner.load_job(file).command[1:]]})
    axes = {"sharding_degree": 2, "sharding_stage": stage} if stage else {"dp_degree": 2}
    assert_same_peak(job, Candidate(**axes, micro_batch_size=4, global_batch_size=8), tmp_path)


def test_fsdp2(tmp_path):
    (tmp_path / "train.py").write_text(FSDP2_TRAINER)
    job = raytuner.load_job({"command": f"python {tmp_path}/train.py", "model_cfg": {"num_layers": 8}})
    assert_same_peak(job, Candidate(sharding_degree=2, sharding_stage=3), tmp_path)


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "accelerate launch"])
def test_zero_3_on_512_ranks_under_each_launcher(tmp_path, launcher):
    words = raytuner.load_job(EXAMPLES / "deepspeed.yaml").command[1:]
    job = raytuner.load_job(EXAMPLES / "deepspeed.yaml", {"command": [*launcher.split(), *words]})
    layout = Candidate(sharding_degree=512, sharding_stage=3, nodes=64, global_batch_size=512)
    report, exit_code, output = rehearsed(job, layout, tmp_path)
    assert (exit_code, report and (report.steps, report.has_joined)) == (0, (5, True)), output


@pytest.mark.parametrize("slurm", [{}, {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1"}])
def test_lightning_on_one_device(tmp_path, slurm):
    job = {"framework": "lightning", "command": "python main.py fit --config config.yaml", "env": slurm}
    job |= {"cwd": str(ROOT / "examples/lightning"), "model_cfg": {"num_layers": 2}}
    layout = Candidate(dp_degree=16, nodes=2, global_batch_size=16)
    report, exit_code, output = rehearsed(raytuner.load_job(job), layout, tmp_path)
    assert (exit_code, report and (report.steps, report.has_joined)) == (0, (5, True)), output


def test_deepspeeds_launcher_keeps_to_the_trials_devices_on_each_node(tmp_path):
    (tmp_path / "t.py").write_text("import os; print('devices ' + os.environ['CUDA_VISIBLE_DEVICES'])")
    job = raytuner.load_job({"command": f"deepspeed {tmp_path}/t.py", "model_cfg": {"num_layers": 1}})
    command = JobParts(job).builder.render(Candidate(dp_degree=4, nodes=2))
    (tmp_path / "hostfile").write_text(command.files["hostfile"])
    for rank, devices in enumerate(["2,3", "4,7"]):
        late = {"trial_dir": tmp_path, "master_addr": "127.0.0.1", "master_port": 29500, "node_rank": rank}
        output = subprocess.check_output(command.resolve(devices=devices, **late).argv, text=True)
        assert output.count(f"devices {devices}") == 2
