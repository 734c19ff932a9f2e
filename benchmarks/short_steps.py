"""How well short steps foretell full ones, on real Megatron-LM and the Trainer on two CPU processes.

python benchmarks/short_steps.py   (after `make test-frameworks`, which installs the trainers)
"""

import os
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

import raytuner
from raytuner.api import engine_of
from raytuner.search.run_costs import Pace, ShortSteps
from tests.frameworks.real.observed_runs import RUNS
from tests.launches import launch
from tests.support import ROOT

BATCH, SHORT_STEPS, FULL_STEPS = 128, 16, 7
MODEL = {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 512, "seq_length": 64}
MEGATRON = RUNS["Megatron pipeline and experts"]
TRAINERS = {
    "Trainer": (RUNS["Trainer"], [{"dp_degree": 2}, {"dp_degree": 2, "micro_batch_size": 2, "use_recompute": True}]),
    "Megatron": (
        MEGATRON._replace(keys=MEGATRON.keys | {"command": MEGATRON.keys["command"].partition(" --num-experts")[0]}),
        [
            {"dp_degree": 2},
            {"mp_degree": 2, "micro_batch_size": 2},
            {"pp_degree": 2, "vpp_degree": 2, "micro_batch_size": 2},
        ],
    ),
}


def error_of(run, axes, folder):
    keys = {"model_cfg": MODEL | {"global_batch_size": BATCH}, "gpus_per_node": 2, "gpu_name": "A100"}
    job = raytuner.load_job(run.keys | keys | {"use_recompute": False} | axes)
    engine, index = engine_of(raytuner.Search(job)), [0]
    layout = engine.space.candidates[0]
    terms_s = engine.estimator().physics.take(index).speed.terms_s
    # These steps are too quick to be worth shortening, so they are passed off as taking an hour.
    short = ShortSteps.of(engine.availability.columns.take(index), terms_s, np.array([3600.0]), Pace(90)).at(0)
    env = {"PATH": f"{ROOT}/.venv-{run.environment}/bin:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    shortened = replace(layout, global_batch_size=short.global_batch_size)
    short_s, full_s = (
        launch(job, folder, each, steps, env=env).outcome.observed["step_time_s"]
        for each, steps in ((shortened, SHORT_STEPS), (layout, FULL_STEPS))
    )
    error, counts = (
        short_s * short.time_factor / full_s - 1,
        (each.gradient_accumulation_steps for each in (shortened, layout)),
    )
    print(
        f"  {axes}: {' of '.join(map(str, counts))} micro-batches foretell {full_s:.2f} s to {error:+.1%}", flush=True
    )
    return error


if __name__ == "__main__":
    for name, (run, layouts) in TRAINERS.items():
        with tempfile.TemporaryDirectory() as folder:
            errors = [error_of(run, axes, Path(folder)) for axes in layouts]
        print(f"{name}: mean error {statistics.fmean(map(abs, errors)):.1%}")
