"""Real trainers as one rank alone, against the same rank among real gloo peers."""

import pytest

import raytuner
from raytuner import Candidate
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
