"""Real trainers, each timed at once by its own log and by the observer. A benchmark prints the differences."""

import os
from pathlib import Path
from typing import NamedTuple

import raytuner
from raytuner import Candidate
from raytuner.build import JobParts
from raytuner.results.measurement import Kind, Trial, measure
from tests.launches import launch
from tests.support import OBSERVED_TRAINER, ROOT

STEPS = 40
_MEGATRON = ROOT / "examples/megatron"
_EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall --disable-bias-linear"


class Run(NamedTuple):
    keys: dict
    layout: Candidate
    micro_batches: int
    has_loader: bool = True
    environment: str = "frameworks"


def _loop(command, label):
    keys = {"command": command, "metric_cfg": {"name": label, "OptimizationDirection": "Minimize"}}
    return Run(keys, Candidate(dp_degree=2, micro_batch_size=4, global_batch_size=24), 3)


def _example(name, command, layout, has_loader=True, **keys):
    keys |= {"framework": name, "command": command, "cwd": str(ROOT / "examples" / name)}
    layout = Candidate(**{"micro_batch_size": 2, "global_batch_size": 16, "use_recompute": False} | layout)
    return Run(keys, layout, layout.gradient_accumulation_steps * layout.vpp_degree, has_loader)


RUNS = {
    **{
        name: _loop(f"python {OBSERVED_TRAINER} --steps {STEPS} --sleep_s 0.05 --ways {name.lower()}", "step_time")
        for name in ("DDP", "FSDP2")
    },
    "Accelerate loop": _loop(f"python {Path(__file__).parent}/projects/accelerate_loop.py", "step_time"),
    "Trainer": _example(
        "huggingface", "python train.py --output_dir out --use_cpu --ddp_backend gloo", {"dp_degree": 2}
    ),
    "Lightning": _example(
        "lightning",
        "python main.py fit --config config.yaml",
        {"dp_degree": 2},
        metric_cfg={"name": "it/s", "per": "micro_batch", "running_average": True},
    ),
    **{
        f"DeepSpeed ZeRO {stage}": _example(
            "deepspeed",
            f"python train.py --deepspeed_config ds_config.json --steps {STEPS}",
            {"sharding_degree": 2, "sharding_stage": stage},
            has_loader=False,
            env={"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2"},
        )
        for stage in (1, 2, 3)
    },
    "Megatron pipeline and experts": _example(
        "megatron",
        f"python pretrain_gpt.py {' '.join((_MEGATRON / 'tiny.args').read_text().split())} {_EXPERTS}",
        {"pp_degree": 2, "vpp_degree": 2, "dp_degree": 2, "ep_degree": 2},
    )._replace(environment="megatron"),
}


def observed(run, folder):
    """Returns what the observer saw, and the seconds of a step by the trainer's own log."""
    model = {"num_layers": 4, "hidden_size": 64, "seq_length": 64, "global_batch_size": run.layout.global_batch_size}
    keys = {"model_cfg": model, "gpus_per_node": run.layout.num_gpus, "isolation": "required"}
    job = raytuner.load_job(keys | run.keys)
    env = {"PATH": f"{ROOT}/.venv-{run.environment}/bin:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    outcome, output, _ = launch(job, folder / "trial", run.layout, STEPS, env=env)
    assert (outcome.status, outcome.measured_by) == ("ok", "log"), output
    parts = JobParts(job)
    trial = Trial(run.layout, parts.space.model, parts.space.cluster, Kind.SEARCH)
    return outcome.observed, measure(trial, outcome, parts.metric).seconds_per_step
