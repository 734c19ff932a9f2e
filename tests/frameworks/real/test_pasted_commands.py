"""Real trainers on two CPU processes, as a new user tunes them: `init`, `run`, and the best command in a shell."""

import json
import re
import shutil
from pathlib import Path

import pytest

from raytuner.core.documents import read_document
from tests.frameworks.real.user import User
from tests.quick_starts import commands_of
from tests.support import ROOT

TRL_FILE = """\
model_name_or_path: model
dataset_name: data
output_dir: out
use_cpu: true
bf16: false
use_peft: true
lora_r: 4
ddp_find_unused_parameters: false
max_length: 64
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
max_steps: 30
report_to: none
"""
LLAMAFACTORY_FILE = """\
model_name_or_path: model
stage: sft
do_train: true
finetuning_type: lora
dataset: chats
dataset_dir: chats
template: empty
cutoff_len: 64
output_dir: out
use_cpu: true
ddp_backend: gloo
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
max_steps: 30
report_to: none
"""
AXOLOTL_FILE = """\
base_model: model
datasets: [{path: data/train.jsonl, ds_type: json, type: completion}]
dataset_prepared_path: prepared
dataset_num_proc: 1
output_dir: out
sequence_len: 64
micro_batch_size: 1
gradient_accumulation_steps: 4
max_steps: 30
learning_rate: 0.001
optimizer: adamw_torch
bf16: false
"""
TRAINER = "train.py --output_dir out --max_steps 30 --per_device_train_batch_size 1 --gradient_accumulation_steps 4"
WITH_DEEPSPEED = """--accelerator_config '{"use_configured_state": true}'"""
OFFLOAD = {
    "stage": 2,
    "offload_optimizer": {"device": "cpu"},
    "reduce_bucket_size": 10**6,
    "allgather_bucket_size": 10**6,
}


def with_model(folder, environment, **variables):
    user = User(folder, environment, **variables)
    user.type(f"python {Path(__file__).parent}/projects/make_model.py")
    return user


def with_example(folder, name, environment, **variables):
    shutil.copytree(ROOT / "examples" / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("cpu.yaml"))
    return User(folder, environment, **variables)


def epochs(logs):
    """How far through the data each trial got, which is the same for all only if they have the same global batch."""
    return {round(float(re.findall(r"'epoch': '?([\d.]+)", log)[-1]), 2) for log in logs}


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [("frameworks", "--nproc_per_node 2"), ("transformers-4.57", "--num_processes 2")],
    ids=["1.20", "0.24"],
)
def test_trl_with_lora(tmp_path, environment, ranks):
    user = with_model(tmp_path, environment)
    (tmp_path / "sft.yaml").write_text(TRL_FILE + "push_to_hub: true\n")
    model, history, logs, best = user.tune(f"-- trl sft --config sft.yaml {ranks}", "use_recompute=true")
    assert (model["global_batch_size"], model["seq_length"], model["lora_rank"], model["num_layers"]) == (8, 64, 4, 2)
    assert len(history) == 2 and epochs(logs) == {21 * 8 / 400}
    assert read_document(tmp_path / "results/best/sft.yaml")["push_to_hub"] is True
    user.type(f"{best['shell_command']} --push_to_hub false")
    assert (tmp_path / "out/adapter_model.safetensors").is_file()


