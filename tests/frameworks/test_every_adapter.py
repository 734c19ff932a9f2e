"""What holds for each built-in framework."""

import pickle
import random
import subprocess
import sys
from dataclasses import replace

import pytest

import raytuner
from raytuner.build import JobParts
from raytuner.command.builder import unseen_axes
from raytuner.command.rendered import Purpose
from raytuner.core.candidate import identity
from raytuner.frameworks import BUILT_IN, find_framework
from raytuner.node.orders import OrderWriter
from tests.frameworks.support import job_for, render
from tests.support import ROOT, launchable_builder

each_framework = pytest.mark.parametrize("name", BUILT_IN)


def full_job(name, **keys):
    framework = find_framework(name)
    model = {"num_experts": 2, "num_layers": 8, "global_batch_size": 8} | keys.pop("model", {})
    return job_for(name, framework.example_command, model, gpus_per_node=4, **framework.axes | keys)


@each_framework
def test_its_axes_all_vary_and_reach_the_trainer_without_a_warning(name, folder, caplog):
    job = full_job(name)
    candidates = raytuner.Search(job).candidates
    builder = launchable_builder(job)
    for axis in find_framework(name).axes:
        assert len({getattr(c, axis) for c in candidates}) > 1, axis
    assert job.metric_cfg.name and job.metric_cfg.OptimizationDirection
    assert (unseen_axes(builder, candidates), builder.warnings, caplog.messages) == ([], [], [])


@each_framework
@pytest.mark.parametrize("is_final", [False, True])
def test_different_layouts_get_different_commands(name, is_final, folder):
    job = full_job(name)
    builder, candidates = JobParts(job).builder, raytuner.Search(job).candidates
    commands = {
        identity(c): repr(builder.render(c, Purpose.TRAINING if is_final else Purpose.TRIAL)) for c in candidates
    }
    assert len(set(commands.values())) == len(candidates)


@each_framework
def test_a_trial_leaves_the_users_files_alone_and_differs_from_the_real_run(name, folder):
    before = {path: path.read_text() for path in folder.iterdir()}
    job = full_job(name)
    trial, final = render(job, dp_degree=4), render(job, True, dp_degree=4)
    assert trial != final and "/t/output" not in repr(final)
    assert {path: path.read_text() for path in folder.iterdir()} == before


@each_framework
def test_a_command_renders_on_a_node_that_lacks_the_users_files(name, folder):
    job = full_job(name)
    writer = OrderWriter(launchable_builder(job), JobParts(job).log_format, logical_gpus=True, user_env=None)
    sample = random.Random(0).sample(raytuner.Search(job).candidates, 5)
    expected = [JobParts(job).builder.render(c).resolve(trial_dir="/t").files for c in sample]
    for path in folder.iterdir():
        path.unlink()
    launches = [pickle.loads(pickle.dumps(writer)).orders(c, "/t") for c in sample]
    assert [launch.command.files for launch in launches] == expected


@each_framework
def test_stage_0_is_plain_data_parallelism(name, folder):
    job = full_job(name)
    assert render(job, sharding_degree=4, sharding_stage=0) == render(job, dp_degree=4, sharding_stage=3)


@each_framework
def test_the_batch_probe_is_a_layout_that_it_can_run(name, folder):
    job = full_job(name, model={"global_batch_size": "auto"}, metric_cfg={"name": "speed"})
    probe = raytuner.Search(job).candidates[0]
    sized = full_job(name, model={"global_batch_size": probe.global_batch_size})
    assert identity(replace(probe, role="layout")) in map(identity, raytuner.Search(sized).candidates)


def test_finding_them_imports_no_trainer():
    script = "import sys, raytuner.frameworks as f; [*map(f.find_framework, f.BUILT_IN)]; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"torch", "ray", "paddle", "transformers", "numpy", *BUILT_IN} & set(result.stdout.split())


@pytest.mark.parametrize("path", [*ROOT.glob("examples/huggingface/*.yaml"), *ROOT.glob("examples/deepspeed/*.yaml")])
def test_the_examples_plan(path, caplog):
    job = raytuner.load_job(path)
    assert len(raytuner.Search(job).candidates) > 1
    assert (launchable_builder(job).warnings, caplog.messages) == ([], [])
