"""A trial's command never names a place that holds the user's files as an output."""

import pytest

import raytuner
from raytuner import Candidate
from raytuner.command.rendered import Purpose
from tests.launches import launch
from tests.support import launchable_builder, make_job


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ckpt/latest.txt", "data/train.bin", "model.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("50000")
    (tmp_path / "empty").mkdir()
    return tmp_path


def commands(command, **keys):
    """A trial's command line, the real training's, and the warnings."""
    builder = launchable_builder(make_job(command=command, **keys))
    lines = [
        " ".join(builder.render(Candidate(), Purpose.TRAINING if final else Purpose.TRIAL).resolve(trial_dir="/t").argv)
        for final in (False, True)
    ]
    return *lines, " ".join(builder.warnings)


@pytest.mark.parametrize(
    ("arguments", "in_trials"),
    [
        ("--save ckpt", "--save /t/save"),
        ("--output_dir=ckpt/", "--output_dir=/t/output_dir"),
        ("--trainer.default_root_dir ./ckpt", "--trainer.default_root_dir /t/trainer.default_root_dir"),
        ("hydra.run.dir=ckpt", "hydra.run.dir=/t/hydra.run.dir"),
        ("--out model.pt", "--out /t/out-model.pt"),
        ("--save /on/the/nodes/only", "--save /t/save"),
    ],
)
def test_an_output_that_holds_files_points_to_the_trials_folder(arguments, in_trials):
    trial, final, warnings = commands(f"train {arguments}")
    assert (trial, final) == (f"train {in_trials}", f"train {arguments}")
    assert "names existing files" in warnings


@pytest.mark.parametrize(
    "arguments",
    [
        "--data_dir data",
        "--load ckpt",
        "--resume_from_checkpoint ckpt",
        "--load_checkpoint_dir ckpt",
        "--save-interval 5",
    ],
)
def test_inputs_are_left_alone(arguments):
    assert commands(f"train {arguments}") == (f"train {arguments}", f"train {arguments}", "")


def test_trial_args_are_added_only_in_trials():
    trial, final, _ = commands("train", trial_args="--steps {trial_steps} --work {trial_dir}/w", warmup_steps=30)
    assert (trial, final) == ("train --steps 41 --work /t/w", "train")


def test_a_scripts_own_output_is_overridden(project):
    (project / "run.sh").write_text('# --output_dir old\npython train.py --save ckpt --data data "$@"\n')
    assert commands("bash run.sh")[:2] == ("bash run.sh --save /t/save", "bash run.sh")


def test_a_script_whose_output_cannot_be_overridden_is_refused(project):
    (project / "run.sh").write_text("python train.py --save ckpt\n")
    with pytest.raises(raytuner.InputError, match=r'End its training command with "\$@"'):
        commands("bash run.sh")


def test_a_megatron_script_neither_saves_nor_loads_the_users_checkpoint(project):
    (project / "run.sh").write_text('source flags.sh\npython pretrain_gpt.py $SAVE_FLAGS "$@"\n')
    trial, final, _ = commands("bash run.sh", framework="megatron")
    assert "--save /t/checkpoints" in trial and "--load /t/no-checkpoint" in trial
    assert "--save" not in final and "--load" not in final


@pytest.mark.parametrize(
    ("arguments", "in_trials"),
    [
        ("--output_dir run1", "--output_dir /t/output_dir"),
        ("--output_dir s3://bucket/run1", "--output_dir /t/output_dir"),
        ("--output json --save best", "--output json --save best"),
        ("--push_to_hub --lr 1", "--lr 1"),
        ("--push-to-hub True hub.push_to_hub=true", "--push-to-hub false hub.push_to_hub=false"),
        ("--wandb_run_id real --lr 1 logger.wandb.id=real", "--lr 1"),
    ],
)
def test_new_folders_and_uploads_are_left_to_the_real_training(arguments, in_trials):
    for keys in ({}, {"isolation": "auto"}):
        assert commands(f"train {arguments}", **keys) == (f"train {in_trials}", f"train {arguments}", "")


def test_outputs_in_a_shell_line_and_in_variables_are_redirected():
    assert (
        commands("sh -c 'train --output_dir ckpt --push_to_hub'")[0].strip()
        == "sh -c train --output_dir '/t/output_dir'"
    )
    builder = launchable_builder(make_job(command="train", env={"OUTPUT_DIR": "ckpt"}))
    assert builder.render(Candidate()).resolve(trial_dir="/t").env["OUTPUT_DIR"] == "/t/OUTPUT_DIR"


def test_a_flag_after_the_scripts_arguments_is_refused_unless_the_mirror_takes_it(project):
    (project / "run.sh").write_text('python train.py "$@" --save ckpt\n')
    with pytest.raises(raytuner.InputError, match="or add `isolation: auto`"):
        commands("bash run.sh")
    assert commands("bash run.sh", isolation="auto")[0] == "bash run.sh"


def test_no_trial_joins_a_real_run_even_if_its_script_says_so(project):
    seen = "import os; print([os.environ.get(name) for name in ('WANDB_RUN_ID', 'WANDB_MODE')])"
    (project / "run.sh").write_text(
        f'echo "[$MLFLOW_RUN_ID]"; export WANDB_RUN_ID=real WANDB_MODE=online\npython -c "{seen}"'
    )
    job = make_job(command="bash run.sh", gpus_per_node=1, env={"MLFLOW_RUN_ID": "real"})
    assert launch(job, project / "trial").output.split("\n")[:2] == ["[]", "[None, 'disabled']"]
    assert launch(job, project / "best", purpose=Purpose.TRAINING).output.split("\n")[:2] == [
        "[real]",
        "['real', 'online']",
    ]
