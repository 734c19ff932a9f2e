"""Trainers without an adapter, whose arguments `init` finds by their usual names."""

import json
import pickle
from dataclasses import replace

import pytest

import raytuner
from raytuner.build import JobParts
from raytuner.cli import main
from raytuner.command.rendered import Purpose
from raytuner.core.documents import parse_config
from raytuner.session.best_command import export_command

IMAGE_TRAINER = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("-b", "--batch-size", type=int, default=128, help="on each GPU")
parser.add_argument("--grad-accum-steps", type=int, default=1)
parser.add_argument("--grad-checkpointing", action="store_true")
parser.add_argument("--validation-batch-size", type=int)
"""
FILES = {
    "run.json": json.dumps({"parallel": {"tp_size": 2, "dp_size": 2}, "train": {"mbs": 4, "grad_acc_steps": 2}}),
    "run.toml": "# Kept.\n[parallel]\ntp_size = 2\ndp_size = 2\n[train]\nmbs = 4\ngrad_acc_steps = 2\n",
    "run.yaml": "parallel: {tp_size: 2, dp_size: 2}\ntrain: {mbs: 4, grad_acc_steps: 2}\n",
}


def commands(job):
    builder = JobParts(job).builder
    return {c: builder.render(c, Purpose.TRAINING).resolve(trial_dir="/t") for c in raytuner.Search(job).candidates}


def line_for(job, **axes):
    return next(" ".join(command.argv) for c, command in commands(job).items() if c == replace(c, **axes))


def test_flags_and_the_scripts_own_parser_are_wired_and_no_other_axis_is_searched(init, folder):
    (folder / "train.py").write_text(IMAGE_TRAINER)
    job = init("--", "torchrun", "--nproc_per_node", "4", "train.py", "-b", "64", "--validation-batch-size", "7")
    assert (job.framework, job.model_cfg.global_batch_size, job.model_cfg.seq_length) == (None, 256, None)
    assert "-b 16 --validation-batch-size 7 --grad-accum-steps=4 --grad-checkpointing" in line_for(
        job, micro_batch_size=16, use_recompute=True
    )
    assert "checkpointing" not in line_for(job, use_recompute=False)
    assert len({tuple(command.argv) for command in commands(job).values()}) == len(commands(job)) == 14
    assert "{micro_batch_size}" in init.output.out and (init.output.err, init.plan_warnings) == ("", "")


@pytest.mark.parametrize("name", FILES)
def test_nested_keys_are_edited_in_a_copy_and_every_layout_keeps_the_batch(init, folder, name):
    (folder / name).write_text(FILES[name])
    job = init("--model", "llama", "--", "torchrun", "--nproc_per_node", "4", "train.py", "--config", name)
    assert job.model_cfg.global_batch_size == 16 and job.current_layout == {"micro_batch_size": 4, "mp_degree": 2}
    for layout, command in commands(job).items():
        parallel, train = parse_config(command.files[name], folder / name).values()
        assert command.argv[-1] == f"/t/{name}" and parallel["tp_size"] == layout.mp_degree
        assert parallel["tp_size"] * parallel["dp_size"] == 4
        assert train["mbs"] * train["grad_acc_steps"] * parallel["dp_size"] == 16
    assert (folder / name).read_text() == FILES[name]


def test_overrides_in_megatrons_words_are_not_taken_for_megatron(init):
    overrides = "model.tensor_model_parallel_size=2 model.micro_batch_size=1 model.global_batch_size=32"
    command = f"torchrun --nproc_per_node 8 megatron_gpt_pretraining.py {overrides} model.encoder_seq_length=2048"
    job = init("--model", "llama", "--", *command.split())
    assert (job.framework, job.model_cfg.seq_length) == (None, 2048)
    assert "parallel_size=4 model.micro_batch_size=2 model.global_batch_size=32" in line_for(
        job, mp_degree=4, micro_batch_size=2
    )


def test_a_vague_name_beside_a_micro_batch_is_the_global_batch(init):
    command = "deepspeed --num_gpus 8 --module rl.sft --train_batch_size 192 --micro_train_batch_size 2 --zero_stage 2"
    job = init("--model", "llama", "--gpu-name", "A100", "--", *command.split())
    assert (job.model_cfg.global_batch_size, job.ambiguous_batch) == (192, None)
    assert "192 --micro_train_batch_size 4 --zero_stage 3" in line_for(job, micro_batch_size=4, sharding_stage=3)


@pytest.mark.parametrize(
    "launcher", ["colossalai run --nproc_per_node 4", "composer -n 4", "tune run --nproc_per_node 4"]
)
def test_a_launcher_that_starts_its_own_ranks_runs_once_per_node(init, launcher):
    job = init("--", *launcher.split(), "train.py", "--micro_batch_size", "2", "--accumulation_steps", "3")
    assert (job.framework, job.model_cfg.global_batch_size, JobParts(job).builder.is_per_node) == (None, 24, True)


def test_without_accumulation_the_micro_batch_stays(init):
    job = init("--gpus-per-node", "2", "--", "torchrun", "train.py", "--batch_size_per_gpu", "8")
    assert job.micro_batch_size == (8,) and "would change the global batch" in init.output.out


def test_batches_that_contradict_each_other_are_left_as_they_are(init):
    command = "torchrun --nproc_per_node 4 train.py --micro_batch_size 2 --batch_size 16 --grad_accum 8"
    job = init("--", *command.split())
    assert (" ".join(job.command), job.micro_batch_size) == (command, (2,)) and "GUESS" in init.output.out


def test_an_accumulation_of_one_beside_both_batches_stays(init):
    overrides = "trainer.accumulate_grad_batches=1 model.micro_batch_size=1 model.global_batch_size=32"
    job = init("--", "torchrun", "--nproc_per_node", "4", "pretrain.py", *overrides.split())
    assert "accumulate_grad_batches=1 model.micro_batch_size=2" in line_for(job, micro_batch_size=2)


def test_the_parsers_defaults_are_not_trusted_beside_a_config_that_cannot_be_read(init, folder):
    (folder / "train.py").write_text(IMAGE_TRAINER)
    job = init("--", "torchrun", "--nproc_per_node", "4", "train.py", "--config", "large.py")
    assert job.micro_batch_size == (128,) and "large.py cannot be read" in init.output.out


def test_a_config_that_cannot_be_parsed_is_named_with_its_line(init, folder):
    (folder / "run.yaml").write_text("train:\n\tmbs: 4\n")
    init("--", "torchrun", "--nproc_per_node", "4", "train.py", "--config", "run.yaml")
    assert "no axis is wired into run.yaml" in init.output.err and "line 2" in init.output.err


def test_the_users_layout_of_an_unknown_trainer_fits_and_no_nodes_are_advised(init, capsys):
    command = "torchrun --nproc_per_node 4 train.py --micro_batch_size 2 --accumulation_steps 3 --max_length 2048"
    search = raytuner.Search(init("--model", "llama", "--gpu-name", "A100", "--", *command.split()))
    assert search.estimate(next(c for c in search.candidates if c.micro_batch_size == 2)).chance_to_fit > 0.9
    assert main(["plan", "job.yaml"]) == 0 and "more GPUs" not in capsys.readouterr().out


def test_a_degree_that_reaches_nothing_never_changes_the_batch():
    command = "python train.py --mbs {micro_batch_size} --accumulate {gradient_accumulation_steps}"
    job = {"command": command, "gpus_per_node": 4, "model_cfg": {"num_layers": 4, "global_batch_size": 64}}
    job |= dict.fromkeys(("dp_degree", "mp_degree", "micro_batch_size"), "auto")
    assert {c.mp_degree for c in raytuner.Search(raytuner.load_job(job)).candidates} == {1}


def test_a_model_without_estimates_is_tuned_in_six_trials_on_average(init, folder):
    (folder / "train.py").write_text(IMAGE_TRAINER)
    cases, trials = [(8, 64), (32, 32), (16, 128), (64, 128)], 0
    for own, largest_that_fits in cases:
        (folder / "job.yaml").unlink(missing_ok=True)
        command = f"torchrun --nproc_per_node 4 train.py -b {own} --grad-accum-steps {256 // own}"
        search, tried = raytuner.Search(init("--gpu-name", "A100", "--", *command.split())), []
        while c := search.ask():
            tried.append(c.micro_batch_size)
            mib = 6000 + 55_000 * c.micro_batch_size / largest_that_fits * (0.8 if c.use_recompute else 1)
            speed = 1000 * c.micro_batch_size / (c.micro_batch_size + 8) * (0.75 if c.use_recompute else 1)
            search.tell(c, "oom") if mib > 80_000 else search.tell(c, metric=speed, peak_memory_mib=mib)
        assert (tried[0], search.best.micro_batch_size, search.best.use_recompute) == (own, largest_that_fits, False)
        trials += len(tried)
    assert trials <= 6 * len(cases)


def test_a_vision_transformer_has_its_patches_for_tokens(init, folder):
    config = {"model_type": "vit", "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
    config |= {"intermediate_size": 3072, "image_size": 224, "patch_size": 16}
    (folder / "llama/config.json").write_text(json.dumps(config))
    command = "python run.py --model_name_or_path llama --per_device_train_batch_size 64 --bf16"
    job = init("--gpus-per-node", "1", "--gpu-name", "A100", "--", *command.split())
    assert (job.model_cfg.seq_length, job.model_cfg.vocab_size) == (197, 0)
    assert "liger" not in {each.name for each in JobParts(job).speed_settings.searched}


def test_axolotl_is_tuned_by_its_own_keys(init, folder):
    keys = "base_model: llama\nmicro_batch_size: 2\ngradient_accumulation_steps: 3\nhub_model_id: me/model\n"
    (folder / "own.yaml").write_text(keys)
    job = init("--", "accelerate", "launch", "--num_processes", "4", "-m", "axolotl.cli.train", "own.yaml")
    assert (job.framework, job.model_cfg.global_batch_size) == ("axolotl", 24)
    for layout, command in commands(job).items():
        written = parse_config(command.files["own.yaml"], folder / "own.yaml")
        assert written["micro_batch_size"] * written["gradient_accumulation_steps"] == 6
        assert (
            "hub_model_id" in written and "hub_model_id" not in JobParts(job).builder.render(layout).files["own.yaml"]
        )


TRL = "--num_processes 4 --model_name_or_path llama --per_device_train_batch_size 2 --gradient_accumulation_steps 8"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("sft", (1, False, 0)),
        ("dpo", (2, True, 0)),
        ("dpo --use_peft", (2, False, 0)),
        ("grpo", (1, False, 0)),
        ("grpo --beta 0.04 --use_vllm --vllm_gpu_memory_utilization 0.4", (1, True, 0.4)),
        ("grpo --use_vllm --vllm_mode server", (1, False, 0)),
    ],
)
def test_what_an_objective_holds_beside_the_model(init, arguments, expected):
    keys = init("--", "trl", *arguments.split(), *TRL.split()).model_cfg
    assert (keys.sequences_per_sample, keys.reference_model, keys.generator_memory_share) == expected


def test_every_layout_of_grpo_generates_as_much_at_a_time(init):
    job = init("--", "trl", "grpo", *TRL.split(), "--steps_per_generation", "16")
    for layout, command in commands(job).items():
        assert int(command.argv[command.argv.index("--steps_per_generation") + 1]) * layout.micro_batch_size == 32
    assert job.model_cfg.generation_cycle_steps == 2


def test_the_copy_is_named_also_where_the_trial_is_rendered_without_the_users_files(init, folder, monkeypatch):
    (folder / "run.yaml").write_text(FILES["run.yaml"])
    job = init("--", "torchrun", "--nproc_per_node", "4", "train.py", "--config", "./run.yaml")
    layout, sent = raytuner.Search(job).candidates[0], pickle.dumps(JobParts(job).builder)
    (folder / "run.yaml").unlink()
    monkeypatch.chdir("/")
    assert pickle.loads(sent).render(layout).resolve(trial_dir="/t").argv[-1] == "/t/run.yaml"


@pytest.mark.parametrize(("gpus", "expected"), [(1, "tune run recipe"), (2, "tune run --nproc_per_node=2 ")])
def test_torchtune_gets_torchruns_options_only_on_several_gpus(init, folder, gpus, expected):
    job = init("--gpus-per-node", str(gpus), "--", "tune", "run", "recipe", "micro_batch_size=2", "accum_steps=2")
    best = export_command(JobParts(job).builder, raytuner.Search(job).candidates[0], folder)
    assert best["shell_command"].startswith(expected)