def test_llamafactory(tmp_path):
    user = with_model(tmp_path, "llamafactory")
    (tmp_path / "sft.yaml").write_text(LLAMAFACTORY_FILE)
    command = (
        "FORCE_TORCHRUN=1 NPROC_PER_NODE=2 llamafactory-cli train sft.yaml gradient_accumulation_steps=4 lora_rank=2"
    )
    model, history, logs, best = user.tune(f"-- {command}", "micro_batch_size=4")
    assert (model["global_batch_size"], model["seq_length"], model["lora_rank"]) == (8, 64, 2)
    assert len(history) == 3 and epochs(logs) == {21 * 8 / 400}
    assert ["Gradient checkpointing enabled" in log for log in logs] == [
        row["use_recompute"] == "True" for row in history
    ]
    user.type(best["shell_command"])
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize("launcher", ["axolotl train", "torchrun --nproc_per_node 1 -m axolotl.cli.train"])
def test_axolotl(tmp_path, launcher):
    """On several processes, axolotl insists on a GPU for each."""
    user = with_model(tmp_path, "axolotl", AXOLOTL_DO_NOT_TRACK="1")
    (tmp_path / "sft.yaml").write_text(AXOLOTL_FILE)
    model, history, _, best = user.tune(f"--gpus-per-node 1 -- {launcher} sft.yaml", "use_recompute=false")
    assert (model["global_batch_size"], model["seq_length"], best["observed"]["samples_per_step"]) == (4, 64, 4)
    assert len(history) == 2 and best["candidate"]["micro_batch_size"] == 4
    user.type(best["shell_command"])
    assert (tmp_path / "out/model.safetensors").is_file()


def test_grpo_is_timed_over_whole_cycles_and_always_generates_as_much(tmp_path):
    user = with_model(tmp_path, "frameworks")
    shutil.copy(Path(__file__).parent / "projects/grpo.py", tmp_path)
    command = (
        "python grpo.py --output_dir out --use_cpu --bf16 false --max_steps 60 --max_completion_length 32 "
        "--num_generations 4 --per_device_train_batch_size 1 --gradient_accumulation_steps 4 --steps_per_generation 16"
    )
    model, _, logs, _ = user.tune(f"--gpus-per-node 1 --model model -- {command}", "use_recompute=false")
    assert model["generation_cycle_steps"] == 4 and len(logs) == 2
    assert {count for log in logs for count in re.findall(r"generated (\d+)", log)} == {"16"}


def test_swift(tmp_path):
    user = with_model(tmp_path, "swift")
    command = (
        "NPROC_PER_NODE=2 swift sft --model model --model_type llama --template default --dataset chats/train.jsonl "
        "--max_length 99 --output_dir out --add_version false --max_steps 30 --use_cpu true --ddp_backend gloo "
        "--torch_dtype float32 --check_model false --dataloader_num_workers 0"
    )
    model, history, logs, best = user.tune(f"-- {command}", "use_recompute=true")
    assert (model["global_batch_size"], model["lora_rank"], model["precision"]) == (16, 8, "fp32")
    assert len(history) == 2 and epochs(logs) == {21 * 16 / 400}
    user.type(best["shell_command"])
    assert (tmp_path / "out/checkpoint-30").is_dir()


@pytest.mark.parametrize("environment", ["frameworks", "transformers-4.51"], ids=["2.6", "2.2"])
def test_lightning(tmp_path, environment):
    user = with_example(tmp_path, "lightning", environment)
    model, history, logs, best = user.tune("-- python main.py fit --config config.yaml", "micro_batch_size=[1,8]")
    assert (model["global_batch_size"], model["seq_length"], model["hidden_size"]) == (16, 64, 64)
    assert (best["measured_by"], best["observed"]["steps"], best["observed"]["samples_per_step"]) == (
        "observer",
        20,
        16,
    )
    assert all("DDPStrategy and a global batch of 16" in log for log in logs)
    assert len(history) == 2 and best["candidate"]["micro_batch_size"] == 8
    assert "a global batch of 16" in user.type(best["shell_command"])
    assert [*tmp_path.glob("output/checkpoints/*step=100.ckpt")]


