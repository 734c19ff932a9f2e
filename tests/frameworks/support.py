"""Jobs with a framework, and their commands."""

import json

import raytuner
from raytuner import Candidate
from raytuner.command.rendered import Purpose
from tests.support import launchable_builder

MODEL = {"num_layers": 8, "num_attention_heads": 16, "seq_length": 1024, "global_batch_size": 32}


def job_for(framework, command="python train.py", model=None, **keys):
    job = {"framework": framework, "command": command, "gpus_per_node": 8, "model_cfg": MODEL | (model or {})}
    return raytuner.load_job(job | keys)


def render(job, is_final=False, **axes):
    candidate = Candidate(**{"global_batch_size": 32} | axes)
    return (
        launchable_builder(job)
        .render(candidate, Purpose.TRAINING if is_final else Purpose.TRIAL)
        .resolve(trial_dir="/t")
    )


def line(command):
    return f" {' '.join(command.argv)} "


def keys_of(command, name):
    return json.loads(command.files[name])


def values_of(job, *axes):
    found = {tuple(getattr(c, axis) for axis in axes) for c in raytuner.Search(job).candidates}
    return found if len(axes) > 1 else {value for (value,) in found}