@pytest.mark.parametrize("environment", ["transformers-4.51", "transformers-4.57", "frameworks"])
def test_the_trainer(tmp_path, environment):
    user = with_example(tmp_path, "huggingface", environment)
    command = f"-- torchrun --nproc_per_node 2 {TRAINER} --use_cpu --ddp_backend gloo"
    model, history, logs, best = user.tune(command, "use_recompute=false")
    assert model["global_batch_size"] == 8 and all(f"'num_input_tokens_seen': {21 * 8 * 64}" in log for log in logs)
    assert len(history) == 2 and best["candidate"]["micro_batch_size"] == 4
    user.type(best["shell_command"])
    assert (tmp_path / "out/checkpoint-30").is_dir()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trainer_with_offload(tmp_path, ranks):
    user = with_example(tmp_path, "huggingface", "frameworks", DS_ACCELERATOR="cpu")
    config = json.loads((tmp_path / "ds_config.json").read_text())
    (tmp_path / "ds_config.json").write_text(json.dumps(config | {"zero_optimization": OFFLOAD}))
    command = f"-- torchrun --nproc_per_node {ranks} {TRAINER} --deepspeed ds_config.json {WITH_DEEPSPEED}"
    _, history, logs, best = user.tune(command, "use_recompute=false", "micro_batch_size=1")
    assert sorted(row["sharding_stage"] for row in history) == (["2"] if ranks == 1 else ["1", "2", "3"])
    assert all("trained as DeepSpeedEngine" in log for log in logs)
    for path in (*tmp_path.glob("results/trials/*/ds_config.json"), tmp_path / "results/best/ds_config.json"):
        assert read_document(path)["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    assert "trained as DeepSpeedEngine" in user.type(best["shell_command"])


def test_the_trainer_with_accelerates_deepspeed(tmp_path):
    user = with_example(tmp_path, "huggingface", "frameworks", DS_ACCELERATOR="cpu")
    plugin = "deepspeed_config: {zero_stage: 2, gradient_accumulation_steps: 4}"
    (tmp_path / "zero2.yaml").write_text(f"distributed_type: DEEPSPEED\nnum_processes: 2\n{plugin}\n")
    command = f"-- accelerate launch --config_file zero2.yaml {TRAINER} {WITH_DEEPSPEED}"
    model, history, logs, best = user.tune(command, "use_recompute=false", "micro_batch_size=1", "sharding_stage=[2,3]")
    assert model["global_batch_size"] == 8 and len(history) == 3
    assert all("trained as DeepSpeedEngine" in log and f"seen': {21 * 8 * 64}" in log for log in logs)
    user.type(best["shell_command"])


def test_the_oldest_deepspeed(tmp_path):
    user = with_example(tmp_path, "deepspeed", "transformers-4.57", DS_ACCELERATOR="cpu", LOCAL_SIZE="2")
    command = "-- deepspeed --num_gpus 2 train.py --deepspeed_config ds_config.json --steps 30"
    _, history, _, best = user.tune(command, "sharding_stage=3", "micro_batch_size=4", "current_layout={}")
    assert len(history) == 2 and "trained with ZeRO stage" in user.type(best["shell_command"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_deepspeed_with_offload(tmp_path, ranks):
    user = with_example(tmp_path, "deepspeed", "frameworks", DS_ACCELERATOR="cpu", LOCAL_SIZE=str(ranks))
    config = json.loads((tmp_path / "ds_config.json").read_text())
    config |= {"zero_optimization": OFFLOAD, "zero_force_ds_cpu_optimizer": False}
    (tmp_path / "ds_config.json").write_text(json.dumps(config))
    command = f"-- deepspeed --num_gpus {ranks} train.py --deepspeed_config ds_config.json --steps 30"
    model, history, logs, best = user.tune(command, "sharding_stage=2")
    assert model["global_batch_size"] == 8 and len(history) == 2
    assert all("trained with ZeRO stage 2" in log and "CPU Offload: True" in log for log in logs)
    assert "trained with ZeRO stage 2" in user.type(best["shell_command"])


def test_the_quick_start_for_a_fine_tune(tmp_path):
    user = with_model(tmp_path, "frameworks", OMP_NUM_THREADS="1")
    smaller = {"--out tuning": "--out tuning --cpu --set task_limit=4", "--num_processes 8": "--num_processes 1"}
    search, train, plan = commands_of("quick-start-fine-tune.md", smaller | {"--bf16": "--use_cpu --bf16 false"})
    assert "Gain over your current layout" in user.type(search) and not (tmp_path / "out").exists()
    assert "Resuming after" in user.type(search)
    user.type(train)
    assert (tmp_path / "out/adapter_model.safetensors").is_file() and "(yours)" in user.type(plan)
